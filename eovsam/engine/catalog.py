"""Dataset lookup by name: built-in benchmarks, DATASETS.OWN paths, and detectron2's catalog."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm

from eovsam.checkpoint.stored_model import BUNDLED_MODEL_NAMES
from eovsam.data.components import split_things
from eovsam.data.dataset import Dataset, find_record_error
from eovsam.data.datasets.benchmarks import BENCHMARKS, MissingDatasetError, get_datasets_root
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.data.void_objects import VoidObjectRecord
from eovsam.engine.dataset_dicts import (
    DatasetDict,
    convert_dicts_to_dataset,
    convert_metadata_to_vocabulary,
    convert_record_to_dict,
    convert_vocabulary_to_metadata,
)
from eovsam.errors import InputError
from eovsam.structures.vocabulary import Vocabulary, load_builtin_vocabulary
from eovsam.text.class_taxonomy import infer_is_thing
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import track_progress

logger = logging.getLogger(__name__)
LITE_TRAINING_IMAGES_FILE = Path(__file__).parents[1] / "weights" / "lite_val2017_images.txt"
MAX_REPORTED_ERRORS = 10

# "own_train" or "own_test" -> (images path, labels path, class file, ignored label values).
_custom_dataset_arguments: dict[str, tuple] = {}
# The model, the loader and the evaluator each look a dataset up by name. It is read only once
# while any of them holds a reference to it.
_dataset_cache: WeakValueDictionary[tuple, Dataset] = WeakValueDictionary()


def _get_cached_dataset(key: tuple, read_dataset: Callable[[], Dataset]) -> Dataset:
    dataset = _dataset_cache.get(key)
    if dataset is None:
        dataset = _dataset_cache[key] = read_dataset()
    return dataset


def _read_registered_dataset(name: str) -> Dataset:
    try:
        return convert_dicts_to_dataset(DatasetCatalog.get(name), MetadataCatalog.get(name))
    except InputError:
        raise
    except (AttributeError, LookupError, OSError, AssertionError, ValueError) as error:
        raise InputError(
            f"Cannot read dataset {name!r} from detectron2's DatasetCatalog: {error!r}"
        ) from error


def _read_custom_split(name: str) -> Dataset:
    """Read "own_train" or "own_test", and replace its entry in MetadataCatalog."""
    arguments = _custom_dataset_arguments[name]
    dataset = read_custom_dataset(*arguments)
    vocabulary = dataset.vocabulary
    classes = dict(zip(vocabulary.ids or range(len(vocabulary)), vocabulary.labels, strict=True))
    logger.info("Classes in %s: %s", arguments[1], classes)
    MetadataCatalog.pop(name, None)
    MetadataCatalog.get(name).set(**convert_vocabulary_to_metadata(vocabulary))
    return dataset


def _format_unknown_dataset_message(name: str) -> str:
    return (
        f"Unknown dataset {name!r}. Set the paths under DATASETS.OWN, or use a name in "
        f"detectron2's DatasetCatalog or one of {', '.join(sorted(BENCHMARKS))}."
    )


def get_dataset(name: str) -> Dataset:
    """Return a dataset, reading it unless it is already in memory.

    Args:
        name: A built-in benchmark, a name in DatasetCatalog, or a name from `get_dataset_names`.

    Returns:
        The dataset.

    Raises:
        InputError: If `name` is unknown, or the dataset cannot be read.
    """
    if name in _custom_dataset_arguments:
        key = _custom_dataset_arguments[name]
        return _get_cached_dataset(key, partial(_read_custom_split, name))
    if name in BENCHMARKS:
        return _get_cached_dataset((name, get_datasets_root()), BENCHMARKS[name])
    if name in DatasetCatalog:
        key = name, DatasetCatalog[name]
        return _get_cached_dataset(key, partial(_read_registered_dataset, name))
    raise InputError(_format_unknown_dataset_message(name))


def get_vocabulary(name: str) -> Vocabulary:
    """Return a dataset's classes, without reading its files where metadata suffices.

    Args:
        name: A dataset name, as for `get_dataset`.

    Returns:
        The classes, in the order of their contiguous ids.

    Raises:
        InputError: If `name` is unknown, or the dataset is needed and cannot be read.
    """
    if name in _custom_dataset_arguments:
        return get_dataset(name).vocabulary
    if name in BENCHMARKS:
        return load_builtin_vocabulary(BENCHMARKS[name].vocabulary)
    metadata = MetadataCatalog.get(name)
    if not (metadata.get("thing_classes") or metadata.get("stuff_classes")):
        return get_dataset(name).vocabulary  # some datasets set their metadata when they load
    return convert_metadata_to_vocabulary(metadata)


def _load_dataset_dicts(name: str) -> list[DatasetDict]:
    return [
        convert_record_to_dict(record, image_id) | {"dataset_name": name}
        for image_id, record in enumerate(get_dataset(name).records)
    ]


def register_benchmarks() -> None:
    """Add the built-in benchmarks to DatasetCatalog and MetadataCatalog.

    Names that detectron2 already registers, such as coco_2017_val_panoptic, are left unchanged.
    """
    for name, benchmark in BENCHMARKS.items():
        if name not in DatasetCatalog:
            DatasetCatalog.register(name, partial(_load_dataset_dicts, name))
            vocabulary = load_builtin_vocabulary(benchmark.vocabulary)
            MetadataCatalog.get(name).set(**convert_vocabulary_to_metadata(vocabulary))


def get_dataset_names(cfg: CfgNode, split: str) -> tuple[str, ...]:
    """Return the dataset names of a split, registering the paths under DATASETS.OWN if set.

    Args:
        cfg: The config.
        split: "TRAIN" or "TEST".

    Returns:
        ("own_train",) or ("own_test",) if DATASETS.OWN has paths for the split, and otherwise
        DATASETS.TRAIN or DATASETS.TEST.

    Raises:
        InputError: If only one of the split's two paths under DATASETS.OWN is set.
    """
    custom, name = cfg.DATASETS.OWN, f"own_{split.lower()}"
    images_path, labels_path = custom[f"{split}_IMAGES"], custom[f"{split}_LABELS"]
    if not images_path and not labels_path:
        return tuple(cfg.DATASETS[split])
    if not (images_path and labels_path):
        raise InputError(
            f"Set both DATASETS.OWN.{split}_IMAGES and DATASETS.OWN.{split}_LABELS, "
            f"got {images_path!r} and {labels_path!r}."
        )
    _custom_dataset_arguments[name] = (
        Path(images_path),
        Path(labels_path),
        Path(custom.CLASSES) if custom.CLASSES else None,
        tuple(custom.IGNORE),
    )
    if name not in DatasetCatalog:
        DatasetCatalog.register(name, partial(_load_dataset_dicts, name))
    return (name,)


def load_test_sets(cfg: CfgNode) -> dict[str, Dataset]:
    """Load the test sets.

    Args:
        cfg: The config. With DATASETS.SKIP_MISSING, benchmarks that are not on disk are omitted.

    Returns:
        The datasets by name.

    Raises:
        InputError: If a dataset is unknown or cannot be read.
    """
    datasets = {}
    for name in get_dataset_names(cfg, "TEST"):
        try:
            datasets[name] = get_dataset(name)
        except MissingDatasetError as error:
            if not cfg.DATASETS.SKIP_MISSING:
                raise
            logger.warning("Skipping dataset %s. %s", name, error)
    return datasets


def select_evaluation_indices(cfg: CfgNode, dataset_name: str) -> list[int]:
    """Select the records of a test set that the model was not trained on.

    Args:
        cfg: The config. Images that DATASETS.LEAVE_OUT lists are excluded, and so are lite's
            training images if MODEL.WEIGHTS names a shipped model.
        dataset_name: The test set.

    Returns:
        Indices into the dataset's records, in ascending order.

    Raises:
        InputError: If every image is excluded.
    """
    exclusion_source, excluded_names = cfg.DATASETS.LEAVE_OUT, set()
    if exclusion_source == "lite" or cfg.MODEL.WEIGHTS in BUNDLED_MODEL_NAMES:
        excluded_names |= set(LITE_TRAINING_IMAGES_FILE.read_text().split())
    if exclusion_source not in ("", "lite"):
        lines = Path(exclusion_source).read_text("utf-8-sig").splitlines()
        excluded_names |= {line.strip() for line in lines}
    indices = [
        index
        for index, record in enumerate(get_dataset(dataset_name).records)
        if excluded_names.isdisjoint((record.image_path.stem, record.image_path.name))
    ]
    if not indices:
        raise InputError(
            f"No image of {dataset_name} remains to evaluate, with DATASETS.LEAVE_OUT="
            f"{exclusion_source!r} and MODEL.WEIGHTS={cfg.MODEL.WEIGHTS!r}."
        )
    return indices


def get_thing_flags(vocabulary: Vocabulary) -> list[bool]:
    """Decide which classes are things.

    Args:
        vocabulary: The classes. Where `is_thing` is None, as for label maps, the names decide.

    Returns:
        One flag for each class.
    """
    return infer_is_thing(vocabulary.synonyms, vocabulary.is_thing, ())


def load_training_sets(cfg: CfgNode) -> dict[str, Dataset]:
    """Load the training sets.

    Args:
        cfg: The config.

    Returns:
        The datasets by name. All have the same classes.

    Raises:
        InputError: If there is no training set, one cannot be read, or their classes differ.
    """
    datasets = {name: get_dataset(name) for name in get_dataset_names(cfg, "TRAIN")}
    if not datasets:
        raise InputError("DATASETS.TRAIN is empty. Set it, or the paths under DATASETS.OWN.")
    if len({dataset.vocabulary.labels for dataset in datasets.values()}) > 1:
        raise InputError(
            f"The datasets in DATASETS.TRAIN must have the same classes: {', '.join(datasets)}."
        )
    return datasets


def load_merged_training_set(cfg: CfgNode, as_targets: bool = False) -> Dataset:
    """Load the training sets, and concatenate their records.

    Args:
        cfg: The config.
        as_targets: Whether to prepare the annotations as training targets: split the thing
            classes of label maps into instances, and apply DATASETS.VOID_OBJECTS.

    Returns:
        One dataset, with the vocabulary and the tasks of the first training set.

    Raises:
        InputError: As `load_training_sets`, or if DATASETS.VOID_OBJECTS has an unknown name.
    """
    datasets = load_training_sets(cfg)
    for name in cfg.DATASETS.VOID_OBJECTS:
        if name not in DatasetCatalog and name not in ("own_train", *BENCHMARKS):
            raise InputError(f"DATASETS.VOID_OBJECTS: {_format_unknown_dataset_message(name)}")
    if as_targets:
        datasets = {
            name: split_things(dataset, get_thing_flags(dataset.vocabulary))
            for name, dataset in datasets.items()
        }
    records = [
        VoidObjectRecord(record) if as_targets and name in cfg.DATASETS.VOID_OBJECTS else record
        for name, dataset in datasets.items()
        for record in dataset.records
    ]
    return replace(next(iter(datasets.values())), records=records)


def check_datasets(datasets: Mapping[str, Dataset]) -> None:
    """Check that every image and label file is readable. Every rank must call this.

    Args:
        datasets: The datasets by name. Each rank checks one shard of their records.

    Raises:
        InputError: On every rank, if any record is invalid.
    """
    for name, dataset in datasets.items():
        shard = dataset.records[comm.get_rank() :: comm.get_world_size()]
        records = (
            track_progress(shard, f"Checking {name}", transient=True)
            if comm.is_main_process()
            else shard
        )
        local_errors = [error for error in map_with_prefetch(find_record_error, records) if error]
        errors = sorted(
            error for rank_errors in comm.all_gather(local_errors) for error in rank_errors
        )
        if errors:
            details = "\n  ".join(errors[:MAX_REPORTED_ERRORS])
            raise InputError(
                f"{len(errors)} of {len(dataset.records)} images in {name} have errors:\n"
                f"  {details}"
            )
