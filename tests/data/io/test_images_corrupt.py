"""Reading corrupt, truncated and oversized image files."""

import os
import tracemalloc
import zlib

import numpy as np
import pillow_heif
import pytest
import rasterio
from PIL import Image, PngImagePlugin
from skimage import data

from eovsam.data.io.images import read_image, read_image_size, read_label_values
from eovsam.errors import InputError

IMAGE = Image.fromarray(data.astronaut()[::32, ::32])
TRIALS_PER_FORMAT = int(os.environ.get("EOVSAM_CORRUPTION_TRIALS", "12"))
PILLOW_SUFFIXES = "jpg", "png", "gif", "bmp", "tif", "lzw.tif", "webp", "avif", "jp2", "ppm"


def write_sample(path):
    exif = Image.Exif()
    exif[0x112] = 6
    if path.name.endswith(("16_bit.png", "geo.tif")):
        options = {"crs": "EPSG:4326", "transform": rasterio.Affine.scale(2), "nodata": 0}
        with rasterio.open(path, "w", None, 16, 16, 3, dtype="uint16", **options) as file:
            file.write(np.asarray(IMAGE, np.uint16).transpose(2, 0, 1) * 16)
    elif path.suffix == ".heic":
        pillow_heif.from_pillow(IMAGE).save(path, exif=exif.tobytes())
    else:
        IMAGE.save(path, exif=exif, compression="tiff_lzw" if "lzw" in path.name else None)


def generate_corrupt_copies(content):
    rng = np.random.default_rng(0)
    for _ in range(TRIALS_PER_FORMAT):
        max_offset = min(rng.choice([20, 300, len(content)]), len(content))  # mostly in the header
        yield content[: rng.integers(max_offset)]
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(max_offset, size=2)] = rng.integers(256, size=2)
        yield corrupted.tobytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [*PILLOW_SUFFIXES, "heic", "16_bit.png", "geo.tif"])
def test_corrupt_file_is_decoded_or_named_in_input_error(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("eovsam.data.io.images.MAX_PIXELS", 100_000)  # a corrupt size can be slow
    path = tmp_path / f"sample.{suffix}"
    write_sample(path)
    assert read_image(path).size == IMAGE.size
    messages = []
    for content in generate_corrupt_copies(path.read_bytes()):
        path.write_bytes(content)
        for read_file in (read_image, read_image_size, read_label_values):
            try:
                read_file(path)
            except InputError as error:
                messages.append(str(error))
    assert messages
    assert all(path.name in message for message in messages)


def test_read_image_rejects_truncated_ppm_header(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6\n16 ")
    with pytest.raises(InputError, match=r"a\.ppm"):
        read_image(tmp_path / "a.ppm")


def test_read_image_rejects_truncated_pil_image(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    os.truncate(tmp_path / "a.png", 200)
    with Image.open(tmp_path / "a.png") as image, pytest.raises(InputError, match="truncated"):
        read_image(image)


def test_read_image_ignores_corrupt_exif(tmp_path):
    IMAGE.save(tmp_path / "a.png", exif=b"Exif\0\0not a directory")
    assert read_image(tmp_path / "a.png").tobytes() == IMAGE.tobytes()


@pytest.mark.parametrize("after_pixels", [False, True])
@pytest.mark.parametrize(
    ("chunk_type", "prefix"),
    [(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0"), (b"zTXt", b"Comment\0\0"), (b"iCCP", b"ICC\0\0")],
)
def test_oversized_png_metadata_is_skipped_without_decompression(
    tmp_path, chunk_type, prefix, after_pixels
):
    path = tmp_path / "a.png"
    IMAGE.save(path)
    content = path.read_bytes()
    offset = content.index(b"IEND" if after_pixels else b"IDAT") - 4
    with open(path, "wb") as file:
        file.write(content[:offset])
        PngImagePlugin.putchunk(file, chunk_type, prefix + zlib.compress(b" " * 20_000_000, 1))
        file.write(content[offset:])
    tracemalloc.start()
    try:
        assert read_image(path).tobytes() == IMAGE.tobytes()
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert read_image_size(path) == read_label_values(path).shape == IMAGE.size
    with pytest.raises(ValueError, match="too large"), Image.open(path) as image:
        image.load()  # Pillow's limit still applies to the rest of the program
