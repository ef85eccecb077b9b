"""Sampling the training points and prototype embeddings for few-shot learning from one view."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.calibration.few_shot_examples import ExampleView, ensure_encoded
from eovsam.inference.concept_bank.linear_probe import DenseProbeFeatures, Prototypes
from eovsam.inference.concept_bank.prototype_matching import ObjectQueries
from eovsam.inference.predictors.one_pass import OnePassDecoder, OnePassPredictor
from eovsam.inference.resizing import ImageGeometry, build_resize_matrix
from eovsam.structures.mask_ops import compute_mask_ious
from eovsam.structures.regions import Region

# Tuned with lite, on half of the object and car part samples.
POINTS_PER_CLASS = 9000
MAX_POINTS_PER_VIEW = 3000
NEGATIVE_RING_WIDTH = 4  # in mask cells; the ring around an example is assumed to be negative
# The prototype similarity above which an unannotated object is ignored, or is a positive.
IGNORE_SIMILARITY_THRESHOLD = 0.55
POSITIVE_SIMILARITY_THRESHOLD = 0.7
# An unannotated patch is ignored if it reaches this quantile of the annotated patches' similarity.
IGNORE_SIMILARITY_QUANTILE = 0.1
BASELINE_COSINE_QUANTILE = 0.1  # of the cosines between an image's patches
# Examples whose mean IoU with their best queries exceeds this are complete objects, not parts.
COMPLETE_OBJECT_IOU_THRESHOLD = 0.7
MIN_PROTOTYPE_AREA_RATIO = 0.1  # relative to the class's largest example in the view


class ClassSamples(NamedTuple):
    """The training data for one class, on the CPU.

    Attributes:
        features: [P, channels] probe features of the sampled points.
        targets: [P, 2] number of negative and of positive cells that each point represents.
        embeddings: [examples, C] mask-pooled features.
        query_ious: [examples] IoU of each example with its best query.
    """

    features: Tensor
    targets: Tensor
    embeddings: Tensor
    query_ious: Tensor


class ViewSamples(NamedTuple):
    """The training data from one view.

    Attributes:
        by_class: The samples of each class that has examples in the view, by class index.
        baseline_cosine: The estimated cosine between the features of unrelated patches.
    """

    by_class: dict[int, ClassSamples]
    baseline_cosine: float


def downsample_region(region: Region, geometry: ImageGeometry, shape: Sequence[int]) -> Tensor:
    """Resample a mask onto a feature grid.

    Args:
        region: A non-empty mask, in the original image's pixels.
        geometry: The image's size, and the fraction of the padded input that it fills.
        shape: The grid's (h, w).

    Returns:
        [h, w] covered fraction of each cell, rescaled to a maximum of 1 so that thin masks remain.
    """
    row_matrix = build_resize_matrix(geometry.height, shape[0], geometry.coverage[0])
    column_matrix = build_resize_matrix(geometry.width, shape[1], geometry.coverage[1])
    row_weights, column_weights = F.normalize(row_matrix, 1, 0), F.normalize(column_matrix, 1, 0)
    rows, columns = region.window
    mask = torch.tensor(region.crop, dtype=torch.float32)
    coverage = row_weights[rows].T @ mask @ column_weights[columns]
    return coverage / coverage.max()


def _dilate_mask(mask: Tensor, radius: int) -> Tensor:
    return F.max_pool2d(mask[None].float(), 2 * radius + 1, 1, radius)[0] > 0


def _find_similar_cells(
    prototypes: Prototypes, is_positive: Tensor, features: DenseProbeFeatures
) -> Tensor:
    """Return the dilated [h, w] mask of cells like the examples, outside their negative ring."""
    patch_similarity = prototypes.compute_similarity(F.normalize(features.coarse.flatten(1).T))
    patch_similarity = patch_similarity.view(1, 1, *features.coarse.shape[1:])
    similarity = F.interpolate(patch_similarity, is_positive.shape)[0, 0]
    is_far = ~_dilate_mask(is_positive, NEGATIVE_RING_WIDTH)
    is_similar = similarity >= similarity[is_positive].quantile(IGNORE_SIMILARITY_QUANTILE)
    return is_far & _dilate_mask(is_far & is_similar, NEGATIVE_RING_WIDTH)


def _find_unannotated_objects(
    prototypes: Prototypes, is_annotated: Tensor, objects: ObjectQueries, min_similarity: float
) -> Tensor:
    """Return the [h, w] union of the similar query masks that barely overlap any example.

    Users often annotate only one of several instances, and the others must not become negatives.
    """
    masks = objects.mask_logits > 0
    smaller_areas = masks.sum((1, 2)).clamp(max=is_annotated.sum())
    is_separate = (masks & is_annotated).sum((1, 2)) < 0.2 * smaller_areas
    is_similar = prototypes.compute_similarity(objects.embeddings) > min_similarity
    return masks[is_separate & is_similar].any(0)


def _sample_stratified_points(
    features: DenseProbeFeatures, target: Tensor, is_valid: Tensor, point_count: int
) -> tuple[Tensor, Tensor]:
    """Return `ClassSamples.features` and `targets`: a third each inside, near and far from it."""
    is_positive = target > 0.5
    is_near = _dilate_mask(is_positive, NEGATIVE_RING_WIDTH)
    cells_by_stratum, weights = [], []
    for stratum in (is_positive, is_near & ~is_positive & is_valid, ~is_near & is_valid):
        cells = stratum.nonzero()
        order = torch.randperm(len(cells), generator=torch.Generator().manual_seed(0))
        sampled = cells[order[: max(point_count // 3, 1)]]
        cells_by_stratum.append(sampled)
        weights.append(target.new_full((len(sampled), 1), len(cells) / max(len(sampled), 1)))
    cells = torch.cat(cells_by_stratum)
    coverage, centers = target[cells.unbind(1)], (cells + 0.5) / cells.new_tensor(target.shape)
    targets = torch.stack((1 - coverage, coverage), 1) * torch.cat(weights)
    return features.sample_at_points(centers), targets.cpu()


def allocate_points_per_view(classes_by_view: Sequence[set[int]]) -> dict[int, int]:
    """Divide each class's point budget among the views that contain it.

    Args:
        classes_by_view: The class indices in each view.

    Returns:
        The number of points to sample from each view, by class index.
    """
    view_counts = Counter(class_index for classes in classes_by_view for class_index in classes)
    return {
        class_index: min(POINTS_PER_CLASS // view_count, MAX_POINTS_PER_VIEW)
        for class_index, view_count in view_counts.items()
    }


@torch.no_grad()
def sample_view_features(
    predictor: OnePassPredictor,
    decoder: OnePassDecoder,
    view: ExampleView,
    point_counts: Mapping[int, int],
    is_fully_labeled: bool = False,
) -> ViewSamples:
    """Run the model on a view, and sample training data for each class that it contains.

    Args:
        predictor: The model.
        decoder: The bank's prepared prompts.
        view: The image and its examples.
        point_counts: The result of `allocate_points_per_view`.
        is_fully_labeled: Whether every instance of the view's classes is annotated. If not, regions
            that resemble the examples are ignored or become positives.

    Returns:
        The samples.
    """
    image = ensure_encoded(predictor, view.image)
    prediction = predictor.predict(image, decoder)
    features = DenseProbeFeatures.from_prediction(predictor.model.backbone, prediction.output)
    objects = ObjectQueries.from_queries(prediction.compute_queries(), features)
    patches = F.normalize(features.coarse.flatten(1).T)
    patches = patches[:: len(patches) // 256 + 1]
    baseline_cosine = float((patches @ patches.T).quantile(BASELINE_COSINE_QUANTILE))

    grid_shape, mask_lists = features.fine.shape[1:], defaultdict(list)
    for class_index, region in view.examples:
        mask_lists[class_index].append(downsample_region(region, prediction.geometry, grid_shape))
    masks_by_class = {
        class_index: torch.stack(mask_list).to(predictor.device)
        for class_index, mask_list in mask_lists.items()
    }
    is_annotated = torch.cat(list(masks_by_class.values())).amax(0) > 0.5

    samples = {}
    for class_index, masks in masks_by_class.items():
        target, is_valid = masks.sum(0).clamp(max=1), torch.ones_like(is_annotated)
        areas = masks.sum((1, 2))
        masks = masks[areas >= MIN_PROTOTYPE_AREA_RATIO * areas.max()]
        prototypes = Prototypes(features.embed_masks(masks), baseline_cosine)
        ious = compute_mask_ious(masks > 0.5, objects.mask_logits > 0)
        query_ious = F.pad(ious, (0, 1)).amax(1).cpu()  # the padding gives 0 if there is no query
        if not is_fully_labeled:
            is_similar = _find_similar_cells(prototypes, target > 0.5, features)
            is_similar |= _find_unannotated_objects(
                prototypes, is_annotated, objects, IGNORE_SIMILARITY_THRESHOLD
            )
            is_valid = is_annotated | ~is_similar
            if query_ious.mean() > COMPLETE_OBJECT_IOU_THRESHOLD:
                is_same_class = _find_unannotated_objects(
                    prototypes, is_annotated, objects, POSITIVE_SIMILARITY_THRESHOLD
                )
                target = target.masked_fill(is_same_class & ~is_annotated, 1)
        point_features, targets = _sample_stratified_points(
            features, target, is_valid, point_counts[class_index]
        )
        embeddings = prototypes.embeddings.cpu()
        samples[class_index] = ClassSamples(point_features, targets, embeddings, query_ious)
    return ViewSamples(samples, baseline_cosine)
