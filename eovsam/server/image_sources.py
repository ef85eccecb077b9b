"""The only two sources of a request's image: an upload, or a file in the image directory."""

import io
import os
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from PIL import Image

from eovsam.data.io.image_discovery import IMAGE_SUFFIX_PATTERN
from eovsam.data.io.image_formats import open_image
from eovsam.data.io.images import MAX_PIXELS, read_image
from eovsam.errors import InputError

# PostScript is executable code, and Pillow would pass it to Ghostscript.
POSTSCRIPT_SIGNATURES = (b"%!PS", b"\xc5\xd0\xd3\xc6")


class NotFoundError(InputError):
    """The requested resource does not exist, or the client may not read it (status 404)."""


class ImageFileVersion(NamedTuple):
    """One version of an image file. Usable as a cache key, since it changes with the file.

    Attributes:
        directory: The resolved image directory.
        relative_path: Path of the file within `directory`.
        stat_signature: Inode, size in bytes, and modification time in nanoseconds.
    """

    directory: Path
    relative_path: Path
    stat_signature: tuple[int, int, int]

    @property
    def path(self) -> Path:
        """The absolute path of the file."""
        return self.directory / self.relative_path

    @property
    def byte_count(self) -> int:
        """The size of the file."""
        return self.stat_signature[1]


type RequestImage = ImageFileVersion | bytes


def replace_surrogates(value: object) -> str:
    """Convert a value to text that can be encoded as UTF-8.

    Args:
        value: A path or message. File names that are not valid UTF-8 contain lone surrogates.

    Returns:
        `str(value)`, with each surrogate replaced by "?".
    """
    return str(value).encode(errors="replace").decode()


def is_allowed_image_path(path: PurePath) -> bool:
    """Check the syntax of a client's image path, without accessing the file system.

    Args:
        path: The path to check.

    Returns:
        Whether it is relative, has an image suffix, and has no NUL, hidden or ".." component.
    """
    has_valid_parts = not any(part.startswith(".") or "\0" in part for part in path.parts)
    return has_valid_parts and not path.anchor and bool(IMAGE_SUFFIX_PATTERN.fullmatch(path.suffix))


def resolve_image_file(directory: Path, relative_path: Path) -> ImageFileVersion:
    """Look up an image file that must lie inside `directory` after following symbolic links.

    Args:
        directory: The image directory, already resolved.
        relative_path: The path that the client sent.

    Returns:
        The current version of the file.

    Raises:
        NotFoundError: If the path is not allowed, not a file, or outside `directory`. The message
            is the same in all cases, so it reveals nothing about files outside `directory`.
    """
    if is_allowed_image_path(relative_path):
        path = (directory / relative_path).resolve()
        if path.is_relative_to(directory) and path.is_file():
            stat = path.stat()
            stat_signature = stat.st_ino, stat.st_size, stat.st_mtime_ns
            return ImageFileVersion(directory, relative_path, stat_signature)
    raise NotFoundError(f"There is no photo {relative_path} in the folder. It may have been moved.")


def count_pixels(source: RequestImage) -> int:
    """Read an image's pixel count from its header, to budget memory before decoding it.

    Args:
        source: The encoded bytes, or the file.

    Returns:
        The pixel count, or `MAX_PIXELS` if Pillow cannot parse the header, as for some GeoTIFFs.
    """
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else open(source.path, "rb") as file,
            open_image(file) as image,
        ):
            return image.width * image.height
    except Exception:  # parsers raise arbitrary types; `read_request_image` reports the error
        return MAX_PIXELS


def _reject_postscript(header: bytes) -> None:
    if header.startswith(POSTSCRIPT_SIGNATURES):
        raise InputError("Cannot read the image: PostScript is not accepted.")


def read_request_image(source: RequestImage) -> Image.Image:
    """Decode an uploaded image or an image file.

    Args:
        source: The encoded bytes, or the file.

    Returns:
        The upright RGB image.

    Raises:
        InputError: If the image cannot be read, or is PostScript.
    """
    if isinstance(source, bytes):
        _reject_postscript(source)
        return read_image(source)
    with suppress(OSError), open(source.path, "rb") as file:  # `read_image` reports I/O errors
        _reject_postscript(file.read(4))
    try:
        return read_image(source.path)
    except InputError as error:  # do not disclose the directory's absolute path to the client
        raise InputError(str(error).replace(f"{source.directory}{os.sep}", "")) from error
