"""The class list and the summary that `eovsam segment` prints."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from eovsam.batch.summary import SUMMARY_FILE_NAME, ClassCounts, JobOutcome
from eovsam.structures.vocabulary import Vocabulary

MAX_LISTED_CLASSES = 25
MAX_LISTED_SYNONYMS = 6


def _quote_name(name: str) -> str:
    """Quote and escape `name`, so that its commas, spaces and control characters are visible."""
    return json.dumps(name, ensure_ascii=False)


def format_names(names: Iterable[str], max_count: int) -> str:
    """Format names as a comma-separated list.

    Args:
        names: The names, which are quoted.
        max_count: The number of names to list. The others are only counted.

    Returns:
        One line of text.
    """
    quoted_names = list(map(_quote_name, names))
    omitted_count = len(quoted_names) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:max_count]) + suffix


def _format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_class_list(vocabulary: Vocabulary) -> str:
    """Format the parsed classes, so that the user can spot a misparsed class file.

    Args:
        vocabulary: The job's classes.

    Returns:
        One line per class with its index, id and synonyms. The middle of a long list is omitted.
    """
    lines = []
    for index, label in enumerate(vocabulary.labels):
        details = []
        if vocabulary.ids:
            details.append(f"id {vocabulary.ids[index]}")
        if (is_thing := vocabulary.is_thing[index]) is not None:
            details.append("thing" if is_thing else "stuff")
        synonyms = vocabulary.synonyms[index]
        if other_names := [name for name in synonyms if name != label]:
            prefix = "also" if label in synonyms else "prompted as"
            details.append(f"{prefix} {format_names(other_names, MAX_LISTED_SYNONYMS)}")
        suffix = f" ({'; '.join(details)})" if details else ""
        lines.append(f"{index:5}  {_quote_name(label)}{suffix}")
    if len(lines) > MAX_LISTED_CLASSES:
        omitted_count = len(lines) - MAX_LISTED_CLASSES + 1
        lines[MAX_LISTED_CLASSES - 6 : -5] = [f"       ... {omitted_count:,} more"]
    return "\n".join([f"{_format_count(len(vocabulary), 'class', 'classes')}:", *lines])


def format_class_counts(
    counts: ClassCounts, class_names: Sequence[str], output_directory: Path
) -> str:
    """Format the per-class totals of a job.

    Args:
        counts: The job's totals.
        class_names: The name of each class index.
        output_directory: Holds the summary file, which is cited if a list is truncated.

    Returns:
        The detected classes by descending frequency, then the classes that were not detected.
    """
    detected = [index for index in range(len(class_names)) if counts.images[index]]
    detected.sort(key=lambda index: (-counts.images[index], -counts.objects[index]))
    lines = ["Found:" if detected else "Nothing was found."]
    for index in detected[:MAX_LISTED_CLASSES]:
        object_count = counts.objects[index]
        objects = f"{_format_count(object_count, 'object')} " if object_count else ""
        images = _format_count(counts.images[index], "image")
        lines.append(f"  {_quote_name(class_names[index])}: {objects}in {images}")
    if (omitted_count := len(detected) - MAX_LISTED_CLASSES) > 0:
        lines.append(f"  and {_format_count(omitted_count, 'more class', 'more classes')}")
    if absent_names := [name for index, name in enumerate(class_names) if not counts.images[index]]:
        lines.append(f"Never found: {format_names(absent_names, MAX_LISTED_CLASSES)}")
    if max(len(detected), len(absent_names)) > MAX_LISTED_CLASSES:
        lines.append(f"Counts for all classes: {output_directory / SUMMARY_FILE_NAME}")
    return "\n".join(lines)


def format_unblurred_inputs(paths: Collection[Path]) -> str:
    """Format the inputs that `--blur` omitted.

    Args:
        paths: The inputs in which nothing was found.

    Returns:
        A heading, then every path on its own line.
    """
    heading = f"{_format_count(len(paths), 'file')} left out, because nothing was found to blur:"
    return "\n".join([heading, *(f"  {_quote_name(str(path))}" for path in sorted(paths))])


def format_outcome(
    outcome: JobOutcome, unreadable_directory_count: int, missing_count: int, output_directory: Path
) -> str:
    """Format the last line of a job's output.

    Args:
        outcome: The job's statistics.
        unreadable_directory_count: Number of input directories that could not be listed.
        missing_count: Number of paths in file lists that do not exist.
        output_directory: The job's output directory.

    Returns:
        The nonzero file counts, and the output directory.
    """
    counts = {
        "segmented": outcome.status_counts["segmented"],
        "done by other workers": outcome.status_counts["other_worker"],
        "drawn again": outcome.status_counts["redrawn"],
        "done before": outcome.skipped_count,
        "could not be segmented": outcome.failed_count,
        "could not be exported": len(outcome.export_failures),
        "listed but missing": missing_count,
    }
    parts = [f"{count} {description}" for description, count in counts.items() if count]
    if unreadable_directory_count:
        directories = _format_count(unreadable_directory_count, "directory", "directories")
        parts.append(f"{directories} could not be read")
    return f"{', '.join(parts)}. Results: {output_directory}"
