"""The meta-architecture: eovsam's model behind detectron2's model interface."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import NativePathHandler
from torch import Tensor, nn

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.hub import resolve_source
from eovsam.checkpoint.safetensors_format import (
    Checkpoint,
    convert_checkpoint_to_state_dict,
    convert_state_dict_to_checkpoint,
)
from eovsam.checkpoint.sam3 import select_sam3_image
from eovsam.checkpoint.stored_model import (
    StoredModel,
    build_untrained_model,
    find_weights,
    get_vanilla_sam3_source,
    load_model,
    select_trained_tensors,
)
from eovsam.engine.catalog import get_dataset_names, get_vocabulary
from eovsam.engine.config import (
    ENSEMBLE_FIELDS,
    get_frozen_sources,
    parse_architecture,
    parse_ensemble_weights,
    parse_postprocessing,
)
from eovsam.engine.launch import resolve_training_device, run_main_process_first
from eovsam.engine.mapper import ModelInput, to_training_example
from eovsam.engine.output_conversion import convert_result_to_outputs
from eovsam.engine.training_setup import build_training_module
from eovsam.errors import InputError, WeightsError
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.prediction import EnsembleWeightPair
from eovsam.inference.predictors.base import Predictor
from eovsam.inference.predictors.factory import load_predictor
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.modeling.classifiers import SamClassifier
from eovsam.modeling.optimization import compile_layers
from eovsam.modeling.spec import Architecture
from eovsam.runtime.precision import resolve_precision_name
from eovsam.structures.result import Result
from eovsam.structures.vocabulary import Classes, Vocabulary
from eovsam.training.module import TrainingModule
from eovsam.training.step import compute_global_batch_size
from eovsam.utils.state_dict import StateDict, check_shapes, compute_fingerprint, select_by_prefix

logger = logging.getLogger(__name__)


class _WeightsPathHandler(NativePathHandler):
    """Lets detectron2's checkpointer open MODEL.WEIGHTS as a model name, hub id or directory."""

    def __init__(self, name: str, weights_path: Path) -> None:
        super().__init__()
        self.name, self.weights_path = name, weights_path

    def _get_supported_prefixes(self) -> list[str]:
        return [self.name]

    def _get_local_path(self, path: str, **options: Any) -> str:
        if path == self.name:
            return str(self.weights_path)
        return super()._get_local_path(path, **options)


def build_stored_model(cfg: CfgNode) -> StoredModel:
    """Load MODEL.WEIGHTS, or initialize a new model from MODEL.NETWORK if it is empty.

    Args:
        cfg: The config. The architecture stored with MODEL.WEIGHTS overrides MODEL.NETWORK, except
            for the ensemble weights that the config sets.

    Returns:
        The network with its metadata.

    Raises:
        InputError: If MODEL.NETWORK is invalid.
        WeightsError: If the weights or a frozen model cannot be loaded.
    """
    architecture, frozen_sources = parse_architecture(cfg), get_frozen_sources(cfg)
    weights, dropout = cfg.MODEL.WEIGHTS, cfg.MODEL.DROPOUT
    if not weights:
        return build_untrained_model(
            architecture, frozen_sources, dropout, cfg.MODEL.START_FROM_SAM3
        )
    stored_model = load_model(weights, frozen_sources, dropout)
    ensemble_weights = parse_ensemble_weights(cfg)
    stored_model.model.arch = stored_model.architecture.model_copy(update=ensemble_weights)
    differences = {
        key.upper(): value
        for key, value in stored_model.architecture
        if key not in ENSEMBLE_FIELDS and getattr(architecture, key) != value
    }
    if differences and architecture != Architecture().model_copy(update=ensemble_weights):
        logger.warning("The architecture of %s overrides MODEL.NETWORK: %s", weights, differences)
    return stored_model


class EOVSAMMetaArch(nn.Module):
    """The meta-architecture, which is registered and exported as `EOVSAM`.

    It wraps `eovsam.modeling.EOVSAM`, or vanilla SAM 3 for inference only. It loads MODEL.WEIGHTS
    in its constructor, and stays on the device that it was built for. Modules that a subclass adds
    are trained and saved with it.

    Args:
        cfg: The config. MODEL.DEVICE is replaced in place with the resolved device.

    Attributes:
        model: The `eovsam.modeling.EOVSAM` network. It is absent for vanilla SAM 3.
        classes: The class list or concept bank for inference, or None for the dataset's classes.
        size: The longer image side at inference, in pixels, or None for the model's default.
        is_resumed: Whether the weights are from the run in training, whose classes cannot change.

    Raises:
        InputError: If a MODEL setting is invalid.
        WeightsError: If the weights or a frozen model cannot be loaded.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.device = resolve_training_device(cfg.MODEL.DEVICE)
        cfg.MODEL["DEVICE"] = str(self.device)  # `build_model` reads it next, and rejects "auto"
        self.cfg = cfg.clone()
        self.precision = resolve_precision_name(cfg.MODEL.PRECISION, self.device)
        self.size: int | None = cfg.INPUT.MAX_SIZE_TEST or None
        self.classes: Classes | ConceptBank | None = None
        self.is_resumed = False
        self._predictor: Predictor | None = None
        self._vocabularies: dict[str, Vocabulary] = {}
        self._stored_model: StoredModel | None = None

        weights, frozen_sources = cfg.MODEL.WEIGHTS, get_frozen_sources(cfg)
        vanilla_source = get_vanilla_sam3_source(weights, frozen_sources)
        with run_main_process_first():
            if vanilla_source:
                self._predictor = load_predictor(
                    weights, frozen=frozen_sources, **self._get_predictor_options()
                )
            else:
                self._build_network(cfg)
        if weights and not os.path.isfile(weights):  # noqa: PTH113 (as detectron2's checkpointer)
            weights_path = (
                resolve_source(vanilla_source) if vanilla_source else find_weights(weights)
            )
            handler = _WeightsPathHandler(weights, weights_path)
            PathManager.register_handler(handler, allow_override=True)

    def _build_network(self, cfg: CfgNode) -> None:
        self._stored_model = build_stored_model(cfg)
        self._stored_model.prepare_backbone(self.device, self.precision)
        self.model = self._stored_model.model.to(self.device)
        self.model.postprocessing = parse_postprocessing(cfg)
        if isinstance(self.model.sam_classifier, SamClassifier) and cfg.MODEL.PROTOCOL == "release":
            self.model.sam_classifier.void_embedding.requires_grad_(False)

    def _get_predictor_options(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "precision": self.precision,
            "protocol": self.cfg.MODEL.PROTOCOL,
            "compile": self.cfg.MODEL.COMPILE,
        }

    @property
    def stored_model(self) -> StoredModel:
        """The network with its metadata. Raises `WeightsError` for vanilla SAM 3."""
        if self._stored_model is None:
            raise WeightsError(
                f"MODEL.WEIGHTS={self.cfg.MODEL.WEIGHTS!r} is vanilla SAM 3, which cannot be "
                "trained. Leave MODEL.WEIGHTS empty to initialize a new model from SAM 3."
            )
        return self._stored_model

    @cached_property
    def training_module(self) -> TrainingModule:
        """The module that computes losses. Built lazily, as inference needs no training files."""
        module = build_training_module(self.cfg, self.stored_model, self.device, self.is_resumed)
        self._build_predictor()  # validates the inference settings
        if self.cfg.MODEL.COMPILE and self.device.type == "cuda":
            compile_layers(self.model)
        return module

    def _build_predictor(self) -> Predictor:
        if not self.stored_model.training_classes:
            raise WeightsError("The model is untrained. Set MODEL.WEIGHTS, or train it first.")
        return OnePassPredictor(self.stored_model, size=self.size, **self._get_predictor_options())

    @property
    def predictor(self) -> Predictor:
        """The predictor of the weights as of the last `train()`, `eval()`, step or load."""
        self._predictor = self._predictor or self._build_predictor()
        if self.size and self.size != self._predictor.size:
            self._predictor.size = self.size
        if isinstance(self.classes, ConceptBank):
            decoder = self._predictor.prepare(self.classes, exhaustive=True)
            return decoder.bank_predictor or self._predictor
        return self._predictor

    def _invalidate_predictor(self) -> None:
        if self._stored_model:
            self._predictor = None

    def train(self, mode: bool = True) -> Self:
        self._invalidate_predictor()
        return super().train(mode)

    def forward(self, batched_inputs: Sequence[ModelInput]) -> Any:
        """Compute the losses in training mode, and predictions otherwise.

        Args:
            batched_inputs: One dict for each image, with "image": [3, H, W] from 0 to 255, in
                INPUT.FORMAT. Training also needs "targets", or detectron2's "instances".

        Returns:
            The result of `compute_losses`, or a list with the result of `inference` per image.
        """
        if self.training:
            return self.compute_losses(batched_inputs)
        return [self.inference(model_input) for model_input in batched_inputs]

    def get_rgb_image(self, model_input: ModelInput) -> Tensor:
        """Return an input's "image", which is in INPUT.FORMAT, as [3, H, W] RGB uint8."""
        image = model_input["image"].to(torch.uint8)
        return image.flip(0) if self.cfg.INPUT.FORMAT == "BGR" else image

    def compute_losses(self, batched_inputs: Sequence[ModelInput]) -> dict[str, Tensor]:
        """Pad a batch to one shape, and compute its losses.

        Args:
            batched_inputs: Training inputs, as for `forward`.

        Returns:
            The weighted scalar losses by name.

        Raises:
            InputError: If an input has neither "targets" nor "instances" with masks.
        """
        self._invalidate_predictor()
        shape = [max(item["image"].shape[axis] for item in batched_inputs) for axis in (1, 2)]
        examples = [
            to_training_example(item | {"image": self.get_rgb_image(item)}, shape)
            for item in batched_inputs
        ]
        # `TrainStep` sets "batch_size". detectron2's trainers pass a rank's entire shard instead.
        if "batch_size" not in examples[0]:
            query_count = self.model.arch.queries
            examples[0]["batch_size"] = compute_global_batch_size(
                examples, query_count, self.device
            )
        return self.training_module(examples)

    def _get_classes(self, model_input: ModelInput) -> Classes | ConceptBank:
        """Return `self.classes`, else the input's classes, else those of its dataset."""
        if classes := self.classes or model_input.get("classes"):
            return classes
        dataset_name = model_input.get("dataset_name") or next(
            iter(get_dataset_names(self.cfg, "TEST")), None
        )
        if dataset_name is None:
            raise InputError(
                "No classes to predict: DATASETS.TEST is empty, and the model's `classes` is "
                "unset. Set one of them."
            )
        if dataset_name not in self._vocabularies:
            self._vocabularies[dataset_name] = get_vocabulary(dataset_name)
        return self._vocabularies[dataset_name]

    def preprocess_input(self, model_input: ModelInput) -> ModelInput:
        """Resize an image for inference. A loader thread may call this ahead of `inference`.

        Args:
            model_input: A dict with "image" and, optionally, the output "height" and "width".

        Returns:
            The dict with "loaded_image" added, unless it already has that key.
        """
        if "loaded_image" in model_input:
            return model_input
        pixels = self.get_rgb_image(model_input).permute(1, 2, 0).cpu().numpy()
        image = self.predictor.load_image(pixels)
        width, height = image.original.size
        output_size = model_input.get("width", width), model_input.get("height", height)
        if output_size != (width, height):  # a mapper has resized the image
            image = replace(image, original=image.original.resize(output_size))
        return model_input | {"loaded_image": image}

    def _build_pipeline(self, model_input: ModelInput, tasks: Sequence[str]) -> Pipeline:
        """Build the pipeline of one input. The predictor caches the prepared classes."""
        classes = self._get_classes(model_input)
        return Pipeline(self.predictor, classes, exhaustive=True, tasks=tasks)

    def predict_results(
        self,
        model_input: ModelInput,
        tasks: Sequence[str],
        weight_sweep: Sequence[EnsembleWeightPair | None] = (None,),
    ) -> list[Result]:
        """Run the network once on an image, and decode its output with several ensemble weights.

        Args:
            model_input: An input, as for `forward`.
            tasks: The tasks to decode: "semantic", "panoptic" or "instance".
            weight_sweep: The (seen, unseen) ensemble weights. None selects the model's.

        Returns:
            One result for each item of `weight_sweep`, in which every pixel has a class.

        Raises:
            InputError: If no classes are set, or the model does not support a task.
        """
        pipeline = self._build_pipeline(model_input, tasks)
        prediction = pipeline.predict(self.preprocess_input(model_input)["loaded_image"])
        return [pipeline.decode(prediction, weights) for weights in weight_sweep]

    def inference(self, model_input: ModelInput) -> dict[str, Any]:
        """Predict detectron2's standard outputs for one image.

        Args:
            model_input: An input, as for `forward`.

        Returns:
            "sem_seg", "panoptic_seg" and, except for vanilla SAM 3, "instances", at the input's
            "height" and "width".

        Raises:
            InputError: If no classes are set.
        """
        # "sem_seg" holds class scores, so the label map is not decoded.
        tasks = [task for task in self.predictor.tasks if task != "semantic"]
        pipeline = self._build_pipeline(model_input, tasks)
        prediction = pipeline.predict(self.preprocess_input(model_input)["loaded_image"])
        return convert_result_to_outputs(
            pipeline.decode(prediction), prediction.compute_class_scores()
        )

    def _get_extra_tensors(self) -> StateDict:
        """Return the state of the modules that a subclass adds."""
        state = nn.Module.state_dict(self)
        return {key: tensor for key, tensor in state.items() if not key.startswith("model.")}

    def load_extra_weights(self) -> None:
        """Load MODEL.WEIGHTS into a subclass's modules, which do not exist yet in `__init__`.

        Raises:
            WeightsError: If the stored tensors do not match those modules.
        """
        if self._stored_model:
            self._load_extra_tensors(self._stored_model.extra, self.cfg.MODEL.WEIGHTS)

    def _load_extra_tensors(self, tensors: StateDict, source_name: str) -> None:
        """Load a subclass's modules. Empty `tensors`, as lite has, leave them as initialized."""
        expected_shapes = {key: tensor.shape for key, tensor in self._get_extra_tensors().items()}
        if tensors and expected_shapes:
            check_shapes(tensors, expected_shapes, source_name)
            nn.Module.load_state_dict(self, tensors, strict=False)

    def to_checkpoint(self) -> Checkpoint:
        """Collect the trained weights, including those of a subclass's modules.

        Returns:
            A checkpoint without optimizer or trainer state.
        """
        return replace(self.stored_model.to_checkpoint(), extra=self._get_extra_tensors())

    def get_stored_parameter_names(self) -> dict[Tensor, str]:
        """Map each parameter to the name under which its optimizer state is stored.

        Returns:
            Names relative to `model`, or with the prefix "extra." for a subclass's parameters.
        """
        return {
            parameter: name.removeprefix("model.") if name.startswith("model.") else f"extra.{name}"
            for name, parameter in self.named_parameters()
        }

    def state_dict(self, *, destination: Any = None, prefix: str = "", **_: Any) -> Any:
        """Return the trained tensors and the model spec, so that `Segmenter` can load a .pth file.

        Args:
            destination: The dict to update, or None for a new one.
            prefix: The text to prepend to every key.
            **_: Other options of `nn.Module.state_dict`, which are ignored.

        Returns:
            The state, without the frozen models. It is empty for vanilla SAM 3.
        """
        destination = {} if destination is None else destination
        state = convert_checkpoint_to_state_dict(self.to_checkpoint()) if self._stored_model else {}
        destination.update({prefix + key: tensor for key, tensor in state.items()})
        return destination

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        """Load weights strictly, although detectron2's checkpointer passes `strict=False`.

        Args:
            state_dict: The result of `state_dict()`, or the official checkpoint's tensors.

        Returns:
            An object with empty `missing_keys` and `unexpected_keys`.

        Raises:
            WeightsError: If the tensors do not match the model.
        """
        tensors, source_name = dict(state_dict), "The checkpoint"
        if self._stored_model is None:
            checkpoint_fingerprint = compute_fingerprint(select_sam3_image(tensors))
            if not self.predictor.get_fingerprint().endswith(checkpoint_fingerprint):
                raise WeightsError(
                    "The checkpoint differs from the SAM 3 weights of "
                    f"MODEL.WEIGHTS={self.cfg.MODEL.WEIGHTS!r}."
                )
        else:
            self._stored_model.load_trained_state(
                select_trained_tensors(tensors, source_name), source_name
            )
            self._load_extra_tensors(select_by_prefix(tensors, "extra."), source_name)
            if checkpoint := convert_state_dict_to_checkpoint(tensors, Path(source_name)):
                self._stored_model.training_classes = checkpoint.spec.training_classes
            self._invalidate_predictor()
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])


# Configs say `META_ARCHITECTURE: EOVSAM`, and `register` would use the class's name as the key.
META_ARCH_REGISTRY._do_register("EOVSAM", EOVSAMMetaArch)
