"""Fused GPU kernels for inference. Import this module only after `can_use_triton` returns True.

Image sizes and class counts are run-time arguments, so a new input shape needs no compilation.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

NORM_BLOCK_ELEMENT_COUNT = 2048
PIXEL_BLOCK_SIZE = 64
QUERY_BLOCK_SIZE = 32
CLASS_BLOCK_SIZES = (32, 128)  # for a class count up to the first size, and for any other
AREA_REPLICA_COUNT = 64  # copies of the area counters, which reduce contention between atomics


@triton.jit
def _write_one(output: tl.tensor) -> None:
    tl.store(output, 1.0)


def launch_probe_kernel(device: torch.device) -> None:
    """Compile and launch a trivial kernel on `device`, raising whatever error prevents that."""
    output = torch.empty(1, device=device)
    with torch.cuda.device_of(output):
        _write_one[(1,)](output)


@triton.jit(do_not_specialize=["row_count"])
def _add_and_normalize_rows(
    residual: tl.tensor,
    branch: tl.tensor,
    branch_scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sum_output: tl.tensor,
    normed_output: tl.tensor,
    row_count: int,
    eps: float,
    width: tl.constexpr,
    block_rows: tl.constexpr,
    block_width: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    columns = tl.arange(0, block_width)[None, :]
    is_column = columns < width
    is_valid = is_column & (rows < row_count)
    offsets = rows * width + columns
    x = tl.load(residual + offsets, is_valid, 0.0)
    if branch is not None:
        update = tl.load(branch + offsets, is_valid, 0.0).to(tl.float32)
        if branch_scale is not None:
            update *= tl.load(branch_scale + columns, is_column, 0.0)
        x += update
        tl.store(sum_output + offsets, x, is_valid)
    centered = tl.where(is_column, x - tl.sum(x, 1)[:, None] / width, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / width + eps)
    normed = normed * tl.load(weight + columns, is_column) + tl.load(bias + columns, is_column)
    tl.store(normed_output + offsets, normed, is_valid)


def add_and_normalize(
    residual: Tensor,
    branch: Tensor | None,
    branch_scale: Tensor | None,
    norm: nn.LayerNorm,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Compute a residual sum, its layer norm and a cast in one pass over memory, in fp32.

    Args:
        residual: [..., width], fp32.
        branch: Added to `residual`, with the same shape. None adds nothing.
        branch_scale: [width], a factor on `branch`, or None.
        norm: The normalization over the last axis.
        dtype: The dtype of the normalized output.

    Returns:
        The fp32 sum, and its normalization in `dtype`.
    """
    residual, width = residual.contiguous(), residual.shape[-1]
    total = residual if branch is None else torch.empty_like(residual)
    normed = torch.empty_like(residual, dtype=dtype)
    row_count, block_width = residual.numel() // width, triton.next_power_of_2(width)
    block_rows = max(NORM_BLOCK_ELEMENT_COUNT // block_width, 1)
    with torch.cuda.device_of(residual):
        _add_and_normalize_rows[(triton.cdiv(row_count, block_rows),)](
            residual,
            None if branch is None else branch.contiguous(),
            branch_scale,
            norm.weight,
            norm.bias,
            total,
            normed,
            row_count,
            norm.eps,
            width,
            block_rows,
            block_width,
        )
    return total, normed


@triton.jit
def _compute_taps(indices: tl.tensor, scale: float, input_size: int) -> tuple:
    positions = tl.minimum(tl.maximum((indices + 0.5) * scale - 0.5, 0.0), input_size - 1.0)
    lower = positions.to(tl.int32)
    return lower, tl.minimum(lower + 1, input_size - 1), positions - lower


@triton.jit
def _interpolate_row(
    row: tl.tensor, left: tl.tensor, right: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    left_values = tl.load(row + left[:, None]).to(tl.float32)
    right_values = tl.load(row + right[:, None]).to(tl.float32)
    return left_values + weights[:, None] * (right_values - left_values)


@triton.jit(do_not_specialize=["width", "source_height", "source_width", "class_count"])
def _assign_pixel_block(
    logits: tl.tensor,
    class_weights: tl.tensor,
    scores: tl.tensor,
    classes_output: tl.tensor,
    assignments_output: tl.tensor,
    areas_output: tl.tensor,
    width: int,
    source_height: int,
    source_width: int,
    row_scale: float,
    column_scale: float,
    query_count: int,
    class_count: int,
    block_pixels: tl.constexpr,
    block_queries: tl.constexpr,
    block_classes: tl.constexpr,
    replica_count: tl.constexpr,
    dot_precision: tl.constexpr,
) -> None:
    blocks_per_row = tl.cdiv(width, block_pixels)
    y = tl.program_id(0) // blocks_per_row
    x = tl.program_id(0) % blocks_per_row * block_pixels + tl.arange(0, block_pixels)
    is_pixel = x < width
    top, bottom, row_weight = _compute_taps(y, row_scale, source_height)
    left, right, column_weights = _compute_taps(x, column_scale, source_width)
    left, right = left * query_count, right * query_count
    top_row = logits + top * source_width * query_count
    bottom_row = logits + bottom * source_width * query_count
    areas = areas_output + tl.program_id(0) % replica_count * query_count
    padded_class_count = tl.cdiv(class_count, block_classes) * block_classes

    best_class_scores = tl.full((block_pixels,), -float("inf"), tl.float32)
    best_classes = tl.zeros((block_pixels,), tl.int32)
    # The running maxima of the queries are kept per column, and reduced once after the loops.
    best_query_scores = tl.full((block_pixels, block_queries), -1.0, tl.float32)
    best_assignments = tl.zeros((block_pixels, block_queries), tl.int32)
    for first_class in range(0, class_count, block_classes):
        classes = first_class + tl.arange(0, block_classes)[None, :]
        class_scores = tl.zeros((block_pixels, block_classes), tl.float32)
        for first_query in range(0, query_count, block_queries):
            queries = first_query + tl.arange(0, block_queries)
            above = _interpolate_row(top_row + queries[None, :], left, right, column_weights)
            below = _interpolate_row(bottom_row + queries[None, :], left, right, column_weights)
            masks = tl.sigmoid(above + row_weight * (below - above))
            weights = tl.load(class_weights + queries[:, None] * padded_class_count + classes)
            class_scores = tl.dot(masks, weights, class_scores, input_precision=dot_precision)
            if first_class == 0:
                is_inside = ((masks >= 0.5) & is_pixel[:, None]).to(tl.int32)
                counts = tl.sum(is_inside, 0)
                tl.atomic_add(areas + queries, counts, counts > 0, sem="relaxed")
                query_scores = masks * tl.load(scores + queries)[None, :]
                is_better = query_scores > best_query_scores
                assignments = 2 * queries[None, :] + is_inside
                best_assignments = tl.where(is_better, assignments, best_assignments)
                best_query_scores = tl.maximum(best_query_scores, query_scores)
        class_scores = tl.where(classes < class_count, class_scores, -float("inf"))
        maxima, indices = tl.max(class_scores, 1, return_indices=True)
        best_classes = tl.where(maxima > best_class_scores, first_class + indices, best_classes)
        best_class_scores = tl.maximum(best_class_scores, maxima)

    is_worse = best_query_scores < tl.max(best_query_scores, 1)[:, None]
    winners = tl.min(tl.where(is_worse, 2 * query_count, best_assignments), 1)
    offsets = y.to(tl.int64) * width + x
    tl.store(classes_output + offsets, best_classes, is_pixel)
    tl.store(assignments_output + offsets, winners, is_pixel)


class PixelAssignments(NamedTuple):
    """The class and the query that win each pixel. Ties resolve to the lowest index.

    Attributes:
        classes: [H, W] int32, the argmax over the classes of `masks @ class_weights`.
        assignments: [H, W] int32: 2 x the argmax over the queries of `masks * scores`, plus 1 where
            that query's mask probability is at least 0.5.
        mask_areas: [N] int64, the number of pixels where each probability is at least 0.5.
    """

    classes: Tensor
    assignments: Tensor
    mask_areas: Tensor


def assign_pixels(
    mask_logits: Tensor,
    class_weights: Tensor,
    scores: Tensor,
    output_shape: tuple[int, int],
    coverage: tuple[float, float],
) -> PixelAssignments:
    """Resize masks bilinearly and reduce them per pixel, without storing the resized masks.

    The matmul uses TF32 if PyTorch's matmuls do.

    Args:
        mask_logits: [N, h, w], with N at least 1.
        class_weights: [N, classes], fp32.
        scores: [N], fp32 and non-negative.
        output_shape: (H, W).
        coverage: The fractions of h and of w that are resized to `output_shape`.

    Returns:
        The reductions of the resized mask probabilities.
    """
    (query_count, source_height, source_width), (height, width) = mask_logits.shape, output_shape
    class_count, padding = class_weights.shape[1], -query_count % QUERY_BLOCK_SIZE
    block_classes = CLASS_BLOCK_SIZES[class_count > CLASS_BLOCK_SIZES[0]]
    logits = mask_logits.new_zeros(source_height, source_width, query_count + padding)
    logits[..., :query_count] = mask_logits.permute(1, 2, 0)
    classes, assignments = (scores.new_empty(output_shape, dtype=torch.int32) for _ in range(2))
    areas = classes.new_zeros(AREA_REPLICA_COUNT, query_count + padding)
    with torch.cuda.device_of(logits):
        _assign_pixel_block[(height * triton.cdiv(width, PIXEL_BLOCK_SIZE),)](
            logits,
            nn.functional.pad(
                class_weights, (0, -class_count % block_classes, 0, padding)
            ).contiguous(),
            nn.functional.pad(scores, (0, padding)).contiguous(),
            classes,
            assignments,
            areas,
            width,
            source_height,
            source_width,
            source_height * coverage[0] / height,
            source_width * coverage[1] / width,
            query_count + padding,
            class_count,
            PIXEL_BLOCK_SIZE,
            QUERY_BLOCK_SIZE,
            block_classes,
            AREA_REPLICA_COUNT,
            "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
            num_warps=4,
            num_stages=1,
        )
    return PixelAssignments(classes, assignments, areas.sum(0)[:query_count])
