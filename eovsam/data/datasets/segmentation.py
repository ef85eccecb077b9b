"""The schema of a COCO `segmentation` field, which every instance format is converted to."""

from itertools import chain
from typing import Annotated, Any

from pycocotools import mask as coco_mask
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, TypeAdapter, ValidationError

from eovsam.structures.rle import Rle
from eovsam.utils.validation import format_validation_error

# How far a vertex may lie outside the image, in multiples of the image's longer side. pycocotools
# allocates memory in proportion to a polygon's perimeter.
MAX_VERTEX_OFFSET = 4
POLYGONS_SCHEMA = TypeAdapter(list[list[FiniteFloat]])


class RleSchema(BaseModel):
    """A COCO RLE, with compressed or uncompressed `counts`."""

    size: tuple[int, int]
    counts: Annotated[str | list[NonNegativeInt], Field(union_mode="left_to_right")]


def check_coordinates(coordinates: list[float], height: int, width: int) -> None:
    """Reject finite coordinates that are far outside the image.

    Args:
        coordinates: Pixel coordinates, x and y alike.
        height: Image height in pixels.
        width: Image width in pixels.

    Raises:
        ValueError: If a coordinate exceeds `MAX_VERTEX_OFFSET`.
    """
    longer_side = max(height, width)
    for value in (min(coordinates, default=0), max(coordinates, default=0)):
        if not -MAX_VERTEX_OFFSET <= value / longer_side <= 1 + MAX_VERTEX_OFFSET:
            raise ValueError(f"the coordinate {value:g} is far outside the {width}x{height} image")


def _is_point_list(value: Any) -> bool:
    """Return whether `value` has the form `[[x, y], ...]`."""
    return isinstance(value, list) and all(
        isinstance(point, list) and len(point) == 2 and not isinstance(point[0], list)
        for point in value
    )


def parse_polygons(segmentation: list[Any], height: int, width: int) -> list[list[float]]:
    """Validate polygons, and convert them to COCO's form.

    Args:
        segmentation: One polygon, or a list of polygons. A polygon is `[x, y, x, y, ...]` or
            `[[x, y], [x, y], ...]`.
        height: Image height in pixels.
        width: Image width in pixels.

    Returns:
        One list of interleaved x and y coordinates for each polygon.

    Raises:
        ValueError: If a coordinate is not finite, is far outside the image, or is unpaired.
    """
    if segmentation and (not isinstance(segmentation[0], list) or _is_point_list(segmentation)):
        segmentation = [segmentation]
    try:
        polygons = POLYGONS_SCHEMA.validate_python(
            [list(chain(*points)) if _is_point_list(points) else points for points in segmentation]
        )
    except ValidationError as error:
        raise ValueError(format_validation_error(error, "the coordinate at ")) from error
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError(f"a polygon has an odd number of coordinates, {len(polygon)}")
        check_coordinates(polygon, height, width)
    return polygons


def to_rle(segmentation: Any, height: int, width: int) -> Rle:
    """Convert a COCO `segmentation` field to a compressed RLE.

    Args:
        segmentation: Polygons that `parse_polygons` accepts, or an RLE whose counts are a list or
            a string. A polygon with fewer than three points has no pixels.
        height: Image height in pixels.
        width: Image width in pixels.

    Returns:
        An RLE in pycocotools' format.

    Raises:
        ValueError: If `segmentation` is invalid, or an RLE does not match the image size.
    """
    if isinstance(segmentation, list):
        polygons = [p for p in parse_polygons(segmentation, height, width) if len(p) >= 6]
        if polygons:
            return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
        segmentation = {"size": [height, width], "counts": [height * width]}
    try:
        schema = RleSchema.model_validate(segmentation)
    except ValidationError as error:
        raise ValueError(format_validation_error(error, "RLE")) from error
    rle = {"size": list(schema.size), "counts": schema.counts}
    if schema.size != (height, width):
        raise ValueError(f"the RLE size is {rle['size']}, but the image size is {[height, width]}")
    if isinstance(schema.counts, str):
        return rle
    if sum(schema.counts) != height * width:
        raise ValueError(f"the RLE counts do not sum to the image area, {height * width}")
    return coco_mask.frPyObjects(rle, height, width)
