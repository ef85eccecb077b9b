"""The model description that every weights file stores next to its trained tensors."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from eovsam.structures.vocabulary import Category

# "release" reproduces the authors' code, including its bugs.
Protocol = Literal["default", "release"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Architecture(BaseModel):
    """The network's hyperparameters (`MODEL.NETWORK`). The defaults are the published model's.

    The default of a new field must describe the weights files that were written without it.

    Attributes:
        backbone: A name given to `register_backbone`.
        size: The longer image side at inference, in pixels.
        width: Channels of the encoder and the decoder.
        mask_width: Channels of the pixel decoder.
        feed_forward_width: Hidden channels of each FFN.
        heads: The number of attention heads.
        encoder_layers: The depth of the fusion encoder.
        decoder_layers: The depth of the detector decoder.
        queries: The number of object queries.
        sam3_parts: Use SAM 3's frozen neck and text encoder. Otherwise the neck is trained, on both
            feature maps and the pixels, and the SAM classifier works in SigLIP's text space.
        prompt_attention: The pixel decoder cross-attends to the vocabulary. Requires `sam3_parts`.
        cdt: Adapt SigLIP's text embeddings to each image by content-dependent transfer.
        local_queries: Initialize queries from the features at grid points, and bias their attention
            and masks toward their reference boxes.
        aggregation: How F_siglip is pooled per query. With "none", only the SAM classifier is used.
        text_attention: Keep SAM 3's text cross-attention in the encoder and the decoder. Requires
            `prompt_attention`.
        merge_duplicates: At inference, merge queries whose masks are nearly equal.
        dense_head: Add the dense head, which finds any name by per-patch similarities, and gives
            the objects of an open-set result.
        patch_queries: Add class-agnostic queries on every patch, which give the dense head more
            proposals for small objects and parts.
        templates: The set of prompt templates for SigLIP's text encoder.
        seen_weight: SigLIP's weight in the geometric ensemble, for training classes.
        unseen_weight: The same for all other classes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str = "c-radio-v4-h"
    size: PositiveInt = 1152
    width: PositiveInt = 256
    mask_width: PositiveInt = 256
    feed_forward_width: PositiveInt = 2048
    heads: PositiveInt = 8
    encoder_layers: PositiveInt = 6
    decoder_layers: PositiveInt = 6
    queries: PositiveInt = 200
    sam3_parts: bool = True
    prompt_attention: bool = True
    cdt: bool = True
    local_queries: bool = False
    aggregation: Literal["attention", "mask", "none"] = "attention"
    text_attention: bool = False
    merge_duplicates: bool = False
    dense_head: bool = False
    patch_queries: bool = False
    templates: Literal["vild", "photo"] = "vild"
    seen_weight: float = 0.7
    unseen_weight: float = 1.0

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.prompt_attention and not self.sam3_parts:
            raise ValueError("prompt_attention=True requires sam3_parts=True")
        if self.text_attention and not self.prompt_attention:
            raise ValueError("text_attention=True requires prompt_attention=True")
        if self.aggregation == "none" and self.cdt:
            raise ValueError("aggregation='none' requires cdt=False")
        widths = f"width={self.width} and mask_width={self.mask_width}"
        if self.sam3_parts and (self.width, self.mask_width) != (256, 256):
            raise ValueError(f"sam3_parts=True requires width=256 and mask_width=256, got {widths}")
        if self.width % (4 * self.heads) or self.mask_width % 8:
            raise ValueError(
                f"width must be a multiple of 4 * heads ({4 * self.heads}) and mask_width a "
                f"multiple of 8, got {widths}"
            )
        return self


class PostprocessingSettings(BaseModel):
    """The inference constants of a model with a dense head (`MODEL.POSTPROCESSING`).

    Attributes:
        score_threshold: The minimum score of an object, unless the caller passes `threshold`.
        proposals: How many queries are kept as proposals, after duplicates are merged.
        patch_proposals: How many proposals the patch queries add.
        max_classes: How many classes of a longer list the dense head scores in each image.
        max_exhaustive_classes: How many classes get a semantic map with `exhaustive`.
        pair_slots: The maximum number of candidates that are (class, proposal) pairs.
        component_slots: The maximum number of candidates that are connected components of a
            class's mask. A list of one class uses half of each kind of slot.
        pair_threshold: The probability above which a pair's mask is excluded from the components.
        nms_threshold: The overlap above which the lower-scoring of two candidates is dropped: the
            IoU, or within one class the fraction of the smaller mask.
        containment_threshold: The fraction of a mask that an object of another class must cover
            for both to keep the shared pixels, as a shirt and a person do.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    score_threshold: UnitInterval = 0.18
    proposals: PositiveInt = 64
    patch_proposals: PositiveInt = 48
    max_classes: PositiveInt = 32
    max_exhaustive_classes: PositiveInt = 48
    pair_slots: PositiveInt = 112
    component_slots: PositiveInt = 32
    pair_threshold: UnitInterval = 0.25
    nms_threshold: UnitInterval = 0.6
    containment_threshold: UnitInterval = 0.8


class ModelSpec(BaseModel):
    """Everything that defines a model apart from its trained tensors.

    Attributes:
        architecture: The network's hyperparameters.
        training_classes: The classes that the geometric ensemble treats as seen.
        frozen: The hf:// address of each frozen model (radio, sam3, siglip, dino, sam2).
        fingerprints: For each frozen part, a digest of the weights used in training.
        local_names: The file name of each frozen model that was loaded from a local copy.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: Architecture
    training_classes: tuple[Category, ...]
    frozen: dict[str, str]
    fingerprints: dict[str, str] = {}
    local_names: dict[str, str] = {}
