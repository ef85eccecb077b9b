"""Deterministic sampling of augmented training views from dataset records."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from eovsam.data.augmentation import Augmentation, jitter_color
from eovsam.data.dataset import Annotation, DatasetRecord, read_record


@dataclass(frozen=True)
class TrainingViewSampler:
    """Loads and augments records. A view depends on the record and seed, not the worker or rank.

    Attributes:
        augmentation: Geometric transform.
        color_jitter: Whether to apply color jitter after it.
        views_per_image: Number of distinct views of each image, or 0 for no limit. A small number
            makes backbone features cacheable.
        use_color_profile: Whether to apply each image's ICC profile.
    """

    augmentation: Augmentation
    color_jitter: bool
    views_per_image: int = 0
    use_color_profile: bool = True

    def __call__(
        self, record: DatasetRecord, seed: Sequence[int]
    ) -> tuple[NDArray[np.uint8], Annotation]:
        """Sample one view.

        Args:
            record: The record to load.
            seed: Seed of the random generator.

        Returns:
            The pixels [H, W, 3], and the annotation with its `segment_map` transformed to match.

        Raises:
            InputError: If the record cannot be read.
        """
        rng = np.random.default_rng(seed)
        if self.views_per_image:
            view_index = int(rng.integers(self.views_per_image))
            rng = np.random.default_rng([zlib.crc32(record.image_path.name.encode()), view_index])
        image, annotation = read_record(record, self.use_color_profile)
        pixels, segment_map = self.augmentation(image, annotation.segment_map, rng)
        if self.color_jitter:
            pixels = jitter_color(pixels, rng)
        return pixels, replace(annotation, segment_map=segment_map)
