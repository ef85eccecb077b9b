"""COCO run-length encoding (RLE) without allocating a full-size mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

Rle = dict[str, Any]  # {"size": [height, width], "counts": compressed run lengths}


def encode_rle_from_transitions(transitions: NDArray[np.int64], height: int, width: int) -> Rle:
    """Encode a binary mask that is given by the positions where its value changes.

    Args:
        transitions: Increasing column-major indices of the pixels that differ from the preceding
            pixel. The value before the first pixel is 0.
        height: Image height in pixels.
        width: Image width in pixels.

    Returns:
        Compressed RLE, with `counts` as a string.
    """
    size, run_lengths = [height, width], np.diff(transitions, prepend=0, append=height * width)
    counts = coco_mask.frPyObjects({"size": size, "counts": run_lengths.tolist()}, *size)["counts"]
    return {"size": size, "counts": counts.decode()}


def encode_rle_from_crop(
    crop: NDArray[np.bool_], left: int, top: int, height: int, width: int
) -> Rle:
    """Encode a binary mask that is 0 outside a crop.

    Args:
        crop: [crop height, crop width] bool.
        left: Image column of `crop[0, 0]`.
        top: Image row of `crop[0, 0]`.
        height: Image height in pixels.
        width: Image width in pixels.

    Returns:
        Compressed RLE of the [height, width] mask, with `counts` as a string.
    """
    x, y = np.nonzero(np.diff(crop.T, prepend=False, append=False))
    indices, counts = np.unique((x + left) * height + y + top, return_counts=True)
    # A run that continues in the next column ends and restarts at the same index: drop both.
    transitions = indices[(counts == 1) & (indices < height * width)]
    return encode_rle_from_transitions(transitions, height, width)
