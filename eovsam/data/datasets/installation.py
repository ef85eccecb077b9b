"""The steps of datasets/prepare.py: download, unpack, convert and verify."""

from collections.abc import Sequence

from filelock import FileLock, Timeout

from eovsam.data.dataset import Dataset, find_record_error
from eovsam.data.datasets.archives import install_archives
from eovsam.data.datasets.benchmarks import (
    BENCHMARKS,
    MissingDatasetError,
    format_benchmark_name,
    get_datasets_root,
)
from eovsam.data.datasets.prepare import CONVERSIONS, prepare_dataset
from eovsam.data.datasets.sources import DATASET_SOURCES, SPLITS, format_instructions
from eovsam.errors import EovsamError, InputError
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import track_progress


def _verify_dataset(
    name: str, dataset: Dataset, expected_count: int | None, thread_count: int
) -> None:
    advice = "Delete the incomplete directory, and run the command again."
    if expected_count and len(dataset.records) != expected_count:
        raise InputError(
            f"{name} has {len(dataset.records):,} labeled images in "
            f"{dataset.records[0].image_path.parent}, but the published dataset has "
            f"{expected_count:,}. {advice}"
        )
    results = map_with_prefetch(find_record_error, dataset.records, thread_count)
    progress = track_progress(results, f"Verifying {name}", len(dataset.records))
    if errors := [error for error in progress if error]:
        raise InputError(
            f"{len(errors):,} of {len(dataset.records):,} images in {name} have errors. {advice} "
            f"The first error is: {errors[0]}"
        )


def install_dataset(
    name: str, should_download: bool = False, splits: Sequence[str] = SPLITS, thread_count: int = 0
) -> dict[str, int]:
    """Make a dataset ready for use under the datasets root. A rerun skips the finished steps.

    Args:
        name: A key of `DATASET_SOURCES`.
        should_download: Whether to download missing files, if they need no manual steps.
        splits: The splits to download and to verify.
        thread_count: Number of threads for conversion and verification, or 0 for the default.

    Returns:
        The number of images in each verified benchmark. Without a download, the benchmarks whose
        files are absent are omitted.

    Raises:
        EovsamError: If a download fails, no benchmark is on disk, a file is invalid, or another
            process is preparing a dataset in the same root.
    """
    source, root = DATASET_SOURCES[name], get_datasets_root()
    should_download = should_download and not source.manual_steps
    root.mkdir(parents=True, exist_ok=True)
    archives = [archive for archive in source.archives if archive.split in ("", *splits)]
    try:
        with FileLock(root / ".prepare.lock", blocking=False):
            install_archives(archives, root, should_download)
            if name in CONVERSIONS:
                prepare_dataset(name, root, thread_count)
    except Timeout as error:
        raise EovsamError(f"Another process is preparing a dataset in {root}.") from error

    image_counts = {}
    for template in source.benchmarks:
        for split in splits:
            benchmark_name = format_benchmark_name(template, split)
            try:
                dataset = BENCHMARKS[benchmark_name]()
            except MissingDatasetError:
                if should_download:
                    raise
                continue
            _verify_dataset(benchmark_name, dataset, source.image_counts.get(split), thread_count)
            image_counts[benchmark_name] = len(dataset.records)
    if not image_counts:
        raise MissingDatasetError(f"{name} is not in {root}. {format_instructions(name, root)}")
    return image_counts
