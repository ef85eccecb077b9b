"""Inference-only linear layers and matmuls with prepacked weights or a fused GELU."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.runtime.onednn_cache import configure_primitive_cache
from eovsam.utils.state_dict import skip_parameter_init

# oneDNN compiles a kernel for each shape. Below this total, compiling costs more than it saves.
MIN_ONEDNN_MULTIPLY_ADDS = 2**27


class PackedLinear(nn.Module):
    """CPU linear layer whose weight is reordered once into oneDNN's layout, as Inductor does.

    Args:
        linear: The layer to pack, in fp32 or bf16.

    Attributes:
        fused_gelu: The `approximate` mode ("none" or "tanh") of a GELU that the kernel applies to
            the output, or "" for no activation.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, 1024)
        self.bias, self.dtype = linear.bias, linear.weight.dtype
        self.fused_gelu = ""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: [..., in_features].

        Returns:
            [..., out_features], in the weight's dtype.
        """
        post_op = "gelu" if self.fused_gelu else "none"
        return torch.ops.mkldnn._linear_pointwise(
            x.to(self.dtype), self.packed_weight, self.bias, post_op, [], self.fused_gelu
        )


class GeluLinear(nn.Module):
    """Linear layer and GELU as one cuBLAS call.

    cuBLAS uses the tanh approximation, which is within 0.0005 of the exact GELU.

    Args:
        linear: The layer whose weight and bias are reused.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer and the GELU.

        Args:
            x: [..., in_features].

        Returns:
            [..., out_features], in the weight's dtype.
        """
        tokens = x.to(self.weight.dtype).flatten(0, -2)
        y = torch._addmm_activation(self.bias, tokens, self.weight.T, use_gelu=True)
        return y.unflatten(0, x.shape[:-1])


@cache
def is_packing_supported(dtype: torch.dtype, gelu: str = "") -> bool:
    """Probe `PackedLinear`, whose operators are private to PyTorch and depend on the CPU.

    Args:
        dtype: The weight dtype.
        gelu: The value of `PackedLinear.fused_gelu` to probe.

    Returns:
        Whether `PackedLinear` runs and matches the unpacked layers.
    """
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    configure_primitive_cache()
    values = torch.linspace(-1, 1, 256, dtype=dtype, device="cpu").view(16, 16)
    with skip_parameter_init():
        linear = nn.Linear(16, 16, bias=False)
    linear.weight = nn.Parameter(values, requires_grad=False)
    expected = F.gelu(linear(values), approximate=gelu) if gelu else linear(values)
    try:
        packed = PackedLinear(linear)
        packed.fused_gelu = gelu
        return torch.allclose(packed(values), expected, rtol=0.02, atol=0.02)
    except AttributeError, RuntimeError:
        return False


def is_packing_faster(weight: Tensor) -> bool:
    """Decide whether a linear layer should become a `PackedLinear`.

    Args:
        weight: The layer's weight, on its final device and in its final dtype.

    Returns:
        Whether packing is supported for `weight` and speeds it up.
    """
    # With AVX2 alone, PyTorch's default matmul is 10 to 40% faster at the backbones' shapes.
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return weight.is_cpu and not is_avx2 and is_packing_supported(weight.dtype)


def matmul_transposed(left: Tensor, right: Tensor, expected_call_count: int = 1) -> Tensor:
    """Compute `left @ right.T`, through oneDNN for large fp32 inputs on a CPU.

    On AMD CPUs oneDNN can be much faster than PyTorch's default, with AVX-512 or when `right` has
    few rows. That path does not support autograd.

    Args:
        left: [..., C].
        right: [M, C].
        expected_call_count: Approximate number of calls with these shapes, over which oneDNN's
            compilation time is amortized.

    Returns:
        [..., M].
    """
    if torch.compiler.is_exporting():
        return left @ right.T
    is_large = expected_call_count * left.numel() * len(right) >= MIN_ONEDNN_MULTIPLY_ADDS
    if (
        is_large
        and left.is_cpu
        and left.dtype == torch.float32
        and is_packing_supported(left.dtype)
    ):
        return torch.ops.mkldnn._linear_pointwise(left, right.contiguous(), None, "none", [], "")
    return left @ right.T
