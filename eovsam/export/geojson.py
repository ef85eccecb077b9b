"""Writer for the objects of georeferenced images as GeoJSON (RFC 7946), in WGS 84 degrees."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eovsam.errors import InputError, require
from eovsam.export.geotiff import Georeference, may_be_georeferenced
from eovsam.export.labeled_images import LabeledImage, write_items
from eovsam.structures.regions import Region

WGS84_CRS = "EPSG:4326"
COORDINATE_DECIMALS = 9  # 1e-9 degrees is about 0.1 mm
Ring = Sequence[Sequence[float]]  # closed, [points, 2]


def _trace_polygons(region: Region) -> Iterator[list[NDArray]]:
    """Yield each connected component's exterior ring and then its holes, along pixel edges."""
    from rasterio.features import shapes

    for polygon, _ in shapes(region.crop.astype(np.uint8), region.crop):
        yield [np.add(ring, region.box[:2]) for ring in polygon["coordinates"]]


def _orient_rings(rings: Sequence[Ring]) -> list[Ring]:
    """Make the exterior ring counterclockwise and the holes clockwise."""
    oriented_rings = []
    for index, ring in enumerate(rings):
        x, y = np.subtract(ring, ring[0]).T
        is_counterclockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
        oriented_rings.append(ring if is_counterclockwise == (index == 0) else ring[::-1])
    return oriented_rings


def _build_features(
    item: LabeledImage, category_ids: Sequence[int] | None
) -> Iterator[dict[str, Any]]:
    from rasterio.transform import get_transformer
    from rasterio.warp import transform_geom

    georeference = (
        Georeference.from_file(item.path, None) if may_be_georeferenced(item.path) else None
    )
    if georeference is None:
        raise InputError(f"{item.path} is not georeferenced, so it cannot be written as GeoJSON.")
    profile = georeference.profile
    crs = profile.get("crs", WGS84_CRS)  # RPCs give longitude and latitude
    if not crs:
        raise InputError(
            f"{item.path} has coordinates but no CRS. Assign one, for example with "
            "`rio edit-info --crs EPSG:32633 FILE`."
        )
    mapping = next(profile[key] for key in ("transform", "gcps", "rpcs") if key in profile)
    with get_transformer(mapping)() as transformer:

        def to_map_coordinates(ring: NDArray) -> Ring:
            columns, rows = georeference.to_stored_coordinates(ring, item.size).T
            return np.column_stack(transformer.xy(rows, columns, offset="ul")).tolist()

        for segment in item.segments:
            region = item.result.region(segment)
            polygons = [list(map(to_map_coordinates, rings)) for rings in _trace_polygons(region)]
            shape = {"type": "MultiPolygon", "coordinates": polygons}
            # This also splits polygons at the antimeridian.
            shape = transform_geom(crs, WGS84_CRS, shape, precision=COORDINATE_DECIMALS)
            coordinates = shape["coordinates"]
            polygons = [coordinates] if shape["type"] == "Polygon" else coordinates
            properties = {
                "name": item.result.class_names[segment.class_index],
                "class_index": segment.class_index,
                "score": segment.score,
                "is_thing": segment.is_thing,
                "pixels": region.area,
            }
            if category_ids:
                properties["category_id"] = category_ids[segment.class_index]
            geometry = {"type": "MultiPolygon", "coordinates": list(map(_orient_rings, polygons))}
            yield {
                "type": "Feature",
                "id": segment.id,
                "properties": properties,
                "geometry": geometry,
            }


def write_geojson(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write a `<stem>.geojson` per image, with each segment's full mask as a MultiPolygon.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: If given, the `category_id` property of each class.

    Raises:
        InputError: If an image has no georeference or no CRS.
    """

    def write_item(item: LabeledImage) -> None:
        features = list(_build_features(item, category_ids))
        text = json.dumps({"type": "FeatureCollection", "features": features})
        item.create_output_path(directory, ".geojson").write_text(text, encoding="ascii")

    require("rasterio")
    for _ in write_items(write_item, items):
        pass
