"""The detectron2 evaluator for mIoU, PQ and mask AP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from eovsam.data.dataset import Dataset
from eovsam.data.datasets.benchmarks import BENCHMARKS, infer_image_id
from eovsam.engine.catalog import get_dataset
from eovsam.engine.dataset_dicts import RegisteredRecord
from eovsam.engine.mapper import ModelInput
from eovsam.engine.output_conversion import convert_outputs_to_result
from eovsam.errors import InputError
from eovsam.evaluation.accumulator import MetricAccumulator
from eovsam.evaluation.coco_predictions import CocoPredictionWriter
from eovsam.evaluation.error_analysis import WorstImage
from eovsam.structures.result import Result

# The prefixes of the metric names that detectron2's evaluators list under each task.
METRIC_PREFIXES_BY_TASK = {
    "sem_seg": ("mIoU", "pixel_accuracy"),
    "panoptic_seg": ("PQ", "SQ", "RQ"),
    "segm": ("AP",),
}


def _get_category_ids(dataset_name: str, dataset: Dataset) -> Sequence[int]:
    if dataset_name in BENCHMARKS:
        return BENCHMARKS[dataset_name].list_category_ids()
    return dataset.vocabulary.ids or range(len(dataset.vocabulary))


def _get_image_id(dataset: Dataset, index: int) -> int | str:
    record = dataset.records[index]
    if isinstance(record, RegisteredRecord) and "image_id" in record.dataset_dict:
        return record.dataset_dict["image_id"]
    return dataset.image_ids.get(record.image_path, infer_image_id(record.image_path))


class SegmentationEvaluator(DatasetEvaluator):
    """Evaluates every task that a dataset has labels for, from any model's standard outputs.

    Args:
        dataset_name: The name of the test set.
        prediction_directory: If given, `evaluate` replaces this directory with the predictions in
            COCO's formats. All ranks must have access to it.

    Attributes:
        is_seen: Whether the model was trained on each class, or None if that is unknown.
        worst_images: After `evaluate`, the images with the lowest F1 score.
        report: After `evaluate`, the overall and per-class metrics, as results.json stores them.

    Raises:
        InputError: If the dataset is unknown or cannot be read.
    """

    def __init__(self, dataset_name: str, prediction_directory: Path | None = None) -> None:
        self.dataset_name = dataset_name
        self.prediction_directory = prediction_directory
        self.dataset = get_dataset(dataset_name)
        self._record_index_by_path = {
            str(record.image_path.absolute()): index
            for index, record in enumerate(self.dataset.records)
        }
        self.report: dict[str, Any] = {}
        self.is_seen: Sequence[bool] | None = None
        self.worst_images: list[WorstImage] = []
        self.reset()

    def reset(self) -> None:
        """Discard the accumulated statistics."""
        self._accumulator = MetricAccumulator(self.dataset.vocabulary)
        self._image_indices: list[int] = []
        self._writer: CocoPredictionWriter | None = None
        if self.prediction_directory:
            self._writer = CocoPredictionWriter(
                Path(self.prediction_directory),
                self.dataset.vocabulary,
                _get_category_ids(self.dataset_name, self.dataset),
            )

    def process(self, inputs: Sequence[ModelInput], outputs: Sequence[Any]) -> None:
        """Accumulate the statistics of one batch.

        Args:
            inputs: The model's inputs, each with "file_name".
            outputs: One dict for each input, with "sem_seg", "panoptic_seg" or "instances".

        Raises:
            InputError: If "sem_seg" has the wrong number of classes, or an image is not in the
                dataset.
        """
        class_names = self.dataset.vocabulary.labels
        for model_input, output in zip(inputs, outputs, strict=True):
            if "sem_seg" in output and len(output["sem_seg"]) != len(class_names):
                raise InputError(
                    f'"sem_seg" has {len(output["sem_seg"])} classes, but {self.dataset_name} has '
                    f"{len(class_names)}. Put that dataset first in DATASETS.TEST, or use "
                    "eovsam's build_test_loader."
                )
            result = convert_outputs_to_result(output, class_names, self.dataset.tasks)
            self.process_result(model_input, result)

    def process_result(self, model_input: ModelInput, result: Result) -> None:
        """Accumulate the statistics of one image.

        This is faster than `process`, since a `Result` has no full-size map per class or mask.

        Args:
            model_input: The model's input, with "file_name" and optionally "annotation".
            result: The prediction, at the resolution of the labels.

        Raises:
            InputError: If the image is not in the dataset.
        """
        file_name = model_input["file_name"]
        index = self._record_index_by_path.get(str(Path(file_name).absolute()))
        if index is None:
            raise InputError(f"Image {file_name} is not in dataset {self.dataset_name}.")
        ground_truth = (
            model_input.get("annotation") or self.dataset.records[index].load_annotation()
        )
        self._accumulator.add_image(index, ground_truth, result)
        self._image_indices.append(index)
        if self._writer:
            image_id = _get_image_id(self.dataset, index)
            self._writer.add_image(index, image_id, Path(file_name), result)

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        """Gather the statistics of all ranks, and compute the metrics.

        Returns:
            {task: {metric: value in percent}} on the main process, and None elsewhere.

        Raises:
            InputError: If the predictions of another rank are not in `prediction_directory`.
        """
        shards = comm.gather(self._accumulator)
        shard_indices = comm.gather(self._image_indices)
        if not comm.is_main_process():
            return None
        accumulator = MetricAccumulator.from_shards(shards)
        self.report = accumulator.compute_report(self.is_seen)
        self.worst_images = accumulator.errors.worst_images
        if self._writer:
            image_indices = sorted(set().union(*shard_indices))
            self._writer.merge_files(image_indices, list(accumulator.counts))
        metrics: dict[str, dict[str, float]] = {}
        for task, prefixes in METRIC_PREFIXES_BY_TASK.items():
            for name, value in self.report.items():
                if name.startswith(prefixes) and value is not None:
                    metrics.setdefault(task, {})[name] = value
        return metrics
