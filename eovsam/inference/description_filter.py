"""The filter that selects, among the objects of a description's noun, those that it refers to."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.inference.color_names import compute_color_masks
from eovsam.modeling.boxes import compute_mask_boxes
from eovsam.modeling.dense_head.upsampling import UPSAMPLING_FACTOR, compute_patch_coverage
from eovsam.structures.candidates import Candidates
from eovsam.structures.predictions import Prediction
from eovsam.text.referring_expressions import COLOR_NAMES, NounPhrase, ReferringExpression

PLURAL_PATTERN = re.compile(r"(?:[^su]s|people|\b(?:wo)?men|children)$")
# The terms of an object's match logit, tuned with lite on descriptions of COCO val images.
COLOR_MARGIN_WEIGHT, COLOR_MARGIN_OFFSET = 1.0, 1.5  # SigLIP's margin over the other colors
COLOR_AREA_WEIGHT, MIN_COLOR_AREA, TYPICAL_COLOR_AREA = 2.0, 0.02, 0.15  # fractions of the object
MODIFIER_WEIGHT, MODIFIER_LOGIT_OFFSET = 1.6, -2.0
MIN_POSITION_SCORE_RATIO = 0.75  # to the best score, for an object to be selected by position


class EncodedPhrase(NamedTuple):
    """A noun phrase's text embeddings, centered and scaled as in a `ClassTable`.

    Attributes:
        embedding: [C], of the noun with its colors.
        color_embeddings: [len(COLOR_NAMES), C], the noun in each color; None without `colors`.
        colors: The phrase's color names.
    """

    embedding: Tensor
    color_embeddings: Tensor | None
    colors: tuple[str, ...]


def _encode_phrase(phrase: NounPhrase, encode: Callable[[Sequence[str]], Tensor]) -> EncodedPhrase:
    if not phrase.colors:
        return EncodedPhrase(encode([phrase.noun])[0], None, ())
    color_embeddings = encode([f"{color} {phrase.noun}" for color in COLOR_NAMES])
    embedding = color_embeddings[[COLOR_NAMES.index(color) for color in phrase.colors]].mean(0)
    return EncodedPhrase(embedding, color_embeddings, phrase.colors)


def _compute_color_logits(
    phrase: EncodedPhrase, embeddings: Tensor, weights: Tensor, pixels: Tensor
) -> Tensor:
    """Score colors by `embeddings` [N, C], and by `pixels` [3, H, W] under `weights` [N, H, W]."""
    if phrase.color_embeddings is None:
        return embeddings.new_zeros(len(embeddings))
    logits = embeddings @ phrase.color_embeddings.T
    is_named = torch.tensor([color in phrase.colors for color in COLOR_NAMES], device=logits.device)
    margins = logits[:, is_named].mean(1) - logits.masked_fill(is_named, -torch.inf).amax(1)
    color_masks = compute_color_masks(pixels, phrase.colors)
    areas = F.normalize(weights.flatten(1), p=1) @ color_masks.flatten(1).T
    log_ratios = ((areas + MIN_COLOR_AREA) / TYPICAL_COLOR_AREA).log().mean(1)
    return COLOR_MARGIN_WEIGHT * (margins + COLOR_MARGIN_OFFSET) + COLOR_AREA_WEIGHT * log_ratios


def _compute_position_ranks(masks: Tensor, position: str) -> Tensor:
    """Return [N] values that are highest for the mask of `masks` [N, H, W] at `position`."""
    x, y, _, height = compute_mask_boxes(masks).T
    bottom, size = y + height / 2, masks.float().mean((1, 2)).sqrt()
    return {
        "left": -x,
        "right": x,
        "top": -y,
        "bottom": y,
        "middle": -(x - (x.min() + x.max()) / 2).abs(),
        "nearest": bottom + size,
        "farthest": -bottom - size,
        "largest": size,
        "smallest": -size,
    }[position]


class DescriptionFilter:
    """Selects objects by a referring expression's colors, modifier and positions.

    Args:
        expression: The parsed description.
        encode: Maps names to [names, C] centered and scaled embeddings, on the model's device.
    """

    def __init__(
        self, expression: ReferringExpression, encode: Callable[[Sequence[str]], Tensor]
    ) -> None:
        subject, modifier, self._positions = expression
        self._subject = _encode_phrase(subject, encode)
        self._modifier = _encode_phrase(modifier, encode) if modifier else None
        self._is_plural = bool(PLURAL_PATTERN.search(subject.noun))

    def _compute_match_logits(self, masks: Tensor, output: Prediction) -> Tensor:
        """Return [N] logits, positive for the `masks` that have the colors and the modifier."""
        assert output.features and output.pixels is not None
        patches = F.normalize(output.features.siglip[0].float().flatten(0, 1))
        pixels = F.avg_pool2d(output.pixels[0], UPSAMPLING_FACTOR)
        coverage = compute_patch_coverage(masks)
        pooled = F.normalize(coverage @ patches)
        logits = _compute_color_logits(self._subject, pooled, masks.float(), pixels)
        if self._modifier is None:
            return logits
        # Attend to the patches of each object that resemble the modifier.
        embedding = self._modifier.embedding
        attention = (2 * coverage.clamp(min=1e-6).log() + patches @ embedding).softmax(1)
        attended = F.normalize(attention @ patches)
        attention_maps = attention.unflatten(1, output.features.siglip.shape[1:3])
        weights = masks * F.interpolate(attention_maps[None], masks.shape[1:], mode="bilinear")[0]
        logits += _compute_color_logits(self._modifier, attended, weights, pixels)
        return logits + MODIFIER_WEIGHT * (attended @ embedding + MODIFIER_LOGIT_OFFSET)

    def __call__(self, objects: Candidates, output: Prediction, threshold: float) -> Candidates:
        """Select the objects that the description refers to.

        Args:
            objects: The distinct objects of the description's noun, without unused slots.
            output: The network's output for the image.
            threshold: The minimum score.

        Returns:
            The selected objects, with scores that include how well they match.
        """
        if len(objects.scores) and (self._modifier or self._subject.colors):
            logits = self._compute_match_logits(objects.mask_logits > 0, output)
            scores = objects.scores * logits.sigmoid()
            if not (self._positions or self._is_plural):  # a singular refers to the best match
                scores *= (logits - logits.max()).exp()
            objects = objects._replace(scores=scores).select_rows(scores >= threshold)
        if not (len(objects.scores) and self._positions):
            return objects
        min_score = MIN_POSITION_SCORE_RATIO * objects.scores.max()
        objects = objects.select_rows(objects.scores >= min_score)
        masks = objects.mask_logits > 0
        ranks = torch.stack([_compute_position_ranks(masks, key) for key in self._positions]).sum(0)
        return objects.select_rows(
            ranks >= ranks.mean() if self._is_plural else ranks.argmax()[None]
        )
