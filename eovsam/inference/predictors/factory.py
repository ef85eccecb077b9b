"""Construction of the predictor for a model name or checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eovsam.checkpoint.stored_model import get_vanilla_sam3_source, load_model
from eovsam.inference.predictors.base import Predictor
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.inference.predictors.onnx import OnnxPredictor


def load_predictor(
    name: str | os.PathLike[str],
    *,
    frozen: Mapping[str, str] | None = None,
    compile: bool = False,
    **options: Any,
) -> Predictor[Any]:
    """Load a model, and build its predictor.

    Args:
        name: A model name, checkpoint file, .onnx file, directory or hub id.
        frozen: Paths that override the sources of frozen models.
        compile: Whether to compile a one-pass model on CUDA.
        **options: The `device`, `size`, `precision` and `protocol` arguments of `Predictor`.

    Returns:
        A `Sam3Predictor` for vanilla SAM 3, an `OnnxPredictor` for an export, else a
        `OnePassPredictor`.

    Raises:
        InputError: If an option is invalid.
        WeightsError: If the weights cannot be found or read.
    """
    if source := get_vanilla_sam3_source(name, frozen or {}):
        # Imported lazily, because importing transformers is slow.
        from eovsam.inference.predictors.sam3 import Sam3Predictor

        return Sam3Predictor(source, **options)
    if Path(name).suffix.lower() == ".onnx":
        return OnnxPredictor(Path(name).expanduser(), frozen or {}, **options)
    return OnePassPredictor(load_model(name, frozen), compile=compile, **options)
