"""Write docs/api.md from the docstrings of the public API: python tools/generate_api_reference.py

tests/test_docs.py checks that the committed page is up to date.
"""

import annotationlib
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "api.md"
# The names to document in each module. None stands for the module's `__all__`.
PUBLIC_NAMES = {
    "eovsam": None,
    "eovsam.structures.result": ["Result"],
    "eovsam.structures.segments": ["Segment", "Instance"],
    "eovsam.errors": ["EovsamError", "InputError", "WeightsError"],
    "eovsam.modeling": None,
    "eovsam.engine": None,
}
# Classes that also have methods for eovsam's internal use, and their public members.
PUBLIC_MEMBERS = {
    "ConceptBank": ["vocabulary", "save", "load"],
    "Tracker": ["update"],
    "Result": ["region", "filter", "draw", "cutout", "blur", "to_detectron2", "to_supervision"],
    "Instance": ["mask"],
    "EOVSAM": ["forward", "extract_features", "prepare_text"],
    "EOVSAMMetaArch": ["forward", "inference", "state_dict", "load_state_dict"],
}
SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: .*\n?)+)", re.M)


def format_section(match: re.Match[str]) -> str:
    """Convert one section of a Google-style docstring, matched by SECTION_PATTERN, to Markdown."""
    title, body = match[1], textwrap.dedent(match[2])
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"
    items = re.sub(r"\n +", " ", body).splitlines()
    bullets = (re.sub(r"^([^:]+):", r"- `\1`:", item) for item in items)
    return f"**{title}:**\n\n" + "\n".join(bullets) + "\n"


def format_signature(name: str, definition: Any) -> str:
    """Return the call signature of a class or function, without `self` and annotations."""
    if inspect.isclass(definition) and issubclass(definition, Exception):
        return f"class {name}({', '.join(base.__name__ for base in definition.__bases__)})"
    signature = inspect.signature(definition, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_entry(heading: str, name: str, definition: Any) -> str:
    """Format one class, function or property.

    Args:
        heading: The Markdown heading marker, such as `###`.
        name: The name to show.
        definition: The object whose signature and docstring are shown.

    Returns:
        The Markdown text.
    """
    blocks = [f"{heading} `{name}`"]
    if callable(definition):
        blocks.append(f"```text\n{format_signature(name, definition)}\n```")
    blocks.append(SECTION_PATTERN.sub(format_section, inspect.cleandoc(definition.__doc__)).strip())
    return "\n\n".join(blocks)


def iterate_members(class_: type) -> Iterator[tuple[str, Any]]:
    """Yield the name and definition of each documented public method and property of `class_`."""
    for name in PUBLIC_MEMBERS.get(class_.__name__, vars(class_)):
        member = vars(class_)[name]
        member = getattr(member, "__func__", member)  # unwraps static and class methods
        is_public = not name.startswith("_") or name == "__call__"
        is_property = isinstance(member, property | cached_property)
        if is_public and (is_property or inspect.isfunction(member)) and member.__doc__:
            yield name, member


def generate_api_reference() -> str:
    """Return the text of docs/api.md."""
    entries = [
        "# API reference",
        "`./run python tools/generate_api_reference.py` generates this page from the docstrings.",
    ]
    for module_name, names in PUBLIC_NAMES.items():
        module = importlib.import_module(module_name)
        entries.append(f"## `{module_name}`")
        for name in names or module.__all__:
            definition = getattr(module, name)
            entries.append(format_entry("###", name, definition))
            if inspect.isclass(definition):
                for member_name, member in iterate_members(definition):
                    entries.append(format_entry("####", f"{name}.{member_name}", member))
    return "\n\n".join(entries) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_api_reference())
