"""Tests of module freezing, packing, quantization and compilation."""

import copy
from unittest.mock import patch

import pytest
import torch
from skimage import data

from eovsam import Segmenter
from eovsam.modeling.backbones.siglip_dino import DenseSiglip, Dino
from eovsam.modeling.optimization import compile_layers, freeze_module, pack_linears
from eovsam.runtime import packed_linear, precision
from eovsam.runtime.int8_linear import has_int8
from eovsam.runtime.precision import use_autocast
from tests.tiny_model import build_train_step
from tests.training.distributed_worker import BATCHES, compute_losses_and_gradients

CPU = torch.device("cpu")


def build_reference_and_packed(model_class, dtype, cpu_capability="AVX512"):
    reference = model_class(64, 2, 4).requires_grad_(False)
    for parameter in (reference.trunk.position_table, reference.trunk.prefix):
        parameter.normal_()
    with patch.object(torch.backends.cpu, "get_cpu_capability", lambda: cpu_capability):
        return reference, pack_linears(freeze_module(copy.deepcopy(reference), CPU, dtype))


@pytest.mark.parametrize("model_class", [Dino, DenseSiglip])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_pack_linears_matches_unpacked_fp32(model_class, dtype, tolerance):
    reference, packed = build_reference_and_packed(model_class, dtype)
    pixels = torch.rand(2, 3, 48, 80)
    expected = reference(pixels, 3, 5)
    with use_autocast(CPU, dtype):
        assert (packed(pixels, 3, 5) - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.skipif(not packed_linear.is_packing_supported(torch.float32), reason="no oneDNN")
@pytest.mark.parametrize(("cpu_capability", "is_packed"), [("AVX2", False), ("AVX512", True)])
def test_pack_linears_skips_cpus_with_only_avx2(cpu_capability, is_packed):
    model = build_reference_and_packed(Dino, torch.float32, cpu_capability)[1]
    assert isinstance(model.trunk.blocks[0].attn.proj, packed_linear.PackedLinear) == is_packed


def test_pack_linears_without_onednn_operators_leaves_layers_unchanged(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    uncached_probe = packed_linear.is_packing_supported.__wrapped__
    monkeypatch.setattr(packed_linear, "is_packing_supported", uncached_probe)
    reference, packed = build_reference_and_packed(DenseSiglip, torch.float32)
    pixels = torch.rand(1, 3, 48, 80)
    assert torch.equal(packed(pixels, 3, 5), reference(pixels, 3, 5))


@torch.no_grad()
def test_compile_layers_compiles_all_blocks_once_per_static_shape():
    graphs = []

    def record_graph(graph, inputs):
        assert all(isinstance(x, torch.Tensor) for x in inputs)  # no symbolic sizes
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    reference = Dino(64, 3, 4).requires_grad_(False)
    for parameter in (reference.trunk.position_table, reference.trunk.prefix):
        parameter.normal_()
    compiled = copy.deepcopy(reference)
    compile_layers(compiled)
    for grid_shape in (3, 5), (4, 7), (3, 5):
        inputs = torch.rand(1, 3, 16 * grid_shape[0], 16 * grid_shape[1]), *grid_shape
        with torch.compiler.set_stance(force_backend=record_graph):
            torch.testing.assert_close(compiled(*inputs), reference(*inputs))
    assert len(graphs) == 2


def test_compile_layers_preserves_training_gradients():
    batch, step = BATCHES["uneven"][:2], build_train_step()
    expected = compute_losses_and_gradients(step, batch)
    compile_layers(step.model)
    with torch.compiler.set_stance(force_backend="eager"):
        torch.testing.assert_close(compute_losses_and_gradients(step, batch), expected)


@pytest.mark.skipif(not has_int8(), reason="no int8 kernels on this CPU")
def test_lite_without_bf16_defaults_to_int8_and_agrees_with_fp32(monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: False)
    default, fp32 = (
        Segmenter.from_pretrained("lite", device="cpu", size=256, precision=name)
        for name in ("auto", "fp32")
    )
    assert default.predictor.precision_name == "int8"
    int8_labels, fp32_labels = (
        segmenter(data.coffee(), "coco_panoptic", exhaustive=True).labels
        for segmenter in (default, fp32)
    )
    assert 0.95 < (int8_labels == fp32_labels).mean() < 1
    assert precision.resolve_precision_name("auto", CPU) == "fp32"  # for other backbones
