"""Identifying an image by its content, to detect that it was moved or changed."""

import hashlib
from contextlib import suppress
from functools import lru_cache

from eovsam.server.annotation.schemas import ImageAnnotations, ImageFingerprint
from eovsam.server.image_sources import ImageFileVersion
from eovsam.server.model_executor import ModelExecutor


@lru_cache(100_000)
def hash_image_file(image_file: ImageFileVersion) -> str:
    """Hash an image file's bytes, with an LRU cache.

    Args:
        image_file: The file.

    Returns:
        The hexadecimal SHA-256.

    Raises:
        OSError: If the file cannot be read.
    """
    with open(image_file.path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(1024)
def compute_fingerprint(image_file: ImageFileVersion, executor: ModelExecutor) -> ImageFingerprint:
    """Decode and hash an image, with an LRU cache.

    Args:
        image_file: The file.
        executor: Decodes the image.

    Returns:
        Its current fingerprint.

    Raises:
        InputError: If the image cannot be read.
    """
    image = executor.read_image(image_file)
    return ImageFingerprint(
        width=image.width,
        height=image.height,
        sha256=hash_image_file(image_file),
        byte_count=image_file.byte_count,
        pixel_sha256=hashlib.sha256(image.tobytes()).hexdigest(),
    )


def has_image_changed(
    annotations: ImageAnnotations, image_file: ImageFileVersion, executor: ModelExecutor
) -> bool:
    """Check whether an image's pixels differ from those that were annotated.

    Args:
        annotations: The stored annotations.
        image_file: The image.
        executor: Decodes the image, if its file has changed.

    Returns:
        False if nothing is annotated, or if only the file's metadata has changed.

    Raises:
        InputError: If the image cannot be read.
    """
    stored = annotations.photo
    if not stored or not (annotations.objects or annotations.checked):
        return False
    with suppress(OSError):  # `compute_fingerprint` reports it
        if stored.sha256 == hash_image_file(image_file):
            return False
    return not stored.has_same_pixels(compute_fingerprint(image_file, executor))
