"""Tests of the training step on the tiny model."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from eovsam.engine.launch import launch
from eovsam.errors import InputError
from eovsam.modeling.losses.point_sampling import DenseGridSampler
from tests.engine.forked_scripts import spawn_from_fork_server
from tests.tiny_model import build_example, build_train_step, get_layer_losses
from tests.training.distributed_worker import BATCHES, compute_losses_and_gradients, save_gradients


@pytest.mark.parametrize("images_per_pass", [1, 2])
def test_accumulated_gradients_match_full_batch(images_per_pass):
    expected = compute_losses_and_gradients(build_train_step(), BATCHES["uneven"])
    step = build_train_step(images_per_pass=images_per_pass)
    actual = compute_losses_and_gradients(step, BATCHES["uneven"])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_two_process_gradients_match_single_process(tmp_path, monkeypatch):
    spawn_from_fork_server(monkeypatch)
    launch(save_gradients, 2, args=(tmp_path,), device="cpu")
    assert not dist.is_initialized()
    for name, batch in BATCHES.items():
        expected = compute_losses_and_gradients(build_train_step(), batch)
        for rank in range(2):
            actual = torch.load(tmp_path / f"{name}{rank}.pt")
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert [torch.load(tmp_path / f"skipped{rank}.pt") for rank in range(2)] == [True, True]


@pytest.mark.parametrize("sampler", [None, DenseGridSampler()])
def test_batch_without_targets_has_finite_loss_and_gradients_for_all_parameters(sampler):
    gradients = compute_losses_and_gradients(build_train_step(sampler), BATCHES["empty"])
    losses = gradients.pop("losses")
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert {name for name, loss in losses.items() if loss} == {"loss_cls", "loss_cls_0"}
    assert math.isfinite(sum(losses.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_on_one_batch_halves_loss(dtype):
    step, batch = build_train_step(DenseGridSampler(), 5e-3, dtype=dtype), BATCHES["uneven"][:2]
    losses = [sum(step(batch).losses.values()) for _ in range(60)]
    assert losses[-1] < losses[0] / 2


def test_fp16_loss_scale_decreases_until_gradients_are_finite():
    step = build_train_step(dtype=torch.float16)
    norms = [step(BATCHES["uneven"][:1]).gradient_norm for _ in range(14)]
    expected = build_train_step()(BATCHES["uneven"][:1]).gradient_norm
    assert next(filter(math.isfinite, norms)) == pytest.approx(expected, rel=0.1)


def compute_losses(example, **target_overrides):
    targets = replace(example["targets"], **target_overrides)
    losses = build_train_step().compute_gradients([example | {"targets": targets}])
    return {name: loss.item() for name, loss in losses.items()}


def test_unnamed_segment_has_all_losses_and_accepts_any_stuff_class():
    example = build_example(0, 1)
    losses = {label: compute_losses(example, labels=torch.tensor([label])) for label in (-1, 2, 3)}
    assert min(losses[-1].values()) > 0
    # Both stuff classes are correct for the unnamed segment, so their probabilities add up.
    probabilities = {
        label: (-get_layer_losses(losses[label], "attn_cls")).exp() for label in losses
    }
    torch.testing.assert_close(probabilities[-1], probabilities[2] + probabilities[3])


def test_things_only_targets_do_not_penalize_stuff_predictions():
    default_losses, things_only_losses = (
        compute_losses(build_example(0, 0), things_only=things_only)
        for things_only in (False, True)
    )
    assert things_only_losses["loss_cls"] < default_losses["loss_cls"]


def test_more_targets_than_queries_uses_largest_targets():
    example = build_example(0, 12, (96, 96))
    targets = example["targets"]
    areas = targets.masks.sum((1, 2)).tolist()
    indices = sorted(sorted(range(12), key=lambda i: -areas[i])[:9])
    expected = compute_losses(example, labels=targets.labels[indices], masks=targets.masks[indices])
    assert compute_losses(example) == expected


@pytest.mark.parametrize(("image_height", "mask_height"), [(40, 40), (48, 40)])
def test_unpadded_example_raises_input_error(image_height, mask_height):
    example = build_example(0, 2)
    masks = example["targets"].masks[:, :mask_height]
    with pytest.raises(InputError, match="Pad"):
        compute_losses(example | {"image": example["image"][:, :image_height]}, masks=masks)


class OperatorCounter(TorchFunctionMode):
    """Counts the calls of each PyTorch function by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))


def count_step_operators(image_count):
    step = build_train_step()
    step.optimizer.step = lambda: None  # on a CPU only, AdamW reads its step counters
    batch = [build_example(seed, 3) for seed in range(image_count)]
    with OperatorCounter() as counter:
        step(batch)
    del counter.counts["__get__"]  # attributes such as `shape`
    return counter.counts


def test_step_reads_back_only_matching_costs_and_one_report():
    counts = count_step_operators(4)
    read_backs = {"cpu", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__"}
    assert {name: counts[name] for name in read_backs & counts.keys()} == {"cpu": 1, "tolist": 1}


def test_step_operator_count_grows_little_with_batch_size():
    single_count, batch_count = (count_step_operators(size).total() for size in (1, 4))
    assert (batch_count - single_count) / 3 < 80
