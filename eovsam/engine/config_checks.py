"""Checks of a config that need no dataset and no weights, and therefore run first."""

from typing import get_args

from detectron2.config import CfgNode

from eovsam.engine.config import (
    flatten_config,
    parse_architecture,
    parse_postprocessing,
    select_option,
)
from eovsam.errors import InputError
from eovsam.inference.predictors.base import MAX_INPUT_SIZE, MIN_INPUT_SIZE
from eovsam.modeling.backbones import find_backbone
from eovsam.modeling.spec import Architecture, Protocol
from eovsam.runtime.precision import PRECISION_DTYPES

MINIMUM_TRAINING_VALUES = {
    "DATALOADER.NUM_WORKERS": 0,
    "INPUT.VIEWS_PER_IMAGE": 0,
    "LOSS.POINTS": 0,
    "SOLVER.BASE_LR": 0,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.IMS_PER_PASS": 1,
    "SOLVER.MAX_ITER": 0,
    "SOLVER.REFERENCE_WORLD_SIZE": 0,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.WEIGHT_DECAY": 0,
}


def check_inference_settings(cfg: CfgNode) -> None:
    """Check the settings of the model and of its evaluation.

    Args:
        cfg: The config.

    Raises:
        InputError: If the network, the protocol, the precision or a test size is invalid.
    """
    parse_architecture(cfg)
    parse_postprocessing(cfg)
    select_option(dict.fromkeys(get_args(Protocol)), "MODEL.PROTOCOL", cfg.MODEL.PROTOCOL)
    precisions = dict.fromkeys(("auto", *PRECISION_DTYPES, "int8"))
    select_option(precisions, "MODEL.PRECISION", cfg.MODEL.PRECISION)
    sizes = [("TEST.SIZES", size) for size in cfg.TEST.SIZES]
    if cfg.INPUT.MAX_SIZE_TEST:
        sizes.append(("INPUT.MAX_SIZE_TEST", cfg.INPUT.MAX_SIZE_TEST))
    for key, size in sizes:
        if not MIN_INPUT_SIZE <= size <= MAX_INPUT_SIZE:
            raise InputError(f"{key} must be in [{MIN_INPUT_SIZE}, {MAX_INPUT_SIZE}], got {size}.")


def check_training_settings(cfg: CfgNode, architecture: Architecture | None) -> None:
    """Check the ranges of the training settings, and their consistency with the network.

    Args:
        cfg: The config.
        architecture: The network's hyperparameters, or None until MODEL.WEIGHTS is loaded.

    Raises:
        InputError: If a value is out of range, or two settings conflict.
    """
    values = dict(flatten_config(cfg))
    for key, minimum in MINIMUM_TRAINING_VALUES.items():
        if not values[key] >= minimum:  # also rejects NaN
            raise InputError(f"{key} must be at least {minimum}, got {values[key]}.")
    if not 0 <= cfg.MODEL.DROPOUT < 1:
        raise InputError(f"MODEL.DROPOUT must be in [0, 1), got {cfg.MODEL.DROPOUT}.")
    if not 0 < cfg.INPUT.MIN_SCALE <= cfg.INPUT.MAX_SCALE:
        raise InputError(
            f"INPUT.MIN_SCALE must be in (0, INPUT.MAX_SCALE={cfg.INPUT.MAX_SCALE}], "
            f"got {cfg.INPUT.MIN_SCALE}."
        )
    if cfg.FEATURE_CACHE.ENABLED and (cfg.MODEL.POSITION_JITTER or cfg.INPUT.VIEWS_PER_IMAGE < 1):
        raise InputError(
            "FEATURE_CACHE.ENABLED requires repeatable views: INPUT.VIEWS_PER_IMAGE must be at "
            "least 1 and MODEL.POSITION_JITTER must be False, "
            f"got {cfg.INPUT.VIEWS_PER_IMAGE} and {cfg.MODEL.POSITION_JITTER}."
        )
    if architecture is None:
        return
    if not 0 <= cfg.LOSS.RUNNERS_UP < architecture.queries:
        raise InputError(
            f"LOSS.RUNNERS_UP must be in [0, {architecture.queries - 1}] "
            f"(MODEL.NETWORK.QUERIES={architecture.queries}), got {cfg.LOSS.RUNNERS_UP}."
        )
    backbone_class = find_backbone(architecture.backbone)
    if cfg.MODEL.POSITION_JITTER and not backbone_class.can_jitter_positions:
        raise InputError(
            "MODEL.POSITION_JITTER requires a C-RADIO backbone, "
            f"got {architecture.backbone!r}. Set it to False."
        )


def check_batch_size(cfg: CfgNode, world_size: int) -> None:
    """Check that every process gets at least one image of each batch.

    Args:
        cfg: The config, after any scaling by SOLVER.REFERENCE_WORLD_SIZE.
        world_size: The number of processes.

    Raises:
        InputError: If SOLVER.IMS_PER_BATCH is less than `world_size`.
    """
    if (batch_size := cfg.SOLVER.IMS_PER_BATCH) < world_size:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH must be at least the number of processes ({world_size}), got "
            f"{batch_size}. Use fewer processes, or start a run with SOLVER.REFERENCE_WORLD_SIZE "
            f"{batch_size}, which scales the batch size, the learning rate and the schedule."
        )
