"""`eovsam calibrate`: building a concept bank from the training set of a config."""

import logging
from pathlib import Path
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.utils import comm

from eovsam.calibration.build import build_bank
from eovsam.calibration.candidate_phrases import add_generated_phrases, add_listed_phrases
from eovsam.calibration.settings import CalibrationSettings
from eovsam.calibration.supports import (
    Support,
    build_supports_from_dataset,
    build_supports_from_pairs,
)
from eovsam.checkpoint.concept_bank.bank import MIN_PHRASE_WEIGHT, ConceptBank
from eovsam.data.dataset import INSTANCE_TASKS
from eovsam.data.datasets.label_maps import remove_ignored_classes
from eovsam.data.io.image_discovery import find_image_files
from eovsam.engine.catalog import load_merged_training_set, load_test_sets
from eovsam.engine.config import to_lowercase_dict
from eovsam.errors import InputError
from eovsam.evaluation.tables import format_table
from eovsam.inference.predictors.base import Predictor
from eovsam.structures.vocabulary import Vocabulary
from eovsam.text.class_list_file import read_class_file

logger = logging.getLogger(__name__)


class _SupportSet(NamedTuple):
    """The data that a bank is calibrated on.

    Attributes:
        vocabulary: The classes.
        image_paths: The path of each support image.
        supports: The support images with their labels.
        is_instance_dataset: Whether only instances are annotated, in which case unlabeled pixels
            belong to none of the classes.
    """

    vocabulary: Vocabulary
    image_paths: list[Path]
    supports: list[Support]
    is_instance_dataset: bool = False


def _load_support_set(cfg: CfgNode) -> _SupportSet:
    """Load the training set. With CALIBRATION.PSEUDO_LABELS, it needs no label files."""
    custom = cfg.DATASETS.OWN
    is_unlabeled = custom.TRAIN_IMAGES and custom.CLASSES and not custom.TRAIN_LABELS
    if cfg.CALIBRATION.PSEUDO_LABELS and is_unlabeled:
        image_directory = Path(custom.TRAIN_IMAGES)
        vocabulary = remove_ignored_classes(read_class_file(Path(custom.CLASSES)), custom.IGNORE)
        image_paths = [image_directory / path for path in find_image_files(image_directory)]
        supports = build_supports_from_pairs(
            [(path, None) for path in image_paths], len(vocabulary)
        )
        return _SupportSet(vocabulary, image_paths, supports)
    dataset = load_merged_training_set(cfg)
    image_paths = [record.image_path for record in dataset.records]
    supports = build_supports_from_dataset(dataset)
    return _SupportSet(dataset.vocabulary, image_paths, supports, dataset.tasks == INSTANCE_TASKS)


def _add_candidate_phrases(calibration_cfg: CfgNode, vocabulary: Vocabulary) -> Vocabulary:
    """Add listed and LLM-generated phrases. Every rank returns the main process's result."""
    if calibration_cfg.PHRASES:
        vocabulary = add_listed_phrases(vocabulary, calibration_cfg.PHRASES)
    if calibration_cfg.LLM.URL and comm.is_main_process():
        vocabulary = add_generated_phrases(vocabulary, **to_lowercase_dict(calibration_cfg.LLM))
    return comm.all_gather(vocabulary)[0]


def _to_percent(score: float | None) -> float | None:
    return None if score is None else 100 * score


def _format_bank_table(bank: ConceptBank) -> str:
    """Format each class's held-out scores and its three phrases of highest weight."""
    metric, rows = bank.header.held_out_metric, []
    for entry in bank.header.classes:
        top_phrases = sorted(entry.phrases, key=lambda phrase: -phrase.weight)[:3]
        phrase_texts = (
            f"{phrase.text} ({phrase.weight:.2f})"
            for phrase in top_phrases
            if phrase.weight >= MIN_PHRASE_WEIGHT
        )
        rows.append(
            {
                "class": entry.name,
                "supports": entry.supports,
                f"{metric} before": _to_percent(entry.before),
                f"{metric} after": _to_percent(entry.after),
                "phrases (weight)": ", ".join(phrase_texts),
            }
        )
    return format_table(rows)


def resolve_bank_path(cfg: CfgNode, bank_file: str | None) -> Path:
    """Return the path that a new bank is saved to.

    Args:
        cfg: The config.
        bank_file: The value of --bank, or None for OUTPUT_DIR/bank.safetensors.

    Returns:
        A path that does not exist yet.

    Raises:
        InputError: If the path exists, or has the suffix .pt.
    """
    path = Path(bank_file or Path(cfg.OUTPUT_DIR) / "bank.safetensors")
    if path.exists():
        raise InputError(f"{path} already exists. Pass another path as --bank.")
    if path.suffix == ".pt":
        raise InputError(f"--bank must name a .safetensors file, got {path}.")
    return path


def calibrate(cfg: CfgNode, predictor: Predictor, bank_file: str | None = None) -> ConceptBank:
    """Build a concept bank on the training set, and save it. Every rank must call this.

    Args:
        cfg: The config, with the CALIBRATION settings and the datasets.
        predictor: The model to calibrate.
        bank_file: The output path, or None for OUTPUT_DIR/bank.safetensors.

    Returns:
        The bank, on every rank.

    Raises:
        InputError: If the output path exists, a setting is invalid, a support image is also a
            test image, or a test set has different classes.
    """
    path, test_sets = resolve_bank_path(cfg, bank_file), load_test_sets(cfg)
    options = to_lowercase_dict(cfg.CALIBRATION)
    del options["phrases"], options["llm"]
    settings = CalibrationSettings.from_mapping(options)
    vocabulary, image_paths, supports, is_instance_dataset = _load_support_set(cfg)
    if is_instance_dataset and settings.unlabelled == "auto":
        settings = settings.model_copy(update={"unlabelled": "background"})

    test_paths = {
        record.image_path.resolve() for dataset in test_sets.values() for record in dataset.records
    }
    for image_path in image_paths:
        if image_path.resolve() in test_paths:
            raise InputError(
                f"{image_path} is both a support and a test image, which would inflate the scores."
            )
    for name, dataset in test_sets.items():
        if dataset.vocabulary.labels != vocabulary.labels:
            raise InputError(f"The classes of test set {name} differ from the support set's.")

    vocabulary = _add_candidate_phrases(cfg.CALIBRATION, vocabulary)
    work_directory = Path(cfg.OUTPUT_DIR) / "calibration"
    bank = build_bank(predictor, supports, vocabulary, settings, work_directory)
    if comm.is_main_process():
        bank.save(path)
        logger.info(
            "Saved %s, which runs at size %d. Scores on held-out supports:\n%s",
            path,
            bank.header.size,
            _format_bank_table(bank),
        )
    return bank
