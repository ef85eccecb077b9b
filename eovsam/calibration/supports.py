"""The support set of labeled images, and the crop boxes within them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.data.dataset import Dataset, DatasetRecord
from eovsam.data.io.images import ImageLike, read_image
from eovsam.errors import InputError
from eovsam.structures.regions import Region

MIN_CROP_SIDE_PIXELS = 128


class Support(NamedTuple):
    """A labeled image that loads lazily, so that indexing a large set reads only its labels.

    Attributes:
        load_image: Returns the RGB image.
        load_labels: Returns [H, W] class indices, with -1 for ignored pixels.
    """

    load_image: Callable[[], Image.Image]
    load_labels: Callable[[], NDArray]

    def load_pair(self) -> tuple[Image.Image, NDArray]:
        """Load the image and its labels.

        Returns:
            The image and its [H, W] class indices.

        Raises:
            InputError: If either is invalid, or their sizes differ.
        """
        image, labels = self.load_image(), self.load_labels()
        if labels.shape != (image.height, image.width):
            raise InputError(
                f"A support image has shape {image.size[::-1]}, but its labels have shape "
                f"{labels.shape}."
            )
        return image, labels


def _validate_labels(labels: NDArray | None, pair_index: int, class_count: int) -> NDArray:
    values = np.asarray(labels)
    if values.ndim != 2 or values.dtype.kind not in "iu" or values.size == 0:
        actual = "None" if labels is None else f"{values.dtype} of shape {values.shape}"
        raise InputError(
            f"pairs[{pair_index}] needs HxW integer labels unless pseudo_labels=True, got {actual}."
        )
    if values.min() < -1 or values.max() >= class_count:
        invalid_label = values.max() if values.max() >= class_count else values.min()
        raise InputError(
            f"pairs[{pair_index}] has the label {invalid_label}, but there are {class_count} "
            f"classes: labels must be in [0, {class_count - 1}], or -1 to ignore a pixel."
        )
    return values.astype(np.int64)


def build_supports_from_pairs(
    pairs: Iterable[tuple[ImageLike, NDArray | None]], class_count: int
) -> list[Support]:
    """Wrap (image, labels) pairs as supports, which validate their labels when loaded.

    Args:
        pairs: Images and their [H, W] class indices. Labels may be None with pseudo-labeling.
        class_count: The number of classes.

    Returns:
        One support per pair.
    """
    return [
        Support(partial(read_image, image), partial(_validate_labels, labels, index, class_count))
        for index, (image, labels) in enumerate(pairs)
    ]


def _load_record_labels(record: DatasetRecord) -> NDArray:
    annotation = record.load_annotation()
    return (annotation.semantic or annotation).labels


def build_supports_from_dataset(dataset: Dataset) -> list[Support]:
    """Wrap a dataset's records as supports.

    Args:
        dataset: The dataset. Its semantic labels are preferred to those derived from its segments.

    Returns:
        One support per record.
    """
    return [
        Support(partial(read_image, record.image_path), partial(_load_record_labels, record))
        for record in dataset.records
    ]


def expand_box_to_square(
    box: Sequence[int], image_shape: Sequence[int], padding: float
) -> tuple[int, int, int, int]:
    """Pad a box and make it square, as the ConceptBank release does.

    Args:
        box: (x0, y0, x1, y1) in pixels, with exclusive ends.
        image_shape: The image's (height, width).
        padding: The margin on each side, as a fraction of the box's longer side.

    Returns:
        A square of at least `MIN_CROP_SIDE_PIXELS`, clipped to the image, in the format of `box`.
    """
    last_pixel = np.array(image_shape[::-1]) - 1
    low, high = np.array(box[:2]), np.array(box[2:]) - 1  # the release uses inclusive ends
    margin = int(padding * (high - low + 1).max())
    low, high = np.maximum(low - margin, 0), np.minimum(high + margin, last_pixel)
    center = (low + high) // 2
    half_side = max((high - low + 1).max(), MIN_CROP_SIDE_PIXELS) // 2
    x0, y0 = np.maximum(center - half_side, 0)
    x1, y1 = np.minimum(center + half_side, last_pixel) + 1
    return int(x0), int(y0), int(x1), int(y1)


def compute_crop_box(mask: NDArray[np.bool_], padding: float) -> tuple[int, int, int, int]:
    """Compute the square crop around a mask.

    Args:
        mask: [H, W], with at least one true pixel.
        padding: See `expand_box_to_square`.

    Returns:
        (x0, y0, x1, y1) in pixels, with exclusive ends.
    """
    return expand_box_to_square(Region.from_mask(mask).box, mask.shape, padding)
