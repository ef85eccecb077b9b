"""The dense head's training step and cache, with the tiny model."""

import random

import pytest
import torch

from eovsam.modeling import EOVSAM
from eovsam.text.class_tables import ClassTableBuilder
from eovsam.training.dense_head import module
from eovsam.training.dense_head.contexts import ContextEncoder
from eovsam.training.dense_head.names import ImageClasses
from eovsam.training.feature_cache import FeatureCache
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from tests.tiny_model import (
    ARCHITECTURE,
    MeanColorBackbone,
    build_example,
    build_vocabulary,
    encode_names_randomly,
)

SYNONYMS = [("cat",), ("dog",), ("sky",), ("grass",)]


def build_encoder(cache=None):
    torch.manual_seed(0)
    model = EOVSAM(ARCHITECTURE, MeanColorBackbone()).requires_grad_(False)
    model.add_dense_head()
    model.dense_head.requires_grad_(True)
    return ContextEncoder(model, build_vocabulary(), cache)


def build_dense_example(target_count):
    example = build_example(0, target_count)
    present = sorted(set(example["targets"].labels.tolist()))
    return example | {
        "resized_image": example["image"].permute(1, 2, 0),
        "is_crowd": torch.zeros(target_count, dtype=torch.bool),
        "image_classes": ImageClasses(SYNONYMS, present),
    }


def build_dense_module():
    random.seed(0)
    table_builder = ClassTableBuilder(encode_names_randomly, ())
    training_module = module.DenseTrainingModule(build_encoder(), table_builder)
    training_module.head = training_module.context_encoder.head
    return training_module


@pytest.mark.parametrize("target_count", [0, 3])
@pytest.mark.parametrize("scorer_fraction", [0, 1])
def test_every_parameter_has_a_finite_gradient(monkeypatch, target_count, scorer_fraction):
    """DDP requires this of every step."""
    monkeypatch.setattr(module, "SCORER_IMAGE_FRACTION", scorer_fraction)
    training_module = build_dense_module()
    sum(training_module([build_dense_example(target_count)]).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in training_module.parameters())


def test_training_fits_one_image():
    training_module, example = build_dense_module(), build_dense_example(1)
    optimizer = build_optimizer(training_module, 0.01, 0.0, use_muon=True)
    train_step = TrainStep(training_module, optimizer, max_targets=9)
    losses = [train_step([example]).losses["loss_mask"] for _ in range(20)]
    assert losses[-1] < losses[0] / 2


def test_cached_context_equals_the_computed_one_and_depends_on_the_frozen_weights(tmp_path):
    image = build_dense_example(3)["resized_image"]
    expected = build_encoder().encode_image(image)
    cache = FeatureCache(tmp_path, "tiny", 10**9)
    build_encoder(cache).encode_image(image)
    encoder = build_encoder(cache)
    encoder.model.backbone.forward = None  # every later call must read the cached features
    torch.testing.assert_close(encoder.encode_image(image), expected, rtol=0, atol=0)
    encoder.fit_mean_object_embedding([image])
    offsets = expected.embeddings - encoder.encode_image(image).embeddings
    expected_offsets = encoder.head.mean_object_embedding.expand_as(offsets) / 2
    assert expected_offsets[0].norm() > 0.05
    torch.testing.assert_close(offsets, expected_offsets, rtol=0, atol=1e-3)
