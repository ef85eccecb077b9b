"""Compares the callers of the Triton kernels with their PyTorch paths, on Triton's interpreter.

test_triton_kernels.py runs this module, because TRITON_INTERPRET must be set before Triton loads.
"""

from unittest.mock import patch

import pytest
import torch

from eovsam.inference.postprocessing import semantic
from eovsam.inference.resizing import ImageGeometry
from eovsam.modeling.backbones import blocks
from eovsam.runtime import triton_kernels
from tests.inference.helpers import (
    assert_results_close,
    build_categories,
    build_random_queries,
    disable_row_pruning,
)


@torch.no_grad()
def check_transformer_stack(layer_scale):
    stack = blocks.TransformerStack(
        *(blocks.TransformerBlock(24, 2, layer_scale=layer_scale) for _ in range(2))
    )
    for parameter in stack.parameters():
        parameter.normal_(std=0.5)
    tokens = torch.randn(35, 2, 24).transpose(0, 1)  # not contiguous, and more than one row block
    expected = stack(tokens)
    with (
        patch.object(blocks, "can_use_triton", return_value=True),
        patch.object(
            triton_kernels, "add_and_normalize", wraps=triton_kernels.add_and_normalize
        ) as kernel,
    ):
        torch.testing.assert_close(stack(tokens), expected, rtol=1e-4, atol=1e-4)
    assert kernel.call_count == 4


def check_label_maps(class_count, query_count):
    queries = build_random_queries(0, class_count, query_count)
    arguments = queries, build_categories(class_count), ImageGeometry(9, 70, (0.9, 0.95))
    expected = semantic.decode_maps(*arguments)
    assert expected.segments
    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_row_pruning(monkeypatch)
        monkeypatch.setattr(semantic, "can_use_triton", lambda _: True)
        monkeypatch.delattr(semantic, "iterate_mask_bands")
        assert_results_close(semantic.decode_maps(*arguments), expected)
        assert (semantic.decode_maps(*arguments, panoptic=False).labels == expected.labels).all()
        assert semantic.decode_maps(*arguments, semantic=False).segments == expected.segments


if __name__ == "__main__":
    torch.manual_seed(0)
    triton_kernels.launch_probe_kernel(torch.device("cpu"))
    check_transformer_stack(layer_scale=False)
    check_transformer_stack(layer_scale=True)
    check_label_maps(class_count=3, query_count=12)
    check_label_maps(class_count=150, query_count=40)  # two blocks of each
