"""Reference points for the benchmark: the authors' inference path, goldens and hardware limits."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eovsam.errors import EovsamError
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.inference.resizing import compute_resized_shape
from eovsam.runtime.cuda_graphs import CAPTURE_CALL_COUNT
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from tools.benchmarks.measure import BenchmarkRow, measure_median_ms
from tools.benchmarks.release_baseline import ReleaseBaseline, find_golden_mismatches
from tools.benchmarks.release_network import ReleaseVocabulary
from tools.benchmarks.synthetic_weights import GOLDEN_IMAGES, build_golden_vocabulary


def build_baseline(weights: Mapping[str, Tensor], device: torch.device) -> ReleaseBaseline:
    """Build the authors' inference path, after checking it against the goldens in fp32.

    Args:
        weights: The synthetic weights, in the official checkpoint format.
        device: The device to run on.

    Returns:
        The baseline, in the release's precision.

    Raises:
        EovsamError: If it does not match the goldens.
    """
    fp32_baseline = ReleaseBaseline(weights, device, fp32=True)
    for path in GOLDEN_IMAGES:
        if mismatches := find_golden_mismatches(fp32_baseline, path):
            raise EovsamError(f"The baseline on {device} differs from {path} in {mismatches}.")
    return ReleaseBaseline(weights, device)


def to_release_vocabulary(text: EncodedVocabulary) -> ReleaseVocabulary:
    """Convert eovsam's text embeddings for the baseline.

    Args:
        text: The encoded classes, including SAM 3's embeddings.

    Returns:
        The same tensors, in the baseline's format.
    """
    assert text.sam_embeddings is not None and text.prompt_tokens is not None
    embeddings = text.siglip_embeddings, text.sam_embeddings, text.prompt_tokens
    synonym_counts = text.class_of_name.bincount().tolist()
    return ReleaseVocabulary(*embeddings, synonym_counts, text.is_seen, text.is_thing.tolist())


def benchmark_baseline(
    baseline: ReleaseBaseline,
    image: NDArray[np.uint8],
    size: int,
    text: EncodedVocabulary,
    run_count: int,
) -> dict[str, float]:
    """Time the baseline with and without the panoptic task.

    Args:
        baseline: The result of `build_baseline`.
        image: [H, W, 3] RGB.
        size: The longer side of the network input, in pixels.
        text: The encoded classes.
        run_count: The number of timed calls.

    Returns:
        `baseline_ms` and `baseline_semantic_ms`.
    """
    segment = partial(baseline, image, size, to_release_vocabulary(text))
    return {
        "baseline_ms": measure_median_ms(segment, baseline.device, run_count),
        "baseline_semantic_ms": measure_median_ms(
            partial(segment, ["semantic"]), baseline.device, run_count, is_warm=True
        ),
    }


def check_golden_labels(predictor: OnePassPredictor) -> BenchmarkRow:
    """Compare a predictor's semantic labels with those of the authors' model.

    Args:
        predictor: A predictor with the synthetic weights.

    Returns:
        A row with the lowest fraction of equal labels over all images and calls.

    Raises:
        EovsamError: If that fraction is below 99.9% in fp32.
    """
    release_predictor, agreements = copy.copy(predictor), []
    release_predictor.protocol = "release"
    for golden in map(np.load, GOLDEN_IMAGES):
        release_predictor.size = int(golden["size"])
        names = tuple(map(str, golden["classes"]))
        pipeline = Pipeline(
            release_predictor,
            release_predictor.prepare_encoded(build_golden_vocabulary(golden), names),
        )
        for _ in range(
            4 * CAPTURE_CALL_COUNT + 1 if release_predictor.device.type == "cuda" else 1
        ):
            result = pipeline(golden["image"])  # eagerly at first, then as a CUDA graph
            agreements.append((result.labels == golden["semantic_labels"]).mean())
    if predictor.precision_name == "fp32" and min(agreements) < 0.999:
        raise EovsamError(
            f"fp32 on {predictor.device} matches only {min(agreements):.2%} of the goldens' labels."
        )
    return {"job": "goldens", "agreement": round(float(min(agreements)), 4)}


def benchmark_matmul(device: torch.device, dtype: torch.dtype) -> BenchmarkRow:
    """Measure the peak throughput of a large square matrix product.

    Args:
        device: The device to run on.
        dtype: The dtype of the operands.

    Returns:
        A row with the latency and TFLOP/s.
    """
    side = 8192 if device.type == "cuda" else 4096
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    latency_ms = measure_median_ms(lambda: F.linear(matrix, matrix), device, 5)
    return {
        "model": f"{side}-square matrix product",
        "ms": latency_ms,
        "tflops": round(2 * side**3 / latency_ms / 1e9, 2),
    }


@torch.no_grad()
def benchmark_timm_trunk(
    shape: tuple[int, int], size: int, device: torch.device, dtype: torch.dtype, run_count: int
) -> BenchmarkRow:
    """Time timm's ViT-H trunk alone, with its input already on the device.

    Args:
        shape: The (height, width) of the original image.
        size: The longer side of the network input, in pixels.
        device: The device to run on.
        dtype: The dtype of all weights and activations.
        run_count: The number of timed calls.

    Returns:
        The result row.
    """
    import timm

    with torch.device("meta"):
        trunk: Any = timm.create_model("naflexvit_huge_patch16_radio_v4").eval().to(dtype)
    for parameter in trunk.to_empty(device=device).parameters():
        parameter.normal_(std=0.02)
    rows, columns = (side + -side % 16 for side in compute_resized_shape(*shape, size))
    pixels = torch.rand(1, 3, rows, columns, device=device, dtype=dtype)
    latency_ms = measure_median_ms(lambda: trunk.forward_features(pixels), device, run_count)
    return {"model": "timm trunk alone", "size": size, "ms": latency_ms}
