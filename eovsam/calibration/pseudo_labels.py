"""Pseudo-labels: support masks that the model predicts for unlabeled images."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.calibration.cache_keys import compute_cache_key
from eovsam.data.io.images import read_label_values
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.predictors.base import Predictor
from eovsam.inference.predictors.one_pass import to_one_pass
from eovsam.structures.vocabulary import Vocabulary
from eovsam.utils.atomic_files import write_atomically

# From the ConceptBank release.
MIN_SEGMENT_SCORE = 0.3
MIN_SEGMENT_AREA_PIXELS = 20


def write_pseudo_labels(
    predictor: Predictor, vocabulary: Vocabulary, image: Image.Image, output_directory: Path
) -> Path:
    """Write each class's best segment as a label map, if it passes the score and area thresholds.

    Args:
        predictor: The model.
        vocabulary: The classes. Only each one's first name is used.
        image: The unlabeled image.
        output_directory: Where to write. A file from an earlier run on the same inputs is reused.

    Returns:
        The path of a 16-bit PNG of class index + 1, with 0 for unlabeled pixels.
    """
    names = [synonyms[0] for synonyms in vocabulary.synonyms]
    key = compute_cache_key(predictor.get_fingerprint(), predictor.size, names, image.tobytes())
    path = output_directory / f"{key}.png"
    if path.exists():
        return path
    # One-pass scores are normalized over the names, so they need background classes to be
    # meaningful. SAM 3 scores each name independently.
    exhaustive = to_one_pass(predictor) is None
    classes = [[name] for name in names]
    result = Pipeline(predictor, classes, exhaustive=exhaustive, tasks=["panoptic"])(image)
    segments = sorted(result.segments or [], key=lambda segment: segment.score)
    best_segments = {
        segment.class_index: segment
        for segment in segments
        if segment.score > MIN_SEGMENT_SCORE and segment.area > MIN_SEGMENT_AREA_PIXELS
    }
    id_to_value = np.zeros(max((segment.id for segment in segments), default=0) + 1, np.uint16)
    for class_index, segment in best_segments.items():
        id_to_value[segment.id] = class_index + 1
    with write_atomically(path) as temporary_path:
        Image.fromarray(id_to_value[result.segment_map]).save(temporary_path, "PNG")
    return path


def read_pseudo_labels(path: Path) -> NDArray:
    """Read a label map from `write_pseudo_labels`.

    Args:
        path: The PNG file.

    Returns:
        [H, W] int64 class indices, with -1 for unlabeled pixels.
    """
    return read_label_values(path).astype(np.int64) - 1
