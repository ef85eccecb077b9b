"""Records that read ADE20K and Cityscapes instance PNGs as panoptic or instance annotations."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from eovsam.data.dataset import Annotation, DatasetRecord, find_unique_values
from eovsam.data.io.images import read_label_values
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_builtin_vocabulary, load_label_table


def _build_annotation(inverse: np.ndarray, classes: list[int], is_crowd: list[bool]) -> Annotation:
    """Make a segment of each unique value whose class is not -1. `inverse` [H, W] indexes them."""
    has_class = np.array(classes, np.int64) >= 0
    segment_ids = np.where(has_class, has_class.cumsum(), 0).astype(np.int32)
    return Annotation(
        segment_ids[inverse],
        np.array(classes, np.int64)[has_class],
        np.array(is_crowd, bool)[has_class],
    )


@dataclass(frozen=True, slots=True)
class AdeInstanceRecord:
    """A `DatasetRecord` for ADE20K's instance annotations.

    Attributes:
        image_path: Image file.
        label_path: PNG whose red channel is the class (1 to 100) and green the instance (from 1).
        semantic_record: If given, it supplies the stuff segments of a panoptic annotation.
    """

    image_path: Path
    label_path: Path
    semantic_record: DatasetRecord | None = None

    def load_annotation(self) -> Annotation:
        """Return the instances, and the stuff of `semantic_record` in the remaining pixels."""
        values = read_label_values(self.label_path) & 0xFFFF
        values[(values < 256) | (values & 255 == 0)] = 0
        thing_classes = list(range(100))
        if self.semantic_record:
            semantic = self.semantic_record.load_annotation()
            labels = semantic.labels
            is_thing = np.array(load_builtin_vocabulary("ade20k_150").is_thing)
            thing_classes = np.flatnonzero(is_thing).tolist()
            if labels.shape != values.shape:
                raise InputError(
                    f"{self.label_path} has shape {values.shape}, but its semantic labels have "
                    f"shape {labels.shape}."
                )
            # Encode stuff as -1 - class. Thing pixels outside every instance stay void.
            values = np.where((values == 0) & ~is_thing[labels], -1 - labels, values)
        unique_values, inverse = find_unique_values(values)
        if (max_class_id := (unique_values[unique_values > 0] & 255).max(initial=0)) > 100:
            raise InputError(f"{self.label_path} has class id {max_class_id}; the maximum is 100.")
        classes = [
            thing_classes[(value & 255) - 1] if value > 0 else -1 - value
            for value in unique_values.tolist()
        ]
        annotation = _build_annotation(inverse, classes, [False] * len(classes))
        return replace(annotation, semantic=semantic) if self.semantic_record else annotation


@dataclass(frozen=True, slots=True)
class CityscapesRecord:
    """A `DatasetRecord` for Cityscapes' `instanceIds` annotations.

    Attributes:
        image_path: Image file.
        label_path: PNG of 1000 * class id + instance, or of the class id for stuff and crowds.
    """

    image_path: Path
    label_path: Path

    def load_annotation(self) -> Annotation:
        """Return the panoptic segments. Classes outside the 19 evaluated ones are void."""
        rows = load_label_table("cityscapes")
        class_indices = {int(row["raw_id"]): k for k, row in enumerate(rows)}
        unique_values, inverse = find_unique_values(read_label_values(self.label_path))
        classes = [
            class_indices.get(value // 1000 or value, -1) for value in unique_values.tolist()
        ]
        is_crowd = [
            value < 1000 and rows[k]["is_thing"] == "1"
            for value, k in zip(unique_values, classes, strict=True)
        ]
        return _build_annotation(inverse, classes, is_crowd)


@dataclass(frozen=True, slots=True)
class PanopticSemanticRecord:
    """A panoptic record with separate ground truth for mIoU, as ADE20K's protocol requires.

    Attributes:
        panoptic_record: Supplies the segments.
        semantic_record: Supplies `Annotation.semantic`.
    """

    panoptic_record: DatasetRecord
    semantic_record: DatasetRecord

    @property
    def image_path(self) -> Path:
        """Path of the panoptic record's image."""
        return self.panoptic_record.image_path

    def load_annotation(self) -> Annotation:
        """Return the panoptic annotation with its `semantic` field set."""
        panoptic = self.panoptic_record.load_annotation()
        return replace(panoptic, semantic=self.semantic_record.load_annotation())
