"""Coercion of config values to their keys' types: `1` to a float, `a,b` to a list."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml


def _parse_float_pair(value: Any) -> tuple[float, float]:
    first, second = value
    return float(first), float(second)


def _parse_integer(value: Any) -> int:
    """Parse an integer, which may be written as a float, such as `1e3`."""
    if not float(value).is_integer():
        raise ValueError(f"Expected an integer, got {value!r}.")
    return value if isinstance(value, int) else int(float(value))


def _parse_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    text = "" if value is None else str(value).strip().translate(str.maketrans("()", "[]"))
    return yaml.safe_load(text if text.startswith("[") else f"[{text}]")


# By the last component of the key. The defaults are empty, so they do not give the item type.
LIST_ITEM_PARSERS: dict[str, Callable[[Any], Any]] = {
    "IGNORE": _parse_integer,
    "STEPS": _parse_integer,
    "SIZES": _parse_integer,
    "ENSEMBLE_WEIGHTS": _parse_float_pair,
    **dict.fromkeys(("TRAIN", "TEST", "ALWAYS_NAMED", "VOID_OBJECTS"), str),
}


def coerce_value(name: str, value: Any, default: Any) -> Any:
    """Convert a value to the type of its key's default, the only type that yacs accepts.

    Args:
        name: The last component of the key, such as "STEPS".
        value: The value from a YAML file or from the command line.
        default: The key's current value.

    Returns:
        The converted value. A leading `~` in a string is expanded.

    Raises:
        TypeError, ValueError, KeyError, yaml.YAMLError: If `value` cannot be converted.
    """
    match default:
        case _ if isinstance(value, dict) or isinstance(default, dict):
            raise TypeError(f"{name} cannot be set as a mapping, got {value!r}.")
        case str():
            text = "" if value is None else str(value)
            return re.sub(r"^~(?=/|$)", lambda _: str(Path.home()), text)
        case list() | tuple() if yaml.safe_dump(value) == yaml.safe_dump(default):
            return default  # such as detectron2's nested lists, in a run's config.yaml
        case list() | tuple():
            parse_item = LIST_ITEM_PARSERS.get(name, lambda item: item)
            return type(default)(map(parse_item, _parse_list(value)))
        case bool():
            return {"true": True, "false": False}[str(value).lower()]
        case float():
            return float(value)
        case int():
            return _parse_integer(value)
    return yaml.safe_load(value) if isinstance(value, str) else value
