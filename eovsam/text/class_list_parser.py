"""Parsing plain-text class lists: a single line, one class per line, or a table with a header."""

import csv
import re
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from eovsam.errors import InputError
from eovsam.structures.class_names import (
    check_plain_text_name,
    normalize_separators,
    normalize_whitespace,
)
from eovsam.structures.vocabulary import Vocabulary, to_vocabulary

COLUMN_HEADER_PATTERNS = {  # column role -> the header cells that select it
    "name": r"((class|category|label|object)[ _]?)?names?|class(es)?|labels?|categor(y|ies)",
    "id": r"((class|category|label|train|pixel)[ _]?)?(id|idx|index|value|code)",
    "synonyms": r"synonyms?",
    "isthing": r"(is[ _]?)?thing",
    "type": r"kind|type",
    "unused": r"colou?r|rgb|hex|[rgb]|description|notes?|comments?|count|supercategory|object",
}
THING_TAGS = {  # `isthing` cell -> the tag that `as_vocabulary` accepts after a class's names
    **dict.fromkeys(("thing", "things", "1", "1.0", "1,0", "true", "yes", "y"), "thing"),
    **dict.fromkeys(("stuff", "0", "0.0", "0,0", "false", "no", "n"), "stuff"),
    "": "",
}
INTEGER_PATTERN = re.compile(r"(-?\d+)([.,]0+)?")
NUMBERS_OR_COLOR_PATTERN = re.compile(r"[-+]?\d[\d.,\s]*([eE][-+]\d+)?|#[0-9a-fA-F]{6}")
BULLET_PATTERN = re.compile(r"(\d+[.)]|[-*•])\s+")  # `3. road` is a list item; `3 road` has an id
LEADING_NUMBER_PATTERN = re.compile(r"(?P<number>-?\d+)[\s:=]+(?P<names>.+)")
TRAILING_NUMBER_PATTERN = re.compile(r"(?P<names>.*[^\s:=])[\s:=]+-?\d+")
CVAT_FIELDS_PATTERN = re.compile(r":(\d+,\d+,\d+)?:[^:]*:[^:]*$")  # name:r,g,b:parts:actions
# `r g b name` (CamVid, CVAT's label_colors.txt) or `name r g b`
SPACE_SEPARATED_COLOR_PATTERN = re.compile(r"^(\d{1,3}\s+){3}(?=\D)|(?<=\D)(\s\d{1,3}){3}$")
MAX_TITLE_LINES = 3  # above a table's header
Row = list[str]


class ClassListEntry(NamedTuple):
    """One class, before its names are split.

    Attributes:
        names: Its synonyms, separated by `|` or commas.
        id: Its id as written; empty if it has none.
    """

    names: str
    id: str = ""


def _split_rows(text: str) -> list[Row]:
    """Split each non-comment line into cells. A blank line gives an empty row."""
    lines = [
        CVAT_FIELDS_PATTERN.sub("", line)
        for line in normalize_separators(text).splitlines()
        if not re.match(r'\s*("?#(?![0-9a-fA-F]{6}\b)|```|sep=.\s*$)', line)
    ]
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line.strip() for line in lines))
    rows = []
    for line in lines:
        if line.count('"') % 2 and re.search(rf'(^|{delimiter}) *"[^"]*$', line):
            raise InputError(f"the quote in {line!r} is not closed. Keep each class on one line.")
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = [cell.strip() for cell in cells]
        rows.append(cells if any(cells) else [])
    return rows


def _drop_empty_cells(row: Row) -> Row:
    return [cell for cell in row if cell]


def _format_row(row: Row) -> str:
    return repr(", ".join(_drop_empty_cells(row)))


def _get_column_role(header_cell: str) -> str | None:
    for role, pattern in COLUMN_HEADER_PATTERNS.items():
        if re.fullmatch(pattern, header_cell, re.I):
            return role
    return None


def _find_header_index(rows: list[Row], is_table: bool) -> int | None:
    """Return the header's index, if any. Only a header that cannot be a class may follow titles."""
    if is_table and "name" in map(str.lower, rows[0]):
        return 0
    for index, row in enumerate(rows[: MAX_TITLE_LINES + 1]):
        cells = _drop_empty_cells(row)
        roles = [role for role in map(_get_column_role, cells) if role]
        is_valid_position = index == 0 or not {"id", "synonyms", "isthing"}.isdisjoint(roles)
        if len(roles) >= 2 and "name" in roles and is_valid_position:
            return index
        has_header_cell = any(role != "isthing" for role in roles)  # `thing` may be a class's tag
        if len(roles) >= 2 or (index == 0 and has_header_cell and len(cells) >= 2):
            raise InputError(
                f"the row {_format_row(row)} could be a header or a class. A header is the first "
                "line, and has the columns `name` and `id` or `synonyms`. For a class, put | "
                "between its names."
            )
    cells = [cell.lower() for cell in _drop_empty_cells(rows[0])]
    if _get_column_role(cells[0]) != "name":
        return None
    if cells[0] in ("name", "names", "label", "labels"):
        raise InputError(
            f"the row {cells[0]!r} could be a header or a class. "
            f"Write `class` for a header, or `{cells[0]}|` for a class."
        )
    return 0


def _parse_thing_tag(cells: dict[str | None, str]) -> str:
    """Return `thing`, `stuff` or "". A `type` cell may hold anything; `isthing` must be valid."""
    if "isthing" in cells:
        if cells["isthing"].lower() not in THING_TAGS:
            raise InputError(f"the column `isthing` must be 1 or 0, got {cells['isthing']!r}.")
        return THING_TAGS[cells["isthing"].lower()]
    type_cell = cells.get("type", "").lower()
    return THING_TAGS[type_cell] if type_cell in ("thing", "things", "stuff") else ""


def _assign_column_roles(header: Row, rows: list[Row]) -> list[str | None]:
    """Return each column's role, with at most one `name` column and one `id` column."""
    roles = [_get_column_role(cell) for cell in header]
    if roles.count("name") > 1:  # under the header `label,name`, the labels may be integer ids
        for index, role in enumerate(roles):
            cells = ("".join(row[index : index + 1]) for row in rows)
            if role == "name" and all(map(INTEGER_PATTERN.fullmatch, cells)):
                roles[index] = None if "id" in roles else "id"
    for unique_role in ("name", "id"):
        candidates = [index for index, role in enumerate(roles) if role == unique_role]
        selected = [
            index
            for index in candidates
            if len(candidates) == 1 or header[index].lower() == unique_role
        ]
        if candidates and len(selected) != 1:
            raise InputError(
                f"the header {_format_row(header)} has several {unique_role} columns. Rename "
                f"exactly one to `{unique_role}`."
            )
        for index in set(candidates) - set(selected):
            roles[index] = None
    return roles


def _parse_table_rows(header: Row, rows: list[Row]) -> list[ClassListEntry]:
    roles = _assign_column_roles(header, rows)
    entries = []
    for row in rows:
        cells = dict(zip(roles, row, strict=False))
        if not cells.get("name"):
            raise InputError(f"the row {_format_row(row)} has no name.")
        names = "|".join(_drop_empty_cells([cells["name"], cells.get("synonyms", "")]))
        extra_cells = row[len(header) :]
        names = ",".join(_drop_empty_cells([names, *extra_cells, _parse_thing_tag(cells)]))
        entries.append(ClassListEntry(names, cells.get("id", "")))
    return entries


def _parse_headerless_rows(rows: list[Row]) -> list[ClassListEntry]:
    """Read text cells as names, a single number as the id, and three numbers as an RGB color."""
    entries = []
    has_color = []
    for row in map(_drop_empty_cells, rows):
        names = [cell for cell in row if not NUMBERS_OR_COLOR_PATTERN.fullmatch(cell)] or row
        numeric_cells = [cell for cell in row if cell not in names]
        numbers = [
            number for cell in numeric_cells if cell[0] != "#" for number in re.split(r"\s+", cell)
        ]
        has_id = len(numbers) == 1 or (len(numbers) == 4 and row[:2] == [numbers[0], names[0]])
        has_boolean = len(row) > 1 and row[-1].lower() in ("true", "false")
        if has_boolean or not (has_id or len(numbers) in (0, 3)):
            raise InputError(
                f"cannot infer the columns of the row {_format_row(row)}. Add a header, such as "
                "`id,name,isthing`."
            )
        entries.append(ClassListEntry(",".join(names), numbers[0] if has_id else ""))
        has_color.append(len(numeric_cells) > has_id)
    if any(has_color) and not has_color[0]:
        raise InputError(
            f"the row {_format_row(rows[0])} could be a header, since only later rows have a "
            "color. Rename the column of names to `name`."
        )
    if any(entry.id for entry in entries):
        return entries
    return _parse_leading_ids([entry.names for entry in entries])


def _parse_leading_ids(lines: list[str]) -> list[ClassListEntry]:
    """Read leading numbers as ids if most lines have one, and else as part of a name (`7 up`)."""
    lines = list(map(normalize_whitespace, lines))
    if all(map(SPACE_SEPARATED_COLOR_PATTERN.search, lines)):
        lines = [SPACE_SEPARATED_COLOR_PATTERN.sub("", line, count=1) for line in lines]
    if all(map(BULLET_PATTERN.match, lines)):
        return [ClassListEntry(BULLET_PATTERN.sub("", line, count=1)) for line in lines]
    entries = [
        ClassListEntry(match["names"], match["number"]) if match else ClassListEntry(line)
        for line, match in zip(lines, map(LEADING_NUMBER_PATTERN.fullmatch, lines), strict=True)
    ]
    numbered_entries = [entry for entry in entries if entry.id]
    if 2 * len(numbered_entries) > len(lines):
        # Names that differ only in their numbers, such as `30 zone` and `50 zone`, are ambiguous.
        if len({entry.names for entry in numbered_entries}) < len(numbered_entries):
            names, class_id = numbered_entries[0]
            raise InputError(
                f"{class_id} could be an id or part of the name. Write ids as "
                f"`{class_id},{names}`, or put the header `class` above the names."
            )
        return entries
    # A trailing number that distinguishes names, as in `speed limit 30`, is part of the name.
    matches = [match for match in map(TRAILING_NUMBER_PATTERN.fullmatch, lines) if match]
    if max(len(lines) / 2, 1) < len(matches) == len({match["names"] for match in matches}):
        raise InputError(
            f"the number that ends {matches[0][0]!r} could be an id. Put ids first, "
            "or put the header `class` above the names."
        )
    return [ClassListEntry(line) for line in lines]


def _has_possible_title(all_rows: list[Row]) -> bool:
    """Return whether the only blank gap separates one or two rows from a longer list."""
    block_sizes = [len(list(block)) for has_cells, block in groupby(all_rows, bool) if has_cells]
    return len(block_sizes) == 2 and block_sizes[0] <= 2 and block_sizes[0] < block_sizes[1]


def _parse_entries(all_rows: list[Row], is_table: bool) -> list[ClassListEntry]:
    """Detect the layout of `all_rows`, which includes blank rows, and parse them accordingly."""
    rows = [row for row in all_rows if row]
    if rows and _drop_empty_cells(rows[0])[-1].endswith(":"):  # skip a title such as `Classes:`
        all_rows = all_rows[all_rows.index(rows.pop(0)) + 1 :]
    if not rows:
        return []
    if len(rows) == 1 and not any(map(NUMBERS_OR_COLOR_PATTERN.fullmatch, rows[0])):
        names = [name.strip() for cell in rows[0] for name in re.split("[,;]", cell)]
        roles = set(map(_get_column_role, _drop_empty_cells(names)))
        if None not in roles and {"id", "name"} <= roles:  # a header without rows
            return []
        return _parse_leading_ids(_drop_empty_cells(names))
    header_index = _find_header_index(rows, is_table)
    if header_index is not None:
        return _parse_table_rows(rows[header_index], rows[header_index + 1 :])
    if _has_possible_title(all_rows) and not INTEGER_PATTERN.fullmatch(rows[0][0]):
        raise InputError(
            f"the row {_format_row(rows[0])} could be a title or a class. "
            "Start a title with #, or remove the empty line below a class."
        )
    return _parse_headerless_rows(rows)


def _check_commas(entries: list[ClassListEntry]) -> None:
    """Raise if splitting at a comma gives two classes the same label: it was part of the name."""
    unique_names = dict.fromkeys(entry.names for entry in entries)
    label_counts = Counter(re.split("[|,]", names)[0].strip() for names in unique_names)
    for names in unique_names:
        label, comma, _ = names.partition(",")
        if comma and label_counts[label.strip()] > 1:
            raise InputError(
                f"commas separate synonyms, so {names!r} and another class would both be "
                f"{label!r}. Remove the comma, or use a JSON list, where names keep their commas."
            )


def parse_cvat_colors(text: str) -> list[tuple[int, ...]]:
    """Parse the class colors in CVAT's labelmap.txt.

    Args:
        text: The content of a class file.

    Returns:
        The (red, green, blue) of each line that has a color; empty for any other format.
    """
    lines = (line for line in text.splitlines() if not line.startswith("#"))
    matches = map(CVAT_FIELDS_PATTERN.search, lines)
    return [tuple(map(int, match[1].split(","))) for match in matches if match and match[1]]


def parse_class_text(text: str, is_table: bool) -> Vocabulary:
    """Parse a class list in any of the plain-text formats in docs/class-files.md.

    Args:
        text: The content of a class file.
        is_table: Whether the file is CSV or TSV, in which a first line `name` is always a header.

    Returns:
        The classes, with ids if the text has them.

    Raises:
        InputError: If the text is malformed or ambiguous.
    """
    # labelme's lists start with __ignore__, whose value is -1, and _background_.
    entries = [
        entry._replace(names="background") if entry.names == "_background_" else entry
        for entry in _parse_entries(_split_rows(text), is_table)
        if entry.names != "__ignore__"
    ]
    _check_commas(entries)
    vocabulary = to_vocabulary(
        list(dict.fromkeys(map(str.strip, re.split("[|,]", entry.names)))) for entry in entries
    )
    for name in vocabulary.names:
        check_plain_text_name(name)
    if not any(entry.id for entry in entries):
        return vocabulary
    ids = []
    for entry in entries:
        if not (match := INTEGER_PATTERN.fullmatch(entry.id)):
            raise InputError(f"other classes have ids, but {entry.names!r} has no integer id.")
        ids.append(int(match[1]))
    return replace(vocabulary, ids=tuple(ids))
