"""Conversions between `Result` and the output dict of detectron2's models."""

from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from numpy.typing import NDArray
from torch import Tensor

from eovsam.structures.result import Result
from eovsam.structures.rle import encode_rle_from_crop
from eovsam.structures.segments import Instance, Segment

_EMPTY_BOX = (0, 0, 0, 0)


def build_instances(
    boxes: NDArray, masks: NDArray, scores: NDArray, class_indices: NDArray
) -> Instances:
    """Build the predicted `Instances` that detectron2's `Visualizer` and evaluators accept.

    Args:
        boxes: [N, 4] float32, as (x0, y0, x1, y1) in pixels.
        masks: [N, H, W] bool.
        scores: [N] float32.
        class_indices: [N] int64.

    Returns:
        Instances with pred_boxes, pred_masks, scores and pred_classes, on the CPU.
    """
    return Instances(
        masks.shape[1:],
        pred_boxes=Boxes(torch.from_numpy(boxes)),
        pred_masks=torch.from_numpy(masks),
        scores=torch.from_numpy(scores),
        pred_classes=torch.from_numpy(class_indices),
    )


def convert_result_to_outputs(result: Result, class_scores: Tensor) -> dict[str, Any]:
    """Convert a result to detectron2's output dict.

    Args:
        result: A result that includes the panoptic task.
        class_scores: [classes, H, W] semantic scores.

    Returns:
        "sem_seg", "panoptic_seg" and, if `result` has them, "instances", on the device of
        `class_scores`.
    """
    device = class_scores.device
    segments_info = [
        {
            "id": segment.id,
            "category_id": segment.class_index,
            "isthing": segment.is_thing,
            "score": segment.score,
            "area": segment.area,
        }
        for segment in result.segments or ()
    ]
    segment_map = torch.from_numpy(result.segment_map).to(device)
    outputs = {"sem_seg": class_scores, "panoptic_seg": (segment_map, segments_info)}
    if result.instances is not None:
        outputs["instances"] = result.to_detectron2().to(device)
    return outputs


def _convert_predicted_instances(
    instances: Instances, class_names: tuple[str, ...]
) -> list[Instance]:
    """Convert detectron2's instances, in order of descending score."""
    instances = instances.to("cpu")
    instances = instances[instances.scores.argsort(descending=True, stable=True)]
    masks = instances.pred_masks.bool().numpy()
    rles = [encode_rle_from_crop(mask, 0, 0, *mask.shape) for mask in masks]
    columns = instances.pred_classes.tolist(), instances.scores.tolist(), rles
    return [
        Instance(class_index, class_names[class_index], score, _EMPTY_BOX, 0, rle, index)
        for index, (class_index, score, rle) in enumerate(zip(*columns, strict=True))
    ]


def _convert_panoptic_output(
    id_map: Tensor, segments_info: list[dict[str, Any]], class_names: tuple[str, ...]
) -> tuple[NDArray[np.int32], list[Segment]]:
    """Convert "panoptic_seg", renumbering the segments from 1. Unlisted ids become void."""
    max_id = max(int(id_map.max()), *(info["id"] for info in segments_info), 0)
    new_ids = np.zeros(max_id + 1, np.int32)
    segments = []
    for new_id, info in enumerate(segments_info, 1):
        new_ids[info["id"]], class_index = new_id, info["category_id"]
        name = class_names[class_index]
        segments.append(Segment(new_id, class_index, name, 1, _EMPTY_BOX, 0, info["isthing"]))
    return new_ids[id_map.cpu().numpy()], segments


def convert_outputs_to_result(
    outputs: dict[str, Any], class_names: tuple[str, ...], tasks: tuple[str, ...]
) -> Result:
    """Convert any detectron2 model's output dict to a result for evaluation.

    Args:
        outputs: A dict with any of "sem_seg", "panoptic_seg" and "instances".
        class_names: The name of each class index.
        tasks: The tasks to convert, if `outputs` has them.

    Returns:
        The result. Its boxes and areas are zero, because no metric reads them.
    """
    labels = segment_map = segments = instances = None
    if "semantic" in tasks and "sem_seg" in outputs:
        labels = outputs["sem_seg"].argmax(0).int().cpu().numpy()
    if "panoptic" in tasks and "panoptic_seg" in outputs:
        id_map, segments_info = outputs["panoptic_seg"]
        segment_map, segments = _convert_panoptic_output(id_map, segments_info, class_names)
    if "instance" in tasks and "instances" in outputs:
        instances = _convert_predicted_instances(outputs["instances"], class_names)
    return Result(class_names, labels, segment_map, segments, instances)
