"""Benchmark each feature with `lite`, on a typical input and on one ten times as large.

python tools/benchmark_features.py [FEATURE ...] [--profile]
"""

import argparse
import cProfile
import pstats
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from eovsam import Segmenter
from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides, write_shapes
from eovsam.data.io.video import VideoFrame
from eovsam.export.video import write_video

ROOT = Path(__file__).resolve().parents[1]
CLASS_NAMES = "motorcycle, wheel, bench, shelf, box, floor"
EXPORT_FORMATS = "coco_panoptic,coco_instances,yolo,labelme,cutouts,csv"
type TimedJob = Callable[[], object]


@cache
def _load_lite() -> Segmenter:
    segmenter = Segmenter.from_pretrained("lite")
    segmenter(_create_image(), CLASS_NAMES)
    return segmenter


def _create_image(megapixels: float = 0.4, rotation_degrees: float = 0) -> Image.Image:
    width = round((1.5e6 * megapixels) ** 0.5)
    return (
        Image.fromarray(data.stereo_motorcycle()[0])
        .resize((width, width * 2 // 3))
        .rotate(rotation_degrees)
    )


def _get_wheel_box(image: Image.Image) -> list[float]:
    return [image.width * fraction for fraction in (0.68, 0.34, 0.93, 0.6)]


def _build_python_job(*arguments: object) -> TimedJob:
    argv = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, argv, check=True, capture_output=True, cwd=ROOT)


def _build_segment_job(directory: Path, source: Path, *options: str) -> TimedJob:
    _load_lite()  # caches the text embeddings
    output = "--output", directory / "out"
    return _build_python_job(
        "-m", "eovsam", "segment", source, "--classes", CLASS_NAMES, *output, *options
    )


def _build_train_net_job(directory: Path, test_image_count: int, *arguments: object) -> TimedJob:
    write_shapes(directory, "train", 8)
    write_shapes(directory, "test", test_image_count)
    overrides = "OUTPUT_DIR", directory / "out", *get_shapes_overrides(directory)
    return _build_python_job(
        "tools/train_net.py", "--config", "finetune_lite.yaml", *arguments, *overrides
    )


def _prepare_segment(scale: int, _: Path) -> TimedJob:
    return partial(
        _load_lite(),
        _create_image(1.2 * scale),
        CLASS_NAMES,
        tasks=["semantic", "panoptic", "instance"],
    )


def _prepare_exhaustive(scale: int, _: Path) -> TimedJob:
    return partial(
        _load_lite(),
        _create_image(1.2 * scale),
        _load_lite().prepare("ade20k_150", exhaustive=True),
    )


def _prepare_select(scale: int, _: Path) -> TimedJob:
    image = _create_image(1.2 * scale)
    return partial(_load_lite().select, _load_lite().encode(image), box=_get_wheel_box(image))


def _prepare_learn(scale: int, _: Path) -> TimedJob:
    images = [_create_image(rotation_degrees=i / 4) for i in range(2 * scale)]
    return partial(
        _load_lite().learn, {"part": [(image, _get_wheel_box(image)) for image in images]}
    )


def _prepare_calibrate(scale: int, _: Path) -> TimedJob:
    labels = _load_lite()(_create_image(), CLASS_NAMES, exhaustive=True).labels
    assert labels is not None
    pixels = np.asarray(_create_image())
    pairs = [(np.roll(pixels, 9 * i, 1), np.roll(labels, 9 * i, 1)) for i in range(3 * scale)]
    return partial(_load_lite().calibrate, pairs, CLASS_NAMES)


def _prepare_tiles(scale: int, _: Path) -> TimedJob:
    return partial(_load_lite(), _create_image(2 * scale), CLASS_NAMES, tile=1024)


def _prepare_video(scale: int, directory: Path) -> TimedJob:
    frame_rate = Fraction(25)
    frames = (
        VideoFrame(_create_image(0.96, i / 4), i / frame_rate, frame_rate) for i in range(5 * scale)
    )
    write_video(frames, directory / "clip.mp4")
    return _build_segment_job(directory, directory / "clip.mp4")


def _prepare_exports(scale: int, directory: Path) -> TimedJob:
    (directory / "in").mkdir()
    for i in range(2):
        _create_image(1.2 * scale, i).save(directory / "in" / f"{i}.jpg")
    _build_segment_job(directory, directory / "in")()
    return _build_segment_job(directory, directory / "in", "--format", EXPORT_FORMATS)


def _prepare_evaluate(scale: int, directory: Path) -> TimedJob:
    return _build_train_net_job(directory, 5 * scale, "--eval-only")


def _prepare_train(scale: int, directory: Path) -> TimedJob:
    return _build_train_net_job(directory, 1, "SOLVER.MAX_ITER", 2 * scale)


# Each entry has a function that prepares the timed job, and a description of the input at scale 1.
FEATURES = {
    "segment": (_prepare_segment, "Python, an image of 1.2 megapixels"),
    "exhaustive": (_prepare_exhaustive, "Python, an image of 1.2 megapixels, 150 classes"),
    "select": (_prepare_select, "Python, a box on an encoded image of 1.2 megapixels"),
    "learn": (_prepare_learn, "Python, 2 images with a box"),
    "calibrate": (_prepare_calibrate, "Python, 3 labeled images"),
    "tiles": (_prepare_tiles, "Python, 2 megapixels in tiles of 1024"),
    "video": (_prepare_video, "CLI, 5 frames of 1200x800"),
    "exports": (
        _prepare_exports,
        "CLI, six formats from the results of 2 images of 1.2 megapixels",
    ),
    "evaluate": (_prepare_evaluate, "train_net, 5 images"),
    "train": (_prepare_train, "train_net, 2 steps"),
}


def main() -> None:
    """Time the selected features and print one line for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", choices=FEATURES)
    parser.add_argument("--profile", action="store_true", help="profile the large input")
    arguments = parser.parse_args()
    for name in arguments.features or FEATURES:
        prepare_job, description = FEATURES[name]
        durations, profile = [], cProfile.Profile()
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as temporary_directory:
                job = prepare_job(scale, Path(temporary_directory))
                start = time.perf_counter()
                profile.runcall(job) if arguments.profile and scale > 1 else job()
                durations.append(f"{time.perf_counter() - start:.2f} s")
        print(name, description, *durations, sep=" | ", flush=True)
        if arguments.profile:
            pstats.Stats(profile).sort_stats("cumulative").print_stats("eovsam", 30)


if __name__ == "__main__":
    main()
