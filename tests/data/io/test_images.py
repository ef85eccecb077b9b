"""Decoding of image modes, EXIF orientation and 16-bit samples."""

import io
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image

from eovsam.data.io.images import read_image, read_image_size, read_label_values
from eovsam.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
GRAY_PIXELS = np.array([[0, 85, 170], [255, 0, 255]], np.uint8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.png", Image.fromarray(GRAY_PIXELS)),
        ("palette.gif", Image.fromarray(GRAY_PIXELS).convert("P")),
        ("cmyk.tif", Image.fromarray(GRAY_PIXELS).convert("CMYK")),
        ("16_bit.png", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257)),
        ("12_bit.tif", Image.fromarray((GRAY_PIXELS // 85).astype(np.uint16) * 1365)),
        ("float.tif", Image.fromarray(GRAY_PIXELS.astype(np.float32) / 255)),
        (
            "alpha.png",
            Image.merge("LA", (Image.new("L", (3, 2)), Image.fromarray(255 - GRAY_PIXELS))),
        ),
    ],
)
def test_read_image_converts_each_mode_to_rgb(tmp_path, name, image):
    image.save(tmp_path / name)
    assert (np.asarray(read_image(tmp_path / name)) == GRAY_PIXELS[..., None]).all()


@pytest.mark.parametrize("name", ["rotated.png", "rotated.tif"])
def test_read_image_applies_exif_orientation(tmp_path, name):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(GRAY_PIXELS).save(tmp_path / name, exif=exif)
    for image in (tmp_path / name, Image.open(io.BytesIO((tmp_path / name).read_bytes()))):
        assert (np.asarray(read_image(image))[..., 0] == np.rot90(GRAY_PIXELS, -1)).all()


@pytest.mark.parametrize(
    "image",
    [
        GRAY_PIXELS,
        np.zeros((4, 4, 3)),
        np.zeros((0, 4, 3), np.uint8),
        np.zeros((14000, 14000, 3), np.uint8),
        "absent.jpg",
        __file__,
        3,
    ],
    ids=["gray", "float", "empty", "huge", "absent", "text", "number"],
)
def test_read_image_rejects_invalid_input(image):
    with pytest.raises(InputError):
        read_image(image)


COLOR_PIXELS = np.stack((GRAY_PIXELS, 255 - GRAY_PIXELS, GRAY_PIXELS[::-1]), 2)


GDAL_OPTIONS_BY_VARIANT = {
    "png": {"driver": "PNG"},
    "raw": {},
    "big-endian": {"endianness": "big"},
    "lzw": {"compress": "lzw", "predictor": 2},
    "big-endian lzw": {"compress": "lzw", "endianness": "big"},
    "tiled": {"compress": "deflate", "tiled": True, "blockxsize": 16, "blockysize": 16},
    "bigtiff": {"bigtiff": "yes"},
}


def write_with_gdal(path, values, driver="GTiff", **options):
    height, width, count = values.shape
    if driver == "GTiff":
        options.setdefault("photometric", "rgb")
    with rasterio.open(
        path, "w", driver, width, height, count, dtype=values.dtype, **options
    ) as dataset:
        dataset.write(values.transpose(2, 0, 1))
    return path


@pytest.mark.parametrize("scale", [257, 4095 / 255])
@pytest.mark.parametrize("variant", GDAL_OPTIONS_BY_VARIANT)
def test_read_image_decodes_16_bit_color_without_rasterio(tmp_path, monkeypatch, variant, scale):
    values = (COLOR_PIXELS * float(scale)).round().astype(np.uint16)
    path = write_with_gdal(tmp_path / "16_bit", values, **GDAL_OPTIONS_BY_VARIANT[variant])
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert (np.asarray(read_image(path)) == COLOR_PIXELS).all()
    assert read_image_size(path) == (3, 2)
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(InputError, match="16_bit"):
        read_image(path)


@pytest.mark.parametrize("compress", ["none", "lzw"])
def test_read_image_16_bit_planar_tiff_requires_rasterio(tmp_path, monkeypatch, compress):
    values = COLOR_PIXELS // 85 * np.uint16(1365)
    path = write_with_gdal(tmp_path / "a.tif", values, interleave="band", compress=compress)
    assert (np.asarray(read_image(path)) == COLOR_PIXELS).all()
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(InputError, match="`geo` extra"):
        read_image(path)


def test_read_image_inverts_16_bit_white_is_zero(tmp_path):
    values = (255 - GRAY_PIXELS[..., None]) * np.uint16(257)
    path = write_with_gdal(tmp_path / "a.tif", values, photometric="miniswhite")
    assert (np.asarray(read_image(path)) == GRAY_PIXELS[..., None]).all()


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_read_image_applies_orientation_to_16_bit_tiff(tmp_path, interleave):
    path = write_with_gdal(tmp_path / "a.tif", COLOR_PIXELS * np.uint16(257), interleave=interleave)
    # GDAL writes no Orientation tag, so overwrite SampleFormat, which has its default value.
    content = path.read_bytes()
    start = content.index(bytes.fromhex("5301 0300 03000000"))
    orientation = bytes.fromhex("1201 0300 01000000 06000000")
    path.write_bytes(content[:start] + orientation + content[start + 12 :])
    assert (np.asarray(read_image(path)) == np.rot90(COLOR_PIXELS, -1)).all()


def test_read_label_values_preserves_16_bit_values(tmp_path):
    labels = np.array([[0, 1, 300]], np.uint16)
    path = write_with_gdal(tmp_path / "a.png", np.dstack([labels] * 3), "PNG")
    assert (read_label_values(path, gray_as_index=True) == labels).all()
