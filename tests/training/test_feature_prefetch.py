"""Tests of `FeaturePrefetcher`, on a CPU."""

from itertools import repeat
from operator import itemgetter
from unittest.mock import Mock

import torch

from eovsam.errors import InputError
from eovsam.training.feature_prefetch import FeaturePrefetcher
from tests.tiny_model import build_example, build_train_step

BATCH = [build_example(0, 2), build_example(1, 3, (32, 32)), build_example(2, 1)]


def test_prefetching_during_a_step_runs_the_backbone_once_and_keeps_the_results():
    reference_step, step = (build_train_step(images_per_pass=2) for _ in range(2))
    expected = [reference_step(BATCH) for _ in range(2)]
    events = []
    step.model.model.backbone.register_forward_hook(
        lambda module, inputs, output: events.append(f"backbone on {len(inputs[0])}")
    )
    step.optimizer.register_step_post_hook(lambda *_: events.append("update"))
    prefetcher = FeaturePrefetcher(repeat(BATCH), step.model, 2, itemgetter("image"), events.append)
    step.before_last_backward = prefetcher.prefetch_batch
    torch.testing.assert_close([step(next(prefetcher)) for _ in range(2)], expected)
    backbone_calls = ["backbone on 2", "backbone on 1"]
    assert events == [
        *(0, *backbone_calls),
        *(1, *backbone_calls, "update"),
        *(2, *backbone_calls, "update"),
    ]


def test_batch_with_an_unreadable_image_is_passed_unchanged():
    batch, get_rgb_image = [BATCH[0], InputError("unreadable")], Mock()
    prefetcher = FeaturePrefetcher(
        repeat(batch), build_train_step().model, 2, get_rgb_image, Mock()
    )
    assert next(prefetcher) is batch
    get_rgb_image.assert_not_called()
