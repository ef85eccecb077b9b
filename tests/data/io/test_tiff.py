"""Reading GeoTIFF bands, sample types and no-data masks."""

import sys

import numpy as np
import pytest
import rasterio
from rasterio.enums import ColorInterp
from skimage import data

from eovsam.data.io.images import read_image, read_image_size, read_label_values
from eovsam.errors import InputError

RGB_PIXELS = data.astronaut()[:320:8, :384:8].clip(1, 254)
RGB_PIXELS[-1, -8:] = 255
NEAR_INFRARED = RGB_PIXELS[::-1, :, 1] // 2
NEAR_INFRARED[:20] = 0  # water
NO_DATA_MASK = np.indices(RGB_PIXELS.shape[:2])[1] < 30
GEOREFERENCE = {
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(0.5, 0, 400_000, 0, -0.5, 5_800_000),
}
WHITE_LEVELS = {
    "uint8": 255,
    "uint16": 4095,
    "int16": 4095,
    "int32": 65535,
    "float32": 1,
    "float64": 1,
}


@pytest.fixture
def tiff_writer(tmp_path):
    """A function that writes a GeoTIFF and returns its path."""

    def write_tiff(values, mask=None, palette=None, roles=None, names=None, **options):
        bands = np.atleast_3d(values).transpose(2, 0, 1)
        count, height, width = bands.shape
        path = tmp_path / "map #1!é?.tif" if sys.platform != "win32" else tmp_path / "map.tif"
        options |= GEOREFERENCE | {"dtype": bands.dtype}
        with rasterio.open(path, "w", "GTiff", width, height, count, **options) as file:
            if roles:
                file.colorinterp = [ColorInterp[role] for role in roles]
            if names:
                file.descriptions = names
            if palette:
                file.write_colormap(1, palette)
            file.write(bands)
            if mask is not None:
                file.write_mask(mask)
        return path

    return write_tiff


def scale_to_dtype(pixels, dtype):
    values = pixels * (WHITE_LEVELS[dtype] / 255)
    return (values if dtype.startswith("float") else values.round()).astype(dtype)


def assert_no_data_masked(image, expected=RGB_PIXELS):
    assert image.info["no_data"].dtype == bool
    assert np.array_equal(image.info["no_data"], NO_DATA_MASK)
    assert (np.asarray(image)[~NO_DATA_MASK] == expected[~NO_DATA_MASK]).all()


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("band_count", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("dtype", WHITE_LEVELS)
def test_read_image_displays_first_bands_by_default(tiff_writer, dtype, band_count, interleave):
    bands = np.dstack([RGB_PIXELS] + [NEAR_INFRARED] * 5)[..., :band_count]
    path = tiff_writer(scale_to_dtype(bands, dtype), interleave=interleave)
    image = read_image(path)
    assert (np.asarray(image) == (RGB_PIXELS if band_count >= 3 else RGB_PIXELS[..., :1])).all()
    assert "no_data" not in image.info
    assert read_image_size(path) == image.size


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("compress", ["lzw", "deflate", "zstd", "lzma", "packbits", "lerc"])
def test_read_image_decodes_tiled_compressed_tiff(tiff_writer, compress, dtype):
    tiles = {"tiled": True, "blockxsize": 32, "blockysize": 32}
    path = tiff_writer(scale_to_dtype(RGB_PIXELS, dtype), compress=compress, **tiles)
    assert (np.asarray(read_image(path)) == RGB_PIXELS).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("attribute", ["roles", "names"])
def test_read_image_selects_bands_by_role_or_name(tiff_writer, attribute, dtype):
    values = scale_to_dtype(RGB_PIXELS[..., ::-1], dtype)
    assert (
        np.asarray(read_image(tiff_writer(values, **{attribute: ("blue", "green", "red")})))
        == RGB_PIXELS
    ).all()


@pytest.mark.parametrize(
    ("dtype", "no_data"),
    [
        ("uint8", 0),
        ("uint16", 65535),
        ("int16", -9999),
        ("float32", np.nan),
        ("float32", np.finfo(np.float32).max),
        ("float64", np.finfo(np.float64).min),
    ],
)
@pytest.mark.parametrize("band_count", [3, 4])
def test_no_data_value_is_masked_and_excluded_from_scaling(tiff_writer, dtype, no_data, band_count):
    values = scale_to_dtype(np.dstack([RGB_PIXELS, NEAR_INFRARED])[..., :band_count], dtype)
    values[NO_DATA_MASK] = no_data
    image = read_image(tiff_writer(values, nodata=no_data))
    assert_no_data_masked(image)
    assert_no_data_masked(read_image(image))
    assert "no_data" not in read_image(image.resize((9, 9))).info


@pytest.mark.parametrize("compress", ["none", "lzw"])
def test_missing_tiles_of_sparse_file_are_black(tiff_writer, compress):
    values = RGB_PIXELS * ~NO_DATA_MASK[..., None]
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    path = tiff_writer(values, sparse_ok=True, compress=compress, **tiles)
    assert (np.asarray(read_image(path)) == values).all()


def test_no_data_value_in_some_bands_is_valid(tiff_writer):
    image = read_image(tiff_writer(np.array([[[255, 0, 0], [0, 0, 0]]], np.uint8), nodata=0))
    assert image.info["no_data"].tolist() == [[False, True]]


def test_mask_band_and_alpha_band_mark_no_data(tiff_writer):
    assert_no_data_masked(read_image(tiff_writer(RGB_PIXELS, mask=~NO_DATA_MASK)))
    assert_no_data_masked(
        read_image(tiff_writer(np.dstack([RGB_PIXELS, ~NO_DATA_MASK * np.uint8(255)])))
    )


def test_all_nan_raster_is_all_no_data(tiff_writer):
    assert read_image(tiff_writer(np.full((4, 4), np.nan, np.float32))).info["no_data"].all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_palette_applies_to_image_but_not_labels(tiff_writer, dtype):
    path = tiff_writer((~NO_DATA_MASK * 7).astype(dtype), palette={7: (10, 200, 30, 255)}, nodata=0)
    assert_no_data_masked(read_image(path), np.broadcast_to((10, 200, 30), RGB_PIXELS.shape))
    assert (read_label_values(path) == ~NO_DATA_MASK * 7).all()


@pytest.mark.parametrize(("low", "high"), [(0, 0.2), (0, 4200), (-25, -5)])
def test_reflectance_and_decibels_are_scaled_to_full_range(tiff_writer, low, high):
    ramp = np.linspace(low, high, 256, dtype=np.float32)[None]
    assert (np.asarray(read_image(tiff_writer(ramp)))[0, :, 0] == np.arange(256)).all()


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "float64"])
def test_read_label_values_preserves_signed_values(tiff_writer, dtype):
    labels = np.array([[-1, 0, 100]], dtype)
    assert (read_label_values(tiff_writer(labels, nodata=-1)) == labels).all()


def test_read_image_requires_rasterio_only_for_gdal_files(tiff_writer, monkeypatch):
    with monkeypatch.context() as patch:
        path = tiff_writer(RGB_PIXELS, compress="lzw")
        patch.setitem(sys.modules, "rasterio", None)
        assert (np.asarray(read_image(path)) == RGB_PIXELS).all()
    path = tiff_writer(np.dstack([RGB_PIXELS, NEAR_INFRARED]))
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(InputError, match="`geo` extra"):
        read_image(path)
