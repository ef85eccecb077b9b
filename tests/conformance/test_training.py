"""Conformance of matching, losses and gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eovsam.checkpoint.official_importer import OFFICIAL_KEY_RENAMES
from eovsam.checkpoint.stored_model import load_model
from eovsam.modeling.losses.criterion import Criterion
from eovsam.modeling.losses.matcher import solve_assignments
from eovsam.modeling.losses.point_sampling import RandomPointSampler
from eovsam.structures.predictions import Features, MaskFactors, Prediction
from eovsam.structures.targets import Targets
from eovsam.training.module import TrainingModule
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from eovsam.utils.state_dict import rename_key
from tests.conformance.goldens import Golden, build_fixed_point_source


def build_deterministic_criterion():
    draw_points = build_fixed_point_source(Golden("losses"))
    return Criterion(sampler=RandomPointSampler(draw_points=draw_points))


def assert_losses_match(golden, losses, tolerance):
    expected = dict(zip(golden["loss_names"].tolist(), golden["loss_values"].tolist(), strict=True))
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        expected, rel=tolerance
    )


def assert_assignments_match(golden, criterion, prediction, targets, is_thing, _batch=None):
    """Check both Hungarian matches, and return the prepared targets and the costs."""
    prepared_targets = criterion.prepare_targets(prediction, targets, is_thing)
    costs = criterion.compute_costs(prediction, prepared_targets)
    matches = solve_assignments(costs, prepared_targets.counts)
    assert matches.tolist() == [golden["match"].tolist(), golden["match_no_class"].tolist()]
    return prepared_targets, costs


def test_criterion_assignments_losses_and_gradients_match_golden():
    golden = Golden("losses")
    leaves = {name: golden.get_tensor(name).requires_grad_() for name in Prediction._fields[:4]}
    sam_logits, siglip_logits, mask_logits, boxes = (x.transpose(0, 1) for x in leaves.values())
    # With identity embeddings, the product of the factors is `mask_logits`.
    mask_count = mask_logits.shape[1] * mask_logits.shape[2]
    identity = torch.eye(mask_count).expand(len(mask_logits), -1, -1)
    zeros = torch.zeros_like(identity[..., :1])
    mask_factors = MaskFactors(identity, zeros, zeros, mask_logits.flatten(1, 2))
    prediction = Prediction(sam_logits, siglip_logits, mask_logits, boxes, mask_factors)
    target_counts = golden["target_counts"].tolist()
    labels = golden.get_tensor("target_labels").split(target_counts)
    masks = golden.get_tensor("target_masks").split(target_counts)
    targets = list(map(Targets, labels, masks, strict=True))
    criterion = build_deterministic_criterion()
    is_thing = torch.ones(golden["siglip_logits"].shape[-1], dtype=torch.bool)

    prepared, costs = assert_assignments_match(golden, criterion, prediction, targets, is_thing)
    assert golden.compute_error("target_boxes", prepared.boxes) <= 1e-6
    assert golden.compute_error("cost", costs[0, -1, :, : target_counts[0]]) <= 1e-5
    assert golden.compute_error("cost_no_class", costs[1, -1, :, : target_counts[0]]) <= 1e-5

    losses = criterion(prediction, targets, is_thing)
    assert_losses_match(golden, losses, 1e-5)
    sum(losses.values()).backward()
    for name, leaf in leaves.items():
        assert golden.compute_error(f"grad_{name}", leaf.grad[-1]) <= 1e-3, name


def pad_to_stride(values, fill_value):
    return F.pad(values, (0, -values.shape[2] % 16, 0, -values.shape[1] % 16), value=fill_value)


def test_training_step_losses_and_gradient_norms_match_golden(checkpoint_path):
    golden = Golden("train_step")
    image_golden = Golden(str(golden["case"]).removesuffix(".npz"))
    model, criterion_calls = load_model(checkpoint_path).model, []
    model.sam_classifier.void_embedding.requires_grad_(False)  # as MODEL.PROTOCOL release does
    maps = (image_golden.get_tensor(name).permute(1, 2, 0)[None] for name in ("f_sam", "f_siglip"))
    features = Features(*maps)
    model.backbone.forward = lambda pixels: features
    model.criterion = build_deterministic_criterion()
    model.criterion.register_forward_pre_hook(lambda _, inputs: criterion_calls.append(inputs))
    example = {
        "image": pad_to_stride(image_golden.get_tensor("resized").permute(2, 0, 1), 128),
        "targets": Targets(
            golden.get_tensor("target_labels"), pad_to_stride(golden.get_tensor("target_masks"), 0)
        ),
    }

    module = TrainingModule(model, image_golden.build_vocabulary())
    step = TrainStep(module, build_optimizer(model, 1e-4, 0), max_targets=model.arch.queries)
    assert_losses_match(golden, step.compute_gradients([example]), 2e-3)
    assert_assignments_match(golden, model.criterion, *criterion_calls[0])
    gradient_norms = {
        name: parameter.grad.norm()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    keys = [rename_key(key, OFFICIAL_KEY_RENAMES) for key in golden["grad_keys"].tolist()]
    assert sorted(gradient_norms) == sorted(keys)
    actual_norms = [gradient_norms[key] for key in keys]
    np.testing.assert_allclose(actual_norms, golden["grad_norms"], rtol=1e-2, atol=1e-4)
