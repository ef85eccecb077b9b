"""Model predictions that supplement an image's stored objects, from text or few-shot examples."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.server.annotation.class_list import ProjectClasses, convert_to_vocabulary
from eovsam.server.annotation.examples import ProjectExamples, ResolvedExample, resolve_examples
from eovsam.server.annotation.schemas import (
    ImageAnnotations,
    NamedMask,
    PredictedObject,
    RleMask,
)
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.image_sources import ImageFileVersion
from eovsam.server.memory import ByteLimitedCache
from eovsam.server.model_executor import ModelExecutor
from eovsam.structures.rle import coco_mask
from eovsam.structures.segments import Segment
from eovsam.structures.vocabulary import Vocabulary

MATCH_IOU_THRESHOLD = 0.5  # two masks above it are the same object
FRAGMENT_IOA_THRESHOLD = 0.7  # a mask covered more than this by one of its class is a fragment
PREDICTION_CACHE_BYTES = 64 * 2**20
PREDICTION_CACHE_ENTRIES = 64
CONCEPT_BANK_CACHE_SIZE = 4
type ExamplesByClass = tuple[tuple[str, tuple[ResolvedExample, ...]], ...]  # hashable, for caching


class Suggestion(NamedTuple):
    """One predicted object.

    Attributes:
        item: Its name, mask and score.
        segment: The model's segment, which identifies the query for attention maps.
    """

    item: PredictedObject
    segment: Segment


def compute_rle_overlaps(
    masks: Sequence[RleMask], other_masks: Sequence[RleMask], use_ioa: bool = False
) -> NDArray:
    """Compute pairwise overlaps without decoding the masks.

    Args:
        masks: N masks.
        other_masks: M masks of the same size.
        use_ioa: Divide each intersection by the area of the mask from `masks`, not by the union.

    Returns:
        float64 [N, M]: IoU, or intersection over area.
    """
    if not masks or not other_masks:
        return np.zeros((len(masks), len(other_masks)))
    is_crowd = [use_ioa] * len(other_masks)
    return coco_mask.iou([mask.rle for mask in masks], [mask.rle for mask in other_masks], is_crowd)


def filter_new_objects(
    candidates: Sequence[PredictedObject], existing_objects: Sequence[NamedMask]
) -> list[PredictedObject]:
    """Drop candidates that match an existing object, or are a fragment of one of their class.

    Masks are matched by overlap, not equality, since they vary slightly with the vocabulary and
    the threshold. `isCovered` in static/annotations.js applies the same rule in the browser.

    Args:
        candidates: The predicted objects.
        existing_objects: The objects that are already stored or suggested.

    Returns:
        The remaining candidates, in order.
    """
    masks = [item.mask for item in candidates]
    existing_masks = [item.mask for item in existing_objects]
    is_match = compute_rle_overlaps(masks, existing_masks) > MATCH_IOU_THRESHOLD
    is_inside = compute_rle_overlaps(masks, existing_masks, use_ioa=True) > FRAGMENT_IOA_THRESHOLD
    return [
        candidate
        for row, candidate in enumerate(candidates)
        if not is_match[row].any()
        and not any(
            existing_objects[column].name == candidate.name
            for column in np.flatnonzero(is_inside[row]).tolist()
        )
    ]


def merge_predictions(
    few_shot_objects: Sequence[PredictedObject], text_objects: Sequence[PredictedObject]
) -> list[PredictedObject]:
    """Concatenate two sets of predictions, and keep only the higher score of a matching pair.

    Args:
        few_shot_objects: Objects found from examples. They win ties.
        text_objects: Objects found from names.

    Returns:
        The remaining objects, in order.
    """
    ious = compute_rle_overlaps(
        [item.mask for item in few_shot_objects], [item.mask for item in text_objects]
    )
    is_match = ious > MATCH_IOU_THRESHOLD
    is_text_higher = np.less.outer(
        [item.score for item in few_shot_objects], [item.score for item in text_objects]
    )
    keeps_few_shot = ~(is_match & is_text_higher).any(1)
    keeps_text = ~is_match[keeps_few_shot].any(0)
    return [*compress(few_shot_objects, keeps_few_shot), *compress(text_objects, keeps_text)]


class ObjectSuggester:
    """Predict objects of a project's classes.

    Args:
        executor: Runs the model.
        store: Provides the few-shot examples' masks.
        image_directory: The resolved image directory.
    """

    def __init__(
        self, executor: ModelExecutor, store: AnnotationStore, image_directory: Path
    ) -> None:
        self.executor, self.store, self.image_directory = executor, store, image_directory
        self._prediction_cache = ByteLimitedCache[list[Suggestion]](
            PREDICTION_CACHE_BYTES,
            PREDICTION_CACHE_ENTRIES,
            lambda suggestions: sum(len(item.mask.counts) for item, _ in suggestions),
        )
        self._get_concept_bank = lru_cache(CONCEPT_BANK_CACHE_SIZE)(self._learn_concept_bank)

    def resolve_examples(self, classes: ProjectClasses) -> ProjectExamples:
        """Look up the current class, image and mask of every example.

        Args:
            classes: The project's classes.

        Returns:
            The examples.
        """
        return resolve_examples(classes, self.store, self.image_directory, self.executor)

    def partition_classes(
        self, classes: ProjectClasses
    ) -> tuple[Vocabulary | None, ExamplesByClass]:
        """Separate text-prompted classes from few-shot classes.

        Args:
            classes: The project's classes.

        Returns:
            The vocabulary of classes without examples (None if there are none), and the examples
            of the other classes. A model that cannot learn from examples gets all classes as text.
        """
        if not self.executor.is_interactive:
            return convert_to_vocabulary(classes) if classes else None, ()
        examples = self.resolve_examples(classes)
        classes = examples.usable_classes
        text_classes = [entry for entry in classes if not entry.examples]
        examples_by_class = tuple(
            (entry.name, tuple(examples.usable[example] for example in entry.examples))
            for entry in classes
            if entry.examples
        )
        return convert_to_vocabulary(text_classes) if text_classes else None, examples_by_class

    def _learn_concept_bank(self, examples_by_class: ExamplesByClass) -> ConceptBank:
        decoded_examples = {
            name: [
                (self.executor.encode_image(image_file), coco_mask.decode(mask.rle).astype(bool))
                for image_file, mask in examples
            ]
            for name, examples in examples_by_class
        }
        return self.executor.run_on_model_thread(self.executor.segmenter.learn, decoded_examples)

    def predict_objects(
        self, image_file: ImageFileVersion, classes: Vocabulary | ConceptBank, threshold: float
    ) -> list[Suggestion]:
        """Run the model, or get its result from an LRU cache.

        Args:
            image_file: The image.
            classes: Class names, or a bank of examples.
            threshold: Minimum score.

        Returns:
            The predicted objects.
        """
        executor, cache_key = self.executor, (image_file, classes, threshold)
        if (suggestions := self._prediction_cache.get(cache_key)) is not None:
            return suggestions
        image = executor.encode_image(image_file)
        result = executor.run_on_model_thread(
            executor.segmenter, image, executor.prepare_classes(classes), threshold=threshold
        )
        suggestions = []
        for segment in result.segments or ():
            mask, score = (
                RleMask(**result.to_instance(segment).rle),
                min(round(segment.score, 4), 1),
            )
            item = PredictedObject(name=segment.name, mask=mask, score=score)
            suggestions.append(Suggestion(item, segment))
        self._prediction_cache.put(cache_key, suggestions)
        return suggestions

    def predict_all_classes(
        self, image_file: ImageFileVersion, classes: ProjectClasses, threshold: float
    ) -> list[PredictedObject]:
        """Predict the objects of few-shot and text-prompted classes, ignoring stored objects.

        Args:
            image_file: The image.
            classes: The project's classes.
            threshold: Minimum score.

        Returns:
            The objects. One that both kinds of class find gets the class with the higher score.
        """
        vocabulary, examples_by_class = self.partition_classes(classes)
        concept_bank = self._get_concept_bank(examples_by_class) if examples_by_class else None
        few_shot_objects, text_objects = (
            [item for item, _ in self.predict_objects(image_file, source, threshold)]
            if source
            else []
            for source in (concept_bank, vocabulary)
        )
        return merge_predictions(few_shot_objects, text_objects)

    def suggest_objects(
        self,
        image_file: ImageFileVersion,
        annotations: ImageAnnotations,
        classes: ProjectClasses,
        threshold: float,
    ) -> list[PredictedObject]:
        """Predict the objects that the user has not yet accepted, corrected or deleted.

        Args:
            image_file: The image.
            annotations: Its stored annotations.
            classes: The project's classes.
            threshold: Minimum score.

        Returns:
            The objects, or none if the image is checked.
        """
        if annotations.checked:
            return []
        origins = [item.origin for item in annotations.objects if item.origin]
        predictions = self.predict_all_classes(image_file, classes, threshold)
        return filter_new_objects(predictions, [*annotations.objects, *origins])
