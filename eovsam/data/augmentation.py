"""Training augmentations of an image and its segment map, driven only by the given generator."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

AugmentedPair = tuple[NDArray[np.uint8], NDArray[np.int32]]  # pixels and segment map
NormalizedBox = tuple[float, float, float, float]  # (left, top, right, bottom) in [0, 1]


class Augmentation(Protocol):
    """A random geometric transform that applies to an image and its segment map together."""

    def __call__(
        self, image: Image.Image, segment_map: NDArray[np.int32], rng: np.random.Generator
    ) -> AugmentedPair:
        """Sample a transform and apply it.

        Args:
            image: RGB image.
            segment_map: [H, W] segment ids; 0 is void.
            rng: The only source of randomness.

        Returns:
            The transformed pixels [H', W', 3] and segment map [H', W'].
        """
        ...


def _crop_and_resize(
    image: Image.Image,
    segment_map: NDArray[np.int32],
    box: NormalizedBox,
    size: tuple[int, int],
    flip: bool,
) -> AugmentedPair:
    """Resize the region `box` to `size` (width, height), then flip it horizontally if `flip`."""
    left, top, right, bottom = (np.clip(box, 0, 1) * (*image.size, *image.size)).tolist()
    pixels = image.resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom))
    segment_ids = Image.fromarray(segment_map).resize(
        size, Image.Resampling.NEAREST, (left, top, right, bottom)
    )
    step = -1 if flip else 1
    return np.asarray(pixels)[:, ::step].copy(), np.asarray(segment_ids)[:, ::step].copy()


def jitter_color(pixels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Apply SSD color jitter: brightness, contrast, saturation and hue, each with probability 0.5.

    Args:
        pixels: [H, W, 3] RGB image.
        rng: The only source of randomness.

    Returns:
        A new [H, W, 3] image.
    """
    levels = np.arange(256)

    def build_lookup_table(gain: float = 1, shift: float = 0) -> list[int]:
        return np.clip(levels * gain + shift, 0, 255).astype(int).tolist()

    brightness, contrast, saturation, hue, contrast_first = rng.random(5) < 0.5
    image = Image.fromarray(pixels)
    if brightness:
        image = image.point(build_lookup_table(shift=rng.uniform(-32, 32)) * 3)
    if contrast and contrast_first:
        image = image.point(build_lookup_table(gain=rng.uniform(0.5, 1.5)) * 3)
    if saturation or hue:
        hue_fraction = rng.uniform(-0.1, 0.1)  # +-18 on OpenCV's hue scale of 180
        hue_shift = round(hue_fraction * 256) if hue else 0
        gain = rng.uniform(0.5, 1.5) if saturation else 1
        hue_table = ((levels + hue_shift) % 256).tolist()
        hsv_table = hue_table + build_lookup_table(gain=gain) + build_lookup_table()
        image = image.convert("HSV").point(hsv_table).convert("RGB")
    if contrast and not contrast_first:
        image = image.point(build_lookup_table(gain=rng.uniform(0.5, 1.5)) * 3)
    return np.array(image)


@dataclass(frozen=True)
class LargeScaleJitter:
    """Random flip, rescale and crop, padded to a square with gray pixels and void labels.

    Attributes:
        size: Side of the square output, in pixels.
        min_scale: Lower bound of the rescaled image's longer side, as a multiple of `size`.
        max_scale: Upper bound of that uniformly sampled multiple.
    """

    size: int
    min_scale: float = 0.5
    max_scale: float = 2.0

    def __call__(
        self, image: Image.Image, segment_map: NDArray[np.int32], rng: np.random.Generator
    ) -> AugmentedPair:
        scale = self.size * rng.uniform(self.min_scale, self.max_scale) / max(image.size)
        scaled_size = np.maximum(np.round(np.array(image.size) * scale), 1)  # (width, height)
        crop_size = np.minimum(scaled_size, self.size)
        # Both axes use the same random fraction for their offset.
        left, top = np.round((scaled_size - crop_size) * rng.random()) / scaled_size
        width, height = crop_size / scaled_size
        flip = rng.random() < 0.5
        if flip:  # the offset is measured from the left of the flipped image
            left = 1 - left - width
        box = left, top, left + width, top + height
        pixels, ids = _crop_and_resize(
            image, segment_map, box, (int(crop_size[0]), int(crop_size[1])), flip
        )
        padding = (0, self.size - ids.shape[0]), (0, self.size - ids.shape[1])
        return np.pad(pixels, (*padding, (0, 0)), constant_values=128), np.pad(ids, padding)


@dataclass(frozen=True)
class Reframe:
    """Random flip and zoom, resized to 4:3 or 3:4 so that the output has no padding.

    Attributes:
        size: Longer side of the output, in pixels. The shorter side is a multiple of 16.
        min_scale: Lower bound of the uniformly sampled zoom factor. Samples below 1 count as 1.
        max_scale: Upper bound of the zoom factor.
    """

    size: int
    min_scale: float = 1.0
    max_scale: float = 1.3

    def __call__(
        self, image: Image.Image, segment_map: NDArray[np.int32], rng: np.random.Generator
    ) -> AugmentedPair:
        extent = 1 / max(rng.uniform(self.min_scale, self.max_scale), 1)
        left, top = (1 - extent) * rng.random(2)
        short_side = round(self.size * 3 / 4 / 16) * 16
        size = (self.size, short_side) if image.width >= image.height else (short_side, self.size)
        box = left, top, left + extent, top + extent
        return _crop_and_resize(image, segment_map, box, size, rng.random() < 0.5)
