"""Writer for CSV tables of counts and areas: one row per object, and one per class and image."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eovsam.export.labeled_images import LabeledImage, write_items

CLASS_COLUMNS = "image", "class_index", "name"
COUNT_COLUMNS = *CLASS_COLUMNS, "objects", "area", "share"
OBJECT_COLUMNS = *CLASS_COLUMNS, "id", "kind", "score", "area", "whole_area", "x0", "y0", "x1", "y1"
# Text that a spreadsheet would evaluate as a formula, or convert to a number, date or boolean.
NON_TEXT_CELL_PATTERN = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]|[$(.]?\d[\d\s.,:/%)e+-]*$|(true|false)$", re.I
)
CsvRow = list[str | float]


def escape_cell(cell: str) -> str:
    """Make a spreadsheet read a cell as text.

    Args:
        cell: The cell's content.

    Returns:
        `cell`, with a leading apostrophe if it would be read as a formula or another type.
    """
    return f"'{cell}" if NON_TEXT_CELL_PATTERN.match(cell) else cell


def _build_rows(item: LabeledImage) -> tuple[list[CsvRow], list[CsvRow]]:
    """Return the count and object rows."""
    image_name, result = escape_cell(item.relative_path.as_posix()), item.result

    def build_class_cells(class_index: int) -> CsvRow:
        return [image_name, class_index, escape_cell(result.class_names[class_index])]

    thing_counts, areas, object_rows = Counter[int](), Counter[int](), list[CsvRow]()
    for segment in item.segments:
        thing_counts[segment.class_index] += segment.is_thing
        areas[segment.class_index] += segment.area
        segment_type = "thing" if segment.is_thing else "stuff"
        measurements = round(segment.score, 4), segment.area, segment.whole_area, *segment.whole_box
        object_rows.append(
            [*build_class_cells(segment.class_index), segment.id, segment_type, *measurements]
        )
    pixel_count = item.size[0] * item.size[1]
    count_rows = [
        [*build_class_cells(k), thing_counts[k], areas[k], round(areas[k] / pixel_count, 6)]
        for k in sorted(areas)
    ]
    return count_rows or [[image_name, "", "", 0, 0, 0]], object_rows


@contextmanager
def _open_csv_writer(path: Path, columns: Sequence[str]) -> Iterator[Any]:
    # Excel reads a file as UTF-8 only if it has a byte order mark.
    with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        writer.writerow(columns)
        yield writer


def write_tables(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write `counts.csv` and `objects.csv`.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: Unused; the tables have class indices.
    """
    with (
        _open_csv_writer(directory / "counts.csv", COUNT_COLUMNS) as count_writer,
        _open_csv_writer(directory / "objects.csv", OBJECT_COLUMNS) as object_writer,
    ):
        for _, (count_rows, object_rows) in write_items(_build_rows, items):
            count_writer.writerows(count_rows)
            object_writer.writerows(object_rows)
