"""The model benchmark: latency from a uint8 image on the host to label maps on the host."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from eovsam.checkpoint.stored_model import load_model
from eovsam.data.io.images import read_image
from eovsam.errors import EovsamError
from eovsam.evaluation.tables import format_table
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.predictors.base import resolve_device
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.runtime.precision import (
    PRECISION_DTYPES,
    resolve_precision,
    resolve_precision_name,
)
from eovsam.structures.vocabulary import Vocabulary, load_builtin_vocabulary
from tools.benchmarks import references, synthetic_weights, workflows
from tools.benchmarks.measure import (
    BenchmarkRow,
    describe_environment,
    measure_median_ms,
    measure_peak_memory_gb,
)

VOCABULARIES = {20: "voc20", 150: "ade20k_150", 847: "ade20k_847"}
IMAGE_SIZES = {"eovsam": (683, 512), "lite": (640, 480)}
EXTRA_BENCHMARKS = (
    "goldens",
    "baseline",
    "compile",
    "folder",
    "batch",
    "profile",
    "cold",
    "train",
    "ceiling",
    "trunk",
    "sam3",
)
DEFAULT_ROW_FIELDS = {
    "model": None,
    "precision": None,
    "default": False,
    "agreement": None,
    "ms": None,
    "baseline_ms": None,
}


def _time_stages(
    predictor: OnePassPredictor, image: np.ndarray, vocabulary: Vocabulary, run_count: int
) -> dict[str, float]:
    """Time each stage alone. On a GPU, stages overlap, so a call takes less than their sum."""
    decoder, encoded = predictor.prepare(vocabulary, exhaustive=True), predictor.encode_image(image)
    prediction = predictor.predict(encoded, decoder)
    stages: dict[str, Callable[[], object]] = {
        "resizing": lambda: predictor.load_image(image),
        "resizing and backbone": lambda: predictor.encode_image(image),
        "decoders": lambda: predictor.predict(replace(encoded), decoder),  # bypasses the cache
        "label maps": prediction.decode,
    }
    run_count = run_count if predictor.device.type == "cuda" else 1
    return {
        key: measure_median_ms(function, predictor.device, run_count, is_warm=True)
        for key, function in stages.items()
    }


def _time_segmenter(
    predictor: OnePassPredictor, image: np.ndarray, vocabulary: Vocabulary, run_count: int
) -> BenchmarkRow:
    """Time exhaustive calls, as the baseline does, and default settings as `named_ms`."""
    device, model = predictor.device, predictor.model
    function = partial(Pipeline(predictor, vocabulary, exhaustive=True), image)
    semantic = partial(Pipeline(predictor, vocabulary, exhaustive=True, tasks=["semantic"]), image)
    latencies = {
        "ms": measure_median_ms(function, device, run_count, is_warm=True),
        "semantic_ms": measure_median_ms(semantic, device, run_count, is_warm=True),
    }
    if not model.arch.sam3_parts:  # synthetic weights have no text encoder for background classes
        latencies["named_ms"] = measure_median_ms(
            partial(Pipeline(predictor, vocabulary), image), device, run_count
        )
    stages = _time_stages(predictor, image, vocabulary, run_count)
    return latencies | {"peak_gb": measure_peak_memory_gb(function, device), "stages_ms": stages}


def benchmark_model(
    model_name: str, args: argparse.Namespace, images: list[Image.Image], temporary_directory: Path
) -> Iterator[BenchmarkRow]:
    """Benchmark one model in each precision, starting with fp32 as the reference for agreement.

    Args:
        model_name: "eovsam" or "lite".
        args: The result of `parse_arguments`.
        images: The input images. The first one is timed.
        temporary_directory: Where synthetic weights are written.

    Yields:
        One row per precision, size and vocabulary, and one per extra benchmark.
    """
    weights, baseline, device = model_name, None, args.device
    arrays = [
        np.array(image.resize(IMAGE_SIZES[model_name], Image.Resampling.BICUBIC))
        for image in images
    ]
    if model_name == "eovsam":
        weights = str(temporary_directory / "eovsam.pth")
        tensors = synthetic_weights.write_eovsam(Path(weights))
        if "baseline" in args.extras:
            baseline = references.build_baseline(tensors, device)
        del tensors
    model = load_model(weights, dropout=0.1)
    default = resolve_precision_name("auto", device, model.model.backbone.is_accurate_in_int8)
    sizes = args.size if model_name == "eovsam" else [model.architecture.size]
    variants = [
        (precision, False) for precision in dict.fromkeys(("fp32", default, *args.precisions))
    ]
    fp32_labels: dict[tuple[int, int], np.ndarray] = {}
    baseline_times = {}
    if "compile" in args.extras and device.type == "cuda":
        variants.append((default, True))
    for precision, compiled in variants:
        if compiled:
            torch.compiler.reset()  # earlier variants count toward the recompilation limit
        predictor = OnePassPredictor(model, device=device, precision=precision, compile=compiled)
        if model_name == "eovsam":
            names = [
                class_name
                for vocabulary_name in (*VOCABULARIES.values(), "coco_panoptic")
                for class_name in load_builtin_vocabulary(vocabulary_name).names
            ]
            synthetic_weights.cache_random_embeddings(
                predictor.text_encoder,
                names + [category.names[0] for category in model.training_classes],
            )
        row = {"model": model_name, "precision": precision, "compiled": compiled}
        if "goldens" in args.extras and model_name == "eovsam":
            yield row | references.check_golden_labels(predictor)
        for case in product(sizes, args.classes):
            predictor.size, vocabulary = case[0], load_builtin_vocabulary(VOCABULARIES[case[1]])
            decoder = predictor.prepare(vocabulary, exhaustive=True)
            labels = np.array([Pipeline(predictor, decoder)(array).labels for array in arrays])
            if baseline and case not in baseline_times:
                baseline_times[case] = references.benchmark_baseline(
                    baseline, arrays[0], case[0], decoder.head.vocabulary, args.runs
                )
            yield row | {
                "default": precision == default and not compiled,
                "size": case[0],
                "classes": case[1],
                "agreement": round(
                    float((labels == fp32_labels.setdefault(case, labels)).mean()), 4
                ),
                **baseline_times.get(case, {}),
                **_time_segmenter(predictor, arrays[0], vocabulary, args.runs),
            }
        baseline = None  # its weights would count toward the next variants' peak memory
        if precision == default:
            row["size"] = predictor.size
            if "folder" in args.extras:
                yield row | workflows.benchmark_directory(
                    predictor, images, load_builtin_vocabulary(VOCABULARIES[150])
                )
            if "batch" in args.extras:
                yield row | workflows.benchmark_batches(predictor, arrays[0], exhaustive=True)
                if model_name == "lite":
                    yield row | workflows.benchmark_batches(predictor, arrays[0], exhaustive=False)
            if "profile" in args.extras:
                yield row | workflows.profile_operators(predictor, arrays[0])
            if "cold" in args.extras and not compiled:
                yield row | workflows.benchmark_cold_start(
                    weights, Image.fromarray(arrays[0]), VOCABULARIES[150], predictor
                )
            if "train" in args.extras and model_name == "eovsam":
                yield row | workflows.benchmark_training(predictor, images[0])
        del predictor, decoder


def benchmark_references(
    args: argparse.Namespace, image: Image.Image, temporary_directory: Path
) -> Iterator[BenchmarkRow]:
    """Run the extra benchmarks that need no one-pass model.

    Args:
        args: The result of `parse_arguments`.
        image: The input image.
        temporary_directory: Where synthetic weights are written.

    Yields:
        One row per benchmark.
    """
    dtype = resolve_precision("auto", args.device)
    row = {"precision": resolve_precision_name("auto", args.device)}
    if "ceiling" in args.extras:
        yield row | references.benchmark_matmul(args.device, dtype)
    for size in args.size if "trunk" in args.extras else ():
        yield row | references.benchmark_timm_trunk(
            IMAGE_SIZES["eovsam"][::-1], size, args.device, dtype, args.runs
        )
    if "sam3" in args.extras:
        from tools.benchmarks.sam3 import benchmark_sam3

        yield row | benchmark_sam3(
            image.resize(IMAGE_SIZES["eovsam"]), args.device, temporary_directory
        )


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line, and resolve the defaults that depend on other options.

    Args:
        arguments: The command-line arguments. None uses `sys.argv`.

    Returns:
        The options.
    """
    parser = argparse.ArgumentParser(description="Time eovsam, on synthetic weights, and lite.")
    add_argument = parser.add_argument
    add_argument("--models", nargs="*", choices=IMAGE_SIZES, help="default: eovsam")
    add_argument(
        "--size", nargs="+", type=int, default=[1152], help="for eovsam; lite uses its default size"
    )
    add_argument("--classes", nargs="+", type=int, choices=VOCABULARIES, default=[150])
    add_argument(
        "--precisions",
        nargs="+",
        choices=[*PRECISION_DTYPES, "int8"],
        default=[],
        help="in addition to fp32 and the default",
    )
    add_argument("--extras", nargs="+", choices=EXTRA_BENCHMARKS, default=[])
    add_argument(
        "--all",
        action="store_true",
        help="both models, three sizes, three vocabularies and all extras",
    )
    add_argument("--images", nargs="+", type=Path, help="input images; the first one is timed")
    add_argument("--device")
    add_argument("--runs", type=int, help="timed calls per figure: 3 on a CPU, 10 on a GPU")
    add_argument("--json", type=Path, help="write the rows here")
    args = parser.parse_args(arguments)
    if args.all:
        args.size, args.classes, args.extras = (
            [512, 768, 1152],
            list(VOCABULARIES),
            EXTRA_BENCHMARKS,
        )
    if args.models is None:
        args.models = list(IMAGE_SIZES) if args.all else ["eovsam"]
    args.device = resolve_device(args.device)
    args.runs = args.runs or (10 if args.device.type == "cuda" else 3)
    return args


def main(default_images: Sequence[Image.Image], arguments: Sequence[str] | None = None) -> None:
    """Run the benchmarks, write the JSON file and print a summary table.

    Args:
        default_images: The input images, unless `--images` is given.
        arguments: The command-line arguments. None uses `sys.argv`.
    """
    rows: list[BenchmarkRow] = []
    try:
        args = parse_arguments(arguments)
        images = list(map(read_image, args.images or default_images))
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["EOVSAM_CACHE"] = temporary_directory  # discards the random embeddings
            sources = [
                benchmark_model(model_name, args, images, Path(temporary_directory))
                for model_name in args.models
            ]
            for row in (
                row
                for source in (
                    *sources,
                    benchmark_references(args, images[0], Path(temporary_directory)),
                )
                for row in source
            ):
                rows.append(DEFAULT_ROW_FIELDS | row | describe_environment(args.device))
                print(json.dumps(rows[-1]), file=sys.stderr)
                if args.json:
                    args.json.write_text(json.dumps(rows, indent=1))
    except EovsamError as error:
        sys.exit(f"Error: {error}")
    columns = (
        "model",
        "job",
        "precision",
        "compiled",
        "default",
        "size",
        "classes",
        "ms",
        "baseline_ms",
    )
    agreement = [{"agreement %": row["agreement"] and 100 * row["agreement"]} for row in rows]
    print(
        format_table(
            [
                {key: row.get(key) for key in columns} | extra_columns
                for row, extra_columns in zip(rows, agreement, strict=True)
            ]
        )
    )
