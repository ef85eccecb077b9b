"""GeoJSON export of georeferenced images."""

import json

import numpy as np
import pytest
import rasterio
import rasterio.warp
import shapely
from PIL import ExifTags, Image
from rasterio.control import GroundControlPoint

from eovsam.data.io.images import read_image
from eovsam.errors import InputError
from tests.export.overlapping_result import IMAGE, SHIRT_MASK
from tests.synthetic_data import build_synthetic_result

UTM_GEOREFERENCE = {
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000),
}


def write_geotiff(path, **georeference):
    with rasterio.open(path, "w", "GTiff", 60, 40, 3, dtype="uint8", **georeference) as dataset:
        dataset.write(np.moveaxis(np.asarray(IMAGE), 2, 0))


def read_shapes(path, crs=None):
    geometries = [feature["geometry"] for feature in json.loads(path.read_bytes())["features"]]
    if crs:
        geometries = rasterio.warp.transform_geom("EPSG:4326", crs, geometries)
    return list(map(shapely.geometry.shape, geometries))


def test_geojson_is_in_degrees_and_matches_mask_area(result_saver, tmp_path):
    write_geotiff(tmp_path / "a.tif", **UTM_GEOREFERENCE)
    path = result_saver("geojson", name="a.tif") / "a.geojson"
    sky = read_shapes(path)[2]
    assert sky.bounds[0] == pytest.approx(15)  # zone 33's central meridian
    assert sky.is_valid
    assert all(part.exterior.is_ccw for part in sky.geoms)
    assert [hole.is_ccw for part in sky.geoms for hole in part.interiors] == [False]
    shapes_in_meters = read_shapes(path, UTM_GEOREFERENCE["crs"])
    assert [shape.area for shape in shapes_in_meters] == pytest.approx([150, 50, 183], abs=0.01)
    assert shapes_in_meters[0].bounds == pytest.approx(
        (500005, 4099982.5, 500015, 4099997.5), abs=1e-3
    )


def test_geojson_uses_ground_control_points(result_saver, tmp_path):
    points = [GroundControlPoint(y, x, 10 + x / 100, 50 - y / 100) for x in (0, 9) for y in (0, 9)]
    write_geotiff(tmp_path / "a.tif", crs="EPSG:4326", gcps=points)
    person = read_shapes(result_saver("geojson", name="a.tif") / "a.geojson")[0]
    assert person.bounds == pytest.approx((10.1, 49.65, 10.3, 49.95))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_geojson_undoes_exif_orientation(result_saver, tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(SHIRT_MASK).convert("RGB").save(tmp_path / "a.png", exif=exif)
    (tmp_path / "a.pgw").write_text("1\n0\n0\n-1\n0.5\n49.5\n")
    (tmp_path / "a.png.aux.xml").write_text("<PAMDataset><SRS>EPSG:4326</SRS></PAMDataset>")
    oriented_image = read_image(tmp_path / "a.png")
    result = build_synthetic_result(
        ["shirt"], [(1, 0, np.asarray(oriented_image)[..., 0] > 0)], oriented_image
    )
    assert read_shapes(result_saver("geojson", result) / "a.geojson")[0].bounds == (10, 30, 30, 40)


@pytest.mark.parametrize(
    ("georeference", "message"),
    [({}, "not georeferenced"), ({"transform": UTM_GEOREFERENCE["transform"]}, "CRS")],
)
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_geojson_rejects_missing_georeference_or_crs(result_saver, tmp_path, georeference, message):
    write_geotiff(tmp_path / "a.tif", **georeference)
    with pytest.raises(InputError, match=message):
        result_saver("geojson", name="a.tif")
