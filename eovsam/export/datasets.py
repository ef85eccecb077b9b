"""Export of results as a labeled dataset, with one object per panoptic segment."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from eovsam.errors import InputError
from eovsam.export.coco import write_coco_instances, write_coco_panoptic
from eovsam.export.cutouts import write_cutouts
from eovsam.export.file_names import StemAllocator
from eovsam.export.geojson import write_geojson
from eovsam.export.labeled_images import LabeledImage
from eovsam.export.labelme import write_labelme
from eovsam.export.tables import write_tables
from eovsam.export.yolo import write_yolo
from eovsam.structures.result import Result
from eovsam.utils.atomic_files import write_directory_atomically

DATASET_WRITERS = {
    "coco_panoptic": write_coco_panoptic,
    "coco_instances": write_coco_instances,
    "yolo": write_yolo,
    "labelme": write_labelme,
    "cutouts": write_cutouts,
    "csv": write_tables,
    "geojson": write_geojson,
}


def parse_format_name(name: str) -> str:
    """Normalize the name of a dataset format.

    Args:
        name: The name in any letter case, with hyphens or underscores.

    Returns:
        A key of `DATASET_WRITERS`.

    Raises:
        InputError: If the format is unknown.
    """
    if (key := name.strip().lower().replace("-", "_")) not in DATASET_WRITERS:
        raise InputError(f"Unknown format {name!r}: choose from {', '.join(DATASET_WRITERS)}.")
    return key


def save_dataset(
    results: Iterable[tuple[str | os.PathLike[str], Result]],
    format: str,
    folder: str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] = ".",
    ids: Sequence[int] | None = None,
) -> None:
    """Write results as a dataset. Each segment is one object, so a stuff class is one per image.

    Args:
        results: (image path, result) pairs, consumed lazily. All results must have the panoptic
            task and the same classes.
        format: coco_panoptic, coco_instances, yolo, labelme, cutouts, csv or geojson.
        folder: Output directory, which must be absent or empty. It appears only on success.
        images: The directory that the names of the image copies are relative to.
        ids: The COCO category id of each class. By default, ids count from 1.

    Raises:
        InputError: If an argument is invalid, `results` is empty, or an image is outside `images`.
    """

    def generate_items() -> Iterator[LabeledImage]:
        allocator = StemAllocator()
        class_names = None
        for path, result in results:
            image_path = Path(os.path.normpath(Path(path).absolute()))
            if not image_path.is_relative_to(image_root):
                raise InputError(
                    f"{path} is not in {images}. Pass a directory that contains it as `images`."
                )
            if result.segment_map is None:
                raise InputError(f"save_dataset needs the panoptic task; {path}'s result lacks it.")
            if (class_names := class_names or result.class_names) != result.class_names:
                raise InputError(f"The result of {path} has different classes from earlier ones.")
            if ids and len(ids) != len(class_names):
                raise InputError(f"`ids` has {len(ids)} values for {len(class_names)} classes.")
            relative_path = image_path.relative_to(image_root)
            stem = allocator.allocate_stem(relative_path.with_suffix(""), relative_path)
            yield LabeledImage(image_path, relative_path, stem, result)

    image_root = os.path.normpath(Path(images).absolute())
    ids = None if ids is None else list(map(int, ids))
    if ids and len(set(ids)) < len(ids):
        duplicate = next(id_ for id_ in ids if ids.count(id_) > 1)
        raise InputError(f"`ids` must be unique, but two classes have the id {duplicate}.")
    write_dataset = DATASET_WRITERS[parse_format_name(format)]
    with write_directory_atomically(Path(folder)) as temporary_directory:
        write_dataset(generate_items(), temporary_directory, ids)
