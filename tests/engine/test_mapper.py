"""Tests of the dataset mapper, and of the conversion of detectron2's `Instances`."""

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Instances, PolygonMasks

from eovsam.engine import DatasetMapper, build_train_loader
from eovsam.engine.config import load_config
from eovsam.engine.mapper import to_training_example
from eovsam.errors import InputError
from eovsam.structures.targets import Targets
from tests.engine.helpers import build_arguments

IMAGE = torch.zeros(3, 20, 30, dtype=torch.uint8)
MASKS = torch.zeros(1, 20, 30, dtype=torch.bool)
MASKS[0, 4:12, 6:18] = True
POLYGON = np.array([6, 4, 18, 4, 18, 12, 6, 12], float)


@pytest.fixture
def cfg(shapes, tmp_path):
    _, config_name, *overrides = build_arguments(shapes, tmp_path)
    return load_config(config_name, overrides)


def test_default_mapper_passes_targets_without_instances(cfg):
    for example in next(iter(build_train_loader(cfg))):
        assert "instances" not in example
        assert isinstance(example["targets"], Targets)
        assert to_training_example(example)["targets"].masks is example["targets"].masks


def test_custom_mapper_with_instances_gives_same_targets(cfg):
    def map_to_instances(dataset_dict):
        model_input = DatasetMapper(cfg)(dataset_dict)
        targets = model_input.pop("targets")
        fields = {"gt_classes": targets.labels, "gt_masks": targets.masks}
        return model_input | {"instances": Instances(targets.masks.shape[1:], **fields)}

    actual_batch = next(iter(build_train_loader(cfg, map_to_instances)))
    expected_batch = next(iter(build_train_loader(cfg)))
    for actual, expected in zip(actual_batch, expected_batch, strict=True):
        assert torch.equal(actual["targets"].labels, expected["targets"].labels)
        assert torch.equal(actual["targets"].masks, expected["targets"].masks)


@pytest.mark.parametrize("masks", [MASKS, BitMasks(MASKS), PolygonMasks([[POLYGON]])])
def test_to_training_example_converts_and_pads_instances(masks):
    instances = Instances((20, 30), gt_classes=torch.tensor([2]), gt_masks=masks)
    example = to_training_example({"image": IMAGE, "instances": instances})
    assert example["image"].shape == (3, 32, 32)
    assert example["targets"].labels.tolist() == [2]
    assert example["targets"].masks.shape == (1, 32, 32)
    assert torch.equal(example["targets"].masks.nonzero(), MASKS.nonzero())


def test_to_training_example_rejects_instances_without_masks():
    instances = Instances((20, 30), gt_classes=torch.tensor([2]))
    with pytest.raises(InputError, match="gt_masks"):
        to_training_example({"image": IMAGE, "instances": instances})
