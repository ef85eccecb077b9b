"""Class and object colors. Green is excluded, because it is hard to see on vegetation."""

import colorsys
from functools import cache

import numpy as np
from numpy.typing import NDArray

Color = tuple[int, int, int]  # 8-bit RGB
MIN_HUE, HUE_RANGE = 175 / 360, 240 / 360  # from cyan, through blue and red, to yellow
HUE_STEP = 0.618034  # the inverse golden ratio, which separates any sequence of consecutive hues
# (saturation, value) pairs. Objects are more saturated, to contrast with the surrounding stuff.
CLASS_SHADES = ((0.55, 0.95), (0.8, 0.6), (0.3, 1.0))
OBJECT_SHADES = ((1.0, 1.0), (0.7, 1.0), (1.0, 0.78))


def _compute_color(index: int, hue_offset: float, shades: tuple[tuple[float, float], ...]) -> Color:
    hue = MIN_HUE + HUE_RANGE * ((hue_offset + HUE_STEP * index) % 1)
    red, green, blue = colorsys.hsv_to_rgb(hue % 1, *shades[index // 5 % len(shades)])
    return int(255 * red), int(255 * green), int(255 * blue)


def get_class_color(class_index: int) -> Color:
    """Get the color of a class, which is used for stuff.

    Args:
        class_index: Zero-based class index.

    Returns:
        An 8-bit RGB color.
    """
    return _compute_color(class_index, 0.15, CLASS_SHADES)


def get_object_color(segment_id: int) -> Color:
    """Get the color of a thing.

    Args:
        segment_id: One-based segment id.

    Returns:
        An 8-bit RGB color.
    """
    return _compute_color(segment_id - 1, 0.64, OBJECT_SHADES)


@cache
def build_palette(class_count: int) -> NDArray[np.uint8]:
    """Build a lookup table of class colors.

    Args:
        class_count: Number of classes.

    Returns:
        [class_count, 3] RGB colors. The array is cached, and must not be modified.
    """
    return np.array([get_class_color(index) for index in range(class_count)], np.uint8)
