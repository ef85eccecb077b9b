"""Interactive segmentation of one object from point and box prompts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.data.io.images import ImageLike
from eovsam.errors import InputError
from eovsam.inference.heads.query import PROMPTED_SCORE_THRESHOLD
from eovsam.inference.pipeline import Pipeline, attach_image
from eovsam.inference.postprocessing.candidate_selection import (
    convert_objects_to_result,
    remove_small_components,
)
from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.inference.prediction import TASKS
from eovsam.inference.predictors.base import LoadedImage, Predictor
from eovsam.inference.predictors.one_pass import OnePassDecoder, to_one_pass
from eovsam.modeling.mask_head import MASK_STRIDE
from eovsam.modeling.sam2_decoder import (
    BOTTOM_RIGHT_LABEL,
    NEGATIVE_POINT_LABEL,
    POSITIVE_POINT_LABEL,
    TOP_LEFT_LABEL,
)
from eovsam.structures.candidates import Candidates
from eovsam.structures.mask_ops import compute_mask_ious
from eovsam.structures.result import Result
from eovsam.structures.vocabulary import Classes

CLASS_AGNOSTIC_CATEGORIES = CategoryMap(("object",), (0,), (True,))
MAX_POINTS = 64
# A single click selects the best query if its objectness x mask probability at the point exceeds
# the score threshold, and one of SAM's masks exceeds the IoU threshold with it.
QUERY_SCORE_THRESHOLD = 0.5
QUERY_IOU_THRESHOLD = 0.4
# Otherwise, the weight of that IoU in ranking SAM's masks. Tuned on objects, car parts and clothes.
QUERY_IOU_WEIGHT = 0.5


class SpatialPrompt(NamedTuple):
    """Points and a box, in pixels of the network input.

    Attributes:
        positive_points: [P, (x, y)] on the object.
        negative_points: [Q, (x, y)] outside the object.
        box_corners: [2, (x, y)], top-left then bottom-right; [0, 2] without a box.
    """

    positive_points: Tensor
    negative_points: Tensor
    box_corners: Tensor

    @property
    def is_single_click(self) -> bool:
        """Whether the prompt is one positive point and nothing else."""
        return [len(coordinates) for coordinates in self] == [1, 0, 0]


class ScoredMask(NamedTuple):
    """The mask selected for a prompt.

    Attributes:
        logits: [h, w] at mask resolution.
        score: The confidence, from 0 to 1.
        query_index: The query that predicted the mask, or -1.
    """

    logits: Tensor
    score: float
    query_index: int = -1


def _parse_coordinates(
    values: ArrayLike | None, column_count: int, parameter: str, expected_format: str
) -> Tensor:
    """Convert `values` with `column_count` numbers per row to [N, (x, y)]."""
    try:
        array = np.array([] if values is None else values, np.float32)
    except ValueError, TypeError:
        array = np.full(1, np.nan)
    has_valid_shape = not array.size or (array.shape[-1:] == (column_count,) and array.ndim <= 2)
    if not has_valid_shape or not np.isfinite(array).all():
        raise InputError(f"`{parameter}` must be {expected_format} in pixels, got {values!r:.60}.")
    return torch.from_numpy(array.reshape(-1, 2))


def parse_prompt(
    image: LoadedImage,
    points: ArrayLike | None,
    negative_points: ArrayLike | None,
    box: ArrayLike | None,
) -> SpatialPrompt:
    """Validate a prompt, and convert it from original pixels to network input pixels.

    Args:
        image: The image that the prompt refers to.
        points: (x, y) points on the object.
        negative_points: (x, y) points outside the object.
        box: (x0, y0, x1, y1), with its corners in any order. It is clipped to the image.

    Returns:
        The prompt, on the CPU.

    Raises:
        InputError: If the prompt is empty, malformed, too long or outside the image.
    """
    positive = _parse_coordinates(points, 2, "points", "(x, y) pairs")
    negative = _parse_coordinates(negative_points, 2, "negative_points", "(x, y) pairs")
    corners = _parse_coordinates(box, 4, "box", "(x0, y0, x1, y1)")
    width, height = image.original.size
    if not len(positive) and not len(corners):
        raise InputError(
            "select() requires at least one point in `points`, or a `box`; both are empty."
        )
    point_count, box_count = len(positive) + len(negative), len(corners) // 2
    if point_count > MAX_POINTS or box_count > 1:
        raise InputError(
            f"select() takes at most {MAX_POINTS} points and one box, "
            f"got {point_count} points and {box_count} boxes."
        )
    image_size = torch.tensor((width, height), dtype=torch.float32)
    for point in (*positive, *negative):
        if ((point < 0) | (point > image_size)).any():
            x, y = point.tolist()
            raise InputError(f"The point ({x:g}, {y:g}) is outside the {width}x{height} image.")
    corners = corners.sort(0).values.clamp(min=0).minimum(image_size)
    if len(corners) and (corners[0] == corners[1]).any():
        raise InputError(f"The box {box!r} has no area within the {width}x{height} image.")
    scale = torch.tensor(image.resized.shape[1::-1]) / image_size
    positive, negative = ((x + 0.5).minimum(image_size - 0.5) for x in (positive, negative))
    return SpatialPrompt(positive * scale, negative * scale, corners * scale)


def _sample_logits(mask_logits: Tensor, points: Tensor) -> Tensor:
    """Sample masks [N, h, w] at points [P, (x, y)] in input pixels, giving [N, P]."""
    x, y = (points / MASK_STRIDE).long().T
    return mask_logits[:, y, x].float()


def _compute_box_agreement(mask_logits: Tensor, box_corners: Tensor) -> Tensor:
    """Return [N]: the product over both axes of the IoU of each mask's projection with the box."""
    agreement = torch.ones(len(mask_logits), device=mask_logits.device)
    for axis, (start, stop) in zip((1, 2), (box_corners / MASK_STRIDE).T.tolist(), strict=True):
        projections = (mask_logits > 0).any(axis)
        centers = torch.arange(projections.shape[1], device=mask_logits.device) + 0.5
        is_in_box = (centers >= start - 0.5) & (centers <= stop + 0.5)
        agreement *= compute_mask_ious(projections[:, None], is_in_box[None, None])[:, 0]
    return agreement


class InteractiveSelector:
    """Segments the one object that points or a box refer to.

    Args:
        predictor: A one-pass model.

    Raises:
        InputError: If `predictor` is vanilla SAM 3.
    """

    def __init__(self, predictor: Predictor) -> None:
        one_pass = to_one_pass(predictor)
        if one_pass is None:
            raise InputError(
                "select() and learn() require a one-pass model such as lite or eovsam, "
                "got vanilla SAM 3."
            )
        self.predictor = one_pass

    @cached_property
    def _placeholder_decoder(self) -> OnePassDecoder:
        """One arbitrary class, since the network needs a vocabulary even to predict masks."""
        return self.predictor.prepare([self.predictor.stored.training_classes[0].names], True)

    def _select_query_mask(
        self, image: LoadedImage, prompt: SpatialPrompt, decoder: OnePassDecoder | None
    ) -> ScoredMask:
        """Return the query that best fits the prompt, weighted by objectness."""
        prediction = self.predictor.predict(image, decoder or self._placeholder_decoder)
        queries = prediction.compute_queries()
        logits, objectness = queries.mask_logits, 1 - queries.probabilities[:, -1]
        agreement = _sample_logits(logits, prompt.positive_points).sigmoid().prod(1)
        agreement *= (-_sample_logits(logits, prompt.negative_points)).sigmoid().prod(1)
        if len(prompt.box_corners):  # a box is far more informative than objectness
            agreement = agreement * _compute_box_agreement(logits, prompt.box_corners)
            objectness = objectness.clamp(min=0) ** 0.1
        score, query_index = (agreement * objectness).max(0)
        return ScoredMask(logits[query_index].float(), float(score), int(query_index))

    def _select_candidate_mask(
        self, image: LoadedImage, prompt: SpatialPrompt, decoder: OnePassDecoder
    ) -> ScoredMask | None:
        """Return the best candidate of the caller's classes that contains the click, if any."""
        prediction = self.predictor.predict(image, decoder)
        candidates = prediction.generate_candidates(PROMPTED_SCORE_THRESHOLD)
        candidates = candidates.select_top_scoring(PROMPTED_SCORE_THRESHOLD)
        class_indices = candidates.classes.new_tensor(decoder.categories.class_indices)
        is_foreground = class_indices[candidates.classes] >= 0
        contains_point = _sample_logits(candidates.mask_logits, prompt.positive_points)[:, 0] > 0
        candidates = candidates.select_rows(is_foreground & contains_point)
        if not len(candidates.scores):
            return None
        return ScoredMask(
            candidates.mask_logits[0], float(candidates.scores[0]), int(candidates.queries[0])
        )

    def _run_sam2_decoder(self, image: LoadedImage, prompt: SpatialPrompt) -> tuple[Tensor, Tensor]:
        """Return mask logits [M, h, w] and predicted IoUs [M]. M is 3 for one click, else 1."""
        runner = self.predictor.runner
        assert runner.sam2_decoder
        labels = [POSITIVE_POINT_LABEL] * len(prompt.positive_points) + [
            NEGATIVE_POINT_LABEL
        ] * len(prompt.negative_points)
        labels += [TOP_LEFT_LABEL, BOTTOM_RIGHT_LABEL][: len(prompt.box_corners)]
        points, point_labels = torch.cat(prompt)[None], torch.tensor([labels], device=runner.device)
        with runner.use_precision():
            mask_logits, predicted_ious = runner.sam2_decoder(
                image.features.sam, points, point_labels, prompt.is_single_click
            )
        return mask_logits[0].float(), predicted_ious[0]

    def _select_mask(
        self, image: LoadedImage, prompt: SpatialPrompt, decoder: OnePassDecoder | None
    ) -> ScoredMask:
        if not self.predictor.runner.sam2_decoder:
            return self._select_query_mask(image, prompt, decoder)
        # A single click is ambiguous between a part and its parent object. The caller's classes
        # resolve the ambiguity; without classes, the parent object is preferred.
        if decoder and prompt.is_single_click:
            candidate_mask = self._select_candidate_mask(image, prompt, decoder)
            if candidate_mask:
                return candidate_mask
        mask_logits, predicted_ious = self._run_sam2_decoder(image, prompt)
        if not prompt.is_single_click:
            return ScoredMask(mask_logits[0], float(predicted_ious[0]))
        query_mask = self._select_query_mask(image, prompt, decoder)
        query_ious = compute_mask_ious(mask_logits > 0, query_mask.logits[None] > 0)[:, 0]
        is_confident = query_mask.score > QUERY_SCORE_THRESHOLD
        if not decoder and is_confident and query_ious.max() > QUERY_IOU_THRESHOLD:
            return query_mask
        best_index = (predicted_ious + QUERY_IOU_WEIGHT * query_mask.score * query_ious).argmax()
        return ScoredMask(mask_logits[best_index], float(predicted_ious[best_index]))

    def _classify_mask(
        self, image: LoadedImage, mask: ScoredMask, decoder: OnePassDecoder | None
    ) -> int:
        """Return the index of the mask's network class."""
        if decoder is None or decoder.categories.foreground_class_count == 1:
            return 0
        prediction = self.predictor.predict(image, decoder)
        return decoder.head.classify_mask(prediction.output, mask.logits, prediction.geometry)

    @torch.no_grad()
    def __call__(
        self,
        image: ImageLike | LoadedImage,
        points: Sequence[Sequence[float]] | None,
        negative_points: Sequence[Sequence[float]] | None,
        box: Sequence[float] | None,
        classes: Classes | ConceptBank | OnePassDecoder | None,
    ) -> Result:
        """Segment one object. `Segmenter.select` documents the arguments and the result."""
        pipeline = Pipeline(
            self.predictor, self._placeholder_decoder if classes is None else classes
        )
        if pipeline.predictor is not self.predictor:  # the bank needs another size or weights
            bank_decoder = replace(pipeline.decoder, bank_predictor=None)
            selector = InteractiveSelector(pipeline.predictor)
            return selector(image, points, negative_points, box, bank_decoder)
        loaded_image = pipeline.load_image(image)
        prompt = parse_prompt(loaded_image, points, negative_points, box)
        if loaded_image.features is None:
            loaded_image = self.predictor.encode_image(loaded_image.original)
        prompt = SpatialPrompt(*(coordinates.to(self.predictor.device) for coordinates in prompt))

        decoder = None if classes is None else pipeline.decoder
        mask = self._select_mask(loaded_image, prompt, decoder)
        network_class = self._classify_mask(loaded_image, mask, decoder)
        categories = decoder.categories if decoder else CLASS_AGNOSTIC_CATEGORIES
        logits = mask.logits.cpu()
        if categories.is_thing[network_class] and len(prompt.positive_points) < 2:
            logits = remove_small_components(logits)
        objects = Candidates(
            logits[None],
            torch.tensor([network_class]),
            torch.tensor([mask.score]),
            torch.tensor([mask.query_index]),
        )
        result = convert_objects_to_result(
            objects, categories, self.predictor.get_geometry(loaded_image)
        )
        return attach_image(loaded_image.original, result, categories).select_tasks(TASKS)
