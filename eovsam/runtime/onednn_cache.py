"""The capacity of oneDNN's cache of JIT-compiled kernels (primitives)."""

import os

# oneDNN's default is 1024, and each image shape needs more than 100 primitives.
PRIMITIVE_CACHE_CAPACITY = 8192


def configure_primitive_cache() -> None:
    """Set ONEDNN_PRIMITIVE_CACHE_CAPACITY, unless it is set already.

    The larger cache avoids recompiling kernels when a dataset has many image shapes. oneDNN reads
    the variable once, when the process creates its first primitive, so this must run before any
    oneDNN operator does. That includes the feature probes in this package.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(PRIMITIVE_CACHE_CAPACITY))
