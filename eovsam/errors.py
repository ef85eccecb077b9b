"""Exceptions for errors that the user can fix. The commands print them without a traceback."""

import importlib.util


class EovsamError(Exception):
    """Base class of eovsam's exceptions. The message states the cause and the fix."""


class InputError(EovsamError, ValueError):
    """An image, class list, dataset or setting is invalid."""


class WeightsError(EovsamError):
    """Model weights are missing or do not match the model."""


def require(*modules: str) -> None:
    """Check that optional dependencies are installed, without importing them.

    Args:
        *modules: Top-level module names.

    Raises:
        EovsamError: A module is not installed. The message gives the `pip install` command.
    """
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise EovsamError(f"Missing optional dependencies. Run `pip install {' '.join(missing)}`.")
