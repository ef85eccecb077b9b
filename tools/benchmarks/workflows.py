"""End-to-end benchmarks: a directory of images, batches, a cold start and training."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from eovsam.batch.inputs import plan_inputs
from eovsam.batch.job import BatchJob
from eovsam.batch.lazy_model import LazyModel, SegmentOptions
from eovsam.data.augmentation import LargeScaleJitter
from eovsam.data.datasets.coco import PanopticRecord
from eovsam.data.views import TrainingViewSampler
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.structures.vocabulary import Vocabulary
from eovsam.training.module import TrainingModule
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from eovsam.training.targets import build_targets
from tools.benchmarks.measure import (
    BenchmarkRow,
    get_timestamp_ms,
    measure_median_ms,
    measure_peak_memory_gb,
)

COCO_IMAGE_SIZES = (
    (640, 480),
    (480, 640),
    (640, 427),
    (500, 375),
    (612, 612),
    (640, 360),
    (333, 500),
)


def benchmark_directory(
    predictor: OnePassPredictor, images: Sequence[Image.Image], classes: Vocabulary
) -> BenchmarkRow:
    """Time `eovsam segment` on JPEG files of mixed shapes, excluding model loading.

    Args:
        predictor: The model.
        images: The images that the files are resized from.
        classes: The class list.

    Returns:
        A row with the time per image, and the throughput relative to the model on decoded arrays.
    """
    image_count, device = (210 if predictor.device.type == "cuda" else 14), predictor.device
    with tempfile.TemporaryDirectory() as temporary_directory:
        for i in range(image_count):
            images[i % len(images)].resize(COCO_IMAGE_SIZES[i % len(COCO_IMAGE_SIZES)]).save(
                f"{temporary_directory}/{i}.jpg"
            )
        input_files = plan_inputs([Path(temporary_directory)], Path(temporary_directory) / "out")
        arrays = [np.array(Image.open(input_file.path)) for input_file in input_files]
        for array in arrays[: 7 * len(COCO_IMAGE_SIZES) if device.type == "cuda" else 1]:
            Pipeline(predictor, classes)(array)
        start = get_timestamp_ms(device)
        for array in arrays:
            Pipeline(predictor, classes)(array)
        job_start = get_timestamp_ms(device)
        BatchJob(LazyModel(SegmentOptions(classes), predictor=predictor)).run(
            input_files, [Path(temporary_directory)], formats=()
        )
        model_ms, job_ms = job_start - start, get_timestamp_ms(device) - job_start
    return {
        "job": "folder",
        "ms": round(job_ms / image_count, 1),
        "share_of_model_rate": round(model_ms / job_ms, 2),
    }


def benchmark_batches(
    predictor: OnePassPredictor, image: np.ndarray, exhaustive: bool
) -> BenchmarkRow:
    """Time `Segmenter.map` on decoded images of one shape.

    Args:
        predictor: The model.
        image: [H, W, 3] uint8 RGB.
        exhaustive: Whether to label every pixel.

    Returns:
        A row with the time per image.
    """
    batch_size, batch_count = (16, 4) if predictor.device.type == "cuda" else (4, 2)
    pipeline, images = (
        Pipeline(predictor, "voc20", exhaustive=exhaustive),
        [image] * batch_size * batch_count,
    )
    latency_ms = measure_median_ms(
        lambda: list(pipeline.map(images, batch_size)), predictor.device, 1, gpu_warmup_count=1
    )
    job = f"batches of {batch_size}" + ", exhaustive" * exhaustive
    return {"job": job, "ms": round(latency_ms / len(images), 2)}


def profile_operators(predictor: OnePassPredictor, image: np.ndarray) -> BenchmarkRow:
    """Profile one exhaustive call with 150 classes.

    Args:
        predictor: The model.
        image: [H, W, 3] uint8 RGB.

    Returns:
        A row with the self time of the 20 slowest operators.
    """
    pipeline = Pipeline(predictor, "ade20k_150", exhaustive=True)
    pipeline(image)
    with torch.profiler.profile() as profile:
        pipeline(image)
    time_field = (
        "self_device_time_total" if predictor.device.type == "cuda" else "self_cpu_time_total"
    )
    operator_ms = Counter(
        {event.key: getattr(event, time_field) / 1000 for event in profile.key_averages()}
    )
    return {"job": "profile", "operators_ms": dict(operator_ms.most_common(20))}


def benchmark_cold_start(
    weights: str, image: Image.Image, vocabulary: str, predictor: OnePassPredictor
) -> BenchmarkRow:
    """Time `eovsam segment` on one image from launch to exit, with downloads and text cached.

    Args:
        weights: The value of `--model`.
        image: The input image.
        vocabulary: The value of `--vocabulary`.
        predictor: Provides the size and the device.

    Returns:
        The result row.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        image.save(f"{temporary_directory}/image.jpg")
        command = [
            sys.executable,
            "-m",
            "eovsam",
            "segment",
            temporary_directory,
            "--output",
            temporary_directory,
        ]
        command += ["--model", weights, "--vocabulary", vocabulary]
        command += ["--size", str(predictor.size), "--device", str(predictor.device)]
        start = get_timestamp_ms(predictor.device)
        subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parents[2])
        return {"job": "cold start", "ms": round(get_timestamp_ms(predictor.device) - start)}


def _write_coco_like_record(directory: Path, image: Image.Image) -> PanopticRecord:
    """Write a 640x480 image with 12 segments, which is about COCO's mean."""
    image.resize(COCO_IMAGE_SIZES[0]).save(directory / "image.jpg", quality=95)
    segment_ids = np.arange(1, 13, dtype=np.uint8).reshape(3, 4).repeat(160, 0).repeat(160, 1)
    Image.fromarray(np.pad(segment_ids[..., None], ((0, 0), (0, 0), (0, 2)))).save(
        directory / "segments.png"
    )
    segments = np.array([(i + 1, i, 0) for i in range(12)])
    return PanopticRecord(directory / "image.jpg", directory / "segments.png", segments)


def benchmark_training(predictor: OnePassPredictor, image: Image.Image) -> BenchmarkRow:
    """Time DDP training steps of 4 images, and one data loader worker.

    Args:
        predictor: Provides the model, size, device and precision.
        image: The training image.

    Returns:
        A row with the step time, peak memory, gradient norm and loader throughput.
    """
    device, model, dtype = predictor.device, predictor.stored.model, predictor.dtype
    classes = predictor.stored.training_classes
    text = predictor.text_encoder([c.names for c in classes], [c.is_thing for c in classes])
    sample_view = TrainingViewSampler(LargeScaleJitter(predictor.size), color_jitter=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        record, start = (
            _write_coco_like_record(Path(temporary_directory), image),
            get_timestamp_ms(device),
        )
        examples: list[dict[str, Any]] = [
            {
                "image": torch.from_numpy(pixels).permute(2, 0, 1),
                "targets": build_targets(annotation),
            }
            for pixels, annotation in (sample_view(record, [seed]) for seed in range(24))
        ]
        loader_rate = 1000 * len(examples) / (get_timestamp_ms(device) - start)
        if device.type == "cuda":  # the data loader pins its output
            examples = [{k: x.pin_memory() for k, x in example.items()} for example in examples[:4]]

        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, f"file://{temporary_directory}/group", rank=0, world_size=1
        )
        model.to(device).jitter_positions = model.backbone.can_jitter_positions
        optimizer = build_optimizer(model, 0, 0)  # a learning rate of 0 keeps the weights
        step = TrainStep(
            TrainingModule(model, text, dtype), optimizer, max_targets=model.arch.queries
        )
        latency_ms = measure_median_ms(
            lambda: step(examples[:4]),
            device,
            5 if device.type == "cuda" else 1,
            gpu_warmup_count=3,
        )
        reports = []
        peak_memory_gb = measure_peak_memory_gb(lambda: reports.append(step(examples[:4])), device)
        dist.destroy_process_group()
    model.zero_grad()
    return {
        "job": f"training step ({backend})",
        "ms": latency_ms,
        "images_per_s": round(4000 / latency_ms, 2),
        "peak_gb": peak_memory_gb,
        "gradient_norm": [report.gradient_norm for report in reports],
        "loader_images_per_s_per_worker": round(loader_rate, 1),
    }
