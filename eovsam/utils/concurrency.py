"""A thread pool `map` with bounded prefetching, to overlap file I/O with inference."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

MAX_DEFAULT_THREAD_COUNT = 16


def map_with_prefetch[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int = 0
) -> Generator[Output]:
    """Apply `function` to `items` in a thread pool, prefetching at most one item per thread.

    Args:
        function: Called once per item, on a pool thread.
        items: Consumed lazily, on the caller's thread.
        thread_count: Pool size. 0 selects the CPU count, up to `MAX_DEFAULT_THREAD_COUNT`.

    Yields:
        The return values of `function`, in the order of `items`.
    """
    thread_count = thread_count or min(os.process_cpu_count() or 1, MAX_DEFAULT_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Output]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
