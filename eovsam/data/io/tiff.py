"""Reading TIFF files through GDAL: any bands, sample type, layout and compression, and no-data."""

import importlib.util
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL import TiffImagePlugin as tiff

from eovsam.data.io.bit_depth import to_uint8
from eovsam.data.io.image_formats import get_source_name
from eovsam.errors import InputError

TiffTags = tiff.ImageFileDirectory_v2
GEOREFERENCE_TAGS = (33550, 33922, 34264, 34735, 50844)  # scale, tie points, matrix, keys, RPC
GDAL_METADATA_TAG, GDAL_NO_DATA_TAG = 42112, 42113
SUBFILE_TYPE_TAG, OVERVIEW_OR_MASK_BITS = 254, 0b101
# None, three CCITT fax schemes, LZW, old and new JPEG, Deflate, PackBits and old Deflate; then LZMA
# and Zstandard, which Pillow's wheels include.
PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946, 34925, 50000)
WHITE_IS_ZERO = 0  # a value of the PhotometricInterpretation tag
RGB_BAND_NAMES = ("red", "green", "blue")


def read_tags(file: BinaryIO) -> TiffTags | None:
    """Read the tags of a TIFF file's first image.

    Args:
        file: A seekable file of any format.

    Returns:
        The tags, or None if the file is not a TIFF.

    Raises:
        OSError: If the tag directory is corrupt or truncated.
    """
    file.seek(0)
    header = file.read(16)
    if header[:4] not in tiff.PREFIXES:
        return None
    is_big_tiff = 43 in header[2:4]
    tags = TiffTags(header if is_big_tiff else header[:8])
    file.seek(tags.next)
    tags.load(file)
    if tiff.IMAGEWIDTH not in tags:
        raise OSError("its TIFF tag directory is corrupt or truncated.")
    return tags


def has_several_pages(file: BinaryIO) -> bool:
    """Check whether a TIFF file has a second image that is not an overview or a mask.

    Args:
        file: A seekable TIFF file.

    Returns:
        Whether there is a second page.
    """
    tags, visited_offsets = read_tags(file), set()
    while tags and tags.next and tags.next not in visited_offsets:
        visited_offsets.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        if tiff.IMAGEWIDTH in tags and not tags.get(SUBFILE_TYPE_TAG, 0) & OVERVIEW_OR_MASK_BITS:
            return True
    return False


def is_georeferenced(tags: TiffTags) -> bool:
    """Check for GeoTIFF or RPC tags.

    Args:
        tags: The result of `read_tags`.

    Returns:
        Whether any of `GEOREFERENCE_TAGS` is present.
    """
    return any(tag in tags for tag in GEOREFERENCE_TAGS)


def can_pillow_decode(tags: TiffTags) -> bool:
    """Check whether Pillow supports a file's layout, sample type and compression.

    Args:
        tags: The result of `read_tags`.

    Returns:
        Whether Pillow returns the stored values.
    """
    sample_count = tags.get(tiff.SAMPLESPERPIXEL, 1)
    bits = tags.get(tiff.BITSPERSAMPLE, (1,))[:1] * min(sample_count, 8)
    sample_format = tags.get(tiff.SAMPLEFORMAT, (1,))[:1]
    photometric = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, WHITE_IS_ZERO)
    extra_samples = tags.get(tiff.EXTRASAMPLES, ())
    layout = tags.prefix, photometric, sample_format, 1, bits, extra_samples
    is_planar = sample_count > 1 and tags.get(tiff.PLANAR_CONFIGURATION) == 2
    is_sparse = 0 in tags.get(tiff.TILEBYTECOUNTS, tags.get(tiff.STRIPBYTECOUNTS, ()))
    return (
        layout in tiff.OPEN_INFO
        and not is_sparse
        and tags.get(tiff.COMPRESSION, 1) in PILLOW_COMPRESSIONS
        and not (is_planar and (bits[0] > 8 or sample_count == 2))
        and (sample_format, bits) != ((2,), (8,))  # Pillow reads int8 as uint8
    )


def needs_gdal(tags: TiffTags) -> bool:
    """Check whether a file must be read with GDAL to be displayed correctly.

    Args:
        tags: The result of `read_tags`.

    Returns:
        Whether Pillow cannot decode it, or would ignore its no-data value, band roles or mask.
    """
    if not can_pillow_decode(tags) or GDAL_NO_DATA_TAG in tags:
        return True
    metadata = str(tags.get(GDAL_METADATA_TAG))
    if 'role="colorinterp"' in metadata or 'role="description"' in metadata:
        return True
    return is_georeferenced(tags) and (
        tiff.EXTRASAMPLES in tags
        or tags.get(tiff.BITSPERSAMPLE, (1,))[0] > 8
        or tags.next != 0  # a subsequent image may be a mask
    )


@contextmanager
def open_dataset(source: Path | bytes) -> Iterator[Any]:
    """Open a TIFF with rasterio.

    Args:
        source: A path, or the content of a file.

    Yields:
        The rasterio dataset.

    Raises:
        InputError: If rasterio is not installed.
        OSError: If rasterio fails to open or read the file.
    """
    if importlib.util.find_spec("rasterio") is None:
        raise InputError(
            f"Cannot read {get_source_name(source)}: this type of TIFF requires the `geo` extra. "
            "Run `pip install rasterio`."
        )
    import rasterio

    try:
        with rasterio.Env():
            with warnings.catch_warnings(
                action="ignore", category=rasterio.errors.NotGeoreferencedWarning
            ):
                # GDAL would interpret some relative paths as URLs.
                file = source.absolute() if isinstance(source, Path) else io.BytesIO(source)
                dataset = rasterio.open(file, driver="GTiff")
            with dataset as opened_dataset:
                yield opened_dataset
    except rasterio.errors.RasterioError as error:
        raise OSError(str(error.__cause__ or error)) from error


def _select_display_bands(dataset: Any) -> list[int]:
    """Return the 1-based RGB bands by name or role; else the first three, or only the first."""
    roles = [role.name for role in dataset.colorinterp]
    names = [(name or "").strip().lower() for name in dataset.descriptions]
    for labels in (names, roles):  # names first: GDAL gives any three uint8 bands the RGB roles
        if set(RGB_BAND_NAMES) <= set(labels):
            return [labels.index(color) + 1 for color in RGB_BAND_NAMES]
    bands = [index for index, role in enumerate(roles, 1) if role != "alpha"] or [1]
    return bands[:3] if len(bands) >= 3 else bands[:1]


def _read_alpha(dataset: Any) -> NDArray | None:
    roles = [role.name for role in dataset.colorinterp]
    return dataset.read(roles.index("alpha") + 1) if "alpha" in roles else None


def _is_validity_mask(alpha: NDArray) -> bool:
    """Return whether most nonzero values of `alpha` are opaque, as in a real mask.

    GDAL gives any fourth uint8 band the alpha role, even if it is near infrared.
    """
    max_value = alpha.max()
    return bool(
        max_value in (0, 1, 255, 65535)
        and np.count_nonzero(alpha == max_value) >= np.count_nonzero(alpha) / 2
    )


def _find_valid_samples(dataset: Any, bands: list[int], values: NDArray) -> NDArray[np.bool_]:
    """Return an [H, W, bands] validity mask, from the no-data value or a separate mask band."""
    is_valid = np.isfinite(values)
    flags = {flag.name for flag in dataset.mask_flag_enums[bands[0] - 1]}
    if not flags & {"all_valid", "alpha"}:
        with warnings.catch_warnings(action="ignore"):  # rasterio warns that no-data shadows alpha
            is_valid &= np.moveaxis(dataset.read_masks(bands), 0, 2) != 0
    return is_valid


def _apply_palette(indices: NDArray, color_map: dict[int, tuple[int, ...]]) -> NDArray[np.uint8]:
    palette = np.array([color_map[index][:3] for index in range(len(color_map))], np.uint8)
    return palette.take(indices, axis=0, mode="clip")


def render_dataset(dataset: Any, tags: TiffTags) -> Image.Image:
    """Convert the display bands of a raster to an 8-bit image.

    Args:
        dataset: The result of `open_dataset`.
        tags: The same file's tags.

    Returns:
        A grayscale or RGB image, possibly with alpha. No-data pixels are black, and if there are
        any, `info["no_data"]` is their [H, W] bool mask.
    """
    bands = _select_display_bands(dataset)
    if dataset.dtypes[0].startswith("complex"):
        values = np.abs(dataset.read(bands))  # radar amplitude
    else:
        values = dataset.read(bands)
    values = np.moveaxis(values, 0, 2)
    is_valid = _find_valid_samples(dataset, bands, values)
    alpha = _read_alpha(dataset)
    is_geospatial = is_georeferenced(tags) or GDAL_NO_DATA_TAG in tags
    if alpha is not None and is_geospatial and _is_validity_mask(alpha):
        is_valid &= alpha[..., None] != 0
    if dataset.colorinterp[bands[0] - 1].name == "palette":
        pixels = _apply_palette(values[..., 0], dataset.colormap(bands[0]))
    else:
        pixels = to_uint8(
            values, is_valid, brighten=is_georeferenced(tags), stretch=len(bands) == 1
        )
        if len(bands) == 1 and tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
            pixels = ~pixels
    # A valid pixel can have the no-data value in some bands: pure red has two zeros.
    no_data = ~is_valid.any(2)
    pixels[no_data] = 0
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    if alpha is not None and not is_geospatial:
        image.putalpha(Image.fromarray(to_uint8(alpha)))
    if no_data.any():
        image.info["no_data"] = no_data
    return image
