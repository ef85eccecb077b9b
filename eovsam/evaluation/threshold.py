"""Selection of the score threshold that maximizes F1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

STEP_COUNT = 100  # thresholds are multiples of 1 / STEP_COUNT
CURVE_STRIDE = 10  # steps between the reported thresholds


def suggest_threshold(
    scores: NDArray, true_positives: NDArray, false_positives: NDArray, positive_count: int
) -> dict[str, Any] | None:
    """Find the minimum score that maximizes F1.

    Thresholds below the lowest score are not candidates, since the predictions that they would add
    are unknown. Of a run of equally good thresholds, the middle one is chosen.

    Args:
        scores: [predictions] in [0, 1].
        true_positives: [predictions], the objects or pixels that each gets right.
        false_positives: [predictions], those that each gets wrong.
        positive_count: The number of objects or pixels in the ground truth.

    Returns:
        "suggested"; "is_lowest", whether it keeps every prediction; and "curve", rows of
        "threshold", "precision", "recall" and "F1" in percent. None without a true positive.
    """
    if not true_positives.any():
        return None
    thresholds = np.arange(STEP_COUNT + 1) / STEP_COUNT
    steps = np.digitize(scores, thresholds.astype(scores.dtype)) - 1
    correct, wrong = (
        np.bincount(steps, counts)[::-1].cumsum()[::-1]  # the totals at or above each threshold
        for counts in (true_positives, false_positives)
    )
    f1 = 200 * correct / (correct + wrong + positive_count)
    lowest_step = int(steps.min())
    first_step = lowest_step + int(f1[lowest_step:].argmax())
    run_length = int(np.cumprod(f1[first_step:] == f1[first_step]).sum())
    best_step = first_step + (run_length - 1) // 2
    curve_steps = {best_step, lowest_step, *range(0, len(f1), CURVE_STRIDE)}
    curve = [
        {
            "threshold": float(thresholds[step]),
            "precision": float(100 * correct[step] / max(correct[step] + wrong[step], 1)),
            "recall": float(100 * correct[step] / positive_count),
            "F1": float(f1[step]),
        }
        for step in sorted(curve_steps)
        if step >= lowest_step
    ]
    suggested = float(thresholds[best_step])
    return {"suggested": suggested, "is_lowest": best_step == lowest_step, "curve": curve}
