"""Writer for cutouts: a transparent PNG of each object, in one directory per class."""

import ntpath
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from eovsam.export.file_names import StemAllocator
from eovsam.export.labeled_images import LabeledImage, write_items
from eovsam.visualization.effects import cut_out_region

INVALID_NAME_PATTERN = re.compile(r'^[. ]|[. ]$|[\x00-\x1f<>:"/\\|?*\ud800-\udfff]')
MAX_NAME_CHARACTERS = 50  # within every file system's limit, even at four bytes per character


@lru_cache(maxsize=1)
def _get_class_directories(class_names: tuple[str, ...]) -> list[Path]:
    """Return a directory name for each class that is valid and unique on every platform."""
    allocator, directories = StemAllocator(), []
    for name in class_names:
        safe_name = INVALID_NAME_PATTERN.sub("_", name[:MAX_NAME_CHARACTERS])
        if not safe_name or ntpath.isreserved(safe_name):
            safe_name = f"_{safe_name}"
        directories.append(allocator.allocate_stem(Path(safe_name)))
    return directories


def write_cutouts(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write each segment's full mask as `<class>/<stem>-<segment id>.png`.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: Unused; all writers have the same signature.
    """

    def write_item(item: LabeledImage) -> None:
        class_directories = _get_class_directories(item.result.class_names)
        image = item.load_image()
        for segment in item.segments:
            class_directory = directory / class_directories[segment.class_index]
            cutout = cut_out_region(image, item.result.region(segment))
            with item.create_image_file(class_directory, f"-{segment.id}.png") as file:
                cutout.save(file, "PNG", compress_level=3)

    for _ in write_items(write_item, items):
        pass
