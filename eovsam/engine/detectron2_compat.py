"""Patches that run detectron2 without its compiled operators, on current PyTorch and NumPy.

detectron2 has no build for this Python version, so `./run` installs only its Python files.
detectron2 calls `setup_environment` while it is being imported, through DETECTRON2_ENV_MODULE, so
this module must not import from eovsam. Only missing names are added: a full build that matches
its PyTorch version is left unchanged.
"""

import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn


class _OperatorStubModule(ModuleType):
    """A stub for `detectron2._C`, which detectron2 imports even when no operator is called."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_not_implemented(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"detectron2's compiled operator {name} is not installed, because eovsam needs "
                "none. To use it, build detectron2 from source in this environment."
            )

        return raise_not_implemented


def _skip_scripting[Function](function: Function) -> Function:
    return function


def setup_environment() -> None:
    """Add the names that detectron2 needs and this environment lacks. This is idempotent."""
    import detectron2
    import numpy
    import torch

    # detectron2 and fvcore script a few functions on import. They also work as plain Python.
    vars(torch.jit).setdefault("script", _skip_scripting)
    if importlib.util.find_spec("detectron2._C") is None:
        detectron2._C = _OperatorStubModule("detectron2._C")
        # detectron2 0.6 uses these removed aliases in its data loader and its evaluators.
        vars(numpy).setdefault("int", int)
        vars(numpy).setdefault("float", float)
