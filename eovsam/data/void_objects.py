"""Class-agnostic mask targets from void regions, which help with classes unseen in training."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from eovsam.data.dataset import Annotation, DatasetRecord
from eovsam.structures.targets import OUT_OF_VOCABULARY_LABEL

# Relative to the image's longer side. A thinner void region is a gap between segments.
MIN_VOID_WIDTH_RATIO = 0.016
MIN_VOID_AREA_RATIO = 0.003  # relative to the image


@dataclass(frozen=True, slots=True)
class VoidObjectRecord:
    """A record in which each large void region is a segment that matches any class.

    COCO labels every object outside its categories as void.

    Attributes:
        record: The wrapped record.
    """

    record: DatasetRecord

    @property
    def image_path(self) -> Path:
        """Path of the wrapped record's image."""
        return self.record.image_path

    def load_annotation(self) -> Annotation:
        """Return the wrapped annotation with an `ANY_CLASS` segment for each large void region."""
        annotation = self.record.load_annotation()
        segment_map = annotation.segment_map
        kernel_size = int(MIN_VOID_WIDTH_RATIO * max(segment_map.shape)) | 1
        regions = ndimage.label(ndimage.grey_opening(segment_map == 0, kernel_size))[0]
        is_large = np.bincount(regions.ravel()) > MIN_VOID_AREA_RATIO * segment_map.size
        is_large[0] = False
        new_ids = (is_large * (len(annotation.classes) + is_large.cumsum())).astype(np.int32)
        padding = 0, int(is_large.sum())
        return replace(
            annotation,
            segment_map=segment_map + new_ids[regions],
            classes=np.pad(annotation.classes, padding, constant_values=OUT_OF_VOCABULARY_LABEL),
            is_crowd=np.pad(annotation.is_crowd, padding),
        )
