"""Benchmark dataset validation, loading and scoring on COCO Panoptic in $DETECTRON2_DATASETS."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from eovsam import Segmenter
from eovsam.data.augmentation import LargeScaleJitter
from eovsam.data.dataset import find_record_error, read_record
from eovsam.data.datasets.benchmarks import BENCHMARKS
from eovsam.data.datasets.coco import read_coco
from eovsam.data.datasets.prepare import prepare_dataset
from eovsam.data.views import TrainingViewSampler
from eovsam.evaluation.accumulator import MetricAccumulator
from eovsam.training.targets import build_targets
from eovsam.utils.concurrency import map_with_prefetch

COCO_IMAGE_COUNT, COCO_SEGMENTS_PER_IMAGE = 118_287, 11


def print_timing(job_name: str, image_count: int, function: Callable[[], object]) -> None:
    """Time one call, and print its total and per-image time.

    Args:
        job_name: The label of the printed line.
        image_count: The number of images that `function` processes.
        function: The function to time.
    """
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    image_ms = 1000 * seconds / image_count
    print(f"{job_name}: {image_count} images in {seconds:.1f} s, {image_ms:.2f} ms each")


def time_scoring(repeat_count: int) -> None:
    """Time the metrics of each task on one thread, with `lite`'s predictions for 68 images.

    Args:
        repeat_count: How many times each image is scored.
    """
    dataset, predictor = (
        BENCHMARKS["coco_2017_val_panoptic"](),
        Segmenter.from_pretrained("lite").predictor,
    )
    decoder, cases = predictor.prepare(dataset.vocabulary, exhaustive=True), []
    for image, ground_truth in map(read_record, dataset.records[:68]):
        loaded_image = predictor.load_image(image)
        prediction = predictor.predict(loaded_image, decoder)
        cases.append(
            (
                ground_truth,
                {task: prediction.decode([task]) for task in dataset.tasks},
            )
        )

    def score_task(task: str) -> None:
        accumulator = MetricAccumulator(dataset.vocabulary)
        for index, (ground_truth, results) in enumerate(cases * repeat_count):
            accumulator.add_image(index, ground_truth, results[task])
        accumulator.compute_report()

    for task in dataset.tasks:
        print_timing(f"{task} scoring", len(cases) * repeat_count, partial(score_task, task))


def time_json_parsing(temporary_directory: Path) -> None:
    """Time reading a panoptic JSON file of the size of COCO's training split.

    Args:
        temporary_directory: Where the file is written.
    """
    segments = [
        {"id": 99_999 + i, "category_id": 1, "iscrowd": 0, "bbox": [1, 2, 3, 4], "area": 5}
        for i in range(COCO_SEGMENTS_PER_IMAGE)
    ]
    content: dict[str, Any] = {
        "categories": [{"id": 1, "name": "thing", "isthing": 1}],
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in range(COCO_IMAGE_COUNT)],
        "annotations": [
            {"image_id": i, "file_name": f"{i}.png", "segments_info": segments}
            for i in range(COCO_IMAGE_COUNT)
        ],
    }
    (temporary_directory / "panoptic.json").write_text(json.dumps(content))
    print_timing(
        "reading a JSON of COCO's size",
        COCO_IMAGE_COUNT,
        partial(read_coco, temporary_directory / "panoptic.json", temporary_directory),
    )


def time_preparation(
    download_directory: Path, repeat_count: int, temporary_directory: Path
) -> None:
    """Time the conversion of ADE20K to ADE20K-847 label maps.

    Args:
        download_directory: A subset of ADE20K_2021_17_01.
        repeat_count: How many times each image is converted.
        temporary_directory: The dataset root to write to.
    """
    label_paths, image_directory = (
        sorted(download_directory.resolve().rglob("*_seg.png")),
        temporary_directory / "ADE20K_2021_17_01" / "images",
    )
    image_directory.mkdir(parents=True)
    for i, path in enumerate(label_paths * repeat_count):
        (image_directory / f"ADE_train_{i}_seg.png").symlink_to(path)
        (image_directory / f"ADE_train_{i}.jpg").symlink_to(
            str(path).removesuffix("_seg.png") + ".jpg"
        )
    print_timing(
        "preparing ADE20K-847",
        len(label_paths) * repeat_count,
        partial(prepare_dataset, "ade20k_847", temporary_directory),
    )


def main() -> None:
    """Run each data benchmark and print its timing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument(
        "--ade", type=Path, help="a subset of ADE20K_2021_17_01, to time its preparation"
    )
    args = parser.parse_args()
    records = list(BENCHMARKS["coco_2017_train_panoptic"]().records) * args.repeat
    print_timing(
        "record validation",
        len(records),
        lambda: list(map_with_prefetch(find_record_error, records)),
    )
    sample_view = TrainingViewSampler(LargeScaleJitter(1152), color_jitter=True)
    sample_indices = range(0, len(records), len(records) // 100)
    print_timing(
        "one loader worker at 1152",
        len(sample_indices),
        lambda: [len(build_targets(sample_view(records[i], [i])[1])) for i in sample_indices],
    )
    time_scoring(args.repeat)
    with tempfile.TemporaryDirectory() as temporary_directory:
        time_json_parsing(Path(temporary_directory))
        if args.ade:
            time_preparation(args.ade, args.repeat, Path(temporary_directory))


if __name__ == "__main__":
    main()
