"""The dataset mapper, and the conversion of any mapper's output to a training example."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import BitMasks, PolygonMasks
from torch import Tensor

from eovsam.data.augmentation import LargeScaleJitter, Reframe
from eovsam.data.dataset import read_record
from eovsam.data.views import TrainingViewSampler
from eovsam.engine.config import select_option
from eovsam.engine.dataset_dicts import DatasetDict
from eovsam.errors import InputError
from eovsam.modeling.backbones import STRIDE
from eovsam.structures.targets import Targets
from eovsam.training.targets import build_targets

AUGMENTATIONS = {"large_scale_jitter": LargeScaleJitter, "reframe": Reframe}
IMAGE_PAD_VALUE = 128
type ModelInput = dict[str, Any]


class DatasetMapper:
    """Maps a dataset dict to a model input.

    The dict must have the key "record", which eovsam's loaders and registered benchmarks provide.

    Args:
        cfg: The config, whose INPUT keys define the augmentation and the channel order.
        is_train: Whether to augment the image and build training targets.

    Raises:
        InputError: If INPUT.IMAGE_SIZE or INPUT.AUGMENTATION is invalid.
    """

    def __init__(self, cfg: CfgNode, is_train: bool = True) -> None:
        input_cfg = cfg.INPUT
        self.is_train = is_train
        self.is_bgr = input_cfg.FORMAT == "BGR"
        self.keep_empty_targets = cfg.MODEL.PROTOCOL == "release"
        self.use_color_profile = cfg.MODEL.PROTOCOL != "release"
        size = input_cfg.IMAGE_SIZE
        if size % STRIDE or size <= 0:
            raise InputError(
                f"INPUT.IMAGE_SIZE must be a positive multiple of {STRIDE}, got {size}."
            )
        augmentation_class = select_option(
            AUGMENTATIONS, "INPUT.AUGMENTATION", input_cfg.AUGMENTATION
        )
        augmentation = augmentation_class(size, input_cfg.MIN_SCALE, input_cfg.MAX_SCALE)
        self.views = TrainingViewSampler(
            augmentation, input_cfg.COLOR_AUG_SSD, input_cfg.VIEWS_PER_IMAGE, self.use_color_profile
        )

    def _build_image_fields(self, pixels: np.ndarray) -> ModelInput:
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        height, width = pixels.shape[:2]
        return {"image": image.flip(0) if self.is_bgr else image, "height": height, "width": width}

    def __call__(self, dataset_dict: DatasetDict) -> ModelInput:
        """Load one image and its labels.

        Args:
            dataset_dict: A dict with "record" and, optionally, the augmentation's "seed".

        Returns:
            A copy of the dict with "image" ([3, H, W] uint8, in INPUT.FORMAT), "height" and
            "width". In training it also has "targets", a `Targets` in which each stuff region is
            one target, as in Mask2Former. Otherwise it has the ground truth as "annotation".

        Raises:
            InputError: If the image or its labels cannot be read.
        """
        record = dataset_dict["record"]
        if not self.is_train:
            image, annotation = read_record(record, self.use_color_profile)
            image_fields = self._build_image_fields(np.array(image))
            return dataset_dict | image_fields | {"annotation": annotation}
        # `TrainLoader` gives each sample a seed. detectron2's loaders seed NumPy's generator.
        seed = dataset_dict.get("seed") or [np.random.randint(2**31)]
        pixels, annotation = self.views(record, seed)
        targets = build_targets(annotation, self.keep_empty_targets)
        return dataset_dict | self._build_image_fields(pixels) | {"targets": targets}


def _convert_instances(model_input: ModelInput) -> Targets:
    """Convert the "instances" of detectron2's mapper, or of a custom one, to `Targets`."""
    instances, shape = model_input.get("instances"), model_input["image"].shape[1:]
    if instances is None or (len(instances) and not instances.has("gt_masks")):
        raise InputError(
            'In training, the mapper must return "targets", or "instances" with gt_classes and '
            "gt_masks."
        )
    masks = instances.gt_masks if len(instances) else torch.zeros(0, *shape)
    if isinstance(masks, PolygonMasks):
        masks = BitMasks.from_polygon_masks(masks, *shape)
    if isinstance(masks, BitMasks):
        masks = masks.tensor
    return Targets(instances.gt_classes, masks.bool(), model_input.get("things_only", False))


def _pad_to_shape(tensor: Tensor, height: int, width: int, value: int) -> Tensor:
    if tensor.shape[1:] == (height, width):
        return tensor
    return F.pad(tensor, (0, width - tensor.shape[2], 0, height - tensor.shape[1]), value=value)


def to_training_example(model_input: ModelInput, shape: Sequence[int] = ()) -> ModelInput:
    """Give a mapper's output the form that the training step needs.

    Args:
        model_input: A dict with "image", [3, H, W], and "targets". Without "targets", detectron2's
            "instances" are converted.
        shape: The (height, width) to pad to. The default is the image's shape.

    Returns:
        A copy of the dict with "image" and "targets", padded at the right and bottom to `shape`
        rounded up to a multiple of the backbone's stride. Tensors of that shape are not copied.

    Raises:
        InputError: If the dict has neither "targets" nor "instances" with masks.
    """
    image = model_input["image"]
    targets = (
        model_input["targets"] if "targets" in model_input else _convert_instances(model_input)
    )
    height, width = (side + -side % STRIDE for side in shape or image.shape[1:])
    return model_input | {
        "image": _pad_to_shape(image, height, width, IMAGE_PAD_VALUE),
        "targets": replace(targets, masks=_pad_to_shape(targets.masks, height, width, 0)),
    }
