"""The `eovsam score` command."""

import json
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eovsam.cli import options
from eovsam.cli.messages import MAX_LISTED_CLASSES, format_names
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_builtin_vocabulary
from eovsam.text.class_list_file import read_class_file
from eovsam.utils.atomic_files import write_atomically
from eovsam.utils.progress import print_safely

if TYPE_CHECKING:
    from eovsam.data.dataset import Dataset

ENTRY_KEY = "score"  # of the only entry in results.json
RESULTS_FILE_NAME = "results.json"


def _extract_if_zip(path: Path, stack: ExitStack) -> Path:
    """Return `path`, or a temporary directory with its content if it is a zip archive."""
    if path.suffix.lower() != ".zip":
        return path
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(directory)
    except zipfile.BadZipFile as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    return directory


def _check_output_paths(results_path: Path, page_path: Path) -> None:
    """Raise if either file exists, unless an earlier `eovsam score` wrote them."""
    with suppress(OSError, ValueError, TypeError):
        if list(json.loads(results_path.read_bytes())) == [ENTRY_KEY]:
            return
    for path in (results_path, page_path):
        if path.exists():
            raise InputError(
                f"{path} exists, and eovsam score did not write it. Add --overwrite to replace it."
            )


def _read_ground_truth(
    source: Path,
    image_directory: Path | None,
    class_file: Path | None,
    ignored_values: list[int],
) -> tuple[Dataset, list[PurePath]]:
    """Return the dataset, and its image paths for matching."""
    from eovsam.data.datasets.benchmarks import BENCHMARKS, get_datasets_root
    from eovsam.evaluation.stored_predictions import DatasetFiles, list_relative_paths

    if str(source) in BENCHMARKS:
        if image_directory or class_file or ignored_values:
            raise InputError(f"--images, --classes-file and --ignore do not apply to {source}.")
        dataset = BENCHMARKS[str(source)]()
        return dataset, list_relative_paths(dataset, get_datasets_root())
    files = DatasetFiles.from_path(source, image_directory, class_file)
    try:
        dataset = files.read_dataset(ignored_values)
    except InputError as error:
        message = str(error).replace("DATASETS.OWN.CLASSES", "--classes-file")
        message = message.replace("DATASETS.OWN.IGNORE", "--ignore")
        if not image_directory and files.label_path.suffix.lower() != ".json":
            message += f" The images are expected in {files.image_directory}; see --images."
        raise InputError(message) from error
    return dataset, list_relative_paths(dataset, files.image_directory)


def _format_summary(report: dict[str, Any]) -> str:
    from eovsam.evaluation.tables import format_summary_table

    lines = [
        f"Images: {report['images']:,} scored, {report['images_without_ground_truth']:,} without "
        f"ground truth, {report['images_without_prediction']:,} without a prediction.",
        f"Classes: {report['classes']:,} scored, {len(report['classes_without_ground_truth']):,} "
        f"not in the ground truth, {report['classes_without_prediction']:,} not in the "
        "predictions' class list.",
    ]
    if names := report["classes_without_ground_truth"]:
        lines.append(f"Not in the ground truth: {format_names(names, MAX_LISTED_CLASSES)}")
    if renamed := report["renamed_classes"]:
        pairs = (f"{name} as {true_name}" for name, true_name in renamed.items())
        lines.append(f"Scored under another name: {format_names(pairs, MAX_LISTED_CLASSES)}")
    lines += ["", format_summary_table({Path(report["dataset"]).name: report}), ""]
    if threshold := report.get("threshold"):
        best_f1 = max(row["F1"] for row in threshold["curve"])
        lines.append(
            f"Suggested: --threshold {threshold['suggested']:.2f}, with an F1 of {best_f1:.1f} "
            f"over {threshold['unit']}s."
        )
        if threshold["is_lowest"]:
            lines.append("It keeps every prediction. To try lower values, segment with one first.")
    return "\n".join(lines)


def score_predictions(
    predictions: Annotated[
        Path,
        typer.Argument(
            description="The output directory of eovsam segment, or an export of eovsam app."
        ),
    ],
    ground_truth: Annotated[
        Path,
        typer.Option(
            description="A COCO .json or YOLO .yaml file, a directory of label images or labelme "
            "files, an export, or a benchmark's name."
        ),
    ],
    output: Annotated[
        Path, typer.Option(description="Directory for results.json and index.html.")
    ] = Path("output/score"),
    images: Annotated[
        Path | None,
        typer.Option(description="The ground truth's images. Default: beside its labels."),
    ] = None,
    classes_file: Annotated[
        Path | None, typer.Option(description="The classes of ground-truth label images.")
    ] = None,
    ignore: Annotated[
        list[int] | None, typer.Option(description="A value to ignore in those label images.")
    ] = None,
    seen_classes_file: Annotated[
        Path | None,
        typer.Option(description="The model's training classes. Default: COCO Panoptic's."),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare stored predictions with ground truth, write a report, and suggest a threshold."""
    from eovsam.evaluation.html_report import PAGE_NAME, render_figures, render_page
    from eovsam.evaluation.scoring import evaluate_predictions
    from eovsam.evaluation.stored_predictions import read_predictions

    with options.handle_cli_errors(), ExitStack() as stack:
        results_path, page_path = output / RESULTS_FILE_NAME, output / PAGE_NAME
        if not overwrite:
            _check_output_paths(results_path, page_path)
        if seen_classes_file:
            training_names = read_class_file(seen_classes_file).names
        else:
            training_names = list(load_builtin_vocabulary("coco_panoptic").labels)
        prediction_set = read_predictions(_extract_if_zip(predictions, stack))
        dataset, true_paths = _read_ground_truth(
            _extract_if_zip(ground_truth, stack), images, classes_file, ignore or []
        )
        report, worst_images = evaluate_predictions(
            prediction_set, dataset, true_paths, training_names
        )
        settings = {
            "dataset": str(ground_truth),
            "predictions": str(predictions),
            "seen_classes": str(seen_classes_file or "coco_panoptic"),
        }
        report = settings | report
        figures = render_figures(worst_images, dataset)
        contents = {
            results_path: json.dumps({ENTRY_KEY: report}, indent=1).encode(),
            page_path: render_page({ground_truth.name: report}, {ground_truth.name: figures}),
        }
        for path, content in contents.items():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        print_safely(_format_summary(report))
        if missing_paths := [figure.path for figure in figures if not figure.path.is_file()]:
            print_safely(f"{missing_paths[0]} was not found. Add --images to show the images.")
        print_safely(f"Wrote {results_path} and {page_path}")
