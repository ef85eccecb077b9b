"""Instance inference: the top (query, class) pairs, run-length encoded as they are resized."""

import numpy as np
import torch
from torch import Tensor

from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.inference.resizing import ImageGeometry, iterate_mask_bands
from eovsam.modeling.boxes import to_corners
from eovsam.structures.predictions import Queries
from eovsam.structures.rle import encode_rle_from_transitions
from eovsam.structures.segments import Instance

MAX_INSTANCES = 100


def _encode_masks(logits: Tensor, geometry: ImageGeometry) -> tuple[list[dict], Tensor, Tensor]:
    """Return the RLE, the area and the sum of foreground probabilities of each mask [N, h, w].

    COCO's runs are column-major, so the masks are resized transposed.
    """
    mask_count, height, width = len(logits), geometry.height, geometry.width
    transposed_geometry = ImageGeometry(width, height, geometry.coverage[::-1])
    areas = logits.new_zeros(mask_count, dtype=torch.long)
    probability_sums = logits.new_zeros(mask_count, dtype=torch.float32)
    previous_values, transitions = logits.new_zeros(1, mask_count, dtype=torch.bool), []
    for band in iterate_mask_bands(logits.mT, transposed_geometry):
        inside = torch.gt(band.masks, 0.5, out=torch.empty_like(band.masks))
        areas += inside.sum(0).long()
        probability_sums += band.masks.mul_(inside).sum(0)
        values = torch.cat((previous_values, inside.bool()))
        previous_values, is_transition = values[-1:], (values[1:] ^ values[:-1]).flatten()
        offsets = (
            np.flatnonzero(is_transition.numpy())
            if is_transition.is_cpu
            else is_transition.nonzero()[:, 0].cpu().numpy()
        )
        transitions.append(offsets + band.rows.start * height * mask_count)
    pixel_indices, mask_indices = np.divmod(np.concatenate(transitions), mask_count)
    rles = [
        encode_rle_from_transitions(pixel_indices[mask_indices == index], height, width)
        for index in range(mask_count)
    ]
    return rles, areas, probability_sums


def decode_instances(
    queries: Queries,
    categories: CategoryMap,
    geometry: ImageGeometry,
    *,
    release: bool = False,
    things_only: bool = True,
) -> list[Instance]:
    """Select the top (query, class) pairs, and score them as Mask2Former does.

    Args:
        queries: One image's queries.
        categories: The network's classes.
        geometry: The image's size and extent within the masks.
        release: Whether to follow the authors' code, which selects the top pairs before removing
            stuff, and keeps empty masks and unclipped boxes.
        things_only: Whether to exclude stuff classes.

    Returns:
        At most `MAX_INSTANCES` instances, by descending score.
    """
    eligible_classes = [
        class_index >= 0 and (is_thing or not things_only)
        for class_index, is_thing in zip(categories.class_indices, categories.is_thing, strict=True)
    ]
    class_count = len(eligible_classes)
    is_eligible = torch.tensor(eligible_classes, device=queries.boxes.device)
    pair_scores = queries.probabilities[:, :-1]
    if not release:
        pair_scores = pair_scores.where(is_eligible, -1)
    scores, pair_indices = pair_scores.flatten().topk(min(MAX_INSTANCES, pair_scores.numel()))
    keep = is_eligible[pair_indices % class_count] & (scores > 0)
    scores, pair_indices = scores[keep], pair_indices[keep]
    query_indices, classes = pair_indices // class_count, pair_indices % class_count
    if len(query_indices) == 0:
        return []
    unique_queries, mask_indices = query_indices.unique(return_inverse=True)
    rles, areas, probability_sums = _encode_masks(queries.mask_logits[unique_queries], geometry)
    scores = scores * (probability_sums / (areas + 1e-6))[mask_indices]
    boxes = geometry.to_pixels(to_corners(queries.boxes[query_indices]))
    if not release:
        boxes = boxes.clamp(min=0).minimum(boxes.new_tensor((geometry.width, geometry.height) * 2))
    columns = classes, scores, boxes, areas[mask_indices].long(), mask_indices, query_indices
    instances = []
    for network_class, score, box, area, mask_index, query_index in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        if area or release:
            class_index = categories.class_indices[network_class]
            name = categories.names[class_index]
            instances.append(
                Instance(class_index, name, score, tuple(box), area, rles[mask_index], query_index)
            )
    return sorted(instances, key=lambda instance: -instance.score)
