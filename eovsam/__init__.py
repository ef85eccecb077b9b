"""Open-vocabulary segmentation in one pass."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eovsam.api import Segmenter
    from eovsam.checkpoint.concept_bank.bank import ConceptBank
    from eovsam.export.datasets import save_dataset
    from eovsam.inference.tracking import Tracker

__version__ = "0.4.0"
__all__ = ["ConceptBank", "Segmenter", "Tracker", "save_dataset"]
_EXPORT_MODULES = {
    "ConceptBank": "checkpoint.concept_bank.bank",
    "Segmenter": "api",
    "Tracker": "inference.tracking",
    "save_dataset": "export.datasets",
}


def __getattr__(name: str) -> Any:
    """Import an exported name on first use, so that `eovsam --help` does not import PyTorch."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'eovsam' has no attribute {name!r}")
    return getattr(importlib.import_module(f"eovsam.{_EXPORT_MODULES[name]}"), name)
