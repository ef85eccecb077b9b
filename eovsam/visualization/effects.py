"""Image effects restricted to masks: cutouts and anonymizing blur."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image
from scipy import ndimage

from eovsam.structures.regions import Region

BLUR_CELL_COUNT = 4  # along an object's longer side; only the mean color of each cell remains
# A mask may be slightly smaller than its object, so it is dilated by the smaller of these
# fractions of the object's and the image's longer side.
OBJECT_MARGIN_FRACTION, IMAGE_MARGIN_FRACTION = 0.08, 0.01
MAX_HOLE_AREA_FRACTION = 0.1  # of the object's area; smaller holes, such as eyes, are blurred too


def cut_out_region(image: Image.Image, region: Region) -> Image.Image:
    """Extract a region onto a transparent background.

    Args:
        image: An RGB image.
        region: The mask to extract.

    Returns:
        An RGBA image of the region's box. Transparent pixels are black, so that they leak no
        image content.
    """
    patch = image.crop(region.box)
    cutout = Image.new("RGBA", patch.size)
    cutout.paste(patch, mask=Image.fromarray(region.crop))
    return cutout


def _dilate_region(region: Region, width: int, height: int) -> Region:
    """Fill the region's small holes, dilate it, and clip it to a `width` by `height` image."""
    object_margin = OBJECT_MARGIN_FRACTION * max(region.crop.shape)
    margin = math.ceil(min(object_margin, IMAGE_MARGIN_FRACTION * max(width, height)))
    components = ndimage.label(~np.pad(region.crop, margin))[0]
    is_filled = np.bincount(components.ravel()) < MAX_HOLE_AREA_FRACTION * region.area
    is_filled[:2] = True, False  # component 0 is the object, and 1 is the exterior
    dilated = ndimage.maximum_filter(is_filled[components], 2 * margin + 1)
    left, top = region.left - margin, region.top - margin
    clipped = dilated[max(-top, 0) : height - top, max(-left, 0) : width - left]
    return Region(max(left, 0), max(top, 0), clipped)


def blur_regions(image: Image.Image, regions: Iterable[Region]) -> Image.Image:
    """Blur regions with a strength proportional to their size, and so independent of resolution.

    Larger regions are drawn last. Otherwise, the finer blur of a part would reveal detail of the
    object that contains it.

    Args:
        image: An RGB image.
        regions: The masks to blur.

    Returns:
        A blurred copy of `image`.
    """
    output = image.copy()
    nonempty_regions = (region for region in regions if region.area)
    for region in sorted(nonempty_regions, key=lambda region: max(region.crop.shape)):
        dilated = _dilate_region(region, *image.size)
        patch = image.crop(dilated.box)
        columns, rows = (math.ceil(BLUR_CELL_COUNT * side / max(patch.size)) for side in patch.size)
        cells = patch.resize((columns, rows), Image.Resampling.BOX)
        blurred_patch = cells.resize(patch.size, Image.Resampling.BICUBIC)
        output.paste(blurred_patch, dilated.box, Image.fromarray(dilated.crop))
    return output
