"""The `eovsam export` command."""

import re
from pathlib import Path
from typing import Annotated

import typer

from eovsam.cli import options
from eovsam.errors import InputError, require
from eovsam.utils.atomic_files import recover_group_write, write_group_atomically
from eovsam.utils.progress import console, print_safely


def _parse_aspect(aspect: str) -> tuple[int, int] | None:
    """Return the (height, width) ratio of an `--aspect` value, or None for `any`."""
    if aspect.lower() == "any":
        return None
    if match := re.fullmatch(r"([1-9]\d*)[:x]([1-9]\d*)", aspect):
        return int(match[2]), int(match[1])
    raise InputError(f"--aspect must be any, or width:height such as 16:9, got {aspect!r}.")


def export_model(
    output: Annotated[
        Path,
        typer.Option(
            description="A .onnx file for the model, or a .npz file for the classes alone."
        ),
    ] = Path("output/model.onnx"),
    classes: options.ClassNames = None,
    classes_file: options.ClassesFile = None,
    vocabulary: options.BuiltinVocabulary = None,
    bank: options.Bank = None,
    exhaustive: options.Exhaustive = False,
    model: options.Model = "lite",
    size: options.Size = None,
    aspect: Annotated[
        str, typer.Option(description="Input aspect ratio as width:height, such as 16:9; or any.")
    ] = "any",
    overwrite: options.Overwrite = False,
    frozen: options.Frozen = None,
    protocol: options.Protocol = "default",
) -> None:
    """Export a model to ONNX, and any classes or concept bank to a .npz file of its inputs."""
    with options.handle_cli_errors():
        class_list = options.parse_class_options(classes, classes_file, vocabulary)
        if class_list and bank:
            raise InputError(f"Specify only one of {options.CLASS_FLAGS}, --bank.")
        has_classes = bool(class_list or bank)
        exports_graph = output.suffix.lower() == ".onnx"
        arrays_path = output.with_suffix(".npz")
        if not exports_graph and not (output == arrays_path and has_classes):
            raise InputError(
                f"--output must be a .onnx file, or a .npz file if classes are given, got {output}."
            )
        aspect_ratio = _parse_aspect(aspect)
        output_paths = [output, Path(f"{output}.data")] if exports_graph else []
        if has_classes:
            output_paths.append(arrays_path)
        recover_group_write(output)
        if not overwrite and (existing := [path for path in output_paths if path.exists()]):
            raise InputError(f"{existing[0]} already exists. Add --overwrite to replace it.")

        if exports_graph:
            require("onnxruntime", "onnx", "onnxscript")

        import numpy as np

        from eovsam.checkpoint.concept_bank.bank import ConceptBank
        from eovsam.export.onnx import build_vocabulary_arrays, export_onnx
        from eovsam.inference.predictors.one_pass import to_one_pass
        from eovsam.inference.predictors.onnx import OnnxPredictor
        from eovsam.inference.resizing import compute_resized_shape

        segmenter = options.load_segmenter(model, size, "fp32", "cpu", frozen, protocol)
        if (predictor := to_one_pass(segmenter.predictor)) is None:
            raise InputError(
                f"--model {model} cannot be exported: vanilla SAM 3 runs once for each class name."
            )
        if isinstance(predictor, OnnxPredictor) and exports_graph:
            raise InputError(f"--model {model} is already an ONNX graph.")
        with write_group_atomically(output) as staging_path:
            if source := ConceptBank.load(bank) if bank else class_list:
                arrays = build_vocabulary_arrays(predictor, predictor.prepare(source, exhaustive))
                np.savez(staging_path.with_name(arrays_path.name), allow_pickle=False, **arrays)
            if exports_graph:
                console.print("Exporting, then checking against PyTorch with three class lists.")
                shape = (
                    compute_resized_shape(*aspect_ratio, predictor.size) if aspect_ratio else None
                )
                max_error = export_onnx(predictor, staging_path, shape)
                console.print(f"ONNX Runtime is within {max_error:.1g} of PyTorch.")
        for path in output_paths:
            print_safely(f"Wrote {path}")
