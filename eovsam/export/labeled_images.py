"""The per-image input of the dataset writers, and the parallel loop that they share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from eovsam.data.io.images import read_image
from eovsam.errors import InputError
from eovsam.export.file_modes import create_file, get_copy_mode
from eovsam.export.file_names import StemAllocator, append_suffix
from eovsam.export.image_copies import write_image_copy
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.visualization.effects import blur_regions

IMAGE_DIRECTORY_NAME = "images"
# Control characters, line breaks and non-UTF-8 bytes, which a text file of paths cannot contain.
UNSAFE_PATH_PATTERN = re.compile(r"[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class LabeledImage:
    """An image and its result, to be written to a dataset.

    Attributes:
        path: The source image file.
        relative_path: Its path relative to the user's image directory.
        stem: The relative path, without a suffix, of its output files. Unique in the dataset.
        result: A result with the panoptic task.
        on_error: If given, it receives `path` and any write error, and the image is skipped.
        is_blurred: Blur the result's objects in every output that shows the image.
        output_paths: The files written so far, which are deleted if the image is skipped.
    """

    path: Path
    relative_path: Path
    stem: Path
    result: Result
    on_error: Callable[[Path, Exception], None] | None = None
    is_blurred: bool = False
    output_paths: list[Path] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) in pixels."""
        assert self.result.segment_map is not None
        height, width = self.result.segment_map.shape
        return width, height

    @property
    def segments(self) -> list[Segment]:
        """The result's segments, including any that smaller ones fully occlude."""
        return self.result.segments or []

    def load_image(self) -> Image.Image:
        """Get the result's image, or else read it from `path`.

        Returns:
            The RGB image, blurred if `is_blurred` is set.

        Raises:
            InputError: If it is unreadable, or its size differs from the result's.
        """
        image = self.result.image or read_image(self.path)
        if image.size != self.size:
            raise InputError(
                f"{self.path} is {image.width}x{image.height}, but its result is "
                f"{self.size[0]}x{self.size[1]}."
            )
        return blur_regions(image, self.result.get_regions()) if self.is_blurred else image

    def create_output_path(self, directory: Path, suffix: str) -> Path:
        """Name an output file, create its parent directories, and add it to `output_paths`.

        Args:
            directory: Root of the output path.
            suffix: Text to append to `stem`.

        Returns:
            The path to write.
        """
        path = append_suffix(directory / self.stem, suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.output_paths.append(path)
        return path

    def create_image_file(self, directory: Path, suffix: str) -> BinaryIO:
        """Create an output file that shows the image, with permissions no wider than the source's.

        Args:
            directory: Root of the output path.
            suffix: Text to append to `stem`.

        Returns:
            The open file.
        """
        return create_file(self.create_output_path(directory, suffix), get_copy_mode(self.path))

    def copy_image(self, dataset_directory: Path) -> str:
        """Copy the image into the dataset, upright and without metadata; see `write_image_copy`.

        Args:
            dataset_directory: Root of the dataset.

        Returns:
            The copy's POSIX path, relative to the dataset's `images/`.
        """
        open_output = partial(self.create_image_file, dataset_directory / IMAGE_DIRECTORY_NAME)
        suffix = write_image_copy(self.path, self.load_image, self.is_blurred, open_output)
        return append_suffix(self.stem, suffix).as_posix()


def _sanitize_stems(items: Iterable[LabeledImage], reserved_name: str) -> Iterator[LabeledImage]:
    """Replace unsafe characters and `reserved_name` in each stem, and leave room for a suffix."""
    allocator = StemAllocator()
    for item in items:
        *parents, name = (UNSAFE_PATH_PATTERN.sub("_", part) for part in item.stem.parts)
        parents = [f"{part}_" if part.lower() == reserved_name else part for part in parents]
        longest_path = append_suffix(Path(*parents, name), "-99.jpeg")
        stem = longest_path.with_name(longest_path.name.removesuffix("-99.jpeg"))
        yield replace(item, stem=allocator.allocate_stem(stem))


def write_items[Output](
    write_item: Callable[[LabeledImage], Output],
    items: Iterable[LabeledImage],
    reserved_name: str = "",
) -> Iterator[tuple[LabeledImage, Output]]:
    """Write images on a thread pool, skipping those whose error goes to their `on_error`.

    Args:
        write_item: Writes one image's files.
        items: The images.
        reserved_name: A subdirectory name that has a special meaning to the format's readers. It
            gets a trailing underscore in every stem.

    Yields:
        Each image, with its final stem, and the return value of `write_item`, in input order.

    Raises:
        InputError: If no image was written.
    """

    def try_write(item: LabeledImage) -> tuple[LabeledImage, Output] | None:
        try:
            return item, write_item(item)
        except Exception as error:
            if item.on_error is None:
                raise
            item.on_error(item.path, error)
        for path in item.output_paths:
            path.unlink(missing_ok=True)
        return None

    is_empty = True
    for pair in filter(None, map_with_prefetch(try_write, _sanitize_stems(items, reserved_name))):
        is_empty = False
        yield pair
    if is_empty:
        raise InputError("There are no results to save.")
