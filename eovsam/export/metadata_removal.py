"""Copying image files without their metadata, and without decoding or recompressing their pixels.

Each format has an allowlist of the blocks that decoding, color management and georeferencing need.
All others are removed: EXIF with its GPS position and orientation, XMP, IPTC, comments, thumbnails,
and any data after the image, such as the video of a motion photo.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from eovsam.data.io.image_formats import strip_rejected_png_metadata
from eovsam.export.geotiff import JP2_GEO_SIGNATURES
from eovsam.export.tiff_metadata import strip_tiff_metadata

# Byte stuffing (0x00), restart markers and fill bytes (0xff) do not end the entropy-coded data.
JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
JPEG_START_OF_SCAN, JPEG_END_OF_IMAGE, JPEG_COMMENT = 0xDA, 0xD9, 0xFE
JPEG_APP0, JPEG_APP15 = 0xE0, 0xEF
JFIF_HEADER_BYTES = 12  # the fields before the thumbnail's size
JPEG_COLOR_SEGMENTS = {0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}  # marker -> payload prefix
PNG_CHUNK_TYPES = frozenset(b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP sBIT cICP pHYs".split())
WEBP_CHUNK_TYPES = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ICCP", b"ANIM", b"ANMF")
WEBP_EXIF_AND_XMP_FLAGS = 0x0C
JP2_BOX_TYPES = (b"jP  ", b"ftyp", b"rreq", b"jp2h")
JP2_START_OF_TILE, JP2_COMMENT = b"\xff\x90", b"\xff\x64"


def _strip_jpeg_metadata(source: BinaryIO, destination: BinaryIO) -> None:
    data, offset, is_in_scan = source.read(), 2, False
    destination.write(data[:2])
    while True:
        match = JPEG_MARKER_PATTERN.search(data, offset)
        start = match.start() if match else len(data)
        if is_in_scan:
            destination.write(data[offset:start])
        if not match or (marker := data[start + 1]) == JPEG_END_OF_IMAGE:
            break
        offset = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        payload, is_in_scan = data[start + 4 : offset], marker == JPEG_START_OF_SCAN
        is_metadata = JPEG_APP0 <= marker <= JPEG_APP15 or marker == JPEG_COMMENT
        is_color = marker in JPEG_COLOR_SEGMENTS and payload.startswith(JPEG_COLOR_SEGMENTS[marker])
        if marker == JPEG_APP0 and payload.startswith(b"JFIF\0"):  # it selects YCbCr
            header = payload[:JFIF_HEADER_BYTES] + b"\0\0"  # a thumbnail of 0x0 pixels
            destination.write(struct.pack(">BBH", 0xFF, marker, len(header) + 2) + header)
        elif is_color or not is_metadata:
            destination.write(data[start:offset])
    destination.write(bytes([0xFF, JPEG_END_OF_IMAGE]))


def _strip_png_metadata(source: BinaryIO, destination: BinaryIO) -> None:
    source = strip_rejected_png_metadata(source)
    source.seek(0)
    destination.write(source.read(8))
    while len(header := source.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type in PNG_CHUNK_TYPES:
            destination.write(header + source.read(length + 4))  # with the CRC
        else:
            source.seek(length + 4, io.SEEK_CUR)
        if chunk_type == b"IEND":
            break


def _strip_webp_metadata(source: BinaryIO, destination: BinaryIO) -> None:
    _, riff_length = struct.unpack("<4sI", source.read(8))
    body = io.BytesIO(source.read(riff_length))
    output = bytearray(body.read(4))
    while len(header := body.read(8)) == 8:
        chunk_type, length = struct.unpack("<4sI", header)
        payload = bytearray(body.read(length + length % 2))  # chunks are padded to an even length
        if chunk_type == b"VP8X":
            payload[0] &= ~WEBP_EXIF_AND_XMP_FLAGS
        if chunk_type in WEBP_CHUNK_TYPES:
            output += header + payload
    destination.write(struct.pack("<4sI", b"RIFF", len(output)) + output)


def _strip_codestream_comments(codestream: bytes) -> bytes:
    """Remove the comments from the main header of a JPEG 2000 codestream."""
    parts, offset = [codestream[:2]], 2
    while (marker := codestream[offset : offset + 2]) not in (JP2_START_OF_TILE, b""):
        end = offset + 2 + int.from_bytes(codestream[offset + 2 : offset + 4])
        if marker != JP2_COMMENT:
            parts.append(codestream[offset:end])
        offset = end
    return b"".join([*parts, codestream[offset:]])


def _strip_jp2_metadata(source: BinaryIO, destination: BinaryIO) -> None:
    data, offset = source.read(), 0
    while offset + 8 <= len(data):
        length, box_type = struct.unpack_from(">I4s", data, offset)
        start = offset + 8
        if length == 1:  # a 64-bit length follows
            length, start = int.from_bytes(data[start : start + 8]), start + 8
        offset = offset + length if length else len(data)  # 0 extends to the end of the file
        payload = data[start:offset]
        is_georeference = box_type in (b"uuid", b"asoc") and any(
            signature in payload[:32] for signature in JP2_GEO_SIGNATURES
        )
        if box_type == b"jp2c":
            payload = _strip_codestream_comments(payload)
        elif not (is_georeference or box_type in JP2_BOX_TYPES):
            continue
        destination.write(struct.pack(">I4s", len(payload) + 8, box_type) + payload)


def _copy_bmp(source: BinaryIO, destination: BinaryIO) -> None:
    destination.write(source.read())  # the format has no metadata


class CopyableFormat(NamedTuple):
    """An image format whose files can be copied without their metadata.

    Attributes:
        signature: A regular expression that matches the start of a file.
        suffixes: The suffixes that Ultralytics and Datumaro accept for it, the usual one first.
        strip_metadata: Copies a source file, which is at offset 0, to a destination file.
    """

    signature: bytes
    suffixes: tuple[str, ...]
    strip_metadata: Callable[[BinaryIO, BinaryIO], None]


JPEG_FORMAT = CopyableFormat(rb"\xff\xd8\xff", (".jpg", ".jpeg"), _strip_jpeg_metadata)
COPYABLE_FORMATS = (
    JPEG_FORMAT,
    CopyableFormat(rb"\x89PNG", (".png",), _strip_png_metadata),
    CopyableFormat(rb"II[*+]\x00|MM\x00[*+]", (".tif", ".tiff"), strip_tiff_metadata),
    CopyableFormat(rb"RIFF....WEBP", (".webp",), _strip_webp_metadata),
    CopyableFormat(rb"\x00\x00\x00\x0cjP  ", (".jp2",), _strip_jp2_metadata),
    CopyableFormat(rb"BM", (".bmp",), _copy_bmp),
)


def detect_copyable_format(file: BinaryIO) -> CopyableFormat | None:
    """Identify a file's format by its content, because its suffix may be wrong.

    Args:
        file: An image file at offset 0. It is left at offset 0.

    Returns:
        An element of `COPYABLE_FORMATS`, or None for any other format.
    """
    header = file.read(12)
    file.seek(0)
    matches = (item for item in COPYABLE_FORMATS if re.match(item.signature, header, re.DOTALL))
    return next(matches, None)
