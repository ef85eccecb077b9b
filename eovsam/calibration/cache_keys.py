"""Content hashes that name intermediate results, so that a resumed calibration can reuse them."""

import hashlib
from typing import Any


def compute_cache_key(*inputs: Any) -> str:
    """Hash the inputs of a computation.

    Args:
        *inputs: Bytes, or objects with a deterministic `repr`.

    Returns:
        32 hexadecimal digits, usable as a file name.
    """
    sha256 = hashlib.sha256()
    for value in inputs:
        sha256.update(value if isinstance(value, bytes) else repr(value).encode())
    return sha256.hexdigest()[:32]
