"""Config keys and their defaults, and the loading of config files and command-line overrides."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from pydantic import BaseModel, ValidationError

from eovsam.calibration.settings import CalibrationSettings
from eovsam.checkpoint.frozen import list_frozen_model_names
from eovsam.engine.config_coercion import coerce_value
from eovsam.errors import InputError
from eovsam.modeling.losses.criterion import LOSS_WEIGHTS
from eovsam.modeling.spec import Architecture, PostprocessingSettings
from eovsam.utils.validation import format_validation_error

# A symbolic link to the repository's configs/, so that wheels include the files.
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
# The fields of `Architecture` that also apply to loaded weights. None keeps the model's value.
ENSEMBLE_FIELDS = ("seen_weight", "unseen_weight")


def _uppercase_keys(settings: dict[str, Any]) -> dict[str, Any]:
    return {key.upper(): value for key, value in settings.items()}


def to_lowercase_dict(node: CfgNode) -> dict[str, Any]:
    """Convert a config node to keyword arguments.

    Args:
        node: The node. Nested nodes are not converted.

    Returns:
        Its items, with lowercase keys.
    """
    return {key.lower(): value for key, value in node.items()}


# Every key that eovsam reads, including the detectron2 keys that keep their meaning.
DEFAULTS: dict[str, Any] = {
    "OUTPUT_DIR": "output",
    "SEED": -1,
    "VIS_PERIOD": 0,
    "WANDB": {"PROJECT": ""},
    "MODEL": {
        "META_ARCHITECTURE": "EOVSAM",
        "WEIGHTS": "",
        "DEVICE": "auto",
        "PROTOCOL": "default",
        "PRECISION": "auto",
        "COMPILE": False,
        "NETWORK": _uppercase_keys(Architecture().model_dump() | dict.fromkeys(ENSEMBLE_FIELDS)),
        "POSTPROCESSING": _uppercase_keys(PostprocessingSettings().model_dump()),
        "FROZEN": {},  # a key for each frozen model of each registered backbone
        "START_FROM_SAM3": True,
        "DROPOUT": 0.1,
        "POSITION_JITTER": False,
    },
    "LOSS": {
        "WEIGHTS": _uppercase_keys(LOSS_WEIGHTS),
        "POINTS": 12544,
        "RUNNERS_UP": 0,
        "POOR_MASK_VOID": 0.0,
    },
    "DATASETS": {
        "TRAIN": (),
        "TEST": (),
        "TRAIN_SYNONYMS": False,
        "ALWAYS_NAMED": (),
        "VOID_OBJECTS": (),
        "LEAVE_OUT": "",
        "SKIP_MISSING": False,
        "CHECK": True,
        "OWN": {
            "TRAIN_IMAGES": "",
            "TRAIN_LABELS": "",
            "TEST_IMAGES": "",
            "TEST_LABELS": "",
            "CLASSES": "",
            "IGNORE": (),
        },
    },
    "INPUT": {
        "AUGMENTATION": "large_scale_jitter",
        "IMAGE_SIZE": 1152,
        "MIN_SCALE": 0.5,
        "MAX_SCALE": 2.0,
        "COLOR_AUG_SSD": True,
        "VIEWS_PER_IMAGE": 0,
        "MAX_SIZE_TEST": 0,
    },
    "DENSE_TRAINING": {"MODULE": "dense_head", "DATASETS": (), "REINITIALIZE": False},
    "FEATURE_CACHE": {"ENABLED": False, "DIR": "", "MAX_GB": 10.0},
    "DATALOADER": {"NUM_WORKERS": 4},
    "SOLVER": {
        "IMS_PER_BATCH": 8,
        "IMS_PER_PASS": 4,
        "REFERENCE_WORLD_SIZE": 0,
        "MAX_ITER": 20000,
        "OPTIMIZER": "ADAMW",
        "BASE_LR": 1e-4,
        "WEIGHT_DECAY": 1e-4,
        "LR_SCHEDULER_NAME": "WarmupMultiStepLR",
        "STEPS": (),
        "GAMMA": 0.1,
        "POLY_LR_POWER": 0.9,
        "WARMUP_FACTOR": 0.001,
        "WARMUP_ITERS": 2500,
        "CLIP_GRADIENTS": {"ENABLED": True, "CLIP_VALUE": 0.1},
        "AMP": {"ENABLED": True},
        "CHECKPOINT_PERIOD": 5000,
        "MAX_SKIPPED_STEPS": 20,
    },
    "CALIBRATION": _uppercase_keys(CalibrationSettings().model_dump())
    | {"PHRASES": "", "LLM": {"URL": "", "MODEL": "", "CONTEXT": "", "COUNT": 8}},
    "TEST": {
        "EVAL_PERIOD": 0,
        "SIZES": (),
        "ENSEMBLE_WEIGHTS": (),
        "COMPARE_WITH_PAPER": False,
        "SAVE_PREDICTIONS": False,
    },
}
# The values with which detectron2's predictor and mappers supply full-size RGB images, and masks.
STOCK_LOADER_DEFAULTS = {
    "MODEL": {"MASK_ON": True},
    "INPUT": {"FORMAT": "RGB", "MIN_SIZE_TEST": 0, "MASK_FORMAT": "bitmask"},
}


def _set_defaults(node: CfgNode, defaults: Mapping[str, Any]) -> None:
    for key, value in defaults.items():
        if isinstance(value, dict):
            _set_defaults(node.setdefault(key, CfgNode()), value)
        else:
            node[key] = value


def add_eovsam_config(cfg: CfgNode) -> None:
    """Add eovsam's keys to a config, and set detectron2's keys to eovsam's defaults.

    Args:
        cfg: The result of detectron2's `get_cfg()`. It is modified in place.
    """
    _set_defaults(cfg, DEFAULTS)
    _set_defaults(cfg, STOCK_LOADER_DEFAULTS)
    _set_defaults(cfg.MODEL.FROZEN, _uppercase_keys(dict.fromkeys(list_frozen_model_names(), "")))


def find_config(name: str | Path) -> Path:
    """Find a config file.

    Args:
        name: A path, or a name under configs/ with or without ".yaml".

    Returns:
        The path of an existing file.

    Raises:
        InputError: If there is no such file.
    """
    for path in (Path(name), CONFIG_DIRECTORY / name, CONFIG_DIRECTORY / f"{name}.yaml"):
        if path.is_file():
            return path
    builtin_names = sorted(
        str(path.relative_to(CONFIG_DIRECTORY)) for path in CONFIG_DIRECTORY.rglob("*.yaml")
    )
    raise InputError(
        f"Config file {str(name)!r} not found. Pass a path, or one of {', '.join(builtin_names)}."
    )


class _ConfigFileReader(CfgNode):
    """Extends fvcore's reader of `_BASE_` chains, so that a base may be a name under configs/."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        settings = yaml.safe_load(Path(filename).read_bytes()) or {}
        if not isinstance(settings, dict):
            raise InputError(f"expected a YAML mapping such as `SEED: 1`, got {settings!r}.")
        base = settings.get("_BASE_")
        if isinstance(base, str) and not (Path(filename).parent / base).expanduser().is_file():
            settings["_BASE_"] = str(find_config(base).resolve())
        return io.StringIO(yaml.safe_dump(settings))


def flatten_config(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Iterate over the leaves of a nested config.

    Args:
        settings: A config node, or nested dicts.
        prefix: The text to prepend to every key.

    Yields:
        (dotted key, value), such as ("SOLVER.MAX_ITER", 100).
    """
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _merge_settings(cfg: CfgNode, settings: Iterable[tuple[str, Any]]) -> None:
    defaults = dict(flatten_config(cfg))
    for key, value in settings:
        if key not in defaults:
            raise InputError(f"Unknown config key {key}. docs/configuration.md lists the keys.")
        try:
            coerced = coerce_value(key.rpartition(".")[2], value, defaults[key])
        except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
            raise InputError(
                f"{key} must be a value like {defaults[key]!r}, got {value!r}."
            ) from error
        # yacs parses every string as a Python literal.
        cfg.merge_from_list([key, repr(coerced) if isinstance(coerced, str) else coerced])


def merge_config(cfg: CfgNode, name: str | Path, opts: Sequence[str] = ()) -> None:
    """Merge a config file, and then command-line overrides, into a config.

    Unlike `merge_from_file` and `merge_from_list`, this looks names up under configs/, and coerces
    each value to its key's type: `1` for a float, `true` for a bool, `a,b` for a list.

    Args:
        cfg: A config that `add_eovsam_config` has extended. It is modified in place.
        name: A path, or a name under configs/.
        opts: Alternating keys and values, such as ["SOLVER.MAX_ITER", "100"].

    Raises:
        InputError: If the file is missing or malformed, a key is unknown, or a value is invalid.
    """
    if len(opts) % 2:
        raise InputError(f"Config overrides must be KEY VALUE pairs, got: {' '.join(opts)}")
    path = find_config(name)
    try:
        _merge_settings(cfg, flatten_config(_ConfigFileReader.load_yaml_with_base(str(path))))
    except RecursionError as error:
        raise InputError(f"{path} has a circular _BASE_ chain.") from error
    except (InputError, AssertionError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from error
    _merge_settings(cfg, zip(opts[::2], opts[1::2], strict=True))


def load_config(name: str | Path, opts: Sequence[str] = ()) -> CfgNode:
    """Build a config from the defaults, a file and overrides.

    Args:
        name: A path, or a name under configs/.
        opts: Alternating keys and values.

    Returns:
        The frozen config.

    Raises:
        InputError: As `merge_config`.
    """
    cfg = get_cfg()
    add_eovsam_config(cfg)
    merge_config(cfg, name, opts)
    cfg.freeze()
    return cfg


def find_unused_keys(cfg: CfgNode) -> list[str]:
    """Find the modified keys that only detectron2's models and loaders read.

    Args:
        cfg: The config.

    Returns:
        The dotted detectron2 keys that differ from their defaults, and that eovsam ignores.
    """
    stock_cfg = get_cfg()
    _set_defaults(stock_cfg, STOCK_LOADER_DEFAULTS)
    used_keys, values = dict(flatten_config(DEFAULTS)), dict(flatten_config(cfg))
    return [
        key
        for key, default in flatten_config(stock_cfg)
        if key not in used_keys and values[key] != default
    ]


def _parse_model_section[SettingsT: BaseModel](
    cfg: CfgNode, section: str, settings_class: type[SettingsT]
) -> SettingsT:
    fields = to_lowercase_dict(cfg.MODEL[section])
    try:
        return settings_class(
            **{name: value for name, value in fields.items() if value is not None}
        )
    except ValidationError as error:
        message = format_validation_error(error, f"MODEL.{section}", uppercase=True)
        raise InputError(message) from error


def parse_ensemble_weights(cfg: CfgNode) -> dict[str, float]:
    """Validate MODEL.NETWORK.SEEN_WEIGHT and UNSEEN_WEIGHT.

    Args:
        cfg: The config.

    Returns:
        The weights that are set, by their field name in `Architecture`.

    Raises:
        InputError: If a weight is not a number in [0, 1].
    """
    weights = {}
    for name in ENSEMBLE_FIELDS:
        if (value := cfg.MODEL.NETWORK[name.upper()]) is None:
            continue
        if not (isinstance(value, int | float) and 0 <= value <= 1):
            raise InputError(f"MODEL.NETWORK.{name.upper()} must be in [0, 1], got {value!r}.")
        weights[name] = float(value)
    return weights


def parse_architecture(cfg: CfgNode) -> Architecture:
    """Validate MODEL.NETWORK.

    Args:
        cfg: The config.

    Returns:
        The architecture that MODEL.NETWORK defines.

    Raises:
        InputError: If a value, or a combination of values, is invalid.
    """
    parse_ensemble_weights(cfg)
    return _parse_model_section(cfg, "NETWORK", Architecture)


def parse_postprocessing(cfg: CfgNode) -> PostprocessingSettings:
    """Validate MODEL.POSTPROCESSING.

    Args:
        cfg: The config.

    Returns:
        The dense head's inference constants.

    Raises:
        InputError: If a value is out of range.
    """
    return _parse_model_section(cfg, "POSTPROCESSING", PostprocessingSettings)


def get_frozen_sources(cfg: CfgNode) -> dict[str, str]:
    """Return the entries of MODEL.FROZEN that are set.

    Args:
        cfg: The config.

    Returns:
        The path or hub address of each frozen model, by lowercase name.
    """
    return {name: source for name, source in to_lowercase_dict(cfg.MODEL.FROZEN).items() if source}


def select_option(options: dict[str, Any], key: str, value: str) -> Any:
    """Look up the option that a config value names.

    Args:
        options: The options by name.
        key: The dotted config key, for the error message.
        value: The value of that key.

    Returns:
        `options[value]`.

    Raises:
        InputError: If `value` is not in `options`.
    """
    if value not in options:
        raise InputError(f"{key} must be one of {', '.join(options)}, got {value!r}.")
    return options[value]
