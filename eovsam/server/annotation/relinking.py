"""Moving annotation files after their images, when those were moved or renamed."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from eovsam.server.annotation.fingerprints import hash_image_file
from eovsam.server.annotation.schemas import ImageFingerprint
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.image_sources import NotFoundError, resolve_image_file


def _is_displaced(
    directory: Path, relative_path: Path, stored: ImageFingerprint, saved_at: float
) -> bool:
    """Check whether the annotated image is no longer at its path. Hash it only if it may not be."""
    try:
        image_file = resolve_image_file(directory, relative_path)
        is_touched = image_file.path.stat().st_ctime >= saved_at  # a rename updates `st_ctime`
        if not is_touched and stored.byte_count in (None, image_file.byte_count):
            return False
        return hash_image_file(image_file) != stored.sha256
    except NotFoundError, OSError:
        return True


def _find_moves(
    store: AnnotationStore, directory: Path, image_paths: Sequence[Path]
) -> dict[Path, Path]:
    """Map the stored path of each displaced image to an unannotated file with the same hash."""
    stored = store.read_fingerprints()
    displaced = {
        path: fingerprint
        for path, (fingerprint, saved_at) in stored.items()
        if fingerprint and _is_displaced(directory, path, fingerprint, saved_at)
    }
    byte_counts = {fingerprint.byte_count for fingerprint in displaced.values()}
    paths_by_hash: dict[str, list[Path]] = {}
    for path in image_paths if displaced else ():
        if path in stored and path not in displaced:
            continue
        with suppress(NotFoundError, OSError):  # opening or exporting the image reports it
            image_file = resolve_image_file(directory, path)
            if byte_counts & {None, image_file.byte_count}:
                paths_by_hash.setdefault(hash_image_file(image_file), []).append(path)
    moves = {}
    for old_path, fingerprint in displaced.items():
        if copies := paths_by_hash.get(fingerprint.sha256):
            moves[old_path] = next(
                (path for path in copies if path.name == old_path.name), copies[0]
            )
            copies.remove(moves[old_path])
    return moves


def relink_moved_images(
    store: AnnotationStore, directory: Path, image_paths: Sequence[Path]
) -> bool:
    """Give each moved or renamed image its annotations, which are matched by the file's hash.

    Args:
        store: The annotations.
        directory: The resolved image directory.
        image_paths: The current images, relative to `directory`.

    Returns:
        Whether any image had moved.

    Raises:
        EovsamError: If the labels directory cannot be written.
    """
    # The first search runs without the lock, and fills the hash cache for the second.
    if not _find_moves(store, directory, image_paths):
        return False
    store.move_annotations(lambda: _find_moves(store, directory, image_paths))
    return True
