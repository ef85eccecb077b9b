"""Distributing calibration work across the ranks of a process group."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import track_progress


def map_across_ranks[Output](
    function: Callable[[int], Output], count: int, description: str, use_threads: bool = False
) -> list[Output]:
    """Evaluate a function on `range(count)`, sharded round-robin, and all-gather the results.

    Every rank must make the call. Without a process group, this process evaluates all indices.

    Args:
        function: Maps an index to a picklable result.
        count: The number of indices.
        description: The label of the progress bar on rank 0.
        use_threads: Whether each rank evaluates its shard in a thread pool.

    Returns:
        All results in index order, on every rank.
    """
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    shard = range(rank, count, world_size)
    indices = track_progress(shard, description) if rank == 0 else shard
    results = list(map_with_prefetch(function, indices) if use_threads else map(function, indices))
    results_by_rank: list[Any] = [results] * world_size
    if world_size > 1:
        dist.all_gather_object(results_by_rank, results)
    return [results_by_rank[index % world_size][index // world_size] for index in range(count)]
