"""Fitting the linear probe of a closed-set bank, with a cross-validated penalty and blend."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from eovsam.calibration.logistic import fit_logistic_regression
from eovsam.inference.concept_bank.linear_probe import (
    DenseProbeFeatures,
    LinearProbe,
    sample_maps_at_points,
)
from eovsam.inference.predictors.one_pass import OnePassDecoder, OnePassPredictor

TOTAL_POINT_COUNT = 24_000
MAX_POINTS_PER_IMAGE = 6000
MAX_GRID_SIDE = 512  # of the subsampled label grid that points are drawn from
FOLD_COUNT = 4
L2_PENALTIES = (1e-2, 1e-3, 1e-4)  # each fit is warm-started from the previous one
BLEND_WEIGHTS = (0.0, 0.3, 0.5, 0.7, 0.9)  # of the probe in the semantic scores
# A class's total loss weight is area ** (1 - this), because mIoU weights all classes equally.
CLASS_BALANCE_EXPONENT = 0.6


class LabeledPoints(NamedTuple):
    """Pixels sampled from support images, on the CPU.

    Attributes:
        labels: [P] class indices.
        areas: [P] fraction of its image that each point represents.
        features: [P, C] probe features.
        name_scores: [P, classes] semantic scores with the class names as prompts.
        fused_scores: [P, classes] semantic scores with the bank's fused prompts.
    """

    labels: Tensor
    areas: Tensor
    features: Tensor
    name_scores: Tensor
    fused_scores: Tensor


class ProbeFit(NamedTuple):
    """A fitted probe and its scores. An IoU is NaN for a class never labeled or predicted.

    Attributes:
        probe: The probe, or None if there are no points or the queries score best without it.
        name_ious: [classes] IoU with the class names as prompts; None with fewer than two images.
        held_out_ious: [classes] cross-validated IoU; None with fewer than two images.
    """

    probe: LinearProbe | None
    name_ious: Tensor | None = None
    held_out_ious: Tensor | None = None


def _sample_pixels(labels: NDArray, point_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return about `point_count` pixels: (y, x) coordinates in [0, 1], labels and areas.

    A class's sample size is proportional to the square root of its area, so thin ones get enough.
    """
    stride = -(-max(labels.shape) // MAX_GRID_SIDE)
    grid = torch.tensor(labels[::stride, ::stride])
    pixels = (grid >= 0).nonzero()
    classes = grid[pixels.unbind(1)]
    weights = classes.bincount().float().rsqrt()[classes]
    probabilities = (point_count * weights / weights.sum()).clamp(max=1)
    generator = torch.Generator().manual_seed(0)
    is_sampled = torch.rand(len(probabilities), generator=generator) < probabilities
    coordinates = (stride * pixels[is_sampled] + 0.5) / torch.tensor(labels.shape)
    return coordinates, classes[is_sampled], 1 / (probabilities[is_sampled] * grid.numel())


def sample_labeled_points(
    predictor: OnePassPredictor,
    decoders: Sequence[OnePassDecoder],
    image: Image.Image,
    labels: NDArray,
    image_count: int,
) -> LabeledPoints:
    """Sample pixels from one support image, with their features and semantic scores.

    Args:
        predictor: The model, at the input size to fit the probe for.
        decoders: The prepared class names, then the bank's prepared prompts.
        image: The support image.
        labels: [H, W] class indices, with -1 for ignored pixels.
        image_count: The number of images that `TOTAL_POINT_COUNT` is divided among.

    Returns:
        The points.
    """
    encoded_image = predictor.encode_image(image)
    point_count = min(TOTAL_POINT_COUNT // image_count, MAX_POINTS_PER_IMAGE)
    coordinates, classes, areas = _sample_pixels(labels, point_count)
    coordinates = coordinates * torch.tensor(predictor.get_geometry(encoded_image).coverage)
    scores = []
    for decoder in decoders:
        prediction = predictor.predict(encoded_image, decoder)
        queries = prediction.compute_queries()
        masks = sample_maps_at_points(queries.mask_logits, coordinates).sigmoid()
        scores.append(masks @ queries.class_weights.cpu())
    features = DenseProbeFeatures.from_prediction(predictor.model.backbone, prediction.output)
    return LabeledPoints(classes, areas, features.sample_at_points(coordinates), *scores)


def _fit_balanced_weights(points: LabeledPoints, l2_penalties: Sequence[float]) -> list[Tensor]:
    targets = F.one_hot(points.labels, points.fused_scores.shape[1]) * points.areas[:, None]
    class_weights = targets.sum(0).clamp(min=1e-12) ** -CLASS_BALANCE_EXPONENT
    return fit_logistic_regression(points.features, targets * class_weights, l2_penalties)


def _compute_intersections_and_unions(scores: Tensor, points: LabeledPoints) -> Tensor:
    """Return [2, classes] intersection and union areas for the argmax of `scores` [P, classes]."""
    predicted, class_count = scores.argmax(1), scores.shape[1]
    intersections = predicted.bincount(points.areas * (predicted == points.labels), class_count)
    predicted_areas = predicted.bincount(points.areas, class_count)
    label_areas = points.labels.bincount(points.areas, class_count)
    return torch.stack((intersections, predicted_areas + label_areas - intersections))


def _concatenate_points(points_by_image: Sequence[LabeledPoints]) -> LabeledPoints:
    return LabeledPoints(*map(torch.cat, zip(*points_by_image, strict=True)))


def _evaluate_fold(training: LabeledPoints, held_out: LabeledPoints) -> Tensor:
    """Return [penalties * blend weights, 2, classes] held-out intersections and unions."""
    areas = []
    for weights in _fit_balanced_weights(training, L2_PENALTIES):
        probabilities = F.linear(held_out.features, weights[:, :-1], weights[:, -1]).softmax(1)
        for blend_weight in BLEND_WEIGHTS:
            scores = held_out.fused_scores.lerp(probabilities, blend_weight)
            areas.append(_compute_intersections_and_unions(scores, held_out))
    return torch.stack(areas)


def fit_linear_probe(points_by_image: Sequence[LabeledPoints]) -> ProbeFit:
    """Select the penalty and blend weight by cross-validation over images, then fit on all points.

    Args:
        points_by_image: Each support image's points.

    Returns:
        The probe and its IoUs.
    """
    points_by_image = [points for points in points_by_image if len(points.labels)]
    if not points_by_image:
        return ProbeFit(None)
    if len(points_by_image) == 1:  # no validation data, so use the middle of both ranges
        weights = _fit_balanced_weights(points_by_image[0], L2_PENALTIES[:2])[-1]
        return ProbeFit(LinearProbe(weights, 0.5))
    fold_areas = []
    for fold in range(min(FOLD_COUNT, len(points_by_image))):
        training = _concatenate_points(
            [points for index, points in enumerate(points_by_image) if index % FOLD_COUNT != fold]
        )
        held_out = _concatenate_points(points_by_image[fold::FOLD_COUNT])
        fold_areas.append(_evaluate_fold(training, held_out))
    intersections, unions = torch.stack(fold_areas).sum(0).unbind(1)
    ious = intersections / unions
    best_index = int(ious.nan_to_num().sum(1).argmax())
    best_penalty, blend_weight = list(product(L2_PENALTIES, BLEND_WEIGHTS))[best_index]

    all_points, probe = _concatenate_points(points_by_image), None
    if blend_weight:
        l2_penalties = [penalty for penalty in L2_PENALTIES if penalty >= best_penalty]
        probe = LinearProbe(_fit_balanced_weights(all_points, l2_penalties)[-1], blend_weight)
    intersections, unions = _compute_intersections_and_unions(all_points.name_scores, all_points)
    return ProbeFit(probe, intersections / unions, ious[best_index])
