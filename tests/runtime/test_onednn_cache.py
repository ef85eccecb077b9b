"""Tests of when the capacity of oneDNN's primitive cache is set."""

import os
import subprocess
import sys

import pytest
import torch

from eovsam.modeling.optimization import freeze_module
from eovsam.runtime.int8_linear import has_int8

VARIABLE_NAME = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
# Loads `lite`, then runs two matmuls in turn, twice. oneDNN logs the cache lookup of each.
PROGRAM = f"""
import os, torch
from eovsam import Segmenter
from eovsam.runtime import onednn_cache
assert "{VARIABLE_NAME}" not in os.environ, "set by an import"
onednn_cache.PRIMITIVE_CACHE_CAPACITY = 1
Segmenter.from_pretrained("lite", device="cpu", size=64)
for row_count in (5, 7, 5, 7):
    x, weight = torch.ones(row_count, 64), torch.ones(64, 64)
    torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
"""


@pytest.mark.parametrize(
    ("device", "initial", "expected"),
    [("cpu", None, "8192"), ("cpu", "16", "16"), ("meta", None, None)],
)
def test_freeze_module_sets_capacity_only_on_cpu_and_if_unset(
    monkeypatch, device, initial, expected
):
    monkeypatch.setattr(os, "environ", {VARIABLE_NAME: initial} if initial else {})
    freeze_module(torch.nn.Linear(2, 2), torch.device(device), torch.float32)
    assert os.environ.get(VARIABLE_NAME) == expected


@pytest.mark.skipif(not has_int8(), reason="no oneDNN kernels on this CPU")
def test_capacity_is_set_after_import_and_before_first_primitive():
    """A capacity of 1 causes cache misses only if oneDNN has read it."""
    environment = os.environ | {"ONEDNN_VERBOSE": "profile_create"}
    environment.pop(VARIABLE_NAME, None)
    log = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    lookups = [line for line in log.splitlines() if "inner_product" in line]
    assert ["create:cache_miss" in line for line in lookups[-4:]] == [True] * 4
