"""Tests of `CudaGraphRunner`, with CUDA graphs emulated on the CPU."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from skimage import data
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eovsam import Segmenter
from eovsam.runtime import cuda_graphs
from eovsam.runtime.cuda_graphs import CAPTURE_CALL_COUNT, CudaGraphRunner
from tests.inference.helpers import assert_results_close, disable_row_pruning

GPU = torch.device("cuda")


class FakeCudaGraph(TorchDispatchMode):
    """Records the dispatched operators, and replays them on the same buffers."""

    replay_count = 0

    def capture_begin(self, pool, capture_error_mode):
        self.operations = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # On a GPU these transfer data to or from the host, which capture does not allow.
        assert not any(name in str(operator) for name in ("lift_fresh", "nonzero")), operator
        outputs = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.operations.append((operator, args, kwargs or {}, outputs))
        return outputs

    def replay(self):
        FakeCudaGraph.replay_count += 1
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.operations:
                values = tree_leaves(operator(*args, **kwargs))
                for buffer, value in zip(tree_leaves(outputs), values, strict=True):
                    if isinstance(buffer, torch.Tensor):
                        buffer.copy_(value)


@pytest.fixture(autouse=True)
def fake_cuda(monkeypatch):
    replacements = {
        "CUDAGraph": FakeCudaGraph,
        "device": nullcontext,
        "stream": nullcontext,
        "empty_cache": Mock(),
        "current_stream": Mock(),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=80e9),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(cuda_graphs, "_get_capture_stream", Mock())
    monkeypatch.setattr(FakeCudaGraph, "replay_count", 0)


def test_runner_with_varying_shapes_and_constants_returns_independent_results():
    runner = CudaGraphRunner(lambda pair, scale: {"sum": (pair[0] + pair[1]) * scale}, GPU)
    calls = [
        ((torch.rand(length), torch.rand(length)), scale)
        for _ in range(5)
        for length in (2, 3)
        for scale in (1, 7)
    ]
    results = [runner(pair, scale=scale) for pair, scale in calls]
    for (pair, scale), result in zip(calls, results, strict=True):
        assert torch.equal(result["sum"], (pair[0] + pair[1]) * scale)
    assert FakeCudaGraph.replay_count == 4 * (5 - CAPTURE_CALL_COUNT + 1)


def test_runner_evicts_oldest_graph_and_does_not_capture_large_calls(monkeypatch):
    monkeypatch.setattr(CudaGraphRunner, "_get_memory_budget_bytes", lambda self: 4000)
    runner = CudaGraphRunner(lambda x: 2 * x, GPU)
    for length in (100, 101, 102, 103, 104, 1000):  # input plus output take 8 bytes per element
        for _ in range(CAPTURE_CALL_COUNT):
            runner(torch.ones(length))
    assert [len(graph.inputs[0]) for graph in runner._graphs.values()] == [101, 102, 103, 104]


def test_runner_out_of_memory_during_capture_falls_back_to_eager(monkeypatch, caplog):
    capture_begin = Mock(side_effect=torch.OutOfMemoryError("out of memory"))
    monkeypatch.setattr(FakeCudaGraph, "capture_begin", capture_begin)
    runner = CudaGraphRunner(lambda x: 2 * x, GPU)
    assert [runner(torch.tensor(value)).item() for value in range(8)] == list(range(0, 16, 2))
    assert capture_begin.call_count == caplog.text.count("without new CUDA graphs") == 1


@pytest.mark.parametrize("exhaustive", [False, True])
def test_lite_graphs_replay_correctly_for_new_image_and_classes(monkeypatch, exhaustive):
    disable_row_pruning(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "CAPTURE_CALL_COUNT", 1)
    lite = Segmenter.from_pretrained("lite", device="cpu", size=128, precision="fp32")
    capture_image, replay_image = data.chelsea()[:300, :450], data.coffee()
    expected = lite(replay_image, "spoon, cup", exhaustive=exhaustive)
    assert expected.segments
    lite(capture_image, "cat, dog", exhaustive=exhaustive)  # fills the caches, as warm-up calls do
    for graph_runner in lite.predictor.runner.graph_runners.values():
        graph_runner.device = GPU
    lite(capture_image, "cat, dog", exhaustive=exhaustive)
    assert_results_close(lite(replay_image, "spoon, cup", exhaustive=exhaustive), expected)
    assert FakeCudaGraph.replay_count >= 6
