"""An inference-only int8 linear layer for x86 CPUs, built on PyTorch's private oneDNN operators.

A ViT has a few outlier channels that would use up the int8 range. Inputs and weights are therefore
both multiplied by a block-diagonal Hadamard rotation, which spreads each outlier over a group of
channels and leaves the product unchanged (Ashkboos et al., QuaRot, 2024).
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from eovsam.runtime.onednn_cache import configure_primitive_cache

# The irregular signs also spread the positive mean of a GELU's output over the group.
HADAMARD_COLUMN_SIGNS = "-+---+-+-+-----++-++--++++-+++-+"
ROTATION_GROUP_SIZE = len(HADAMARD_COLUMN_SIGNS)  # channels that are rotated together
INPUT_ZERO_POINT = 128  # inputs are quantized to uint8


@cache
def _get_packed_rotation() -> Tensor:
    """Return the orthonormal Hadamard matrix in oneDNN's weight layout."""
    configure_primitive_cache()  # every int8 code path reaches oneDNN through here first
    signs = [
        [
            (-1.0) ** ((row & column).bit_count() + (sign == "-"))
            for column, sign in enumerate(HADAMARD_COLUMN_SIGNS)
        ]
        for row in range(ROTATION_GROUP_SIZE)
    ]
    matrix = torch.tensor(signs, device="cpu") / ROTATION_GROUP_SIZE**0.5
    return torch.ops.mkldnn._reorder_linear_weight(matrix, 2**14)


def _rotate_channels(rows: Tensor) -> Tensor:
    groups, rotation = rows.float().reshape(-1, ROTATION_GROUP_SIZE), _get_packed_rotation()
    rotated = torch.ops.mkldnn._linear_pointwise(groups, rotation, None, "none", [], "")
    return rotated.view(rows.shape)


def _compute_quantization_scales(rows: Tensor) -> Tensor:
    """Return the scales [rows, 1] that map each row's largest magnitude to 127."""
    return torch.maximum(rows.amax(1), -rows.amin(1)).clamp_(min=1e-12)[:, None] / 127


def _matmul_int8(inputs: Tensor, weight: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Multiply uint8 `inputs` [tokens, in] by a packed int8 `weight`; return fp32 [tokens, out]."""
    zero_points = torch.zeros(len(scales), dtype=torch.long, device="cpu")
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, weight, scales, zero_points, offsets, 1.0, 0, torch.float32, "none", [], ""
    )


@cache
def _is_matmul_exact(weight_pair: tuple[int, int]) -> bool:
    """Return whether the int8 kernel is available and exact when adjacent weights have this value.

    Without VNNI, each two adjacent products are summed in saturating 16-bit arithmetic, so the sum
    of two adjacent weights must not exceed 128.
    """
    if not torch.cpu.get_capabilities().get("avx2"):
        return False
    inputs = torch.full((16, 64), 255, dtype=torch.uint8, device="cpu")
    weight = torch.tensor(weight_pair, dtype=torch.int8, device="cpu").repeat(16, 32)
    ones = torch.ones(16, device="cpu")
    try:
        _get_packed_rotation()
        packed_weight = torch.ops.onednn.qlinear_prepack(weight, None)
        actual = _matmul_int8(inputs, packed_weight, ones, 0 * ones)
    except AttributeError, RuntimeError:
        return False
    return bool((actual == 32 * 255 * sum(weight_pair)).all())


def has_int8() -> bool:
    """Probe the int8 kernel.

    Returns:
        Whether `Int8Linear` works with this CPU and this PyTorch build.
    """
    return _is_matmul_exact((127, 1))


def has_vnni() -> bool:
    """Probe the int8 kernel for 32-bit accumulation, which VNNI provides.

    Returns:
        Whether weights can use the full int8 range without saturating.
    """
    return _is_matmul_exact((127, 127))


class Int8Weights(NamedTuple):
    """A rotated and quantized weight matrix.

    Attributes:
        quantized: [out_features, in_features], int8.
        scales: [out_features], fp32.
        offsets: [out_features], the additive term that cancels `INPUT_ZERO_POINT`.
    """

    quantized: Tensor
    scales: Tensor
    offsets: Tensor

    @staticmethod
    def from_float(weight: Tensor) -> Int8Weights:
        """Rotate and quantize a weight matrix.

        Args:
            weight: [out_features, in_features], with `in_features` a multiple of
                `ROTATION_GROUP_SIZE`.

        Returns:
            The quantized weights. Without VNNI, the scales also bound the sums of adjacent pairs.
        """
        rotated = _rotate_channels(weight)
        row_scales = _compute_quantization_scales(rotated)
        if not has_vnni():
            pair_sums = rotated[:, ::2] + rotated[:, 1::2]
            row_scales = row_scales.maximum(_compute_quantization_scales(pair_sums))
        quantized, scales = rotated.div_(row_scales).round_(), row_scales[:, 0]
        offsets = -INPUT_ZERO_POINT * quantized.sum(1) * scales
        return Int8Weights(quantized.to(torch.int16).to(torch.int8), scales, offsets)


class Int8Linear(nn.Module):
    """Int8 linear layer with per-output-channel weight scales and per-token input scales.

    Args:
        weights: The quantized weight matrix.
        bias: [out_features].
        dtype: The output dtype.
    """

    def __init__(self, weights: Int8Weights, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        quantized, self.scales, self.offsets = weights
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized, [1024, quantized.shape[1]])
        self.bias, self.dtype = bias.data.float(), dtype

    def forward(self, x: Tensor) -> Tensor:
        """Quantize the input dynamically and apply the layer.

        Args:
            x: [..., in_features].

        Returns:
            [..., out_features], in `dtype`.
        """
        tokens = _rotate_channels(x.flatten(0, -2))
        input_scales = _compute_quantization_scales(tokens)
        quantized = tokens.mul_(1 / input_scales).add_(INPUT_ZERO_POINT + 0.5)
        quantized = quantized.to(torch.int16).to(torch.uint8)  # a direct cast is not vectorized
        y = _matmul_int8(quantized, self.packed_weight, self.scales, self.offsets)
        return y.mul_(input_scales).add_(self.bias).to(self.dtype).unflatten(0, x.shape[:-1])
