"""Per-file failures of a batch job, and which of them abort the job."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from eovsam.errors import EovsamError, InputError
from eovsam.utils.progress import console

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class FileFailure(NamedTuple):
    """A summary of the exception raised for one input.

    The exception is not stored, because its traceback references the image's tensors.

    Attributes:
        message: The error message, including the input path.
        is_disk_full: The disk or the quota is full.
        is_unreadable: The input could not be decoded, so other inputs are not affected.
    """

    message: str
    is_disk_full: bool
    is_unreadable: bool

    @staticmethod
    def from_exception(path: Path, error: Exception, while_reading: bool = False) -> FileFailure:
        """Summarize an exception.

        Args:
            path: The input that was being processed.
            error: The exception.
            while_reading: Whether it was raised while loading the input.

        Returns:
            The failure.
        """
        message = str(error)
        if not isinstance(error, EovsamError):
            message = f"{type(error).__name__}: {message}".removesuffix(": ")
        if str(path) not in message:
            message = f"{path}: {message}"
        return FileFailure(
            message,
            is_disk_full=isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS,
            is_unreadable=while_reading and isinstance(error, InputError),
        )

    def raise_if_fatal(self, run_self_test: Callable[[], None] | None = None) -> None:
        """Abort the job if the error would occur for every input.

        Args:
            run_self_test: Processes a blank image, and raises if that fails too.

        Raises:
            EovsamError: The disk is full, or `run_self_test` raised.
        """
        if self.is_disk_full:
            raise EovsamError(
                f"{self.message}\nStopped. Free disk space, and rerun the command to resume."
            )
        if run_self_test and not self.is_unreadable:
            try:
                run_self_test()
            except Exception as error:
                message = f"{self.message}\nStopped, because a blank test image fails too."
                raise EovsamError(message) from error

    def report_or_raise(self, run_self_test: Callable[[], None] | None = None) -> None:
        """Print the message to stderr, unless the failure is fatal.

        Args:
            run_self_test: See `raise_if_fatal`.

        Raises:
            EovsamError: The failure is fatal.
        """
        self.raise_if_fatal(run_self_test)
        console.print(self.message, style="red")
