"""Tone mapping from HDR (ITU-R BT.2100) to SDR.

PyAV's FFmpeg lacks zscale, which its `tonemap` filter needs, and its `scale` filter either clips
the highlights or dims the entire frame.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

PQ_TRANSFER, HLG_TRANSFER = 16, 18  # ITU-T H.273 transfer characteristics
HDR_TRANSFERS = (PQ_TRANSFER, HLG_TRANSFER)
REFERENCE_WHITE_NITS = 203  # from BT.2408
KNEE_LEVEL = 0.5  # linear light below this fraction of reference white is not compressed
SDR_GAMMA = 2.4  # from BT.1886
LOOKUP_TABLE_SIZE = 52  # grid points per axis: one at every fifth 8-bit value
BT2020_LUMINANCE_WEIGHTS = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def _convert_pq_to_nits(signal: NDArray) -> NDArray:
    root = signal ** (1 / 78.84375)
    ratio = (root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _convert_hlg_to_nits(signal: NDArray) -> NDArray:
    """Convert [N, 3] signal values to luminance on the 1,000-nit reference display."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return 1000 * (scene_light @ BT2020_LUMINANCE_WEIGHTS)[:, None] ** 0.2 * scene_light


@cache
def _build_lookup_table(transfer: int) -> ImageFilter.Color3DLUT:
    # [N, 3], with red changing fastest, as Pillow requires
    signal = np.indices([LOOKUP_TABLE_SIZE] * 3).reshape(3, -1).T[:, ::-1] / (LOOKUP_TABLE_SIZE - 1)
    nits = _convert_pq_to_nits(signal) if transfer == PQ_TRANSFER else _convert_hlg_to_nits(signal)
    linear = (nits @ BT2020_TO_BT709.T).clip(0) / REFERENCE_WHITE_NITS
    # Apply Reinhard's curve above the knee. Scaling by the brightest channel preserves hue.
    brightest = linear.max(1, keepdims=True).clip(KNEE_LEVEL)
    excess = (brightest - KNEE_LEVEL) / (1 - KNEE_LEVEL)
    linear *= (KNEE_LEVEL + (1 - KNEE_LEVEL) * excess / (1 + excess)) / brightest
    table = np.ascontiguousarray(linear ** (1 / SDR_GAMMA), np.float32)
    return ImageFilter.Color3DLUT(LOOKUP_TABLE_SIZE, table)


def apply_tone_mapping(image: Image.Image, transfer: int) -> Image.Image:
    """Convert an HDR frame to SDR.

    Args:
        image: BT.2020 RGB, encoded with `transfer`.
        transfer: `PQ_TRANSFER` or `HLG_TRANSFER`.

    Returns:
        A BT.709 RGB image.
    """
    return image.filter(_build_lookup_table(transfer))
