"""Formatting of metrics as Markdown tables."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

SUMMARY_COLUMNS = ("images", "images_left_out", "mIoU", "mIoU_labelled", "PQ", "SQ", "RQ", "AP")


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format rows as a Markdown table, with every column but the first aligned right.

    Args:
        rows: Each row's values by column name. Floats get one decimal, and None or a missing
            value is shown as a dash.

    Returns:
        The table, without a trailing newline.
    """
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(box=box.MARKDOWN)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*(_format_cell(row.get(column)) for column in columns))
    buffer = io.StringIO()
    Console(file=buffer, width=240, markup=False, emoji=False, color_system=None).print(table)
    return buffer.getvalue().strip()


def format_per_class_table(report: Mapping[str, Any]) -> str:
    """Format the per-class metrics of one evaluation.

    Args:
        report: One entry of results.json.

    Returns:
        A Markdown table with one row for each class.
    """
    return format_table(report["per_class"])


def format_summary_table(reports: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the main metrics of several evaluations.

    Args:
        reports: Entries of results.json, by row title.

    Returns:
        A Markdown table with one row for each entry.
    """
    rows = [
        {"dataset": name}
        | {column: report[column] for column in SUMMARY_COLUMNS if column in report}
        for name, report in reports.items()
    ]
    return format_table(rows)
