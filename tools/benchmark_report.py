"""Measure the size and the peak memory of a report: python tools/benchmark_report.py

The data is synthetic: ADE20K's 847 class names, all three tasks with 100 instances for each image,
and images of uniform noise, which JPEG compresses worst. Needs Linux.
"""

import argparse
import json
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from eovsam.data.dataset import PANOPTIC_TASKS, Annotation, Dataset
from eovsam.data.datasets.coco import InstanceRecord
from eovsam.evaluation.accumulator import MetricAccumulator
from eovsam.evaluation.html_report import render_figures, render_page
from eovsam.evaluation.previews import PREVIEW_SIZE
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Instance, Segment
from eovsam.structures.vocabulary import load_builtin_vocabulary

GRID_SIZE, INSTANCE_COUNT = 4, 100
SEGMENT_COUNT = GRID_SIZE**2


def main() -> None:
    """Accumulate the images, render the page, and print the measurements as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    image_count = parser.parse_args().images
    start_time, rng = time.process_time(), np.random.default_rng(0)
    vocabulary = load_builtin_vocabulary("ade20k_847")
    vocabulary = replace(vocabulary, is_thing=(True,) * len(vocabulary))
    cell_ids = np.arange(1, SEGMENT_COUNT + 1, dtype=np.int32).reshape(GRID_SIZE, GRID_SIZE)
    true_map = np.kron(cell_ids, np.ones((PREVIEW_SIZE // GRID_SIZE,) * 2, np.int32))
    predicted_map = np.roll(true_map, 9, axis=1)
    rles = [Region.from_mask(predicted_map == i).to_rle(*true_map.shape) for i in cell_ids.flat]
    accumulator, box = MetricAccumulator(vocabulary), (0, 0, 0, 0)
    for image_index in range(image_count):
        classes = rng.integers(0, len(vocabulary), INSTANCE_COUNT, np.int32)
        true_classes = classes[:SEGMENT_COUNT].astype(np.int64)
        true_classes[::2] = rng.integers(0, len(vocabulary), SEGMENT_COUNT // 2)
        instances = [
            Instance(class_index, "", 1 / (index + 1), box, 0, rles[index % SEGMENT_COUNT], index)
            for index, class_index in enumerate(classes.tolist())
        ]
        segments = [
            Segment(index + 1, class_index, "", 1, box, 0, True)
            for index, class_index in enumerate(classes[:SEGMENT_COUNT].tolist())
        ]
        labels = classes[predicted_map - 1]
        accumulator.add_image(
            image_index,
            Annotation(true_map, true_classes, np.zeros(SEGMENT_COUNT, bool)),
            Result(vocabulary.labels, labels, predicted_map, segments, instances),
        )
    with tempfile.TemporaryDirectory() as directory:
        image_path = Path(directory, "noise.png")
        Image.fromarray(rng.integers(0, 256, (*true_map.shape, 3), np.uint8)).save(image_path)
        records = [InstanceRecord(image_path, true_map.shape, [])] * image_count
        dataset = Dataset(vocabulary, records, PANOPTIC_TASKS)
        figures = render_figures(accumulator.errors.worst_images, dataset)
    report = accumulator.compute_report([index < 70 for index in range(len(vocabulary))])
    page = render_page({"synthetic": report}, {"synthetic": figures})
    measurements = {
        "images": report["images"],
        "classes": len(report["per_class"]),
        "page_mb": round(len(page) / 1e6, 1),
        "peak_memory_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "cpu_seconds": round(time.process_time() - start_time),
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
