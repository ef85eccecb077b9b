"""Conversion from embedded ICC profiles to sRGB."""

import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from eovsam.data.io.color_profiles import _build_srgb_transform
from eovsam.data.io.images import read_image, read_image_size, read_label_values

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D50_WHITE_POINT = 0.9642, 1.0, 0.8249
LINEAR_CURVE = b"curv" + bytes(8)


def encode_fixed_point(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def build_icc_profile(device_class, color_space, connection_space, tags):
    """Build a version 2 profile, as specified by ICC.1."""
    tags = {"wtpt": b"XYZ " + bytes(4) + encode_fixed_point(*D50_WHITE_POINT)} | tags
    table, body = struct.pack(">I", len(tags)), b""
    start = 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(body), len(content))
        body += content
    header = struct.pack(
        ">I4xI4s4s4s12x", start + len(body), 0x02100000, device_class, color_space, connection_space
    )
    return (
        (header + b"acsp" + bytes(28) + encode_fixed_point(*D50_WHITE_POINT)).ljust(128, b"\0")
        + table
        + body
    )


def build_swapped_rgb_profile():
    """Build a linear RGB profile whose red and green primaries are swapped."""
    primaries = {
        "g": (0.4361, 0.2225, 0.0139),
        "r": (0.3851, 0.7169, 0.0971),
        "b": (0.1431, 0.0606, 0.7141),
    }
    tags = {
        f"{name}XYZ": b"XYZ " + bytes(4) + encode_fixed_point(*xyz)
        for name, xyz in primaries.items()
    }
    return build_icc_profile(
        b"mntr", b"RGB ", b"XYZ ", tags | {f"{name}TRC": LINEAR_CURVE for name in "rgb"}
    )


def build_black_cmyk_profile():
    """Build a CMYK profile that maps any ink to black."""
    lab = bytes([255, 128, 128]) + bytes([0, 128, 128]) * 15
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + encode_fixed_point(*np.eye(3).flat)
    return build_icc_profile(b"prtr", b"CMYK", b"Lab ", {"A2B0": table + ramp * 4 + lab + ramp * 3})


SWAPPED_PROFILE = build_swapped_rgb_profile()
GRAY_PROFILE = build_icc_profile(b"mntr", b"GRAY", b"XYZ ", {"kTRC": LINEAR_CURVE})


def read_pixel(path):
    return read_image(path).getpixel((8, 8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_read_image_applies_rgb_profile_once(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (16, 16), (128, 55, 255)).save(path, icc_profile=SWAPPED_PROFILE, quality=100)
    expected = pytest.approx((128, 188, 255), abs=3)  # linear 0.5 is 188 in sRGB
    assert read_pixel(path) == expected
    assert read_pixel(read_image(path)) == expected
    with Image.open(path) as opened:
        assert read_pixel(opened) == expected
        assert opened.info["icc_profile"] == SWAPPED_PROFILE


@pytest.mark.parametrize(
    ("mode", "color", "profile", "suffix", "expected"),
    [
        ("L", 128, GRAY_PROFILE, "jpg", (188, 188, 188)),
        ("I;16", 128 * 257, GRAY_PROFILE, "png", (188, 188, 188)),
        ("LA", (128, 128), GRAY_PROFILE, "png", (221, 221, 221)),
        ("P", (128, 0, 0), SWAPPED_PROFILE, "png", (0, 188, 0)),
        ("RGBA", (128, 0, 0, 128), SWAPPED_PROFILE, "png", (127, 221, 127)),
        ("CMYK", (255, 0, 0, 0), build_black_cmyk_profile(), "jpg", (0, 0, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_image_applies_profile_in_other_modes(
    tmp_path, mode, color, profile, suffix, expected
):
    Image.new(mode, (16, 16), color).save(tmp_path / f"a.{suffix}", icc_profile=profile)
    assert read_pixel(tmp_path / f"a.{suffix}") == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    "profile",
    [b"junk", SWAPPED_PROFILE[:200], GRAY_PROFILE],
    ids=["invalid", "truncated", "wrong_mode"],
)
def test_read_image_ignores_unusable_profile(tmp_path, profile):
    Image.new("RGB", (16, 16), (128, 55, 255)).save(tmp_path / "a.png", icc_profile=profile)
    assert read_pixel(tmp_path / "a.png") == (128, 55, 255)


def test_srgb_profile_needs_no_transform():
    assert _build_srgb_transform(SRGB_PROFILE, "RGB") is None


def test_read_label_values_ignores_profile(tmp_path):
    Image.new("L", (2, 2), 128).save(tmp_path / "a.png", icc_profile=GRAY_PROFILE)
    assert (read_label_values(tmp_path / "a.png") == 128).all()


def test_read_image_applies_heic_orientation_and_profile_once(tmp_path, monkeypatch):
    Image.init()
    # Other libraries that the tests use register the plugin.
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    stored = Image.new("RGB", (64, 32), "white")
    stored.paste((128, 55, 255), (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x112] = 6  # the left side is the top
    path = tmp_path / "a.heic"
    pillow_heif.from_pillow(stored).save(
        path, exif=exif.tobytes(), icc_profile=SWAPPED_PROFILE, quality=95
    )
    assert read_image(path).size == read_image_size(path) == (32, 64)
    assert read_pixel(path) == pytest.approx((128, 188, 255), abs=4)
    assert "HEIF" not in Image.ID
