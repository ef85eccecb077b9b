"""The EOVSAM network, its backbones and its losses."""

from eovsam.modeling.backbones import (
    Backbone,
    FrozenWeights,
    TextTower,
    find_backbone,
    register_backbone,
)
from eovsam.modeling.eovsam import EOVSAM
from eovsam.modeling.losses.pair_losses import Pairs, register_loss
from eovsam.structures.predictions import Features

__all__ = [
    "EOVSAM",
    "Backbone",
    "Features",
    "FrozenWeights",
    "Pairs",
    "TextTower",
    "find_backbone",
    "register_backbone",
    "register_loss",
]
