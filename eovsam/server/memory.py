"""Limits on the server's memory: a cache bounded by bytes, and a semaphore weighted by pixels."""

from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager
from threading import Condition, Lock

import torch
from cachetools import LRUCache


def is_out_of_memory(error: BaseException) -> bool:
    """Check whether an exception reports a failed allocation.

    Args:
        error: The exception.

    Returns:
        Whether Python, or PyTorch on any device, ran out of memory.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # PyTorch's CPU and MPS allocators raise a plain RuntimeError.
    phrases = "can't allocate memory", "out of memory", "std::bad_alloc"
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


class ByteLimitedCache[Value]:
    """A thread-safe LRU cache with limits on its total size and its number of entries.

    Args:
        max_bytes: Maximum total size. A larger value is not cached.
        max_entries: Maximum number of entries.
        measure_bytes: Returns the size of a value.
    """

    def __init__(
        self, max_bytes: int, max_entries: int, measure_bytes: Callable[[Value], int]
    ) -> None:
        self._lock = Lock()
        self._entries: LRUCache[Hashable, Value] = LRUCache(
            max_bytes, getsizeof=lambda value: max(measure_bytes(value), max_bytes // max_entries)
        )

    def get(self, key: Hashable) -> Value | None:
        """Look up a value, and mark it as recently used.

        Args:
            key: The key.

        Returns:
            The value, or None if it is not cached.
        """
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        """Store a value, evicting the least recently used ones as necessary.

        Args:
            key: The key.
            value: The value.
        """
        with self._lock:
            if self._entries.getsizeof(value) <= self._entries.maxsize:
                self._entries[key] = value

    def evict_for(self, byte_count: int) -> None:
        """Evict entries before a large value is allocated, which lowers the peak memory use.

        Args:
            byte_count: The size of the value.
        """
        with self._lock:
            while self._entries and self._entries.currsize + byte_count > self._entries.maxsize:
                self._entries.popitem()

    def clear(self) -> None:
        """Evict all entries."""
        with self._lock:
            self._entries.clear()


class WeightedSemaphore:
    """Limits the total weight of concurrent tasks. A task heavier than the limit runs alone.

    Args:
        max_weight: Maximum total weight.
        max_tasks: Maximum number of concurrent tasks.
    """

    def __init__(self, max_weight: int, max_tasks: int) -> None:
        self._max_weight = self._free_weight = max_weight
        self._min_weight = max_weight // max_tasks
        self._condition, self._admission_lock = Condition(), Lock()

    @contextmanager
    def acquire(self, weight: int) -> Generator[None]:
        """Block until a task fits, and hold its share until the block exits.

        Args:
            weight: The task's weight.
        """
        weight = min(max(weight, self._min_weight), self._max_weight)
        # The admission lock stops light tasks from starving a heavy one that is waiting.
        with self._admission_lock, self._condition:
            self._condition.wait_for(lambda: self._free_weight >= weight)
            self._free_weight -= weight
        try:
            yield
        finally:
            with self._condition:
                self._free_weight += weight
                self._condition.notify_all()
