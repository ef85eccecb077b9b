"""Repairing JPEG files that have all their image data but no end-of-image marker."""

import io
import re
from typing import BinaryIO

from PIL import Image

JPEG_SIGNATURE = b"\xff\xd8\xff"
END_OF_IMAGE = b"\xff\xd9"
# In scan data, 0xFF is followed only by a stuffed zero, a restart marker or a fill byte.
END_OF_SCAN_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]|\Z")
PADDINGS = b"\x00" * 32, b"\xaa" * 32  # longer than libjpeg's look-ahead


def _is_scan_complete(content: bytes) -> bool:
    """Return whether the pixels are independent of any bytes that follow `content`."""
    try:
        first, second = (Image.open(io.BytesIO(content + pad)).tobytes() for pad in PADDINGS)
    except OSError:
        return False
    return first == second


def restore_end_marker(file: BinaryIO, max_pixels: int) -> BinaryIO:
    """Terminate a complete baseline JPEG. Some cameras write a trailer in place of the marker.

    Args:
        file: A seekable image file of any format.
        max_pixels: A larger image is not examined.

    Returns:
        An in-memory copy with the marker, or `file` if it is not such a JPEG or is truncated. The
        position is arbitrary.
    """
    file.seek(0)
    if file.read(3) != JPEG_SIGNATURE:
        return file
    file.seek(-2, io.SEEK_END)
    if file.read() == END_OF_IMAGE:
        return file
    with Image.open(file) as image:  # leaves the position at the start of the first scan
        if image.width * image.height > max_pixels or image.info.get("progressive"):
            return file
        scan_start = file.tell()
    file.seek(0)
    content = file.read()
    scan_end = END_OF_SCAN_PATTERN.search(content, scan_start)
    assert scan_end is not None
    content = content[: scan_end.start()]
    if scan_end[0] == END_OF_IMAGE or not _is_scan_complete(content):
        return file
    return io.BytesIO(content + END_OF_IMAGE)
