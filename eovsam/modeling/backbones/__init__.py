"""Frozen backbones. Every module of this package is imported, so a new one registers itself."""

import importlib
import pkgutil

from eovsam.modeling.backbones.base import (
    BACKBONES,
    STRIDE,
    Backbone,
    FrozenWeights,
    TextTower,
    find_backbone,
    register_backbone,
)

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = [
    "BACKBONES",
    "STRIDE",
    "Backbone",
    "FrozenWeights",
    "TextTower",
    "find_backbone",
    "register_backbone",
]
