"""Execution of a one-pass network at a fixed device and precision, with CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property

import torch
from torch import Tensor

from eovsam.checkpoint.frozen import FrozenParts
from eovsam.checkpoint.stored_model import StoredModel, attach_bundled_dense_modules
from eovsam.inference.precision import use_inference_precision
from eovsam.inference.prediction import EnsembleWeightPair
from eovsam.inference.resizing import upload_tensor
from eovsam.modeling.backbones.sam2 import SiglipDinoSam2Backbone
from eovsam.modeling.eovsam import EOVSAM, PreparedText
from eovsam.modeling.optimization import freeze_module, pack_linears
from eovsam.modeling.sam2_decoder import (
    BOTTOM_RIGHT_LABEL,
    POSITIVE_POINT_LABEL,
    TOP_LEFT_LABEL,
)
from eovsam.runtime.cuda_graphs import CudaGraphRunner
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features, Prediction
from eovsam.text.class_taxonomy import includes_coco_classes


def build_inference_model(stored: StoredModel, device: torch.device, dtype: torch.dtype) -> EOVSAM:
    """Create a frozen copy of a network.

    Weights in format 1 or 2 with lite's backbone and COCO's classes, such as a saved copy of
    release 0.3's lite, found parts without a dense head. Their copy gets the head of `lite`.

    Args:
        stored: The model.
        device: The copy's device.
        dtype: The autocast dtype under which the copy will run.

    Returns:
        The copy, which shares the backbone.
    """
    model, arch = stored.model.copy_for_inference(device, dtype), stored.architecture
    if (
        "dense_head" not in arch.model_fields_set
        and isinstance(model.backbone, SiglipDinoSam2Backbone)
        and not arch.sam3_parts
        and arch.aggregation != "none"
        and includes_coco_classes(stored.training_classes)
    ):
        attach_bundled_dense_modules(model)
    return model


class OnePassRunner:
    """Runs a frozen copy of a one-pass network. Predictors at all sizes and their heads share it.

    Args:
        model: The result of `build_inference_model`.
        frozen_parts: The model's frozen weights, which may include SAM 2.1's decoder.
        device: The device to run on.
        dtype: The compute dtype.

    Attributes:
        model: The frozen copy of the network.
        ensemble_weights: The architecture's geometric ensemble weights.
        graph_runners: The CUDA graph runner of each function passed to `get_graph_runner`.
    """

    def __init__(
        self, model: EOVSAM, frozen_parts: FrozenParts, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self._frozen_parts, self.device, self.dtype = model, frozen_parts, device, dtype
        architecture = model.arch
        self.ensemble_weights: EnsembleWeightPair = (
            architecture.seen_weight,
            architecture.unseen_weight,
        )
        self.graph_runners: dict[Callable[..., object], CudaGraphRunner] = {}
        self._backbone: Callable[[Tensor], Features] = self.model.extract_features
        # A third-party backbone may use operations that a CUDA graph cannot capture.
        if self.model.backbone.uses_builtin_blocks:
            self._backbone = self.get_graph_runner(self._backbone)

    def get_graph_runner[**Arguments, OutputT](
        self, function: Callable[Arguments, OutputT]
    ) -> Callable[Arguments, OutputT]:
        """Return the CUDA graph runner of a function, creating it on first use.

        Args:
            function: A function that neither reads from the device nor uploads to it.

        Returns:
            A function equivalent to `function`. Its graphs persist across class lists.
        """
        if function not in self.graph_runners:
            self.graph_runners[function] = CudaGraphRunner(function, self.device)
        return self.graph_runners[function]

    def use_precision(self, mixed: bool = True) -> AbstractContextManager[None]:
        """Return the autocast and TF32 context.

        Args:
            mixed: True for the network; False for post-processing in float32.

        Returns:
            The context manager.
        """
        return use_inference_precision(self.device, self.dtype, mixed)

    @torch.no_grad()
    def prepare_text(self, vocabulary: EncodedVocabulary) -> PreparedText:
        """Move `vocabulary` to the device, and run `EOVSAM.prepare_text` on it."""
        with self.use_precision():
            return self.model.prepare_text(vocabulary.to(self.device))

    @torch.no_grad()
    def extract_features(self, pixels: Tensor) -> Features:
        """Run the backbone.

        Args:
            pixels: [B, 3, 16h, 16w] in [0, 1].

        Returns:
            F_sam and F_siglip, each [B, h, w, C].
        """
        with self.use_precision():
            return self._backbone(pixels)

    @torch.no_grad()
    def run_network(
        self, pixels: Tensor, text: PreparedText, features: Features | None = None
    ) -> Prediction:
        """Run the network.

        Args:
            pixels: [B, 3, 16h, 16w] in [0, 1].
            text: The prepared vocabulary.
            features: The backbone's features for `pixels`, if they are already computed.

        Returns:
            The network's output for the batch.
        """
        with self.use_precision():
            features = features or self._backbone(pixels)
            return self.get_graph_runner(self.model)(pixels, text, features=features)

    @cached_property
    def sam2_decoder(self) -> Callable[..., tuple[Tensor, Tensor]] | None:
        """SAM 2.1's mask decoder, loaded on first use; None if the backbone lacks SAM 2.1."""
        decoder = self._frozen_parts.load_sam2_decoder()
        if decoder is None:
            return None
        return self.get_graph_runner(pack_linears(freeze_module(decoder, self.device, self.dtype)))

    @torch.no_grad()
    def predict_sam2_masks(self, f_sam: Tensor, points: Tensor) -> Tensor:
        """Run SAM 2.1's mask decoder on prompts that each have one point and one box.

        Args:
            f_sam: [1, h, w, C] features of one image.
            points: [N, 3, (x, y)] in input pixels: a positive point, then the box's top-left and
                bottom-right corners.

        Returns:
            [N, 3, 4h, 4w] float32 logits of the three alternative masks of each prompt.
        """
        assert self.sam2_decoder
        point_labels = upload_tensor(
            torch.tensor(
                [[POSITIVE_POINT_LABEL, TOP_LEFT_LABEL, BOTTOM_RIGHT_LABEL]] * len(points)
            ),
            self.device,
        )
        with self.use_precision():
            return self.sam2_decoder(f_sam, points, point_labels, multimask_output=True)[0].float()
