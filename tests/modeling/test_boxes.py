"""Tests of box geometry against torchvision."""

import torch
from torchvision import ops

from eovsam.modeling.boxes import compute_generalized_iou, compute_mask_boxes, to_corners


def test_generalized_iou_and_mask_boxes_match_torchvision():
    boxes1, boxes2 = torch.rand(2, 20, 4)
    expected = ops.generalized_box_iou(to_corners(boxes1), to_corners(boxes2))
    torch.testing.assert_close(compute_generalized_iou(boxes1[:, None], boxes2), expected)
    masks = torch.rand(10, 12, 20) > 0.97
    corners = (ops.masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])) / torch.tensor([20, 12] * 2)
    torch.testing.assert_close(to_corners(compute_mask_boxes(masks)), corners)
