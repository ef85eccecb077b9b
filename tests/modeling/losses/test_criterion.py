"""Tests of the targets and loss terms that `lite` adds to the paper's, with closed-form values."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eovsam.data.dataset import Annotation
from eovsam.data.void_objects import VoidObjectRecord
from eovsam.modeling.losses.criterion import Criterion
from eovsam.modeling.losses.point_sampling import DenseGridSampler
from eovsam.structures.predictions import MaskFactors, Prediction
from eovsam.structures.targets import OUT_OF_VOCABULARY_LABEL, Targets


def test_void_objects_include_large_regions_but_not_thin_or_small_ones():
    segment_map = np.ones((200, 200), np.int32)
    segment_map[:, 100], segment_map[20:60, 60:100], segment_map[150:156, 20:26] = 0, 0, 0
    annotation = Annotation(segment_map, np.array([4]), np.array([False]))
    actual = VoidObjectRecord(SimpleNamespace(load_annotation=lambda: annotation)).load_annotation()
    assert actual.classes.tolist() == [4, OUT_OF_VOCABULARY_LABEL]
    expected = segment_map.copy()
    expected[20:60, 60:101] = 2
    assert (actual.segment_map == expected).all()


def compute_class_loss(label, mask_logit, **options):
    """Return `loss_cls` for one full-image target and one query.

    The query's probabilities are 1/2 for class 0, 1/4 for class 1 and 1/4 for void.
    """
    ones = torch.ones(1, 1, 1)
    factors = MaskFactors(mask_logit * ones, 0 * ones, 0 * ones, torch.ones(1, 1, 4, 4))
    logits = torch.tensor([[[[2.0, 1, 1]]]]).log()
    masks, box = factors.subsample(2).compute_logits()[None], torch.full((1, 1, 1, 4), 0.5)
    criterion = Criterion({"cls": 1}, DenseGridSampler(), **options)
    targets = Targets(torch.tensor([label]), torch.ones(1, 16, 16, dtype=torch.bool))
    prediction = Prediction(logits, logits[..., :2], masks, box, factors)
    return criterion(prediction, [targets], torch.tensor([True, True]))["loss_cls"].item()


def test_class_loss_with_out_of_vocabulary_label_accepts_every_class_except_void():
    assert compute_class_loss(OUT_OF_VOCABULARY_LABEL, 5) == pytest.approx(-math.log(3 / 4))


def test_class_loss_targets_void_only_for_low_iou_masks():
    assert compute_class_loss(0, 5, low_iou_void_weight=1) == pytest.approx(-math.log(1 / 2))
    void_loss, conditional_class_loss = -math.log(1 / 4), -math.log(2 / 3)
    expected = void_loss + conditional_class_loss
    assert compute_class_loss(0, -5, low_iou_void_weight=1) == pytest.approx(expected)
