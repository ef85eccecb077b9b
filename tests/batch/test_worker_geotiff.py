"""GeoTIFF outputs of a batch job, read back with GDAL."""

import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image
from rasterio.control import GroundControlPoint

ARGUMENTS = "map.tif", "--classes", "road, roof_mask", "--output", "out"
TRANSFORM = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000)
GCPS = [GroundControlPoint(y, x, 10 + x / 100, 50 - y / 100) for x in (0, 30) for y in (0, 20)]


def write_geotiff(tags=None, **options):
    pixels = np.full((3, 20, 30), 90, np.uint8)
    pixels[:, :5] = 0
    with rasterio.open("map.tif", "w", "GTiff", 30, 20, 3, dtype="uint8", **options) as dataset:
        dataset.update_tags(**tags or {})
        dataset.write(pixels)


@pytest.mark.parametrize("area_or_point", ["Area", "Point"])
def test_geotiff_output_preserves_crs_transform_and_no_data(mocked_command, area_or_point):
    write_geotiff({"AREA_OR_POINT": area_or_point}, crs="EPSG:32633", transform=TRANSFORM, nodata=0)
    mocked_command(*ARGUMENTS)
    roof_mask = np.zeros((20, 30), bool)
    roof_mask[5:, :15] = True
    for directory, no_data in (("labels", 255), ("segments", 0)):
        with rasterio.open(f"out/{directory}/map.tif") as dataset:
            assert (dataset.crs.to_epsg(), dataset.transform) == (32633, TRANSFORM)
            assert dataset.nodata == no_data
            assert (dataset.read(1) == np.where(roof_mask, 1, no_data)).all()
    assert Path("out/labels/map.png").exists()


def test_geotiff_output_preserves_control_points_with_16_bit_labels(mocked_command):
    write_geotiff(crs="EPSG:4326", gcps=GCPS)
    mocked_command("map.tif", "--vocabulary", "ade20k_847", "--output", "out")
    with rasterio.open("out/labels/map.tif") as dataset:
        points, crs = dataset.gcps
        assert crs.to_epsg() == 4326
        assert [(p.row, p.col, p.x, p.y) for p in points] == [
            (p.row, p.col, p.x, p.y) for p in GCPS
        ]
        assert (dataset.nodata, np.unique(dataset.read(1)).tolist()) == (65535, [846, 65535])


def test_geotiff_output_with_world_file_uses_stored_orientation(mocked_command):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # displayed rotated clockwise: the bottom is on the left
    Image.new("RGB", (30, 20)).save("images/map.jpg", exif=exif)
    Path("images/map.jgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n4099999.75\n")
    mocked_command("images", *ARGUMENTS[1:])
    assert [path.name for path in Path("out/labels").glob("*.tif")] == ["map.tif"]
    with rasterio.open("out/labels/map.tif") as dataset:
        assert dataset.transform == TRANSFORM
        assert dataset.read(1)[:, 0].tolist() == [255] * 10 + [1] * 10


def test_geotiff_truncated_is_rewritten_and_edited_is_preserved(mocked_command):
    write_geotiff(crs="EPSG:32633", transform=TRANSFORM)
    mocked_command(*ARGUMENTS)
    path = Path("out/labels/map.tif")
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-20])
    assert "1 segmented" in mocked_command(*ARGUMENTS)
    assert path.read_bytes() == original_bytes
    assert "1 segmented" in mocked_command(*ARGUMENTS, "--exhaustive", "--overwrite")
    with rasterio.open(path, "r+") as dataset:
        dataset.write(np.zeros((20, 30), np.uint8), 1)
    assert "was changed" in mocked_command(*ARGUMENTS, "--overwrite", exit_code=2)


def test_geotiff_without_rasterio_warns_and_later_run_writes_maps(mocked_command, monkeypatch):
    write_geotiff(crs="EPSG:32633", transform=TRANSFORM)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", None)
        assert "`geo` extra" in mocked_command(*ARGUMENTS)
        assert "1 done before" in mocked_command(*ARGUMENTS)
    mocked_command(*ARGUMENTS)
    assert Path("out/labels/map.tif").exists()
