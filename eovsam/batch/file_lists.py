"""Lists of input paths, as written by `find`, file managers, text editors and spreadsheets."""

import csv
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from eovsam.data.io.image_discovery import IMAGE_SUFFIX_PATTERN
from eovsam.data.io.video import VIDEO_SUFFIXES
from eovsam.errors import InputError

STANDARD_INPUT = Path("-")
LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
DELIMITERS = ",;\t|"
MAX_LIST_BYTES = 200_000_000


def _read_lines(source: Path) -> list[str]:
    """Decode `source`, and split it at NUL characters if it has any, else at line breaks."""
    if source == STANDARD_INPUT:
        data = sys.stdin.buffer.read(MAX_LIST_BYTES + 1)
    else:
        with open(source, "rb") as file:
            data = file.read(MAX_LIST_BYTES + 1)
    if len(data) > MAX_LIST_BYTES:
        raise InputError(f"The list {source} exceeds the limit of {MAX_LIST_BYTES:,} bytes.")
    try:  # UTF-8, or PowerShell's UTF-16. Invalid bytes are escaped, as they are in file names.
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError as error:
        raise InputError(f"The list {source} is not text. Save it as UTF-8.") from error
    return text.split("\0") if "\0" in text else re.split(r"\r\n?|\n", text)


def _has_media_suffix(name: str) -> bool:
    suffix = Path(name).suffix.lower()
    return bool(IMAGE_SUFFIX_PATTERN.fullmatch(suffix)) or suffix in VIDEO_SUFFIXES


def _generate_path_variants(text: str) -> Iterator[str]:
    """Yield the paths that `text` may denote, starting with the literal text."""
    yield text
    text = text.strip(" \t\xa0\ufeff\u202a").strip("\"'\u201c\u201d")
    yield text
    yield os.fsdecode(text.encode(errors="surrogateescape"))  # for locales other than UTF-8
    if text.startswith("file:"):
        with suppress(ValueError):
            yield str(Path.from_uri(text))
    for form in ("NFC", "NFD"):
        yield unicodedata.normalize(form, os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111


def _find_existing_path(text: str, base_directory: Path) -> Path | None:
    paths = (base_directory / variant for variant in _generate_path_variants(text) if variant)
    return next(filter(os.path.exists, paths), None)


def _split_cells(line: str) -> Iterator[str]:
    """Yield the cells of `line` under each delimiter that occurs in it."""
    for delimiter in (delimiter for delimiter in DELIMITERS if delimiter in line):
        with suppress(csv.Error):
            yield from next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _resolve_line(line: str, base_directory: Path) -> Path | None:
    """Return the existing path that is the entire line, or else its one image or video cell."""
    if path := _find_existing_path(line, base_directory):
        return path
    cell_paths = {_find_existing_path(cell, base_directory) for cell in _split_cells(line)}
    media_paths = [path for path in cell_paths if path and _has_media_suffix(path.name)]
    if len(media_paths) > 1:
        raise InputError(
            f"The line {line!r} names {len(media_paths)} files. Put each on a separate line."
        )
    return media_paths[0] if media_paths else None


def _is_heading(line: str) -> bool:
    """Return whether `line` can be a title or a table header rather than a path."""
    if "/" in line or "\\" in line:
        return False
    cells = line, *_split_cells(line)
    variants = (variant for cell in cells for variant in _generate_path_variants(cell))
    return not any(map(_has_media_suffix, variants))


def _resolve_lines(lines: Sequence[str], source: Path) -> list[Path | None]:
    """Resolve `lines` against the working directory or the list's, whichever matches more."""
    paths = [_resolve_line(line, Path()) for line in lines]
    if source == STANDARD_INPUT or source.parent.samefile("."):
        return paths
    source_paths = [_resolve_line(line, source.parent) for line in lines]
    matches, source_matches = list(filter(None, paths)), list(filter(None, source_paths))
    if len(source_matches) != len(matches):
        return source_paths if len(source_matches) > len(matches) else paths
    if not all(map(Path.samefile, matches, source_matches, strict=True)):
        raise InputError(
            f"The paths in {source} are ambiguous: they exist relative to both the working "
            f"directory and {source.parent}. Make them absolute, or pass the list on standard "
            "input to use the working directory."
        )
    return paths


def read_file_list(source: Path) -> tuple[list[Path], list[str]]:
    """Read a list or a table of input paths, skipping headings and `#` comments.

    Relative paths start from the working directory or from the list's directory, whichever gives
    more existing paths.

    Args:
        source: The list file, or `-` for standard input.

    Returns:
        The existing paths, and an error message for each line whose path does not exist.

    Raises:
        InputError: The list is too large, is not text, is ambiguous, or has no existing path.
    """
    lines = {
        line_number: line
        for line_number, line in enumerate(_read_lines(source), 1)
        if line.strip(f'{DELIMITERS}" \xa0\x1a')
    }
    resolved_paths = _resolve_lines(list(lines.values()), source)
    paths: list[Path] = []
    errors: list[str] = []
    for (line_number, line), path in zip(lines.items(), resolved_paths, strict=True):
        if path:
            paths.append(path)
        elif not line.lstrip().startswith("#") and (paths or errors or not _is_heading(line)):
            errors.append(
                f"Line {line_number} of the list {source}: {line[:300]!r} does not exist."
            )
    if not paths:
        raise InputError(errors[0] if errors else f"The list {source} names no existing file.")
    return paths, errors


def expand_file_lists(
    input_paths: Sequence[Path], files_from: Path | None
) -> tuple[list[Path], list[str]]:
    """Replace each list among the command's inputs with the paths in it.

    Args:
        input_paths: The positional arguments. `-` and files with one of `LIST_SUFFIXES` are lists.
        files_from: An additional list with any suffix, from `--files-from`.

    Returns:
        The paths, and an error message for each listed path that does not exist.

    Raises:
        InputError: There is no input, or `read_file_list` rejects a list.
    """
    paths, errors = list[Path](), list[str]()
    for path in (*input_paths, *filter(None, [files_from])):
        has_list_suffix = path.suffix.lower() in LIST_SUFFIXES and not path.is_dir()
        if has_list_suffix or path in (STANDARD_INPUT, files_from):
            listed_paths, list_errors = read_file_list(path)
            paths += listed_paths
            errors += list_errors
        else:
            paths.append(path)
    if not paths:
        raise InputError(
            "No inputs. Pass images, videos or directories, or a list of them with --files-from."
        )
    return paths, errors
