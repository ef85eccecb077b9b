"""Logging for conditions that recur, such as a defect in a file that every epoch reads."""

import logging
from functools import lru_cache

MAX_REMEMBERED_MESSAGES = 4096


@lru_cache(MAX_REMEMBERED_MESSAGES)
def warn_once(message: str) -> None:
    """Log a warning, unless this process has recently logged the same one.

    Args:
        message: The text of the warning.
    """
    logging.getLogger("eovsam").warning("%s", message)
