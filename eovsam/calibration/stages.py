"""ConceptBank's stages for one class: prototype estimation, support mining and concept fusion."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eovsam.calibration.settings import CalibrationSettings
from eovsam.checkpoint.concept_bank.header import BankClass, BankPhrase, Concept

CLASS_NAME_SCORE_TOLERANCE = 0.02  # the class name stays in the top J if this close to the best
MAX_THRESHOLD_CROPS = 16
Crop = tuple[Image.Image, Tensor]  # an image crop, and its class's [H, W] bool mask


class CalibrationModel(Protocol):
    """The model interface that `calibrate_class` needs."""

    def encode_phrases(self, phrases: Sequence[str]) -> list[Concept]:
        """Encode phrases.

        Args:
            phrases: Candidate phrases.

        Returns:
            One concept per phrase.
        """

    def encode_crop(self, crop: Crop) -> tuple[Any, Tensor]:
        """Run the backbone once on a crop.

        Args:
            crop: The image crop and its mask.

        Returns:
            The features that `predict_score_maps` needs, and the [C] mean feature under the mask.
        """

    def predict_score_maps(
        self, encoded_crop: Any, class_index: int, concepts: Sequence[Concept]
    ) -> Iterable[Tensor]:
        """Segment one class with each of several prompts.

        Args:
            encoded_crop: The first result of `encode_crop`.
            class_index: The class that the concepts describe.
            concepts: Alternative prompts for that class.

        Returns:
            For each concept, [H, W] scores in [0, 1] at the crop's size.
        """


def pool_masked_features(mask: Tensor, features: Tensor) -> Tensor:
    """Average features under a mask.

    Args:
        mask: [H, W] bool.
        features: [h, w, C], spanning the same extent as `mask`.

    Returns:
        [C] float32.
    """
    height, width = features.shape[:2]
    weights = F.adaptive_avg_pool2d(mask[None].to(features.device, torch.float32), (height, width))
    return weights.flatten() @ features.flatten(0, 1).float() / weights.sum()


def rank_by_prototype_similarity(embeddings: Tensor) -> list[int]:
    """Rank embeddings by cosine similarity to their mean direction (stages I and II).

    Args:
        embeddings: [N, C].

    Returns:
        The N indices, most similar first.
    """
    normalized = F.normalize(embeddings)
    return (normalized @ normalized.mean(0)).argsort(descending=True, stable=True).tolist()


def compute_overlap_score(probabilities: Tensor, mask: Tensor, metric: str) -> float:
    """Compute the soft IoU or Dice of a prediction.

    Args:
        probabilities: [H, W] in [0, 1], or bool.
        mask: [H, W] bool ground truth.
        metric: `iou`; any other value selects Dice.

    Returns:
        The score in [0, 1].
    """
    mask = mask.to(probabilities.device)
    intersection, total_area = probabilities[mask].sum(), probabilities.sum() + mask.sum()
    if metric == "iou":
        return float((intersection + 1e-6) / (total_area - intersection + 1e-6))
    return float((2 * intersection + 1e-6) / (total_area + 1e-6))


def compute_fusion_weights(scores: Tensor, settings: CalibrationSettings) -> Tensor:
    """Compute a softmax over the top J phrases that pass the gate (stage III).

    Args:
        scores: [phrases], with the class name at index 0.
        settings: Supplies `top_j`, `gate` and `temperature`.

    Returns:
        [phrases] weights that sum to 1, and are 0 for excluded phrases.
    """
    top_indices = scores.argsort(descending=True, stable=True)[: settings.top_j or None].tolist()
    if 0 not in top_indices and scores[0] >= scores.max() - CLASS_NAME_SCORE_TOLERANCE:
        top_indices[-1] = 0
    logits = torch.full_like(scores, -torch.inf)
    logits[top_indices] = scores[top_indices]
    logits[logits < logits.max() - settings.gate] = -torch.inf
    return (logits / settings.temperature).softmax(0)


def fuse_concepts(concepts: Sequence[Concept], weights: Tensor) -> Concept:
    """Compute the weighted mean at each token position, over the phrases long enough to have it.

    Args:
        concepts: Each phrase's [tokens, C] embeddings, by text encoder.
        weights: [phrases].

    Returns:
        The fused concept, as long as the longest phrase that has non-negligible weight.
    """
    fused = {}
    for key in concepts[0]:
        tokens = pad_sequence([concept[key] for concept in concepts], batch_first=True)
        lengths = torch.tensor([len(concept[key]) for concept in concepts])
        token_weights = weights[:, None] * (torch.arange(tokens.shape[1]) < lengths[:, None])
        total_weights = token_weights.sum(0)
        mean_tokens = (token_weights[..., None] * tokens).sum(0) / total_weights[:, None]
        fused[key] = mean_tokens[total_weights > 1e-6]
    return fused


def fit_score_threshold(
    score_maps: Sequence[Tensor], masks: Sequence[Tensor], base_threshold: float
) -> float:
    """Find the score quantile that maximizes the mean hard Dice, preferring the larger on a tie.

    Args:
        score_maps: Each crop's [H, W] scores.
        masks: Each crop's [H, W] bool ground truth.
        base_threshold: The lower bound of the result.

    Returns:
        The threshold, clamped to [base_threshold, base_threshold + 0.5].
    """
    sampled_scores = torch.cat(
        [scores.flatten()[:: max(scores.numel() // 50_000, 1)].cpu() for scores in score_maps]
    )
    candidates = [0.0, 1.0, *sampled_scores.quantile(torch.linspace(0.02, 0.98, 64)).tolist()]

    def compute_total_dice(threshold: float) -> float:
        return sum(
            compute_overlap_score(scores >= threshold, mask, "dice")
            for scores, mask in zip(score_maps, masks, strict=True)
        )

    _, best_threshold = max((compute_total_dice(threshold), threshold) for threshold in candidates)
    return min(max(best_threshold, base_threshold), base_threshold + 0.5)


def calibrate_class(
    model: CalibrationModel,
    class_index: int,
    phrases: Sequence[str],
    crops: Sequence[Crop],
    settings: CalibrationSettings,
) -> tuple[BankClass, Concept]:
    """Run the three stages for one class, with one backbone pass per crop.

    Args:
        model: The frozen model.
        class_index: The index of the class in the vocabulary.
        phrases: The candidate phrases, with the class name first.
        crops: The class's support crops. If there are none, its name is its only prompt.
        settings: The calibration settings.

    Returns:
        The class's record and its fused concept.
    """
    phrases = phrases if crops else phrases[:1]
    concepts = model.encode_phrases(phrases)
    encoded_crops = [model.encode_crop(crop) for crop in crops]
    ranking = list(range(len(crops)))
    if settings.mining and crops:
        embeddings = torch.stack([embedding for _, embedding in encoded_crops])
        ranking = rank_by_prototype_similarity(embeddings)
    support_indices, held_out_indices = ranking[: settings.top_k], ranking[settings.top_k :]
    held_out_indices = held_out_indices[:: len(held_out_indices) // settings.top_k + 1]

    def predict_crop(crop_index: int, candidates: Sequence[Concept]) -> Iterable[Tensor]:
        return model.predict_score_maps(encoded_crops[crop_index][0], class_index, candidates)

    def compute_mean_scores(crop_indices: Sequence[int], candidates: Sequence[Concept]) -> Tensor:
        scores_by_crop = [
            [
                compute_overlap_score(score_map, crops[index][1], settings.scoring)
                for score_map in predict_crop(index, candidates)
            ]
            for index in crop_indices
        ]
        return torch.tensor(scores_by_crop).mean(0)

    is_scored = bool(crops) and settings.scoring != "none"
    scores = (
        compute_mean_scores(support_indices, concepts) if is_scored else torch.zeros(len(phrases))
    )
    weights = compute_fusion_weights(scores, settings)
    fused_concept = fuse_concepts(concepts, weights)
    threshold = settings.threshold
    if settings.fit_thresholds and crops:
        indices = support_indices[:MAX_THRESHOLD_CROPS]
        score_maps = [
            score_map for index in indices for score_map in predict_crop(index, [fused_concept])
        ]
        masks = [crops[index][1] for index in indices]
        threshold = fit_score_threshold(score_maps, masks, threshold)
    name_score = fused_score = None
    if held_out_indices:
        held_out_scores = compute_mean_scores(held_out_indices, [concepts[0], fused_concept])
        name_score, fused_score = held_out_scores.tolist()
    phrase_records = tuple(
        BankPhrase(text=text, score=score if is_scored else None, weight=weight)
        for text, score, weight in zip(phrases, scores.tolist(), weights.tolist(), strict=True)
    )
    entry = BankClass(
        name=phrases[0],
        phrases=phrase_records,
        supports=len(support_indices),
        threshold=threshold,
        before=name_score,
        after=fused_score,
    )
    return entry, fused_concept
