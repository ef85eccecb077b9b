"""The trainer and meta-architecture for DENSE_TRAINING, which trains one module."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from eovsam.data.dataset import Dataset
from eovsam.data.io.images import read_image
from eovsam.engine.config import select_option
from eovsam.engine.config_checks import check_training_settings
from eovsam.engine.dense_datasets import load_mixture, map_dense_example, parse_mixture
from eovsam.engine.launch import run_main_process_first
from eovsam.engine.loader import TrainLoader, build_record_loader
from eovsam.engine.mapper import ModelInput
from eovsam.engine.meta_arch import EOVSAMMetaArch
from eovsam.engine.output_directory import find_run_checkpoint
from eovsam.engine.trainer import EOVSAMTrainer
from eovsam.engine.training_setup import build_feature_cache
from eovsam.errors import InputError
from eovsam.inference.resizing import resize_image
from eovsam.modeling.optimization import freeze_module
from eovsam.text.class_tables import ClassTableBuilder
from eovsam.text.encoder import TextEncoder
from eovsam.text.lexicon import list_nouns
from eovsam.training.dense_head.contexts import ContextEncoder
from eovsam.training.dense_head.frozen_features import FeatureLoader
from eovsam.training.dense_head.module import DenseTrainingModule
from eovsam.training.dense_head.names import list_auxiliary_names
from eovsam.training.dense_head.patch_query_module import PatchQueryTrainingModule

MEAN_EMBEDDING_IMAGE_COUNT = 200


class DenseMetaArch(EOVSAMMetaArch):
    """A meta-architecture in which only one of `DENSE_MODULE_NAMES` is trainable.

    Args:
        cfg: The config.
        reinitialize: Whether to discard the module's trained layers, if MODEL.WEIGHTS has any.

    Raises:
        InputError: If MODEL.WEIGHTS is empty.
    """

    def __init__(self, cfg: CfgNode, reinitialize: bool) -> None:
        if not cfg.MODEL.WEIGHTS:
            raise InputError(
                "DENSE_TRAINING.DATASETS requires trained queries, but MODEL.WEIGHTS is empty."
            )
        super().__init__(cfg)
        check_training_settings(cfg, self.model.arch)
        self._prepare_module(reinitialize)
        self.model.requires_grad_(False)
        self.model.get_submodule(cfg.DENSE_TRAINING.MODULE).requires_grad_(True)
        if self.size:  # so that the saved model runs at the size it was trained at
            self.model.arch = self.model.arch.model_copy(update={"size": self.size})

    def _prepare_module(self, reinitialize: bool) -> None:
        """Add the trained module to the model if it is missing, or if `reinitialize` is set."""
        raise NotImplementedError

    def compute_losses(self, batched_inputs: Sequence[ModelInput]) -> dict[str, Tensor]:
        """Compute the trained module's losses.

        Args:
            batched_inputs: Results of `map_dense_example`, with padded targets.

        Returns:
            The weighted scalar losses by name.
        """
        self._invalidate_predictor()
        return self.training_module(batched_inputs)


class PatchQueryMetaArch(DenseMetaArch):
    """Trains the patch queries. It removes the dense head, which was trained on other proposals."""

    def _prepare_module(self, reinitialize: bool) -> None:
        if self.model.patch_queries is None or reinitialize:
            self.model.add_patch_queries()
        self.model.dense_head = None
        self.model.arch = self.model.arch.model_copy(update={"dense_head": False})

    @cached_property
    def training_module(self) -> Any:
        """The `PatchQueryTrainingModule`."""
        teacher = None
        if any(entry.teacher for entry in parse_mixture(self.cfg)):
            if (decoder := self.stored_model.frozen.load_sam2_decoder()) is None:
                raise InputError(
                    "TEACHER in DENSE_TRAINING.DATASETS requires a backbone with SAM 2.1, got "
                    f"{self.model.arch.backbone!r}."
                )
            teacher = freeze_module(decoder, self.device, torch.float32)
        cache = build_feature_cache(self.cfg, self.stored_model)
        return PatchQueryTrainingModule(FeatureLoader(self.model, cache), teacher)


class DenseHeadMetaArch(DenseMetaArch):
    """Trains the dense head."""

    def _prepare_module(self, reinitialize: bool) -> None:
        self._is_new_head = self.model.dense_head is None or reinitialize
        if self._is_new_head:
            self.model.add_dense_head()

    @cached_property
    def training_module(self) -> Any:
        """The `DenseTrainingModule`. Every rank must access it."""
        stored_model, classes = self.stored_model, self.stored_model.training_classes
        datasets = [dataset for _, dataset in load_mixture(self.cfg)]
        names = [name for dataset in datasets for name in dataset.vocabulary.names]
        names += [noun.names[0] for noun in list_nouns()] + list_auxiliary_names()
        with run_main_process_first():
            text_encoder = TextEncoder(stored_model, self.device, self.model.backbone_dtype)
            embeddings = dict(zip(names, text_encoder.encode_siglip(names), strict=True))
            vocabulary = text_encoder([x.names for x in classes], [x.is_thing for x in classes])
            encoder = ContextEncoder(
                self.model, vocabulary, build_feature_cache(self.cfg, stored_model)
            )
            if self._is_new_head:
                records = [record for dataset in datasets for record in dataset.records]
                step = max(len(records) // MEAN_EMBEDDING_IMAGE_COUNT, 1)
                encoder.fit_mean_object_embedding(
                    resize_image(read_image(record.image_path), self.model.arch.size)
                    for record in records[::step]
                )
        table_builder = ClassTableBuilder(
            lambda names: torch.stack([embeddings[name] for name in names]), classes
        )
        return DenseTrainingModule(encoder, table_builder)


META_ARCHITECTURES = {"dense_head": DenseHeadMetaArch, "patch_queries": PatchQueryMetaArch}


class DenseHeadTrainer(EOVSAMTrainer):
    """Trains DENSE_TRAINING.MODULE of MODEL.WEIGHTS on DENSE_TRAINING.DATASETS."""

    @classmethod
    def load_training_sets(cls, cfg: CfgNode) -> dict[str, Dataset]:
        """Return the selected images of each entry of DENSE_TRAINING.DATASETS."""
        return {entry.name or entry.directory: dataset for entry, dataset in load_mixture(cfg)}

    @classmethod
    def build_model(cls, cfg: CfgNode) -> EOVSAMMetaArch:
        """Return the model of MODEL.WEIGHTS, in which only DENSE_TRAINING.MODULE is trainable."""
        settings = cfg.DENSE_TRAINING
        meta_arch = select_option(META_ARCHITECTURES, "DENSE_TRAINING.MODULE", settings.MODULE)
        is_resumed = find_run_checkpoint(cfg) is not None
        return meta_arch(cfg, settings.REINITIALIZE and not is_resumed)

    def build_train_loader(self, cfg: CfgNode) -> TrainLoader:  # type: ignore[override]
        """Return a loader of whole images at the model's inference size."""
        records = [
            record
            for entry, dataset in load_mixture(cfg)
            for record in list(dataset.records) * entry.repeat
        ]
        size = self.model.stored_model.architecture.size
        return build_record_loader(cfg, records, partial(map_dense_example, size=size))
