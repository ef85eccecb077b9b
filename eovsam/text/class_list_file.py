"""Reading class list files: plain text, CSV, JSON and YAML."""

import csv
import json
from dataclasses import replace
from pathlib import Path

from eovsam.errors import InputError
from eovsam.structures.vocabulary import Vocabulary, parse_coco_categories, to_vocabulary
from eovsam.text.class_list_parser import parse_class_text

YAML_SUFFIXES = (".yaml", ".yml")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
MAX_FILE_BYTES = 50_000_000


def _parse_id_mapping(names_by_id: dict[str, str]) -> Vocabulary:
    if invalid_keys := [key for key in names_by_id if not key.removeprefix("-").isdecimal()]:
        raise InputError(
            f"the key {invalid_keys[0]!r} of `classes` is not an integer id. List the names, or "
            "map ids to names."
        )
    keys = sorted(names_by_id, key=int)
    return replace(to_vocabulary(names_by_id[key] for key in keys), ids=tuple(map(int, keys)))


def _parse_yaml_classes(text: str) -> Vocabulary:
    """Parse a plain list, or YOLO's data.yaml, whose `names` is a list or a mapping by index."""
    import yaml

    try:
        # BaseLoader keeps every scalar a string, so that a class named `no` does not become False.
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"the file is not valid YAML: {error}") from error
    names = content.get("names") if isinstance(content, dict) else content
    if isinstance(names, dict) and names.keys() == set(map(str, range(len(names)))):
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list):
        raise InputError("YAML must be a list, or have `names` as a list or numbered from 0.")
    return to_vocabulary(names)


def _parse_json_classes(text: str) -> Vocabulary:
    content = json.loads(text)
    if isinstance(content, dict) and "categories" in content and "classes" not in content:
        return parse_coco_categories(content["categories"], content.get("annotations", ()))
    classes = content.get("classes") if isinstance(content, dict) else content
    if isinstance(classes, dict):
        return _parse_id_mapping(classes)
    if not isinstance(classes, list):
        raise InputError("JSON must be a list, or have a list of `classes` or COCO's `categories`.")
    return to_vocabulary(classes)


def read_user_text(path: Path) -> str:
    """Read a class file or phrase file as UTF-8.

    Args:
        path: The file.

    Returns:
        The text, without a byte order mark.

    Raises:
        InputError: If the file is a spreadsheet, too large or not UTF-8. The message omits `path`,
            which the caller prepends.
        OSError: If the file cannot be read.
    """
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise InputError(f"the file is a {path.suffix} spreadsheet. Save it as CSV UTF-8.")
    if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(
            f"the file has {size_bytes:,} bytes, larger than the limit of {MAX_FILE_BYTES:,}."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError as error:
        raise InputError("the file is not UTF-8 text. Save it again as UTF-8.") from error
    return text


def read_class_file(path: Path) -> Vocabulary:
    """Read a class list in any of the formats in docs/class-files.md.

    Args:
        path: The file. Its suffix and first character select the format.

    Returns:
        The classes, with ids if the file has them.

    Raises:
        InputError: If the file is unreadable, malformed or ambiguous.
    """
    suffix = path.suffix.lower()
    try:
        text = read_user_text(path)
        if suffix in YAML_SUFFIXES:
            return _parse_yaml_classes(text)
        if suffix == ".json" or text.lstrip().startswith(("[", "{")):
            return _parse_json_classes(text)
        return parse_class_text(text, is_table=suffix in (".csv", ".tsv"))
    except KeyError as error:
        raise InputError(f"Cannot read classes from {path}: an entry lacks {error}.") from error
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise InputError(
            f"Cannot read classes from {path}: {getattr(error, 'strerror', error)}"
        ) from error
