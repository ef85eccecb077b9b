"""Building the training module from a config: its classes, criterion and feature cache."""

from pathlib import Path

import torch
from detectron2.config import CfgNode

from eovsam.checkpoint.stored_model import StoredModel
from eovsam.engine.catalog import get_thing_flags, load_training_sets
from eovsam.engine.config import to_lowercase_dict
from eovsam.engine.config_checks import check_training_settings
from eovsam.engine.launch import run_main_process_first
from eovsam.errors import InputError
from eovsam.modeling.losses.criterion import Criterion
from eovsam.modeling.losses.point_sampling import DenseGridSampler, RandomPointSampler
from eovsam.structures.class_names import build_name_key
from eovsam.structures.vocabulary import Category, Vocabulary, load_builtin_vocabulary
from eovsam.text.encoder import TextEncoder
from eovsam.training.feature_cache import FeatureCache
from eovsam.training.module import TrainingModule
from eovsam.utils.atomic_files import get_cache_directory


def _build_training_classes(cfg: CfgNode, vocabulary: Vocabulary) -> tuple[Category, ...]:
    plain_names = [(label,) for label in vocabulary.labels]
    names = vocabulary.synonyms if cfg.DATASETS.TRAIN_SYNONYMS else plain_names
    return tuple(map(Category, names, get_thing_flags(vocabulary), strict=True))


def _get_primary_names(classes: tuple[Category, ...]) -> list[str]:
    return [category.names[0] for category in classes]


def parse_always_named(cfg: CfgNode, vocabulary: Vocabulary) -> list[bool]:
    """Parse DATASETS.ALWAYS_NAMED.

    COCO's names are always accepted, so that a config for COCO also works with other datasets.

    Args:
        cfg: The config.
        vocabulary: The training classes.

    Returns:
        Whether each class is listed.

    Raises:
        InputError: If a listed name is not a class.
    """
    coco_labels = load_builtin_vocabulary("coco_panoptic").labels
    valid_keys = set(map(build_name_key, vocabulary.labels + coco_labels))
    for name in cfg.DATASETS.ALWAYS_NAMED:
        if build_name_key(name) not in valid_keys:
            raise InputError(f"DATASETS.ALWAYS_NAMED has {name!r}, which is not a training class.")
    listed_keys = set(map(build_name_key, cfg.DATASETS.ALWAYS_NAMED))
    return [build_name_key(label) in listed_keys for label in vocabulary.labels]


def _build_criterion(cfg: CfgNode, is_always_named: torch.Tensor) -> Criterion:
    return Criterion(
        to_lowercase_dict(cfg.LOSS.WEIGHTS),
        RandomPointSampler(cfg.LOSS.POINTS) if cfg.LOSS.POINTS else DenseGridSampler(),
        is_always_named=is_always_named,
        auxiliary_query_count=cfg.LOSS.RUNNERS_UP,
        low_iou_void_weight=cfg.LOSS.POOR_MASK_VOID,
    )


def build_feature_cache(cfg: CfgNode, stored_model: StoredModel) -> FeatureCache | None:
    """Open the feature cache.

    Args:
        cfg: The config.
        stored_model: The model, whose backbone and precision the entries are keyed by.

    Returns:
        The cache, or None unless FEATURE_CACHE.ENABLED is set.
    """
    if not cfg.FEATURE_CACHE.ENABLED:
        return None
    is_int8 = cfg.MODEL.PRECISION == "int8"
    return FeatureCache(
        Path(cfg.FEATURE_CACHE.DIR or get_cache_directory() / "features"),
        f"{stored_model.get_backbone_id()} {stored_model.model.backbone_dtype} {is_int8}",
        int(cfg.FEATURE_CACHE.MAX_GB * 1e9),
    )


def _select_autocast_dtype(
    cfg: CfgNode, device: torch.device, backbone_dtype: torch.dtype
) -> torch.dtype:
    """Select the dtype of the trained modules: the backbone's, or fp16 on a GPU without bf16."""
    if not cfg.SOLVER.AMP.ENABLED:
        return torch.float32
    is_gpu_without_bf16 = (
        cfg.MODEL.PRECISION == "auto" and device.type == "cuda" and backbone_dtype == torch.float32
    )
    return torch.float16 if is_gpu_without_bf16 else backbone_dtype


def build_training_module(
    cfg: CfgNode, stored_model: StoredModel, device: torch.device, is_resumed: bool = False
) -> TrainingModule:
    """Set a model up for the config's training set. Every rank must call this.

    Args:
        cfg: The config.
        stored_model: The model. Its criterion, inference size and training classes are set in
            place.
        device: The device that the model is on.
        is_resumed: Whether the model is from a checkpoint of this run, and keeps its classes.

    Returns:
        The module that maps training examples to losses.

    Raises:
        InputError: If a training setting is invalid, or a resumed run's classes have changed.
    """
    model = stored_model.model
    vocabulary = next(iter(load_training_sets(cfg).values())).vocabulary
    check_training_settings(cfg, model.arch)
    model.jitter_positions = cfg.MODEL.POSITION_JITTER
    is_always_named = torch.tensor(parse_always_named(cfg, vocabulary), device=device)
    model.criterion = _build_criterion(cfg, is_always_named)
    if cfg.INPUT.MAX_SIZE_TEST:  # so that the saved model runs at the size it was evaluated at
        model.arch = model.arch.model_copy(update={"size": cfg.INPUT.MAX_SIZE_TEST})

    classes = _build_training_classes(cfg, vocabulary)
    if not is_resumed:
        stored_model.training_classes = classes
    elif _get_primary_names(classes) != _get_primary_names(stored_model.training_classes):
        raise InputError(
            f"The run in {cfg.OUTPUT_DIR} was trained on different classes than this config's "
            "training set has. Resume with its config.yaml, or pass it as MODEL.WEIGHTS with "
            "another OUTPUT_DIR."
        )
    text_dtype = torch.float32 if cfg.MODEL.PROTOCOL == "release" else model.backbone_dtype
    with run_main_process_first():
        encoded_vocabulary = TextEncoder(stored_model, device, text_dtype)(
            [category.names for category in stored_model.training_classes],
            [category.is_thing for category in stored_model.training_classes],
        )
    dtype = _select_autocast_dtype(cfg, device, model.backbone_dtype)
    return TrainingModule(model, encoded_vocabulary, dtype, build_feature_cache(cfg, stored_model))
