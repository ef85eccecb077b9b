"""Copying a TIFF file with only the tags that its pixels and its georeferencing need."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO
from xml.etree import ElementTree

import tifftools
from PIL import TiffTags as tag_types

from eovsam.data.io import tiff

SUBFILE_TYPE_TAG = 254
OVERVIEW_FLAG, MASK_FLAG = 1, 4  # bits of the subfile type
RETAINED_TAGS = frozenset(
    (
        *(SUBFILE_TYPE_TAG, 256, 257, 258, 277, 284, 338, 339),  # size and sample layout
        *(273, 278, 279, 322, 323, 324, 325),  # strips and tiles
        *(259, 266, 292, 293, 317, 347, 50674),  # compression
        *(262, 301, 318, 319, 320, 332, 529, 530, 531, 532, 34675),  # color
        *(282, 283, 296),  # resolution
        *(*tiff.GEOREFERENCE_TAGS, 34736, 34737, tiff.GDAL_METADATA_TAG, tiff.GDAL_NO_DATA_TAG),
    )
)


def _filter_gdal_metadata(xml: bytes) -> bytes:
    """Keep the bands' names, roles and scales. GDAL copies EXIF fields into the other items."""
    root = ElementTree.fromstring(xml)
    root[:] = [item for item in root if item.get("role")]
    return ElementTree.tostring(root)


def _convert_tag(tags: tiff.TiffTags, tag: int) -> dict[str, Any]:
    """Convert a tag from Pillow's representation to that of tifftools."""
    datatype, value = tags.tagtype[tag], tags[tag]
    values: Any = value if isinstance(value, tuple | bytes) else (value,)
    if datatype == tag_types.ASCII:
        values = value.encode("latin-1")  # the inverse of Pillow's decoding
        if tag == tiff.GDAL_METADATA_TAG:
            values = _filter_gdal_metadata(values)
    elif datatype in (tag_types.RATIONAL, tag_types.SIGNED_RATIONAL):
        values = [part for ratio in values for part in (ratio.numerator, ratio.denominator)]
    return {"datatype": datatype, "data": values}


def _iterate_directories(file: BinaryIO) -> Iterator[tiff.TiffTags]:
    """Yield the tags of the first image and of its masks, and a GeoTIFF's overviews.

    Each element is valid only until the next is requested.
    """
    tags = tiff.read_tags(file)
    assert tags is not None
    keeps_overviews = tiff.is_georeferenced(tags)  # in any other file, they are thumbnails
    yield tags
    visited_offsets = {0, tags.offset}
    while tags.next not in visited_offsets:
        visited_offsets.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        flags = tags.get(SUBFILE_TYPE_TAG, 0)
        if not flags & (OVERVIEW_FLAG | MASK_FLAG):
            break  # the next page
        if keeps_overviews or not flags & OVERVIEW_FLAG:
            yield tags


def strip_tiff_metadata(source: BinaryIO, destination: BinaryIO) -> None:
    """Copy the compressed strips or tiles of a TIFF's first image, with only `RETAINED_TAGS`.

    The tags are read with Pillow, because tifftools never returns from cyclic directory offsets.

    Args:
        source: A TIFF or BigTIFF file, at offset 0.
        destination: An empty, seekable file.
    """
    header, source_size = source.read(4), source.seek(0, io.SEEK_END)
    directories = [
        {
            "tags": {tag: _convert_tag(tags, tag) for tag in RETAINED_TAGS.intersection(tags)},
            "path_or_fobj": source,
            "size": source_size,
        }
        for tags in _iterate_directories(source)
    ]
    tifftools.write_tiff(
        directories, destination, bigEndian=header.startswith(b"MM"), bigtiff=b"+" in header
    )
