"""Tests of the network's forward pass, including what CUDA graph capture requires of it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from eovsam.modeling import EOVSAM, layers
from tests import tiny_model
from tests.modeling.graph_helpers import ARCHITECTURES, HostUploadRecorder, build_model_and_inputs


@pytest.mark.parametrize("cdt", [False, True])
def test_forward_output_is_independent_of_batch_and_auxiliary_outputs(cdt):
    arch = tiny_model.ARCHITECTURE.model_copy(update={"cdt": cdt})
    model, vocabulary = EOVSAM(arch, tiny_model.MeanColorBackbone()), tiny_model.build_vocabulary()
    model.eval()
    examples, predictions = [tiny_model.build_example(seed, 3) for seed in range(3)], []
    pixels = torch.stack([example["image"] for example in examples]) / 255
    model.criterion.register_forward_pre_hook(lambda _, inputs: predictions.append(inputs[0]))
    losses = model(pixels, vocabulary, [example["targets"] for example in examples])
    names = "cls", "mask", "dice", "bbox", "giou", "attn_cls"
    assert losses.keys() == {f"loss_{name}{layer}" for name in names for layer in ("_0", "")}
    single_prediction = model(pixels[1:2], vocabulary)
    for batched, single in zip(predictions[0][:4], single_prediction[:4], strict=True):
        torch.testing.assert_close(batched[1:2, -1:], single, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_forward_has_no_host_transfers(name, monkeypatch):
    monkeypatch.setattr(layers, "_get_cached_grid_positions", layers._compute_grid_positions)
    with FakeTensorMode():  # reading a fake tensor's value raises
        model, pixels, text = build_model_and_inputs(name, "cpu")
        with HostUploadRecorder() as uploads:
            prediction = model(pixels, text)
    assert uploads.operators == []
    assert prediction.mask_logits.shape == (2, 1, model.arch.queries, 8, 16)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_forward_compiles_without_graph_breaks(name):
    model, pixels, text = build_model_and_inputs(name, "cpu")
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compile(model, fullgraph=True, backend=record_graph)(pixels, text)
    assert len(graphs) == 1
