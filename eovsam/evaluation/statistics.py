"""The array arithmetic that the semantic, panoptic and instance metrics have in common."""

import numpy as np
from numpy.typing import NDArray

# (overall values, per-class values), by metric name and in percent. Undefined values are None in
# the first dict and NaN in the second.
type Metrics = tuple[dict[str, float | None], dict[str, NDArray[np.float64]]]


def compute_percentages(numerator: NDArray, denominator: NDArray) -> NDArray[np.float64]:
    """Compute elementwise ratios in percent.

    Args:
        numerator: [N].
        denominator: [N], non-negative.

    Returns:
        [N], with NaN where `denominator` is 0.
    """
    percentages = np.full(len(numerator), np.nan)
    return np.divide(100 * numerator, denominator, out=percentages, where=denominator > 0)


def compute_mean(values: NDArray[np.float64]) -> float | None:
    """Compute the mean of an array that may be empty.

    Args:
        values: [N].

    Returns:
        The mean, or None if N is 0.
    """
    return float(values.mean()) if len(values) else None


def compute_joint_histogram(
    row_map: NDArray, column_map: NDArray, row_count: int, column_count: int
) -> NDArray[np.int64]:
    """Count the pixels with each pair of values. It counts runs, which is faster than pixels.

    Args:
        row_map: [H, W] integers in [0, row_count).
        column_map: [H, W] integers in [0, column_count).
        row_count: The number of possible values in `row_map`.
        column_count: The number of possible values in `column_map`.

    Returns:
        [row_count, column_count] pixel counts.
    """
    bins = (row_map.astype(np.int32, copy=False) * column_count + column_map).ravel()
    run_starts = np.concatenate(([0], np.flatnonzero(bins[1:] != bins[:-1]) + 1))
    run_lengths = np.diff(run_starts, append=len(bins))
    counts = np.bincount(bins[run_starts], run_lengths, row_count * column_count)
    return counts.astype(np.int64).reshape(row_count, column_count)
