"""The statistics of a batch job, and its `eovsam-summary.json`."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from eovsam.export.result_files import write_bytes
from eovsam.structures.segments import Segment

SUMMARY_FILE_NAME = "eovsam-summary.json"

# How an input was completed: by inference, by drawing stored results, or by another worker.
FileStatus = Literal["segmented", "redrawn", "other_worker"]


@dataclass
class ClassCounts:
    """Per-class totals, keyed by class index.

    Attributes:
        images: Number of images and video frames that contain the class.
        objects: Number of thing segments. Stuff is not counted.
    """

    images: Counter[int] = field(default_factory=Counter)
    objects: Counter[int] = field(default_factory=Counter)

    def add_result(self, segments: Sequence[Segment], label_classes: Iterable[int]) -> None:
        """Count the classes of one image or frame.

        Args:
            segments: The result's segments.
            label_classes: The classes in its label map. With `--exhaustive`, some have no segment.
        """
        segment_classes = {segment.class_index for segment in segments}
        self.images.update(segment_classes.union(label_classes))
        self.objects.update(segment.class_index for segment in segments if segment.is_thing)

    def add_counts(self, other: ClassCounts) -> None:
        """Add other totals in place.

        Args:
            other: Totals for the same class list.
        """
        self.images.update(other.images)
        self.objects.update(other.objects)


@dataclass
class JobOutcome:
    """The statistics of one run of a job.

    Attributes:
        status_counts: Number of inputs completed during this run, by status.
        skipped_count: Number of inputs that an earlier run had completed.
        failed_count: Number of inputs that are not complete.
        export_failures: Inputs that were omitted from an exported dataset.
        class_counts: Totals over all complete inputs, including the skipped ones.
        empty_inputs: Complete inputs in which nothing was found.
    """

    status_counts: Counter[FileStatus] = field(default_factory=Counter)
    skipped_count: int = 0
    failed_count: int = 0
    export_failures: set[Path] = field(default_factory=set)
    class_counts: ClassCounts = field(default_factory=ClassCounts)
    empty_inputs: set[Path] = field(default_factory=set)

    def add_input(self, path: Path, class_counts: ClassCounts) -> None:
        """Count the classes of a complete input.

        Args:
            path: The input file.
            class_counts: The totals of its results.
        """
        self.class_counts.add_counts(class_counts)
        if not class_counts.images:
            self.empty_inputs.add(path)


def save_class_counts(
    counts: ClassCounts, class_names: Sequence[str], output_directory: Path
) -> None:
    """Write the summary file, unless it is unchanged: a completed output may be read-only.

    Args:
        counts: The job's totals.
        class_names: The name of each class index.
        output_directory: The job's output directory.
    """
    entries = (
        {"name": name, "images": counts.images[index], "objects": counts.objects[index]}
        for index, name in enumerate(class_names)
    )
    text = "[\n" + ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries) + "\n]\n"
    path = output_directory / SUMMARY_FILE_NAME
    data = text.encode(errors="backslashreplace")
    if not path.exists() or path.read_bytes() != data:
        write_bytes(path, data)
