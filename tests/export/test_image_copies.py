"""The image copies of a dataset: their names, orientation, metadata, georeferencing and modes."""

import io
import json
import stat
import struct

import numpy as np
import pillow_heif
import pytest
import rasterio
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin
from rasterio.control import GroundControlPoint
from rasterio.transform import GCPTransformer

from eovsam import save_dataset
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.data.io.images import read_image
from tests.export.overlapping_result import IMAGE, OVERLAPPING_RESULT
from tests.synthetic_data import build_synthetic_result

PRIVATE_TEXT = "12 Private Lane"
XMP = f"<x:xmpmeta>{PRIVATE_TEXT}</x:xmpmeta>".encode()
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
TRANSFORM = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000)
WORLD_FILE = "0.5\n0\n0\n-0.5\n500000.25\n4099999.75\n"
PNG_TEXT = PngImagePlugin.PngInfo()
PNG_TEXT.add_text("Location", PRIVATE_TEXT)


def build_exif(orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Artist] = PRIVATE_TEXT
    exif[ExifTags.IFD.GPSInfo] = {
        ExifTags.GPS.GPSLatitude: (51.0, 30.0, 2.0),
        ExifTags.GPS.GPSMapDatum: PRIVATE_TEXT,
    }
    return exif.tobytes()


def export_images(paths, format="coco_instances"):
    """Export images whose only object is their brightest pixels, and return the dataset's path."""
    pairs = []
    for path in paths:
        image = read_image(path)
        mask = np.asarray(image.convert("L")) > 128
        pairs.append((path, build_synthetic_result(["light"], [(1, 0, mask)], image)))
    directory = paths[0].parent
    save_dataset(pairs, format, directory / "out", images=directory)
    return directory / "out"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {"xmp": XMP, "comment": PRIVATE_TEXT, "restart_marker_blocks": 1}),
        ("a.JPEG", {"progressive": True}),
        ("a.jpg", {"format": "MPO", "save_all": True, "append_images": [IMAGE]}),
        ("a.png", {"pnginfo": PNG_TEXT}),
        ("a.webp", {"xmp": XMP}),
        ("a.webp", {"lossless": True}),
        ("a.tif", {"dpi": (300, 300)}),
        ("a.tiff", {"big_tiff": True}),
    ],
)
def test_copy_has_same_pixels_and_profile_but_no_metadata(tmp_path, name, options):
    IMAGE.save(tmp_path / name, exif=build_exif(), icc_profile=ICC_PROFILE, **options)
    assert Image.open(tmp_path / name).getexif().get_ifd(ExifTags.IFD.GPSInfo)
    with open(tmp_path / name, "ab") as file:
        file.write(XMP)  # a motion photo has its video here
    copy_path = export_images([tmp_path / name]) / "images" / name
    copy = Image.open(copy_path)
    assert PRIVATE_TEXT.encode() not in copy_path.read_bytes()
    assert not copy.getexif().get_ifd(ExifTags.IFD.GPSInfo)
    assert copy.info["icc_profile"] == ICC_PROFILE
    assert copy.tobytes() == Image.open(tmp_path / name).tobytes()


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_jpeg_copy_equals_file_saved_without_metadata(tmp_path, mode):
    expected = io.BytesIO()
    IMAGE.convert(mode).save(expected, "JPEG")
    IMAGE.convert(mode).save(tmp_path / "a.jfif", exif=build_exif(), comment=PRIVATE_TEXT)
    copy_path = export_images([tmp_path / "a.jfif"]) / "images/a.jpg"
    assert copy_path.read_bytes() == expected.getvalue()


def test_jp2_copy_loses_comment_and_xml_box(tmp_path):
    IMAGE.save(tmp_path / "a.jp2", comment=PRIVATE_TEXT)
    with open(tmp_path / "a.jp2", "ab") as file:
        file.write(struct.pack(">I4s", len(XMP) + 8, b"xml ") + XMP)
    copy_path = export_images([tmp_path / "a.jp2"]) / "images/a.jp2"
    assert PRIVATE_TEXT.encode() not in copy_path.read_bytes()
    assert Image.open(copy_path).tobytes() == IMAGE.tobytes()


def test_big_endian_16_bit_tiff_copy_keeps_samples(tmp_path):
    samples = np.asarray(IMAGE, np.uint16) * 200
    tifffile.imwrite(tmp_path / "a.tif", samples, byteorder=">", description=PRIVATE_TEXT)
    copy_path = export_images([tmp_path / "a.tif"]) / "images/a.tif"
    assert PRIVATE_TEXT.encode() not in copy_path.read_bytes()
    assert np.array_equal(tifffile.imread(copy_path), samples)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"nodata": 0, "compress": "lzw", "predictor": 2}),
        ("a.tif", {"compress": "jpeg", "photometric": "ycbcr", "tiled": True}),
        ("a.jp2", {"driver": "JP2OpenJPEG"}),
        ("a.png", {"driver": "PNG"}),  # GDAL writes a.png.aux.xml
    ],
)
def test_copy_keeps_georeferencing_and_mask_but_not_gdal_metadata(
    tmp_path, result_saver, name, options
):
    profile = {"driver": "GTiff", "crs": "EPSG:32633", "transform": TRANSFORM} | options
    path = tmp_path / name
    with rasterio.open(path, "w", width=60, height=40, count=3, dtype="uint8", **profile) as file:
        file.write(np.moveaxis(np.asarray(IMAGE), 2, 0))
        file.update_tags(EXIF_GPSMapDatum=PRIVATE_TEXT)
        if "tiled" in options:
            file.write_mask(np.tri(40, 60, dtype=bool))
    image_directory = result_saver("yolo", name=name) / "images"
    assert not any(PRIVATE_TEXT.encode() in item.read_bytes() for item in image_directory.iterdir())
    with rasterio.open(path) as source, rasterio.open(image_directory / name) as copy:
        assert (copy.crs.to_epsg(), copy.transform) == (32633, TRANSFORM)
        assert (copy.nodata, copy.compression) == (source.nodata, source.compression)
        assert np.array_equal(copy.read(), source.read())
        assert np.array_equal(copy.read_masks(), source.read_masks())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_world_file_image_copy_covers_same_ground(tmp_path, orientation):
    image = Image.new("RGB", (60, 40))
    image.putpixel((7, 3), (255, 255, 255))
    image.save(tmp_path / "a.png", exif=build_exif(orientation))
    (tmp_path / "a.pgw").write_text(WORLD_FILE)
    copy_name = "a.png" if orientation == 1 else "a.tif"
    with rasterio.open(export_images([tmp_path / "a.png"]) / "images" / copy_name) as copy:
        ((row, column),) = np.argwhere(copy.read(1))
        assert copy.xy(row, column) == (500_003.75, 4_099_998.25)


def test_rotated_copy_has_rotated_control_points(tmp_path):
    points = [GroundControlPoint(y, x, 10 + x, 50 - y) for x in (0, 60) for y in (0, 40)]
    path = tmp_path / "a.png"
    with rasterio.open(path, "w", "PNG", 60, 40, 1, "EPSG:4326", dtype="uint8", gcps=points):
        pass
    IMAGE.save(path, exif=build_exif(6))  # the stored bottom left corner is shown at the top left
    with rasterio.open(export_images([path]) / "images/a.tif") as copy:
        assert GCPTransformer(copy.gcps[0]).xy(0, 0, offset="ul") == pytest.approx((10, 10))


@pytest.mark.parametrize("format", ["coco_instances", "coco_panoptic"])
def test_rotated_images_align_with_masks_in_pillow_and_datumaro(tmp_path, format):
    import datumaro

    paths = [tmp_path / f"{orientation}.jpg" for orientation in range(2, 9)]
    paths += [tmp_path / name for name in ("6.png", "8.webp", "3.tif")]
    for path in paths:
        IMAGE.save(path, exif=build_exif(int(path.stem)))
    output_directory = export_images(paths, format)
    for entry in json.loads((output_directory / "annotations.json").read_text())["images"]:
        copy = Image.open(output_directory / "images" / entry["file_name"])
        with open(tmp_path / entry["source_file_name"], "rb") as file:
            assert copy.tobytes() == ImageOps.exif_transpose(Image.open(file)).tobytes()
        assert (copy.size, dict(copy.getexif())) == ((entry["width"], entry["height"]), {})
    items = list(datumaro.Dataset.import_from(str(output_directory), format))
    assert len(items) == len(paths)
    for item in items:
        (mask,) = (a for a in item.annotations if a.type == datumaro.AnnotationType.mask)
        rgb = Image.fromarray(item.media.data.astype(np.uint8)[..., ::-1])
        assert np.array_equal(mask.image, np.asarray(rgb.convert("L")) > 128)


@pytest.mark.parametrize(
    ("format", "labels"),
    [
        ("coco_instances", "annotations.json"),
        ("coco_panoptic", "annotations.json"),
        ("labelme", "images"),
        ("yolo", "data.yaml"),
    ],
)
def test_every_recorded_name_is_a_copy_that_training_reads(tmp_path, format, labels):
    names = "a.jpg", "a.png", "a.gif", "b.avif", "c.jfif", "line\nbreak.bmp"
    for name in names:
        IMAGE.save(tmp_path / name)
    for name in ("d.heic", "heif_content.jpg"):
        pillow_heif.from_pillow(IMAGE).save(tmp_path / name, exif=build_exif())
    pairs = [(path, OVERLAPPING_RESULT) for path in sorted(tmp_path.iterdir())]
    save_dataset(pairs, format, tmp_path / "out", images=tmp_path)
    dataset = read_custom_dataset(tmp_path / "out/images", tmp_path / "out" / labels, None, ())
    assert len({record.image_path for record in dataset.records}) == len(pairs)
    for record in dataset.records:
        assert Image.open(record.image_path).size == (60, 40)
        assert PRIVATE_TEXT.encode() not in record.image_path.read_bytes()


@pytest.mark.parametrize("format", ["yolo", "cutouts"])
@pytest.mark.parametrize("mode", [0o600, 0o400])
def test_copies_and_cutouts_have_mode_of_source(tmp_path, format, mode):
    paths = [tmp_path / "copied.png", tmp_path / "converted.gif"]
    for path in paths:
        IMAGE.save(path)
        path.chmod(mode)
    copies = export_images(paths, format).rglob("*.png")
    assert [stat.S_IMODE(path.stat().st_mode) for path in copies] == [mode, mode]
