"""CUDA graph capture and replay, for functions whose time is dominated by kernel launches."""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from eovsam.runtime.experimental import is_experimental_cuda_enabled

logger = logging.getLogger(__name__)

# A graph is captured on this call with the same argument shapes. Capturing costs as much as a few
# calls, which is not recovered for a rare shape.
CAPTURE_CALL_COUNT = 3
MAX_GPU_MEMORY_FRACTION = 0.02  # for the static inputs and outputs of one runner's graphs
EXPERIMENTAL_GPU_MEMORY_FRACTION = 0.1  # admits lite's batches of 16
MAX_GRAPH_COUNT = 256
BRANCH_STREAM_COUNT = 8
MAX_TRACKED_SIGNATURE_COUNT = 4096
# Serializes kernel launches across threads: the TF32 setting is process-wide, and a graph has
# a single set of input buffers.
GPU_LOCK = threading.RLock()


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # static buffers that the graph reads
    outputs: Any  # pytree of the static buffers that the graph writes
    size_bytes: int  # of `inputs` and `outputs` together


def _filter_tensors(leaves: Sequence[object]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _count_tensor_bytes(tree: object) -> int:
    return sum(tensor.nbytes for tensor in _filter_tensors(tree_flatten(tree)[0]))


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream shared by all captures, since cuBLAS allocates a workspace per stream."""
    return torch.cuda.Stream(device)


@cache
def _get_branch_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(BRANCH_STREAM_COUNT)]


def map_in_graph_branches[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], device: torch.device
) -> list[Output]:
    """Apply a function to each item. In a `CudaGraphRunner`'s graph, the calls run concurrently.

    This speeds up functions whose kernels are too small to occupy the GPU.

    Args:
        function: Must not write to any tensor that another call uses.
        items: The arguments.
        device: Where `function` runs.

    Returns:
        The return values, in the order of `items`.
    """
    if (
        not is_experimental_cuda_enabled(device)
        or len(items) < 2
        or torch.compiler.is_compiling()
        or torch.cuda.current_stream(device) != _get_capture_stream(device)
    ):
        return [function(item) for item in items]
    capture_stream, outputs = _get_capture_stream(device), []
    streams = _get_branch_streams(device)[: len(items)]
    for stream in streams:
        stream.wait_stream(capture_stream)
    try:
        for stream, item in zip(cycle(streams), items):
            with torch.cuda.stream(stream):
                outputs.append(function(item))
    finally:
        for stream in streams:
            capture_stream.wait_stream(stream)
    return outputs


class CudaGraphRunner[**Arguments, Output]:
    """Callable that replays `function` as a CUDA graph once an argument signature has recurred.

    A forward pass is about a thousand short kernels, which take longer to launch than to run.
    A signature consists of the shapes and dtypes of the tensor arguments and the values of the
    others. Graphs are held in an LRU cache, and each call returns a copy of the graph's outputs.

    Args:
        function: Must not copy between host and device. Its arguments are tensors and hashable
            constants, nested in any pytree.
        device: Where `function` runs. Unless it is a CUDA device, `function` is called directly.
    """

    def __init__(self, function: Callable[Arguments, Output], device: torch.device) -> None:
        self.function, self.device = function, device
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: OrderedDict[Hashable, _CapturedGraph] = OrderedDict()  # most recent last
        self._previous_stream: Any = None
        self._has_capture_failed = False

    def _get_memory_budget_bytes(self) -> float:
        is_experimental = is_experimental_cuda_enabled(self.device)
        fraction = EXPERIMENTAL_GPU_MEMORY_FRACTION if is_experimental else MAX_GPU_MEMORY_FRACTION
        return fraction * torch.cuda.get_device_properties(self.device).total_memory

    def _capture_graph(self, args: tuple, kwargs: dict) -> _CapturedGraph:
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        # Graphs can use one memory pool, because outputs are cloned right after each replay.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        stream = _get_capture_stream(torch.cuda.current_stream().device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                # Warm-up call: CUDA libraries initialize state per stream and per thread.
                self.function(*args, **kwargs)
                torch.cuda.empty_cache()  # the allocator cannot release memory during capture
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    outputs = self.function(*args, **kwargs)
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        inputs = _filter_tensors(tree_flatten((args, kwargs))[0])
        return _CapturedGraph(graph, inputs, outputs, _count_tensor_bytes((inputs, outputs)))

    def _cache_graph(self, signature: Hashable, captured: _CapturedGraph) -> None:
        """Insert `captured`, then evict least recently used graphs until within both limits."""
        graphs, budget_bytes = self._graphs, self._get_memory_budget_bytes()
        graphs[signature] = captured
        while (
            len(graphs) > MAX_GRAPH_COUNT
            or sum(graph.size_bytes for graph in graphs.values()) > budget_bytes
        ):
            graphs.popitem(last=False)

    def _count_call(self, signature: Hashable, size_bytes: int) -> None:
        """Count a call toward capture, unless its tensors take a quarter of the memory budget.

        Few such graphs would fit, and a call that large saturates the GPU without one.
        """
        if len(self._call_counts) >= MAX_TRACKED_SIGNATURE_COUNT:
            self._call_counts.clear()
        if 4 * size_bytes < self._get_memory_budget_bytes():
            self._call_counts[signature] += 1

    def _get_or_capture_graph(
        self, signature: Hashable, args: tuple, kwargs: dict
    ) -> _CapturedGraph | None:
        """Return the graph for `signature`, or None if this call must run eagerly."""
        if signature in self._graphs:
            self._graphs.move_to_end(signature)
            return self._graphs[signature]
        if self._has_capture_failed or self._call_counts[signature] + 1 < CAPTURE_CALL_COUNT:
            return None
        del self._call_counts[signature]
        try:
            captured = self._capture_graph(args, kwargs)
        except RuntimeError as error:  # for example, out of memory for the graph's private pool
            logger.warning(
                "CUDA graph capture failed; continuing more slowly without new CUDA graphs. %s",
                error,
            )
            self._has_capture_failed = True
            return None
        self._cache_graph(signature, captured)
        return captured

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        """Return `function(*args, **kwargs)`. On a CUDA device, gradients are disabled."""
        if self.device.type != "cuda":
            return self.function(*args, **kwargs)
        leaves, tree_spec = tree_flatten((args, kwargs))
        signature = tree_spec, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        with GPU_LOCK, torch.cuda.device(self.device), torch.inference_mode(False), torch.no_grad():
            captured = self._get_or_capture_graph(signature, args, kwargs)
            if captured is None:
                outputs = self.function(*args, **kwargs)
                self._count_call(signature, _count_tensor_bytes((leaves, outputs)))
                return outputs
            stream = torch.cuda.current_stream()
            if self._previous_stream not in (None, stream):  # another thread's custom stream
                stream.wait_stream(self._previous_stream)
            self._previous_stream = stream
            torch._foreach_copy_(captured.inputs, _filter_tensors(leaves))
            captured.graph.replay()
            return tree_map_only(Tensor, torch.clone, captured.outputs)

    def __reduce__(self) -> tuple:
        """Pickle and copy without the captured graphs; the copy captures them again."""
        return CudaGraphRunner, (self.function, self.device)
