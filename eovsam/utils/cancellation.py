"""Cooperative cancellation of work that runs on other threads."""

from contextvars import ContextVar
from threading import Event

from eovsam.errors import EovsamError

# The caller sets this variable, and sets its event once it no longer needs the result.
cancellation_event: ContextVar[Event | None] = ContextVar("cancellation_event", default=None)


class WorkCancelledError(EovsamError):
    """The caller no longer needs the result."""


def raise_if_cancelled() -> None:
    """Stop the current work if it was cancelled. Call this between the steps of a long task.

    Raises:
        WorkCancelledError: If the current context's `cancellation_event` is set.
    """
    if (event := cancellation_event.get()) and event.is_set():
        raise WorkCancelledError("The request was cancelled.")
