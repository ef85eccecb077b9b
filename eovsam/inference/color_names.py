"""HSV ranges of the basic color names. The ranges overlap, as the names do."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

ANY_HUE = 0, 360
# The (minimum, maximum) of the hue in degrees, of the saturation, and of the value.
HSV_RANGES = {
    "black": (ANY_HUE, (0, 1), (0, 0.25)),
    "white": (ANY_HUE, (0, 0.3), (0.65, 1)),
    "grey": (ANY_HUE, (0, 0.22), (0.22, 0.8)),
    "brown": ((0, 50), (0.25, 1), (0.12, 0.7)),
    "beige": ((15, 65), (0.12, 0.5), (0.4, 1)),
    "red": ((335, 15), (0.5, 1), (0.2, 1)),
    "orange": ((8, 45), (0.55, 1), (0.5, 1)),
    "yellow": ((40, 72), (0.35, 1), (0.5, 1)),
    "green": ((62, 185), (0.15, 1), (0.12, 1)),
    "blue": ((175, 255), (0.25, 1), (0.15, 1)),
    "purple": ((245, 325), (0.2, 1), (0.15, 1)),
    "pink": ((295, 10), (0.12, 0.8), (0.55, 1)),
}


def compute_color_masks(pixels: Tensor, color_names: Sequence[str]) -> Tensor:
    """Find the pixels that each color name applies to.

    Args:
        pixels: RGB in [0, 1], [3, h, w].
        color_names: Keys of `HSV_RANGES`.

    Returns:
        [len(color_names), h, w], 0 or 1, with the dtype and device of `pixels`.
    """
    image = Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).cpu().numpy())
    hue, saturation, value = np.moveaxis(np.asarray(image.convert("HSV")) / 255, 2, 0)
    masks = []
    for (start, stop), *limits in (HSV_RANGES[name] for name in color_names):
        hue_span = stop - start if stop > start else stop - start + 360
        is_inside = (360 * hue - start) % 360 <= hue_span
        for channel, (low, high) in zip((saturation, value), limits, strict=True):
            is_inside &= (low <= channel) & (channel <= high)
        masks.append(is_inside)
    return torch.from_numpy(np.stack(masks)).to(pixels)
