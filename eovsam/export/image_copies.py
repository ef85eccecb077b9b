"""The copy of an image in a dataset: upright, without metadata, and with its georeferencing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

from PIL import ExifTags, Image

from eovsam.data.io import tiff
from eovsam.data.io.images import read_applied_orientation
from eovsam.errors import require
from eovsam.export.geotiff import Georeference, find_world_file, may_be_georeferenced
from eovsam.export.metadata_removal import JPEG_FORMAT, CopyableFormat, detect_copyable_format

BLURRED_JPEG_QUALITY = 95
MAX_JPEG_SIZE = 65_500  # pixels per side; the limit of libjpeg
OLD_JPEG_COMPRESSION = 6  # in a TIFF; its tags point into a JPEG stream that may have metadata
AUX_XML_GEOREFERENCE_TAGS = ("SRS", "GeoTransform", "GCPList")
FileOpener = Callable[[str], AbstractContextManager[BinaryIO]]  # creates the copy's stem + a suffix


def _can_copy_pixel_data(path: Path, source: BinaryIO) -> bool:
    """Return whether the stored pixel data, without any metadata, is the image that was labeled."""
    tags = tiff.read_tags(source)
    source.seek(0)
    is_old_jpeg = tags is not None and tags.get(ExifTags.Base.Compression) == OLD_JPEG_COMPRESSION
    return not is_old_jpeg and read_applied_orientation(path) is None


def _copy_georeference_sidecars(path: Path, copy_suffix: str, open_output: FileOpener) -> None:
    """Copy the world file, and the georeferencing in `.aux.xml`, which may also hold EXIF."""
    if world_path := find_world_file(path):
        with open_output(world_path.suffix if copy_suffix == path.suffix else ".wld") as file:
            file.write(world_path.read_bytes())
    if (aux_path := path.with_name(f"{path.name}.aux.xml")).exists():
        root = ElementTree.parse(aux_path).getroot()
        root[:] = [
            element
            for element in root
            if element.tag in AUX_XML_GEOREFERENCE_TAGS or element.get("domain") == "RPC"
        ]
        if len(root):
            with open_output(f"{copy_suffix}.aux.xml") as file:
                file.write(ElementTree.tostring(root))


def _encode_image(
    path: Path, image: Image.Image, allows_jpeg: bool, open_output: FileOpener
) -> str:
    """Write `image` in place of the file `path`, and return the suffix that it was given."""
    if path.is_file() and may_be_georeferenced(path):
        require("rasterio")
        if georeference := Georeference.from_file(path, image.info.get("no_data")):
            with open_output(".tif") as file:
                file.write(georeference.encode_upright_image(image))
            return ".tif"
    if allows_jpeg and max(image.size) <= MAX_JPEG_SIZE:
        with open_output(".jpg") as file:
            image.save(file, "JPEG", quality=BLURRED_JPEG_QUALITY)
        return ".jpg"
    with open_output(".png") as file:
        image.save(file, "PNG", compress_level=3)
    return ".png"


def _choose_suffix(path: Path, copyable_format: CopyableFormat) -> str:
    suffixes = copyable_format.suffixes
    return path.suffix if path.suffix.lower() in suffixes else suffixes[0]


def write_image_copy(
    path: Path, load_image: Callable[[], Image.Image], is_blurred: bool, open_output: FileOpener
) -> str:
    """Write an image so that every reader sees the pixel grid that its masks refer to.

    The compressed data is copied if possible. An image that has an EXIF orientation, which only
    some readers apply, or that has another format, is decoded and stored losslessly.

    Args:
        path: The source image file. It need not exist.
        load_image: Returns the upright RGB image. Called only if the image is encoded.
        is_blurred: `load_image` returns a blurred image, so the source must not be copied.
        open_output: Creates an output file, given the text that follows the copy's stem.

    Returns:
        The suffix of the copy.

    Raises:
        InputError: The image is unreadable, or its georeferencing cannot be rotated with it.
    """
    copyable_format = None
    if path.is_file():
        with open(path, "rb") as source:
            copyable_format = detect_copyable_format(source)
            if copyable_format and not is_blurred and _can_copy_pixel_data(path, source):
                suffix = _choose_suffix(path, copyable_format)
                with open_output(suffix) as file:
                    copyable_format.strip_metadata(source, file)
                _copy_georeference_sidecars(path, suffix, open_output)
                return suffix
    allows_jpeg = is_blurred and copyable_format is JPEG_FORMAT
    return _encode_image(path, load_image(), allows_jpeg, open_output)
