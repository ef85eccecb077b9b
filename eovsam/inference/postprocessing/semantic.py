"""Semantic and panoptic maps from queries, without full-resolution per-class or per-query maps."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from eovsam.inference.postprocessing.panoptic import PanopticCanvas, parse_segment_table
from eovsam.inference.resizing import ImageGeometry, MaskBand, iterate_mask_bands
from eovsam.runtime.host_transfer import AsyncHostTransfer
from eovsam.runtime.packed_linear import matmul_transposed
from eovsam.runtime.reductions import compute_row_argmax, select_required_indices
from eovsam.runtime.triton_support import can_use_triton
from eovsam.structures.predictions import Queries
from eovsam.structures.result import Result

MIN_QUERY_SCORE = 0.01  # for a query to take part in the panoptic map


@dataclass(frozen=True)
class CategoryMap:
    """The mapping from the network's classes to the caller's.

    The two differ when duplicate classes are removed, or a background class is appended.

    Attributes:
        names: The caller's class names.
        class_indices: For each network class, its index in `names`, or -1 for the background.
        is_thing: For each network class, whether it is a thing.
    """

    names: tuple[str, ...]
    class_indices: tuple[int, ...]
    is_thing: tuple[bool, ...]
    _tensor_cache: dict[torch.device, tuple[Tensor, Tensor]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def get_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return `class_indices` and `is_thing` as tensors, uploading them once per device.

        Args:
            device: The device of the tensors.

        Returns:
            An int64 and a bool tensor, each [network classes].
        """
        if device not in self._tensor_cache:
            self._tensor_cache[device] = (
                torch.tensor(self.class_indices, device=device),
                torch.tensor(self.is_thing, device=device),
            )
        return self._tensor_cache[device]

    @property
    def has_background(self) -> bool:
        """Whether the last network class is the background."""
        return -1 in self.class_indices

    @property
    def foreground_class_count(self) -> int:
        """The number of network classes other than the background."""
        return sum(index >= 0 for index in self.class_indices)

    @cached_property
    def class_is_thing(self) -> tuple[bool, ...]:
        """The thing flag of each of `names`; True for a duplicate, which is never predicted."""
        flags = dict(zip(self.class_indices, self.is_thing, strict=True))
        return tuple(flags.get(index, True) for index in range(len(self.names)))


class ClassMaps(NamedTuple):
    """Semantic scores at mask resolution, for blending with other tiles.

    Attributes:
        classes: [K] indices in the caller's list, or -1. A repeated class takes its maps' maximum.
        scores: [K, h, w], non-negative.
        geometry: The image's size and extent within the maps.
    """

    classes: Tensor
    scores: Tensor
    geometry: ImageGeometry

    def compute_top_classes(self) -> tuple[Tensor, Tensor]:
        """Compute the argmax class at each position, after cropping the padding.

        Returns:
            The classes, and their scores as fractions of the total, each [rows, columns].
        """
        rows, columns = (
            math.ceil(size * fraction)
            for size, fraction in zip(self.scores.shape[1:], self.geometry.coverage, strict=True)
        )
        scores = self.scores[:, :rows, :columns]
        max_scores, indices = scores.max(0)
        return self.classes[indices], max_scores / scores.sum(0).clamp(min=1e-12)


def compute_class_maps(
    queries: Queries, categories: CategoryMap, geometry: ImageGeometry
) -> ClassMaps:
    """Compute the semantic scores of the classes that are in some query's top three.

    Args:
        queries: One image's queries.
        categories: The network's classes.
        geometry: The image's size and extent within the masks.

    Returns:
        The scores, at mask resolution.
    """
    weights = queries.class_weights
    top_classes = weights.topk(min(3, weights.shape[1])).indices.unique()
    scores = torch.tensordot(weights[:, top_classes].T, queries.mask_logits.float().sigmoid(), 1)
    class_indices, _ = categories.get_tensors(top_classes.device)
    return ClassMaps(class_indices[top_classes], scores, geometry)


def compute_class_scores(
    queries: Queries, categories: CategoryMap, geometry: ImageGeometry
) -> Tensor:
    """Compute the semantic scores of all classes at the original image size.

    Args:
        queries: One image's queries.
        categories: The network's classes.
        geometry: The image's size and extent within the masks.

    Returns:
        [len(categories.names), H, W] scores.
    """
    class_indices, _ = categories.get_tensors(queries.mask_logits.device)
    is_foreground = class_indices >= 0
    weights = queries.class_weights.new_zeros(len(categories.names), len(queries.mask_logits))
    weights[class_indices[is_foreground]] = queries.class_weights.T[is_foreground]
    scores = weights.new_empty(len(weights), geometry.height, geometry.width)
    for band in iterate_mask_bands(queries.mask_logits, geometry):
        scores[:, band.rows] = (weights @ band.masks.T).unflatten(1, (-1, geometry.width))
    return scores


def _prune_classes(band: MaskBand, class_weights: Tensor) -> Tensor:
    """Return the indices of the classes that can be the argmax at some pixel of `band`.

    An interpolated logit lies between its four source logits, which bounds every class's score.
    """
    masks = band.source_logits.sigmoid()
    bounds = []
    for extremum in (torch.minimum, torch.maximum):
        x = extremum(masks[1:], masks[:-1]) if len(masks) > 1 else masks
        bounds.append(
            matmul_transposed(extremum(x[:, 1:], x[:, :-1]).flatten(0, 1), class_weights.T)
        )
    lower, upper = bounds
    return (upper.sub_(0.999 * lower.amax(1, keepdim=True)).amax(0) >= 0).nonzero()[:, 0]


def _compute_band_labels(band: MaskBand, class_weights: Tensor) -> Tensor:
    """Return the argmax network class of each pixel, given `class_weights` [N, classes]."""
    source_area, class_count = band.source_logits[1:, :, 0].numel(), class_weights.shape[1]
    # Pruning costs two matrix products at mask resolution and, on a GPU, a synchronization.
    if band.masks.is_cpu and class_count > 32 and len(band.masks) > 4 * source_area:
        classes = _prune_classes(band, class_weights)
        return classes[compute_row_argmax(matmul_transposed(band.masks, class_weights.T[classes]))]
    return compute_row_argmax(matmul_transposed(band.masks, class_weights.T))


class PendingMaps(NamedTuple):
    """Maps that the device may still be computing or copying.

    Attributes:
        names: The caller's class names.
        transfer: The host transfer of the output of `compute_map_tensors`.
    """

    names: tuple[str, ...]
    transfer: AsyncHostTransfer

    def wait_for_result(self) -> Result:
        """Block until the transfer finishes, and return the maps as a result."""
        arrays = self.transfer.wait()
        segment_map, segments = arrays.get("segment_map"), None
        if segment_map is not None:
            segments = parse_segment_table(arrays["table"], arrays["scores"], self.names)
        return Result(self.names, arrays.get("labels"), segment_map, segments)


def compute_map_tensors(
    queries: Queries,
    class_indices: Tensor,
    is_thing: Tensor,
    geometry: ImageGeometry,
    semantic: bool,
    panoptic: bool,
) -> dict[str, Tensor]:
    """Compute both maps from one resizing of the masks, without synchronizing with a GPU.

    Args:
        queries: One image's queries.
        class_indices: From `CategoryMap.get_tensors`.
        is_thing: From `CategoryMap.get_tensors`.
        geometry: The image's size and extent within the masks.
        semantic: Whether to compute "labels", [H, W] int32.
        panoptic: Whether to compute the tensors of `PanopticCanvas.build_segments`.

    Returns:
        The requested tensors by name, on the queries' device.
    """
    scores, classes = queries.probabilities.max(1)
    is_panoptic = (classes < len(class_indices)) & (scores > MIN_QUERY_SCORE) & panoptic
    # The panoptic queries come first, in order, so that they are a contiguous slice of each band.
    panoptic_indices = order = select_required_indices(is_panoptic)
    if len(panoptic_indices) < len(is_panoptic):  # merged duplicates have no weight; skip them
        is_semantic_only = queries.class_weights.any(1) & ~is_panoptic & semantic
        order = torch.cat((panoptic_indices, select_required_indices(is_semantic_only)))
    class_weights = queries.class_weights[order]
    canvas = PanopticCanvas(
        (scores * is_panoptic)[panoptic_indices],
        (classes * is_panoptic)[panoptic_indices],
        panoptic_indices,
        geometry,
    )
    labels = torch.full_like(canvas.assignments, -1)
    values_per_pixel = 0 if labels.is_cpu else len(class_indices)
    if len(order) and can_use_triton(class_weights):
        from eovsam.runtime.triton_kernels import assign_pixels

        network_classes, canvas.assignments, canvas.mask_areas = assign_pixels(
            queries.mask_logits,  # on a GPU, `order` is the identity
            class_weights if semantic else class_weights[:, :1],
            canvas.scores,
            (geometry.height, geometry.width),
            geometry.coverage,
        )
        labels = class_indices.int().index_select(0, network_classes.flatten()).view_as(labels)
    elif len(order):
        for band in iterate_mask_bands(queries.mask_logits[order], geometry, values_per_pixel):
            if semantic:
                band_labels = _compute_band_labels(band, class_weights)
                labels[band.rows].view(-1)[:] = class_indices[band_labels]
            if panoptic:
                canvas.add_band(band.rows, band.masks[:, : len(panoptic_indices)])
    tensors = {"labels": labels} if semantic else {}
    return tensors | canvas.build_segments(class_indices, is_thing) if panoptic else tensors


def decode_maps(
    queries: Queries,
    categories: CategoryMap,
    geometry: ImageGeometry,
    semantic: bool = True,
    panoptic: bool = True,
) -> Result:
    """Compute the semantic and panoptic maps, and copy them to the CPU.

    Args:
        queries: One image's queries.
        categories: The network's classes.
        geometry: The image's size and extent within the masks.
        semantic: Whether to compute `labels`.
        panoptic: Whether to compute `segment_map` and `segments`.

    Returns:
        The result, at the original image size.
    """
    class_indices, is_thing = categories.get_tensors(queries.mask_logits.device)
    tensors = compute_map_tensors(queries, class_indices, is_thing, geometry, semantic, panoptic)
    return PendingMaps(categories.names, AsyncHostTransfer(tensors)).wait_for_result()
