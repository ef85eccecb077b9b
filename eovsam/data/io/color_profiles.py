"""Color conversion from an embedded ICC profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, is corrupt, or does not apply to `mode`."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    # sRGB profiles have many names and encodings, so detect them by transforming a color grid.
    channel_count = Image.getmodebands(mode)
    grid = (np.indices([6] * channel_count).reshape(channel_count, -1).T * 51).astype(np.uint8)
    probe = Image.frombytes(mode, (len(grid), 1), grid.tobytes())
    converted = np.asarray(transform.apply(probe), int)
    changes_colors = np.abs(converted - np.asarray(probe.convert("RGB"))).max() > 2
    is_degenerate = np.ptp(converted) < 32  # corrupt tone curves
    return transform if changes_colors and not is_degenerate else None


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an image to sRGB.

    Args:
        image: Image in the color space of `profile`.
        profile: ICC profile. An unusable profile is ignored.

    Returns:
        A new RGB image without alpha.
    """
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    transform = _build_srgb_transform(profile, mode)
    if transform is None:
        return image.convert("RGB")
    return transform.apply(image if image.mode == mode else image.convert(mode))
