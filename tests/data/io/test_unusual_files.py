"""Thermal and multi-page images, unterminated JPEGs, and videos that change size."""

import io

import av
import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam.data.io.images import read_image, read_image_size
from eovsam.data.io.video import VIDEO_SUFFIXES, read_frames
from eovsam.errors import InputError

IMAGE = Image.fromarray(data.astronaut()[::8, ::8])


@pytest.mark.parametrize("has_border", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "background", "foreground"),
    [
        ("counts.png", np.uint16, 51250, 52150),
        ("counts.tif", np.uint16, 7900, 8100),
        ("kelvin.tif", np.float32, 293.1, 309.9),
        ("celsius.tif", np.float32, 21.5, 36.5),
    ],
)
def test_narrow_range_is_stretched(tmp_path, name, dtype, background, foreground, has_border):
    values = np.full((48, 64), background, dtype)
    values[10:30, 10:30] = foreground
    values[-4:] = 0 if has_border else background
    Image.fromarray(values).save(tmp_path / name)
    pixels = np.asarray(read_image(tmp_path / name))
    assert (pixels[0, 0].tolist(), pixels[20, 20].tolist()) == ([0] * 3, [255] * 3)


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_unread_pages_are_reported(tmp_path, caplog, suffix):
    IMAGE.save(tmp_path / f"single.{suffix}")
    expected = np.asarray(read_image(tmp_path / f"single.{suffix}"))
    assert not caplog.text
    IMAGE.save(tmp_path / f"stack.{suffix}", save_all=True, append_images=[IMAGE.rotate(90)])
    assert abs(np.asarray(read_image(tmp_path / f"stack.{suffix}"), int) - expected).mean() < 8
    assert f"only the first page or frame of {tmp_path}/stack.{suffix}" in caplog.text


def test_tiff_overview_is_not_a_page(tmp_path, caplog):
    overview = IMAGE.reduce(2)
    overview.encoderinfo = {"tiffinfo": {254: 1}}
    IMAGE.save(tmp_path / "a.tif", save_all=True, append_images=[overview])
    assert read_image(tmp_path / "a.tif").tobytes() == IMAGE.tobytes()
    assert not caplog.text


@pytest.mark.parametrize("restart_marker_rows", [0, 1])
@pytest.mark.parametrize("trailer", [b"", b"\0\0\xe1\x08Panorama_MP4_\xff\x5a\x91\xff\xc0SEFT"])
def test_jpeg_without_end_marker_is_read_only_if_complete(tmp_path, trailer, restart_marker_rows):
    IMAGE.save(file := io.BytesIO(), "JPEG", restart_marker_rows=restart_marker_rows)
    content, path = file.getvalue(), tmp_path / "a.jpg"
    path.write_bytes(content[:-2] + trailer)
    assert read_image(path).tobytes() == read_image(content).tobytes()
    assert read_image_size(path) == IMAGE.size
    for missing_byte_count in (60, 200, 700):
        path.write_bytes(content[:-missing_byte_count] + trailer)
        with pytest.raises(InputError, match=r"a\.jpg"):
            read_image(path)


def encode_transport_stream(width, height):
    """Return two frames with a centered white square of 32 pixels a side."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[height // 2 - 16 : height // 2 + 16, width // 2 - 16 : width // 2 + 16] = 255
    with av.open(file := io.BytesIO(), "w", "mpegts") as container:
        stream = container.add_stream("h264", 25)
        stream.codec_context.width, stream.codec_context.height = width, height
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def test_frames_keep_aspect_ratio_when_size_changes(tmp_path):
    path = tmp_path / "clip.ts"
    path.write_bytes(encode_transport_stream(96, 48) + encode_transport_stream(48, 96))
    images = [frame.image for frame in read_frames(path)]
    assert path.suffix in VIDEO_SUFFIXES
    assert [image.size for image in images] == [(96, 48)] * 4
    boxes = [image.convert("L").point(lambda value: value > 128).getbbox() for image in images]
    assert boxes == [(32, 8, 64, 40)] * 2 + [(40, 16, 56, 32)] * 2
