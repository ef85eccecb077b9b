"""Saving an evaluation's predictions in COCO's result formats, from any number of processes."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from eovsam.errors import InputError
from eovsam.export.label_images import encode_ids_as_rgb
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.rle import Rle, coco_mask
from eovsam.structures.vocabulary import Vocabulary
from eovsam.utils.atomic_files import write_directory_atomically

type CocoEntry = dict[str, Any]
FILE_NAME_BY_TASK = {
    "semantic": "sem_seg_predictions.json",
    "panoptic": "panoptic_predictions.json",
    "instance": "coco_instances_results.json",
}
PANOPTIC_DIRECTORY_NAME = "panoptic_predictions"  # panopticapi's default: the JSON file's stem


def _iterate_regions(id_map: np.ndarray) -> Iterator[tuple[int, Region]]:
    """Yield each positive id of an [H, W] map with its mask."""
    for value, window in enumerate(ndimage.find_objects(id_map), 1):
        if window is not None:
            yield value, Region(window[1].start, window[0].start, id_map[window] == value)


class CocoPredictionWriter:
    """Writes each image's predictions to its own files, which `merge_files` then concatenates.

    Every process has a writer for the same directory. No process holds the masks of more than one
    image in memory, and the output does not depend on the number of processes.

    Args:
        output_directory: The destination, which `merge_files` replaces as a whole.
        vocabulary: The dataset's classes.
        category_ids: The id of each class in the ground truth's files.
    """

    def __init__(
        self, output_directory: Path, vocabulary: Vocabulary, category_ids: Sequence[int]
    ) -> None:
        self.output_directory = output_directory
        self.vocabulary = vocabulary
        self.category_ids = category_ids
        self._part_directory = output_directory.with_name(f".{output_directory.name}.parts")

    def _build_mask_entry(self, image_id: int | str, class_index: int, rle: Rle) -> CocoEntry:
        category_id = self.category_ids[class_index]
        return {"image_id": image_id, "category_id": category_id, "segmentation": rle}

    def _list_panoptic_segments(self, result: Result) -> list[CocoEntry]:
        assert result.segment_map is not None and result.segments is not None
        regions = dict(_iterate_regions(result.segment_map))
        return [
            {
                "id": segment.id,
                "category_id": self.category_ids[segment.class_index],
                "area": region.area,
                "bbox": [region.left, region.top, *region.crop.shape[::-1]],
                "iscrowd": 0,
                "score": segment.score,
            }
            for segment in result.segments
            if (region := regions.get(segment.id))
        ]

    def add_image(
        self, image_index: int, image_id: int | str, image_path: Path, result: Result
    ) -> None:
        """Write the predictions of one image, for each task that `result` has.

        Args:
            image_index: The image's index in the dataset.
            image_id: Its id in the ground truth's files.
            image_path: Its file.
            result: The prediction.
        """
        self._part_directory.mkdir(parents=True, exist_ok=True)
        part: dict[str, list[CocoEntry]] = {
            "images": [{"id": image_id, "file_name": str(image_path)}]
        }
        if result.labels is not None:
            part["semantic"] = [
                self._build_mask_entry(image_id, value - 1, region.to_rle(*result.labels.shape))
                | {"file_name": str(image_path)}
                for value, region in _iterate_regions(result.labels + 1)
            ]
        if result.segment_map is not None:
            png_name = f"{image_index:08}.png"
            png = encode_ids_as_rgb(result.segment_map)
            png.save(self._part_directory / png_name, compress_level=3)
            segments = self._list_panoptic_segments(result)
            part["panoptic"] = [
                {"image_id": image_id, "file_name": png_name, "segments_info": segments}
            ]
        if result.instances is not None:
            part["instance"] = [
                self._build_mask_entry(image_id, instance.class_index, instance.rle)
                | {"bbox": coco_mask.toBbox(instance.rle).tolist(), "score": instance.score}
                for instance in result.instances
            ]
        (self._part_directory / f"{image_index}.json").write_text(json.dumps(part), "ascii")

    def _read_part(self, image_index: int) -> dict[str, list[CocoEntry]]:
        path = self._part_directory / f"{image_index}.json"
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError as error:
            raise InputError(
                f"Cannot save the predictions: {path} is missing. With several hosts, OUTPUT_DIR "
                "must be on a shared file system."
            ) from error

    def _iterate_json_list(self, key: str, image_indices: Sequence[int]) -> Iterator[str]:
        """Yield the text of a JSON list of every part's entries under `key`."""
        yield "["
        separator = "\n"
        for image_index in image_indices:
            for entry in self._read_part(image_index).get(key, ()):
                yield separator + json.dumps(entry)
                separator = ",\n"
        yield "\n]"

    def _iterate_panoptic_json(self, image_indices: Sequence[int]) -> Iterator[str]:
        columns = self.category_ids, self.vocabulary.labels, self.vocabulary.is_thing
        categories = [
            {"id": category_id, "name": name, "isthing": int(bool(is_thing))}
            for category_id, name, is_thing in zip(*columns, strict=True)
        ]
        yield f'{{"categories": {json.dumps(categories)},\n"images": '
        yield from self._iterate_json_list("images", image_indices)
        yield ',\n"annotations": '
        yield from self._iterate_json_list("panoptic", image_indices)
        yield "}"

    def merge_files(self, image_indices: Sequence[int], tasks: Sequence[str]) -> None:
        """Write one file for each task. One process calls this, after all have added their images.

        Args:
            image_indices: The indices that all processes added, in the order to write.
            tasks: The evaluated tasks.

        Raises:
            InputError: If the files of another process are not in the directory.
        """
        with write_directory_atomically(self.output_directory, replace=True) as directory:
            for task in tasks:
                with open(directory / FILE_NAME_BY_TASK[task], "w", encoding="ascii") as file:
                    if task == "panoptic":
                        file.writelines(self._iterate_panoptic_json(image_indices))
                    else:
                        file.writelines(self._iterate_json_list(task, image_indices))
            if "panoptic" in tasks:
                (directory / PANOPTIC_DIRECTORY_NAME).mkdir()
                for png_name in (f"{index:08}.png" for index in image_indices):
                    (self._part_directory / png_name).move_into(directory / PANOPTIC_DIRECTORY_NAME)
        shutil.rmtree(self._part_directory)
