"""Data loaders. The training stream depends only on the seed, so a resumed run continues it."""

import itertools
import random
import signal
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from eovsam.data.dataset import DatasetRecord
from eovsam.engine.catalog import get_dataset, load_merged_training_set, select_evaluation_indices
from eovsam.engine.config_checks import check_batch_size
from eovsam.engine.dataset_dicts import DatasetDict, convert_record_to_dict
from eovsam.engine.mapper import DatasetMapper, ModelInput, to_training_example
from eovsam.errors import InputError
from eovsam.utils.concurrency import map_with_prefetch

type Mapper = Callable[[DatasetDict], ModelInput]
type SampleKey = tuple[int, int]  # (record index, position in the training stream)

# A seed key is (run seed, stream id, ...). Distinct ids give independent random streams.
SHUFFLE_STREAM_ID, AUGMENTATION_STREAM_ID, TRAIN_STEP_STREAM_ID, BACKBONE_STREAM_ID = range(4)


def seed_generators(*key: int) -> None:
    """Seed the global random generators of Python, NumPy and PyTorch.

    Args:
        *key: Non-negative integers, which are hashed into one seed.
    """
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    # `torch.manual_seed` also formats a stack trace for each uninitialized device type.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class _SeededMapDataset(Dataset):
    """Maps records to training examples, with a seed for each position in the stream."""

    records: Sequence[DatasetRecord]
    mapper: Mapper
    seed: int

    def __getitem__(self, index: SampleKey) -> ModelInput | InputError:
        record_index, position = index
        seed = self.seed, AUGMENTATION_STREAM_ID, position
        seed_generators(*seed)
        try:
            dataset_dict = convert_record_to_dict(self.records[record_index], record_index)
            return to_training_example(self.mapper(dataset_dict | {"seed": seed}))
        except InputError as error:
            return error  # not raised, so that all ranks can save and stop at the same step


def _sample_epoch(record_count: int, seed: int, epoch: int, with_replacement: bool) -> np.ndarray:
    rng = np.random.default_rng((seed, SHUFFLE_STREAM_ID, epoch))
    if with_replacement:
        return rng.integers(record_count, size=record_count)
    return rng.permutation(record_count)


def sample_batches(
    record_count: int,
    batch_size: int,
    seed: int,
    start_step: int,
    rank: int,
    world_size: int,
    with_replacement: bool = False,
) -> Iterator[list[SampleKey]]:
    """Sample an infinite stream of shuffled epochs, which does not depend on `world_size`.

    Args:
        record_count: The size of the dataset.
        batch_size: The global batch size.
        seed: The run's random seed.
        start_step: The first step to yield.
        rank: The rank of this process.
        world_size: The number of processes.
        with_replacement: Whether to draw each image independently, instead of shuffling.

    Yields:
        This rank's shard of each step's global batch.
    """
    start_position = start_step * batch_size
    first_epoch, offset = divmod(start_position, record_count)
    epochs = (
        _sample_epoch(record_count, seed, epoch, with_replacement)
        for epoch in itertools.count(first_epoch)
    )
    indices = itertools.islice(itertools.chain.from_iterable(epochs), offset, None)
    keys = zip(map(int, indices), itertools.count(start_position))
    while True:
        yield list(itertools.islice(keys, batch_size))[rank::world_size]


def _ignore_sigterm(worker_id: int) -> None:
    """Job schedulers signal every process, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@dataclass
class TrainLoader:
    """An infinite loader of training examples, as `to_training_example` returns them.

    To resume a run, set `seed` and `start_step` before iterating.

    Attributes:
        records: The training images.
        mapper: Maps a dataset dict to a model input.
        batch_size: The global batch size, over all processes.
        num_workers: The number of worker processes. 0 loads in the calling process.
        seed: The seed of the shuffling and the augmentation.
        start_step: The step of the first batch.
        with_replacement: Whether to draw each image independently, as the authors' code does.
    """

    records: Sequence[DatasetRecord]
    mapper: Mapper
    batch_size: int
    num_workers: int
    seed: int
    start_step: int = 0
    with_replacement: bool = False

    def stream_batches(self) -> Generator[list[ModelInput | InputError]]:
        """Iterate without raising on unreadable images. Closing the generator stops the workers.

        Yields:
            This rank's shard of each batch, with an `InputError` for each unreadable image.
        """
        rank, world_size = comm.get_rank(), comm.get_world_size()
        loader = DataLoader(
            _SeededMapDataset(self.records, self.mapper, self.seed),
            batch_sampler=sample_batches(
                len(self.records),
                self.batch_size,
                self.seed,
                self.start_step,
                rank,
                world_size,
                self.with_replacement,
            ),
            num_workers=self.num_workers,
            collate_fn=list,
            # Forked workers share the records instead of copying them.
            multiprocessing_context="fork" if self.num_workers else None,
            worker_init_fn=_ignore_sigterm,
            pin_memory=torch.cuda.is_initialized(),
            # Otherwise `iter` would advance the global generator, which the training step uses.
            generator=torch.Generator(),
        )
        iterator: Any = iter(loader)
        try:
            yield from iterator
        finally:
            if self.num_workers:
                # At exit, multiprocessing stops workers with SIGTERM, which these ignore.
                iterator._shutdown_workers()

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self.stream_batches():
            for item in batch:
                if isinstance(item, InputError):
                    raise item
            yield batch


def build_train_loader(cfg: CfgNode, mapper: Mapper | None = None) -> TrainLoader:
    """Build the loader of the training sets. Every rank must call this.

    Args:
        cfg: The config.
        mapper: Maps a dataset dict to a dict with "image" and either "targets" or detectron2's
            "instances". The default is `DatasetMapper`.

    Returns:
        An infinite loader of this rank's shard of each batch.

    Raises:
        InputError: If SOLVER.IMS_PER_BATCH is less than the number of processes, or the training
            sets cannot be loaded.
    """
    records = load_merged_training_set(cfg, as_targets=True).records
    return build_record_loader(cfg, records, mapper or DatasetMapper(cfg, is_train=True))


def build_record_loader(
    cfg: CfgNode, records: Sequence[DatasetRecord], mapper: Mapper
) -> TrainLoader:
    """Build a training loader of `records`. The rest is as for `build_train_loader`."""
    check_batch_size(cfg, comm.get_world_size())
    return TrainLoader(
        records,
        mapper,
        cfg.SOLVER.IMS_PER_BATCH,
        cfg.DATALOADER.NUM_WORKERS,
        seed=cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed()),
        with_replacement=cfg.MODEL.PROTOCOL == "release",
    )


@dataclass(frozen=True)
class PrefetchLoader[Item]:
    """A loader that prefetches on threads, and has the length that `inference_on_dataset` needs.

    Attributes:
        items: One item for each batch, in order.
        load_batch: Maps an item to its batch. It must be thread-safe.
    """

    items: Collection[Item]
    load_batch: Callable[[Item], list[ModelInput]]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[list[ModelInput]]:
        return map_with_prefetch(self.load_batch, self.items)


def build_test_loader(
    cfg: CfgNode, dataset_name: str, mapper: Mapper | None = None
) -> PrefetchLoader[int]:
    """Build the loader of a test set.

    Args:
        cfg: The config. Images that DATASETS.LEAVE_OUT lists are excluded.
        dataset_name: The test set.
        mapper: Maps a dataset dict to a model input. The default is `DatasetMapper`.

    Returns:
        A loader of this rank's shard of the images, in batches of one.

    Raises:
        InputError: If the dataset cannot be loaded, or every image is excluded.
    """
    dataset, mapper = get_dataset(dataset_name), mapper or DatasetMapper(cfg, is_train=False)
    dataset_fields = {"dataset_name": dataset_name, "classes": dataset.vocabulary}

    def load_batch(index: int) -> list[ModelInput]:
        return [mapper(convert_record_to_dict(dataset.records[index], index) | dataset_fields)]

    indices = select_evaluation_indices(cfg, dataset_name)
    return PrefetchLoader(indices[comm.get_rank() :: comm.get_world_size()], load_batch)
