"""Pseudo-instances from semantic labels: each connected component of a thing class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from eovsam.data.dataset import SEMANTIC_TASKS, Annotation, Dataset, DatasetRecord

# Relative to the image. A smaller component is merged into the nearest instance of its class.
MIN_INSTANCE_AREA_RATIO = 1e-4


def assign_instances(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return the 0-based instance index of each true pixel of `mask` [H, W], in row-major order."""
    component_map, component_count = ndimage.label(mask, np.ones((3, 3)))
    components = component_map[mask] - 1  # [true pixels]
    areas = np.bincount(components, minlength=component_count)
    is_instance = areas >= min(MIN_INSTANCE_AREA_RATIO * mask.size, float(areas.max()))
    instance_indices = is_instance.cumsum(dtype=np.int32) - 1  # [components]
    if not is_instance.all():
        centers = np.stack([np.bincount(components, axis) / areas for axis in np.nonzero(mask)], 1)
        tree = KDTree(centers[is_instance])
        instance_indices[~is_instance] = tree.query(centers[~is_instance])[1]
    return instance_indices[components]


@dataclass(frozen=True, slots=True)
class ConnectedComponentRecord:
    """A record in which each connected component of a thing class is a separate segment.

    Attributes:
        record: The wrapped record, which has one segment per class.
        is_thing: Whether each class is a thing.
    """

    record: DatasetRecord
    is_thing: Sequence[bool]

    @property
    def image_path(self) -> Path:
        """Path of the wrapped record's image."""
        return self.record.image_path

    def load_annotation(self) -> Annotation:
        """Return the wrapped annotation with the segment of each thing class split."""
        semantic = self.record.load_annotation()
        segment_map = semantic.segment_map.copy()
        source_indices = list(range(len(semantic.classes)))  # the input segment of each output one
        for i, class_index in enumerate(semantic.classes.tolist()):
            if class_index < 0 or not self.is_thing[class_index]:
                continue
            mask = semantic.segment_map == i + 1
            if mask.any():
                instances = assign_instances(mask)
                segment_map[mask] = np.where(instances == 0, i + 1, len(source_indices) + instances)
                source_indices += [i] * int(instances.max())
        return replace(
            semantic,
            segment_map=segment_map,
            classes=semantic.classes[source_indices],
            is_crowd=semantic.is_crowd[source_indices],
        )


def split_things(dataset: Dataset, is_thing: Sequence[bool]) -> Dataset:
    """Split each thing class into connected components, so that training sees separate instances.

    Args:
        dataset: Training dataset.
        is_thing: Whether each class is a thing.

    Returns:
        A new dataset if the labels are semantic. Otherwise `dataset`, which has instances already.
    """
    if dataset.tasks != SEMANTIC_TASKS:
        return dataset
    is_thing = tuple(is_thing)
    records = [ConnectedComponentRecord(record, is_thing) for record in dataset.records]
    return Dataset(replace(dataset.vocabulary, is_thing=is_thing), records, dataset.tasks)
