"""The module that trains the patch queries: it maps a list of examples to a dict of losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.losses.patch_queries import PatchQueryTargets, compute_patch_query_losses
from eovsam.modeling.sam2_decoder import Sam2Decoder
from eovsam.structures.mask_ops import compute_mask_ious
from eovsam.training.dense_head.frozen_features import FeatureLoader
from eovsam.training.dense_head.per_image_module import PerImageTrainingModule
from eovsam.training.dense_head.sam2_teacher import generate_teacher_masks
from eovsam.training.module import Example
from eovsam.training.targets import downsample_masks

TEACHER_WEIGHT = 0.6  # of a model-labelled mask, relative to a human-labelled one
MAX_TEACHER_IOU = 0.4  # with a labelled mask; above it, the teacher's mask is dropped


class PatchQueryTrainingModule(PerImageTrainingModule):
    """Trains the patch queries on masks without their classes, one image at a time.

    An example is as for `DenseTrainingModule`, and has the flag "uses_teacher".

    Args:
        feature_loader: Runs the backbone of a model that has patch queries.
        teacher: SAM 2.1's mask decoder. It is required if an example uses the teacher.
    """

    def __init__(self, feature_loader: FeatureLoader, teacher: Sam2Decoder | None) -> None:
        super().__init__()
        self.feature_loader, self.teacher = feature_loader, teacher

    def _load_teacher_masks(self, image: Tensor, f_sam: Tensor) -> Tensor:
        teacher, layout = self.teacher, self.feature_loader.model.backbone.sam_layout
        assert teacher is not None
        return self.feature_loader.load_tensors(
            image, "teacher-1", lambda: {"masks": generate_teacher_masks(teacher, f_sam, layout[0])}
        )["masks"]

    def _build_targets(self, example: Example, f_sam: Tensor) -> PatchQueryTargets:
        masks = downsample_masks(example["targets"].masks.to(f_sam.device))
        is_crowd = example["is_crowd"].to(f_sam.device)
        masks, is_ignored = masks[~is_crowd], masks[is_crowd].sum(0) > 0.5
        weights = masks.new_ones(len(masks))
        if example["uses_teacher"]:
            teacher_masks = self._load_teacher_masks(example["resized_image"], f_sam)
            is_labeled = (compute_mask_ious(teacher_masks, masks > 0.5) > MAX_TEACHER_IOU).any(1)
            masks = torch.cat((masks, teacher_masks[~is_labeled]))
            weights = F.pad(weights, (0, len(masks) - len(weights)), value=TEACHER_WEIGHT)
        return PatchQueryTargets(masks, weights, is_ignored)

    def _compute_image_losses(self, example: Example) -> dict[str, Tensor]:
        patch_queries = self.feature_loader.model.patch_queries
        assert patch_queries is not None
        features, pixels = self.feature_loader.load_features(example["resized_image"])
        targets = self._build_targets(example, features.sam)
        return compute_patch_query_losses(patch_queries, patch_queries(features, pixels), targets)
