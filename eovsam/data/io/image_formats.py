"""Opening image files with Pillow, including some that `Image.open` rejects."""

import io
import struct
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageFile, PngImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")


def get_source_name(source: Path | bytes) -> str:
    """Name an image source for an error message.

    Args:
        source: A path, or the content of a file.

    Returns:
        The path, or "the image".
    """
    return str(source) if isinstance(source, Path) else "the image"


def strip_rejected_png_metadata(file: BinaryIO) -> BinaryIO:
    """Remove the text and ICC chunks for which Pillow would reject a PNG.

    Pillow's size limits on these chunks still apply, so none is decompressed beyond them.

    Args:
        file: A seekable image file of any format.

    Returns:
        An in-memory copy without those chunks, or `file` if it has none. The position is arbitrary.
    """
    file.seek(0)
    if file.read(8) != PNG_SIGNATURE:
        return file
    parser = PngImagePlugin.PngStream(file)
    rejected_types: set[bytes] = set()
    rejected_ranges = []
    while len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        start = file.tell()
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        if chunk_type in (*PNG_TEXT_CHUNK_TYPES, b"iCCP") and chunk_type not in rejected_types:
            try:
                parser.crc(chunk_type, parser.call(chunk_type, start, length))
            except ValueError, SyntaxError, IndexError:
                rejected_types.add(chunk_type)
        end = start + length + 4  # includes the CRC
        if chunk_type in rejected_types:
            rejected_ranges.append((start - 8, end))
        file.seek(end)
    if not rejected_ranges:
        return file
    stripped = io.BytesIO()
    file.seek(0)
    for start, end in rejected_ranges:
        stripped.write(file.read(start - file.tell()))
        file.seek(end)
    stripped.write(file.read())
    return stripped


def open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """Open an image as `Image.open` does, and HEIF too, without registering a global plugin.

    Args:
        file: A seekable image file.

    Returns:
        The image, not yet loaded.

    Raises:
        PIL.UnidentifiedImageError: If the format is unknown.
    """
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        file.seek(0)
        if file.read(8)[4:] != b"ftyp":
            raise
    from pillow_heif import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)
