"""The page's routes for a single image. None of them waits for the model."""

from threading import BoundedSemaphore
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Response

from eovsam.server.annotation.fingerprints import compute_fingerprint
from eovsam.server.annotation.image_repository import (
    ImageRepository,
    decode_image_key,
    downscale_image,
    encode_image_key,
    encode_jpeg,
    render_thumbnail,
)
from eovsam.server.annotation.project_routes import ImageChangeLog
from eovsam.server.annotation.schemas import (
    AnnotationUpdate,
    ImageAnnotations,
    ImageFingerprint,
)
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.model_executor import ModelExecutor

MAX_PREVIEW_SIDE_PIXELS = 4096  # masks and exports keep the full resolution
MAX_CONCURRENT_THUMBNAILS = 2


def build_image_router(
    repository: ImageRepository,
    store: AnnotationStore,
    executor: ModelExecutor,
    change_log: ImageChangeLog,
) -> APIRouter:
    """Build the routes that read, upload and edit one image.

    Args:
        repository: The project's images.
        store: Persists the annotations.
        executor: Provides the cache of decoded images.
        change_log: Records each upload and edit.

    Returns:
        A router whose `image_key` query parameters come from `encode_image_key`.
    """
    router, thumbnail_semaphore = APIRouter(), BoundedSemaphore(MAX_CONCURRENT_THUMBNAILS)

    @router.get("/fingerprint")
    def get_fingerprint(image_key: str) -> ImageFingerprint:
        """Get the image's fingerprint, which is the stored one if only its metadata has changed."""
        image_file = repository.resolve_key(image_key)
        current = compute_fingerprint(image_file, executor)
        stored = store.load_annotations(image_file.relative_path).photo
        return stored if stored and stored.has_same_pixels(current) else current

    @router.get("/annotations")
    def get_annotations(image_key: str) -> ImageAnnotations:
        return store.load_annotations(decode_image_key(image_key))

    @router.get("/preview")
    def get_preview(image_key: str) -> Response:
        image = executor.read_image(repository.resolve_key(image_key))
        preview = downscale_image(image, MAX_PREVIEW_SIDE_PIXELS)
        return Response(encode_jpeg(preview), media_type="image/jpeg")

    @router.get("/thumbnail")
    def get_thumbnail(image_key: str) -> Response:
        with thumbnail_semaphore:
            thumbnail = render_thumbnail(repository.resolve_key(image_key), executor)
            return Response(thumbnail, media_type="image/jpeg")

    @router.post("/images")
    def upload_image(name: str, data: Annotated[bytes, Body()]) -> str:
        """Add an image to the project, and return its key."""
        relative_path = repository.add_image(name, data, executor)
        change_log.relative_paths.append(relative_path)
        return encode_image_key(relative_path)

    @router.put("/annotations")
    def save_annotations(image_key: str, update: AnnotationUpdate) -> ImageAnnotations:
        """Save an update, even if the image file no longer exists."""
        relative_path = decode_image_key(image_key)
        annotations = store.save_annotations(relative_path, update)
        change_log.relative_paths.append(relative_path)
        return annotations

    @router.post("/edits")
    def reject_outdated_page() -> None:
        """Make a tab from before format 2 keep its unsaved edits. Status 404 would discard them."""
        raise HTTPException(412, "eovsam was upgraded. Reload the page.")

    return router
