"""The backbone interface and registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from eovsam.errors import InputError
from eovsam.structures.predictions import Features
from eovsam.utils.state_dict import StateDict

STRIDE = 16  # input pixels per patch of F_sam and F_siglip


@dataclass(frozen=True)
class FrozenWeights:
    """Describes how to load the pretrained weights of one frozen module.

    Attributes:
        model: The name under which users override the file, as in `--frozen MODEL=PATH`.
        source: The file's default location: a path, or hf://owner/repo[@revision][/file].
        select: Picks the module's tensors from the file. Their fingerprint is stored.
        convert: Converts the selected tensors to the module's state dict.
    """

    model: str
    source: str
    select: Callable[[StateDict], StateDict] = dict
    convert: Callable[[StateDict], StateDict] = dict


class TextTower(NamedTuple):
    """Describes the SigLIP 2 text encoder whose embedding space F_siglip lies in.

    Attributes:
        weights: How to load its weights.
        config: Fields of `transformers.SiglipTextConfig`.
    """

    weights: FrozenWeights
    config: Mapping[str, int]


class Backbone(nn.Module):
    """Base class of frozen image encoders that give F_sam and F_siglip at stride 16.

    Attributes:
        sam_width: The number of channels of F_sam.
        sam_layout: If F_sam concatenates several feature maps, the number of channels of each. The
            last two are stride-8 and stride-4 maps in space-to-depth form.
        siglip_width: The number of channels of F_siglip.
        text_tower: The text encoder that matches F_siglip.
        parts: The pretrained weights of each child module, by attribute name. Build these children
            on the meta device, so that they take no memory before loading.
        uses_builtin_blocks: The backbone is built from `blocks.py`, so its layers can be packed,
            quantized and captured in a CUDA graph.
        is_accurate_in_int8: Benchmark scores were measured to hold in int8 with the real weights,
            so precision "auto" may select int8.
        can_jitter_positions: `forward` accepts `jitter_positions`.
    """

    sam_width: ClassVar[int]
    sam_layout: ClassVar[tuple[int, ...]] = ()
    siglip_width: ClassVar[int]
    text_tower: ClassVar[TextTower]
    parts: ClassVar[Mapping[str, FrozenWeights]] = {}
    uses_builtin_blocks: ClassVar[bool] = False
    is_accurate_in_int8: ClassVar[bool] = False
    can_jitter_positions: ClassVar[bool] = False

    def forward(self, pixels: Tensor) -> Features:
        """Encode a batch of images. Subclasses implement this.

        Args:
            pixels: RGB in [0, 1], [B, 3, 16h, 16w].

        Returns:
            F_sam [B, h, w, sam_width] and F_siglip [B, h, w, siglip_width].
        """
        raise NotImplementedError


BACKBONES: dict[str, type[Backbone]] = {}


def register_backbone[BackboneT: type[Backbone]](name: str) -> Callable[[BackboneT], BackboneT]:
    """Create a class decorator that registers a `Backbone` subclass.

    Args:
        name: The backbone's name in `MODEL.NETWORK.BACKBONE` and in weights files.

    Returns:
        The decorator, which returns the class unchanged.

    Raises:
        ValueError: From the decorator, if `name` is already registered.
    """

    def register_class(backbone_class: BackboneT) -> BackboneT:
        if name in BACKBONES:
            raise ValueError(f"A backbone named {name!r} is already registered.")
        BACKBONES[name] = backbone_class
        return backbone_class

    return register_class


def find_backbone(name: str) -> type[Backbone]:
    """Look up a registered backbone.

    Args:
        name: The name given to `register_backbone`.

    Returns:
        The backbone's class.

    Raises:
        InputError: If `name` is not registered.
    """
    if name not in BACKBONES:
        raise InputError(
            f"Unknown backbone {name!r}: choose from {', '.join(BACKBONES)}, or first import "
            "the module that registers it."
        )
    return BACKBONES[name]
