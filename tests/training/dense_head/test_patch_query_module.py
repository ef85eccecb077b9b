"""The patch queries' training step, with the tiny model, and their teacher, with SAM 2.1."""

import pytest
import torch
import torch.nn.functional as F

from eovsam.modeling import EOVSAM
from eovsam.structures.mask_ops import compute_mask_ious
from eovsam.training.dense_head.frozen_features import FeatureLoader
from eovsam.training.dense_head.patch_query_module import PatchQueryTrainingModule
from eovsam.training.dense_head.sam2_teacher import generate_teacher_masks, sample_distinct_patches
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from tests.tiny_model import ARCHITECTURE, MeanColorBackbone, build_example


def build_module():
    torch.manual_seed(0)
    model = EOVSAM(ARCHITECTURE, MeanColorBackbone())
    model.add_patch_queries()
    module = PatchQueryTrainingModule(FeatureLoader(model, None), None)
    module.patch_queries = model.patch_queries.requires_grad_(True)
    return module


def build_patch_example(target_count):
    example = build_example(0, target_count)
    return example | {
        "resized_image": example["image"].permute(1, 2, 0),
        "is_crowd": torch.zeros(target_count, dtype=torch.bool),
        "uses_teacher": False,
    }


@pytest.mark.parametrize("target_count", [0, 3])
def test_every_parameter_has_a_finite_gradient(target_count):
    """DDP requires this of every step."""
    module = build_module()
    sum(module([build_patch_example(target_count)]).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def test_trained_queries_propose_every_target():
    module, example = build_module(), build_patch_example(3)
    optimizer = build_optimizer(module, 0.005, 0.0, use_muon=True)
    train_step = TrainStep(module, optimizer, max_targets=9)
    for _ in range(25):
        train_step([example])
    inputs = module.feature_loader.load_features(example["resized_image"])
    proposals = module.patch_queries.eval().propose_masks(*inputs, count=9)
    expected = example["targets"].masks[:, ::4, ::4]
    assert compute_mask_ious(expected, proposals.mask_logits[0] > 0).amax(1).min() > 0.8


def test_point_sampling_includes_a_single_distinct_patch():
    features = F.one_hot(torch.zeros(6, 8, dtype=torch.long), 2).float()
    features[4, 2] = features[4, 2].flip(0)
    assert [40, 72] in sample_distinct_patches(features, 2).tolist()


def test_teacher_keeps_only_confident_distinct_masks():
    logits, scores = torch.full((5, 1, 16, 16), -5.0), torch.tensor([0.9, 0.8, 0.3, 0.9, 0.9])
    logits[0, 0, :4, :4] = logits[1, 0, :4, :5] = 5  # duplicates
    logits[2, 0, 8:12, 8:12] = 5  # a low predicted IoU
    logits[3, 0, 8:12, :4] = 0.5  # unstable
    logits[4, 0, :8] = 5  # too large
    masks = generate_teacher_masks(lambda *_: (logits, scores[:, None]), torch.rand(1, 4, 4, 8), 8)
    assert torch.equal(masks, logits[0] > 0)
