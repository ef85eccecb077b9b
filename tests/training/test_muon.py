"""Tests of `Float32Muon` against `torch.optim.Muon`."""

import copy
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import Muon
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eovsam.training import muon, optimizers
from eovsam.training.muon import Float32Muon
from eovsam.training.optimizers import build_optimizer, get_optimizer_state, load_optimizer_state

SHAPES = [(16, 48), (48, 16), (16, 48), (32, 32), (16, 48), (16, 48)]


class DtypeRecorder(TorchDispatchMode):
    """Collects the dtype of every operator output in `dtypes`."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **(kwargs or {}))
        self.dtypes |= {x.dtype for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)}
        return outputs


def run_steps(optimizer_class, options):
    """Return each parameter's total update and its optimizer state after three seeded steps."""
    torch.manual_seed(0)
    initial_values = [torch.randn(shape) for shape in SHAPES]
    parameters = [nn.Parameter(value.clone()) for value in initial_values]
    optimizer = optimizer_class(parameters, lr=0.02, weight_decay=0.1, **options)
    for _ in range(3):
        # Matrices in one batch differ in scale. The last two have a zero gradient and none.
        for parameter, scale in zip(parameters[:-1], (1, 1, 1000, 0.001, 0), strict=True):
            parameter.grad = scale * torch.randn_like(parameter)
        optimizer.step()
    updates = [p.detach() - value for p, value in zip(parameters, initial_values, strict=True)]
    return updates, optimizer.state_dict()


each_configuration = pytest.mark.parametrize(
    "options",
    [
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "spectral_unclamped", "nesterov": False},
        {"momentum": 0.5, "ns_steps": 3},
    ],
)


@each_configuration
def test_float32_muon_matches_torch_within_bf16_rounding(options):
    actual_updates, actual_state = run_steps(Float32Muon, options)
    expected_updates, expected_state = run_steps(Muon, options)
    for actual, expected in zip(actual_updates, expected_updates, strict=True):
        assert (actual - expected).norm() <= 0.05 * expected.norm()
    assert actual_state["param_groups"] == expected_state["param_groups"]
    torch.testing.assert_close(actual_state["state"], expected_state["state"], atol=0, rtol=0)


@each_configuration
def test_float32_muon_matches_torch_run_in_fp32(options, monkeypatch):
    actual_updates, _ = run_steps(Float32Muon, options)
    fp32_torch = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
    monkeypatch.setattr(sys.modules["torch.optim._muon"], "torch", fp32_torch)
    expected_updates, _ = run_steps(Muon, options)
    torch.testing.assert_close(actual_updates, expected_updates, atol=2e-6, rtol=0)


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_gram_iteration_matches_direct_iteration_for_ill_conditioned_gradient(rank, monkeypatch):
    gradient = torch.randn(64, rank) * torch.logspace(0, -4, rank) @ torch.randn(rank, 256)

    def compute_update():
        parameter = nn.Parameter(torch.zeros_like(gradient))
        parameter.grad = gradient
        Float32Muon([parameter]).step()
        return parameter.detach()

    actual = compute_update()
    monkeypatch.setattr(muon, "MIN_GRAM_ASPECT_RATIO", math.inf)
    expected = compute_update()
    assert 0 < (actual - expected).norm() < 5e-3 * expected.norm()


def build_muon_optimizer(monkeypatch, model, has_native_bf16):
    monkeypatch.setattr(optimizers, "has_native_bf16", lambda device: has_native_bf16)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return build_optimizer(model, 1e-3, 1e-4, use_muon=True)


@pytest.mark.parametrize("has_native_bf16", [False, True])
def test_optimizer_uses_bf16_only_with_native_support(monkeypatch, has_native_bf16):
    optimizer = build_muon_optimizer(monkeypatch, nn.Linear(16, 32), has_native_bf16)
    with DtypeRecorder() as recorder:
        optimizer.step()
    assert (torch.bfloat16 in recorder.dtypes) == has_native_bf16


@pytest.mark.parametrize("is_saved_with_bf16", [False, True])
def test_optimizer_state_resumes_with_other_muon_class(monkeypatch, is_saved_with_bf16):
    model = nn.Linear(16, 32)
    names = {parameter: name for name, parameter in model.named_parameters()}
    original = build_muon_optimizer(monkeypatch, model, is_saved_with_bf16)
    original.step()
    state = copy.deepcopy(get_optimizer_state(original, names))
    assert "Muon/weight/momentum_buffer" in state

    resumed = build_muon_optimizer(monkeypatch, model, not is_saved_with_bf16)
    load_optimizer_state(resumed, names, state)
    original.step()
    resumed.step()
    actual, expected = (get_optimizer_state(x, names) for x in (resumed, original))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
