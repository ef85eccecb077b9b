"""A batch job's visualizations: overlays and blurred copies.

The comment field of each JPEG or MP4 holds a signature, which identifies the file as eovsam's and
records its drawing options and the corrections that it includes. A JPEG also has a checksum, which
reveals retouching by an editor that preserves comments.
"""

import io
import os
import re
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from eovsam.batch.inputs import InputFile
from eovsam.batch.summary import ClassCounts
from eovsam.data.io.video import VideoFrame
from eovsam.export.file_modes import create_file, get_copy_mode
from eovsam.export.image_copies import MAX_JPEG_SIZE
from eovsam.export.result_files import (
    BLURRED_DIRECTORY_NAME,
    OVERLAY_DIRECTORY_NAME,
    VISUALIZATION_DIRECTORY_NAMES,
)
from eovsam.export.video import open_video_writer
from eovsam.structures.result import Result
from eovsam.utils.atomic_files import remove_temporary_files, write_atomically
from eovsam.visualization.effects import blur_regions

JPEG_END_MARKER = b"\xff\xd9"
SIGNATURE_PATTERN = re.compile(rb"eovsam:[a-z0-9 ]*;")
CHECKSUM_PATTERN = re.compile(rb"; crc32 ([0-9a-f]{8})")  # of all bytes that follow it
SIGNATURE_SEARCH_BYTES = 512  # from the start of a JPEG, or from the end of an MP4
STALE_TEMPORARY_FILE_SECONDS = 3600  # a newer temporary file may belong to a running job


class _NothingBlurredError(Exception):
    """Aborts the atomic write of a blurred video in which nothing was found."""


def _read_head_and_tail(path: Path) -> tuple[bytes, bytes]:
    """Return the first and last `SIGNATURE_SEARCH_BYTES`, or empty bytes if `path` is missing."""
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(SIGNATURE_SEARCH_BYTES)
        file.seek(-len(head), os.SEEK_END)
        return head, file.read()
    return b"", b""


def _is_user_file(path: Path) -> bool:
    """Return whether `path` has nonzero content, and no signature or a wrong checksum."""
    head, tail = _read_head_and_tail(path)
    if not SIGNATURE_PATTERN.search(head + tail):
        return bool(head.strip(b"\0"))
    match = CHECKSUM_PATTERN.search(head)
    if not match or not tail.endswith(JPEG_END_MARKER):
        return False
    return int(match[1], 16) != zlib.crc32(path.read_bytes()[match.end() :])


def _is_generated_file(path: Path) -> bool:
    return path.is_file() and not _is_user_file(path)


def remove_visualizations(
    file: InputFile, subdirectories: Sequence[str] = VISUALIZATION_DIRECTORY_NAMES
) -> None:
    """Delete an input's visualizations, except those that the user has written or retouched.

    Args:
        file: The input.
        subdirectories: The visualizations to delete, whether or not this job draws them.
    """
    for path in map(file.get_visualization_path, subdirectories):
        if _is_generated_file(path):
            path.unlink()


def find_conflicting_visualization(file: InputFile, subdirectories: Sequence[str]) -> Path | None:
    """Find a user's file that a visualization would overwrite.

    Args:
        file: The input to check.
        subdirectories: The visualizations that will be drawn.

    Returns:
        The conflicting path, if any.
    """
    return next(filter(_is_user_file, map(file.get_visualization_path, subdirectories)), None)


def write_jpeg(file: InputFile, subdirectory: str, data: bytes) -> None:
    """Write a visualization atomically, with permissions no wider than the input's.

    Args:
        file: The input image.
        subdirectory: "overlays" or "blurred".
        data: The output of `OverlayRenderer.encode_jpeg`.
    """
    with (
        write_atomically(file.get_visualization_path(subdirectory)) as temporary_path,
        create_file(temporary_path, get_copy_mode(file.path)) as output,
    ):
        output.write(data)


def _blur_image(result: Result, previous_results: Sequence[Result]) -> Image.Image:
    """Blur the objects of `result`, and the last position of each earlier one that it misses."""
    assert result.image
    last_seen = {
        segment.id: (previous, segment)
        for previous in previous_results
        for segment in previous.segments or ()
    }
    for segment in result.segments or ():
        last_seen.pop(segment.id, None)
    missed_regions = [previous.region(segment) for previous, segment in last_seen.values()]
    return blur_regions(result.image, result.get_regions() + missed_regions)


@dataclass(frozen=True)
class OverlayRenderer:
    """Draws the visualizations that a job's options enable.

    Attributes:
        overlays: Write `overlays/`.
        blurred: Write `blurred/`, and draw the overlays on the blurred image.
        boxes: Draw bounding boxes in overlays.
        scores: Draw scores in overlays.
        legend: Draw a legend in overlays.
    """

    overlays: bool = True
    blurred: bool = False
    boxes: bool = False
    scores: bool = False
    legend: bool = True

    @property
    def subdirectories(self) -> list[str]:
        """The output subdirectory of each enabled visualization."""
        flags = {OVERLAY_DIRECTORY_NAME: self.overlays, BLURRED_DIRECTORY_NAME: self.blurred}
        return [name for name, is_enabled in flags.items() if is_enabled]

    def is_blurred(self, subdirectory: str) -> bool:
        """Check whether a visualization is blurred, and so is omitted for an input without objects.

        Args:
            subdirectory: "overlays" or "blurred".

        Returns:
            True for the blurred copy, and for the overlay if `blurred` is set.
        """
        return self.blurred or subdirectory == BLURRED_DIRECTORY_NAME

    def build_signature(self, subdirectory: str, corrections_digest: str) -> str:
        """Describe everything that a visualization depends on, except the unedited result.

        Args:
            subdirectory: "overlays" or "blurred".
            corrections_digest: The hash of the user's corrections, or "" if there are none.

        Returns:
            Text that matches `SIGNATURE_PATTERN`.
        """
        flags = {"blurred": self.is_blurred(subdirectory)}
        if subdirectory == OVERLAY_DIRECTORY_NAME:
            flags |= {"boxes": self.boxes, "scores": self.scores, "legend": self.legend}
        words = [name for name, is_set in flags.items() if is_set] + corrections_digest.split()
        return f"eovsam:{''.join(f' {word}' for word in words)};"

    def _is_current(self, file: InputFile, subdirectory: str, corrections_digest: str) -> bool:
        head, tail = _read_head_and_tail(file.get_visualization_path(subdirectory))
        is_intact = head[4:8] == b"ftyp" if file.is_video else tail.endswith(JPEG_END_MARKER)
        signature = self.build_signature(subdirectory, corrections_digest)
        return is_intact and signature.encode() in head + tail

    def find_stale_visualizations(
        self, file: InputFile, corrections_digest: str, has_objects: bool
    ) -> list[str]:
        """Find the visualizations that must be drawn or deleted, for an up-to-date result.

        An existing blurred copy is checked even if `blurred` is not set, because it would
        otherwise show what a correction hides.

        Args:
            file: The input to check.
            corrections_digest: The hash of the user's corrections, or "" if there are none.
            has_objects: Whether the corrected result labels any pixel.

        Returns:
            Their output subdirectories.
        """
        stale_subdirectories = []
        for subdirectory in {*self.subdirectories, BLURRED_DIRECTORY_NAME}:
            path = file.get_visualization_path(subdirectory)
            if self.is_blurred(subdirectory) and not has_objects:
                is_stale = _is_generated_file(path)
            elif self._is_current(file, subdirectory, corrections_digest):
                is_stale = False
            else:
                is_stale = subdirectory in self.subdirectories or _is_generated_file(path)
            if is_stale:
                stale_subdirectories.append(subdirectory)
        return sorted(stale_subdirectories)

    def draw_image(
        self, subdirectory: str, result: Result, previous_results: Sequence[Result] | None = None
    ) -> Image.Image:
        """Draw one visualization.

        Args:
            subdirectory: "overlays" or "blurred".
            result: The result to draw, with its image.
            previous_results: For a video, the results of the preceding frames, oldest first.
                Overlays then show ids, and an object that `result` misses is blurred at its last
                position.

        Returns:
            An RGB image of the input's size.
        """
        if self.is_blurred(subdirectory):
            result = replace(result, image=_blur_image(result, previous_results or ()))
        if subdirectory == OVERLAY_DIRECTORY_NAME:
            is_video = previous_results is not None
            return result.draw(self.boxes, self.scores, self.legend, ids=is_video)
        assert result.image
        return result.image

    def encode_jpeg(self, subdirectory: str, result: Result, corrections_digest: str = "") -> bytes:
        """Draw one visualization of a still image, and encode it with its signature and checksum.

        Args:
            subdirectory: "overlays" or "blurred".
            result: The result to draw, with its image.
            corrections_digest: The hash of the corrections that `result` includes.

        Returns:
            JPEG data, downscaled if a side exceeds `MAX_JPEG_SIZE`.
        """
        image = self.draw_image(subdirectory, result)
        if max(image.size) > MAX_JPEG_SIZE:
            image.thumbnail((MAX_JPEG_SIZE, MAX_JPEG_SIZE))
        buffer, placeholder = io.BytesIO(), b" crc32 00000000"
        signature = self.build_signature(subdirectory, corrections_digest).encode()
        image.save(buffer, "JPEG", quality=90, comment=signature + placeholder)
        head, _, body = buffer.getvalue().partition(placeholder)
        return head + b" crc32 %08x" % zlib.crc32(body) + body

    @contextmanager
    def open_video(
        self, file: InputFile, subdirectory: str, corrections_digest: str, class_counts: ClassCounts
    ) -> Generator[Callable[[VideoFrame], None]]:
        """Open one visualization of a video, which is written atomically when the block exits.

        Args:
            file: The input video.
            subdirectory: "overlays" or "blurred".
            corrections_digest: The hash of the corrections that the frames include.
            class_counts: The video's totals, which the block updates. If they are empty at its
                end, a blurred visualization is discarded, and any earlier one is deleted.

        Yields:
            A function that encodes one frame.
        """
        path = file.get_visualization_path(subdirectory)
        remove_temporary_files(path.parent, STALE_TEMPORARY_FILE_SECONDS)
        signature = self.build_signature(subdirectory, corrections_digest)
        try:
            with open_video_writer(path, signature, get_copy_mode(file.path)) as write_frame:
                yield write_frame
                if self.is_blurred(subdirectory) and not class_counts.images:
                    raise _NothingBlurredError
        except _NothingBlurredError:
            remove_visualizations(file, [subdirectory])
