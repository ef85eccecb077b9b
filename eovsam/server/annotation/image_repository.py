"""Listing, previewing and adding the images of a project. Existing files are never modified."""

import io
import itertools
import os
import re
from functools import lru_cache
from pathlib import Path
from threading import Lock
from urllib.parse import quote, unquote_to_bytes

from PIL import Image, ImageOps

from eovsam.data.io.image_discovery import find_image_files
from eovsam.errors import InputError
from eovsam.export.file_names import append_suffix
from eovsam.export.result_files import RESULT_MARKER_NAME
from eovsam.server.image_sources import (
    ImageFileVersion,
    NotFoundError,
    is_allowed_image_path,
    resolve_image_file,
)
from eovsam.server.model_executor import ModelExecutor
from eovsam.utils.atomic_files import write_atomically
from eovsam.utils.progress import console

THUMBNAIL_SIZE_PIXELS = (128, 96)  # width, height
NON_PORTABLE_CHARACTERS = re.compile(r'[\x00-\x1f<>:"|?*]')


def encode_image_key(relative_path: Path) -> str:
    """Encode a path as the key that identifies an image in JSON and in URLs.

    Args:
        relative_path: Path within the image directory. It need not be valid UTF-8.

    Returns:
        The percent-encoded bytes of the POSIX path.
    """
    return quote(os.fsencode(relative_path.as_posix()))


def decode_image_key(key: str) -> Path:
    """Invert `encode_image_key`.

    Args:
        key: An image key from a client.

    Returns:
        The path within the image directory. The file need not exist.

    Raises:
        NotFoundError: If `is_allowed_image_path` rejects the path.
    """
    relative_path = Path(os.fsdecode(unquote_to_bytes(key)))
    if not is_allowed_image_path(relative_path):
        raise NotFoundError(f"There is no photo {relative_path} in the folder.")
    return relative_path


def encode_jpeg(image: Image.Image, quality: int = 90) -> bytes:
    """Encode an image as a JPEG.

    Args:
        image: An RGB image.
        quality: Pillow's JPEG quality, from 0 to 100.

    Returns:
        The encoded bytes.
    """
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Shrink an image, keeping its aspect ratio. It is never enlarged.

    Args:
        image: The image.
        max_side: Maximum length of the longer side, in pixels.

    Returns:
        A new image.
    """
    scale = min(max_side / max(image.size), 1)
    width, height = (max(round(length * scale), 1) for length in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)


@lru_cache(4096)
def render_thumbnail(image_file: ImageFileVersion, executor: ModelExecutor) -> bytes:
    """Render a center-cropped thumbnail of `THUMBNAIL_SIZE_PIXELS`, with an LRU cache.

    Args:
        image_file: The image.
        executor: Decodes it.

    Returns:
        The JPEG bytes.

    Raises:
        InputError: If the image cannot be read.
    """
    image = downscale_image(executor.decode_image(image_file), 512)
    return encode_jpeg(ImageOps.fit(image, THUMBNAIL_SIZE_PIXELS), 80)


class ImageRepository:
    """The image files that the page may access.

    Args:
        path: A directory, which is created at the first upload if necessary; or one image file,
            in which case only that file and uploads are accessible.

    Attributes:
        directory: The resolved image directory.

    Raises:
        InputError: If `path` is a hidden file, or a file without an image suffix.
    """

    def __init__(self, path: Path) -> None:
        is_single_file = path.is_file()
        self.directory = (path.resolve().parent if is_single_file else path).resolve()
        self._allowed_paths = [Path(path.resolve().name)] if is_single_file else None
        self._upload_lock = Lock()
        if self._allowed_paths and not is_allowed_image_path(self._allowed_paths[0]):
            raise InputError(f"{path} is a hidden file, or has no supported image suffix.")

    def list_images(self) -> list[Path]:
        """List the images recursively, except symbolic links to files outside `directory`.

        Returns:
            Paths relative to `directory`.
        """
        if self._allowed_paths is not None:
            return list(self._allowed_paths)
        if not self.directory.is_dir():
            return []
        all_paths = find_image_files(self.directory, RESULT_MARKER_NAME, on_error=console.print)
        internal_paths = [
            path
            for path in all_paths
            if (self.directory / path).resolve().is_relative_to(self.directory)
        ]
        if external_count := len(all_paths) - len(internal_paths):
            console.print(f"Skipped {external_count} images that link outside {self.directory}.")
        return internal_paths

    def is_missing(self, relative_path: Path) -> bool:
        """Check whether a path would belong to this repository, but does not exist.

        Args:
            relative_path: A path within `directory`.

        Returns:
            Always False if the repository is one file, since the other paths are not part of it.
        """
        return self._allowed_paths is None and not (self.directory / relative_path).exists()

    def resolve_key(self, key: str) -> ImageFileVersion:
        """Look up the file that an image key identifies.

        Args:
            key: An image key from a client.

        Returns:
            The current version of the file.

        Raises:
            NotFoundError: If the file does not exist, or is not in this repository.
        """
        relative_path = decode_image_key(key)
        if self._allowed_paths is not None and relative_path not in self._allowed_paths:
            raise NotFoundError(f"The page was not given the photo {relative_path}.")
        return resolve_image_file(self.directory, relative_path)

    def _choose_upload_path(self, requested_path: Path, data: bytes) -> Path:
        """Return the first of `a.jpg`, `a-2.jpg`, ... that is unused or already contains `data`."""
        counters = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        while True:
            suffix = next(counters) + requested_path.suffix
            relative_path = append_suffix(requested_path.with_suffix(""), suffix)
            path = self.directory / relative_path
            if not path.exists(follow_symlinks=False):
                return relative_path
            is_file = path.is_file(follow_symlinks=False)
            if is_file and path.stat().st_size == len(data) and path.read_bytes() == data:
                return relative_path

    def add_image(self, file_name: str, data: bytes, executor: ModelExecutor) -> Path:
        """Save an upload in `directory`, without overwriting any file.

        Args:
            file_name: The client's relative path. Each component loses its leading dots, and
                non-portable characters are replaced.
            data: The encoded image.
            executor: Decodes it, as a validation.

        Returns:
            The relative path of the new file, or of the existing one for a repeated upload.

        Raises:
            InputError: If `file_name` has no image suffix or leaves `directory` through a link, or
                `data` cannot be decoded.
        """
        parts = re.split(r"[/\\]", NON_PORTABLE_CHARACTERS.sub("_", file_name))
        requested_path = Path(*(part.lstrip(".") for part in parts))
        if not is_allowed_image_path(requested_path):
            raise InputError("It is not a type of image that eovsam reads.")
        if not (self.directory / requested_path.parent).resolve().is_relative_to(self.directory):
            raise InputError(f"{requested_path.parent} links outside the photos' folder.")
        executor.decode_image(data)
        with self._upload_lock:
            relative_path = self._choose_upload_path(requested_path, data)
            if not (self.directory / relative_path).exists():
                with write_atomically(
                    self.directory / relative_path, durable=True
                ) as temporary_path:
                    temporary_path.write_bytes(data)
            if self._allowed_paths is not None and relative_path not in self._allowed_paths:
                self._allowed_paths.append(relative_path)
        return relative_path
