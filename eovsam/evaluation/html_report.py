"""The self-contained HTML page of one or more evaluations."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from eovsam.data.dataset import Dataset
from eovsam.evaluation.error_analysis import MAX_WORST_IMAGE_COUNT, WorstImage
from eovsam.evaluation.previews import ERROR_COLORS, render_preview
from eovsam.evaluation.tables import SUMMARY_COLUMNS

PAGE_NAME = "index.html"
STATIC_DIRECTORY = Path(__file__).parent / "static"
METRIC_PREFIXES = ("mIoU", "pixel_accuracy", "PQ", "SQ", "RQ", "AP")


class ImageFigure(NamedTuple):
    """One of the worst images, as the page shows it.

    Attributes:
        path: The image file, which need not exist.
        f1: Its F1 score in percent.
        panels: A JPEG file by panel title.
    """

    path: Path
    f1: float
    panels: dict[str, bytes]


def render_figures(
    worst_images: Sequence[WorstImage], dataset: Dataset, entry_count: int = 1
) -> list[ImageFigure]:
    """Draw the worst images of one evaluation.

    Args:
        worst_images: The images, worst first.
        dataset: The dataset that their indices refer to.
        entry_count: The number of evaluations on the page. They share `MAX_WORST_IMAGE_COUNT`
            figures, which bounds the page's size, and each gets at least one.

    Returns:
        The figures. Masks are drawn on gray if the image file does not exist.

    Raises:
        InputError: If an image is unreadable.
    """
    figures = []
    for image in worst_images[: max(MAX_WORST_IMAGE_COUNT // entry_count, 1)]:
        path = dataset.records[image.image_index].image_path
        image_path = path if path.is_file() else None
        panels = render_preview(image.preview, image_path, dataset.vocabulary.labels)
        figures.append(ImageFigure(path, image.f1, panels))
    return figures


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _format_value(value: Any) -> str:
    match value:
        case None:
            return "\N{EN DASH}"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.1f}"
        case list() | tuple():
            return ", ".join(map(str, value))
    return str(value)


def _split_report(report: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group the values that have no table of their own into "metrics" and "settings"."""
    metrics: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for name, value in report.items():
        if name.endswith(("_seen", "_unseen", "_confusions", "_by_size", "per_class")):
            continue
        if name.startswith(METRIC_PREFIXES):
            metrics[name] = value
        elif name == "renamed_classes":
            settings[name] = [f"{old} \N{RIGHTWARDS ARROW} {new}" for old, new in value.items()]
        elif not isinstance(value, dict):
            settings[name] = value
        elif name == "postprocessing":
            settings |= value
        elif name != "threshold":  # a task of a custom evaluator
            metrics |= {f"{name}/{key}": item for key, item in value.items() if key not in report}
    return {"metrics": metrics, "settings": settings}


def render_page(
    reports: Mapping[str, Mapping[str, Any]], figures: Mapping[str, Sequence[ImageFigure]]
) -> bytes:
    """Render the page. It loads no other file, and all names in it are escaped.

    Args:
        reports: The entries of results.json.
        figures: The worst images, by the keys of `reports`.

    Returns:
        The content of index.html, in UTF-8.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(STATIC_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"base64": _encode_base64, "display": _format_value}
    script = (STATIC_DIRECTORY / "report.js").read_text("utf-8")
    page = environment.get_template("report.html.jinja").render(
        reports=reports,
        figures=figures,
        value_groups={key: _split_report(report) for key, report in reports.items()},
        summary_columns=[
            column
            for column in SUMMARY_COLUMNS
            if any(column in report for report in reports.values())
        ],
        error_colors=ERROR_COLORS,
        style=(STATIC_DIRECTORY / "report.css").read_text("utf-8"),
        script=script,
        script_digest=hashlib.sha256(script.encode()).digest(),
    )
    return page.encode(errors="backslashreplace")  # a file name may have undecodable bytes
