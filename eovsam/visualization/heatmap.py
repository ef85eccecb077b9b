"""Heatmaps blended over an image."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

# Evenly spaced color stops from the minimum value to the maximum, with increasing lightness.
HEATMAP_COLORS = ("#0b0724", "#56106e", "#bb3754", "#f98c0a", "#fcf8a8")
HEATMAP_OPACITY = 0.72


def draw_heatmap(image: Image.Image, values: NDArray) -> Image.Image:
    """Blend a heatmap over a grayscale copy of an image.

    Args:
        image: An image of H by W pixels.
        values: [H, W], min-max normalized and then mapped to `HEATMAP_COLORS`.

    Returns:
        An RGB image.
    """
    levels = (values - values.min()) * (255 / max(np.ptp(values), 1e-12))
    heatmap = Image.fromarray(levels.round().astype(np.uint8))
    stops = np.linspace(0, 255, len(HEATMAP_COLORS))
    colors = map(ImageColor.getrgb, HEATMAP_COLORS)
    channels = [np.interp(range(256), stops, channel) for channel in zip(*colors, strict=True)]
    heatmap.putpalette(np.stack(channels, 1).astype(np.uint8).tobytes())
    return Image.blend(image.convert("L").convert("RGB"), heatmap.convert("RGB"), HEATMAP_OPACITY)
