"""Measure the time and memory of `eovsam segment` on large inputs. Linux only.

python tools/benchmark_large.py photo|tiles|video [--model NAME] [--frames N]
"""

import argparse
import sys
import tempfile
import time
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

from eovsam import Segmenter
from eovsam.batch.inputs import plan_inputs
from eovsam.batch.job import BatchJob
from eovsam.batch.lazy_model import LazyModel, SegmentOptions
from eovsam.data.io.video import VideoFrame
from eovsam.export.video import write_video
from eovsam.structures.vocabulary import load_builtin_vocabulary


def write_input(case: str, frame_count: int, directory: Path) -> Path:
    """Write the input file of a benchmark case.

    Args:
        case: "photo" (12 megapixels), "tiles" (100 megapixels) or "video" (1280x720).
        frame_count: The length of the video.
        directory: Where the file is written.

    Returns:
        The path of the file.
    """
    image = Image.fromarray(data.stereo_motorcycle()[0])
    path = directory / ("clip.mp4" if case == "video" else "large.jpg")
    if case == "photo":
        image.resize((4000, 3000)).save(path)
    elif case == "tiles":
        Image.fromarray(np.tile(np.asarray(image), (20, 14, 1))[:10_000, :10_000]).save(path)
    else:
        image, frame_rate = image.resize((1280, 720)), Fraction(25)
        write_video(
            (VideoFrame(image.rotate(i), i / frame_rate, frame_rate) for i in range(frame_count)),
            path,
        )
    return path


def main() -> None:
    """Run one case and print its time and peak memory."""
    from tools.benchmarks.measure import measure_peak_memory_gb

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("photo", "tiles", "video"))
    parser.add_argument("--model", default="lite")
    parser.add_argument("--frames", type=int, default=50)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    vocabulary = load_builtin_vocabulary("ade20k_847" if arguments.case == "photo" else "voc20")
    segmenter = Segmenter.from_pretrained(arguments.model)
    segmenter(data.chelsea(), vocabulary)
    options = SegmentOptions(vocabulary, tile=1024 if arguments.case == "tiles" else None)
    job = BatchJob(LazyModel(options, predictor=segmenter.predictor))
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_paths = [write_input(arguments.case, arguments.frames, Path(temporary_directory))]
        input_files, start = (
            plan_inputs(input_paths, Path(temporary_directory, "out")),
            time.perf_counter(),
        )
        peak_memory_gb = measure_peak_memory_gb(
            lambda: job.run(input_files, input_paths, formats=()), torch.device("cpu")
        )
        seconds = time.perf_counter() - start
        print(f"{seconds:.1f} s, and {peak_memory_gb} GB in addition to the loaded model")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    main()
