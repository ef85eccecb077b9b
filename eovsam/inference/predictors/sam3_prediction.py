"""Vanilla SAM 3's prediction for one image, which is decoded one prompt at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eovsam.checkpoint.concept_bank.header import BankHeader
from eovsam.inference.heads.base import ClassHead
from eovsam.inference.postprocessing.panoptic import PanopticCanvas
from eovsam.inference.postprocessing.semantic import (
    MIN_QUERY_SCORE,
    CategoryMap,
    ClassMaps,
    PendingMaps,
)
from eovsam.inference.prediction import MAP_TASKS, EnsembleWeightPair, ImagePrediction
from eovsam.inference.predictors.sam3_detector import Sam3ImageFeatures, Sam3PromptOutput
from eovsam.inference.resizing import ImageGeometry, iterate_mask_bands
from eovsam.runtime.host_transfer import AsyncHostTransfer
from eovsam.structures.candidates import Candidates, concatenate_candidates
from eovsam.structures.result import Result

BANK_QUERY_COUNT = 30  # the top-scoring queries of a prompt that form its concept map


@dataclass(frozen=True)
class Sam3Head(ClassHead):
    """Classes encoded as SAM 3 text prompts.

    Attributes:
        prompt_tokens: The tokens of each prompt, [tokens, width]. Each synonym is one prompt.
        prompt_classes: The class index of each prompt.
        bank_header: The bank's settings, if the prompts come from a concept bank.
    """

    prompt_tokens: list[Tensor]
    prompt_classes: list[int]
    bank_header: BankHeader | None = None


class IncrementalPanopticCanvas(PanopticCanvas):
    """A panoptic canvas that takes one prompt at a time, so memory does not grow with prompts.

    Args:
        geometry: The image's extent within the network input.
        device: The device of the masks.
    """

    def __init__(self, geometry: ImageGeometry, device: torch.device) -> None:
        empty = torch.empty(0, device=device)
        super().__init__(empty, empty.long(), empty.long(), geometry)
        self.geometry = geometry
        self.max_scores = torch.full(self.assignments.shape, -1.0, device=device)

    def add_queries(
        self, class_index: int, query_indices: Tensor, scores: Tensor, mask_logits: Tensor
    ) -> None:
        """Assign to one prompt's queries the pixels where they exceed all earlier queries.

        Args:
            class_index: The prompt's class.
            query_indices: [N] indices among the prompt's queries.
            scores: [N] scores of those queries.
            mask_logits: [N, h, w] masks of those queries.
        """
        areas = torch.zeros_like(query_indices)
        for band in iterate_mask_bands(mask_logits, self.geometry):
            band_scores, best_queries = (band.masks * scores).max(1)
            inside = band.masks >= 0.5
            is_covered = inside.gather(1, best_queries[:, None])[:, 0]
            new_assignments = 2 * (best_queries + len(self.scores)) + is_covered
            max_scores = self.max_scores[band.rows].view(-1)
            assignments = self.assignments[band.rows].view(-1)
            assignments[:] = new_assignments.where(band_scores > max_scores, assignments)
            max_scores.clamp_(min=band_scores)
            areas += inside.sum(0)
        self.scores = torch.cat((self.scores, scores))
        self.query_indices = torch.cat((self.query_indices, query_indices))
        self.classes = F.pad(self.classes, (0, len(scores)), value=class_index)
        self.mask_areas = torch.cat((self.mask_areas, areas))

    def to_result(self, categories: CategoryMap) -> Result:
        """Build the panoptic result.

        Args:
            categories: The classes of the prompts.

        Returns:
            A result with `segment_map` and `segments`.
        """
        tensors = self.build_segments(*categories.get_tensors(self.max_scores.device))
        return PendingMaps(categories.names, AsyncHostTransfer(tensors)).wait_for_result()


def _compute_score_map(
    output: Sam3PromptOutput,
    bank_header: BankHeader | None,
    geometry: ImageGeometry,
    min_score: Tensor | float,
) -> Tensor:
    """Return one prompt's semantic scores [H, W]. Values below `min_score` may be too low."""
    if bank_header:
        return output.compute_concept_map(geometry, BANK_QUERY_COUNT, bank_header.confidence)
    query_indices = (output.scores > min_score).nonzero()[:, 0]
    weights = output.get_mask_weights(query_indices)
    maps = output.compute_mask_logits(query_indices).sigmoid_().mul_(weights[:, None, None])
    size = geometry.height, geometry.width
    return F.interpolate(maps.amax(0)[None, None], size, mode="bilinear")[0, 0]


def _gather_class_thresholds(bank_header: BankHeader, labels: Tensor) -> Tensor:
    thresholds = [entry.threshold for entry in bank_header.classes]
    return torch.tensor(thresholds, device=labels.device)[labels]


@dataclass(frozen=True)
class Sam3Prediction(ImagePrediction):
    """Image features and prompts. The detector runs during decoding, which bounds memory.

    Attributes:
        features: The image features that all prompts share.
        head: The prompts.
        detect_prompts: `Sam3Predictor.detect_prompts`.
    """

    features: Sam3ImageFeatures
    head: Sam3Head
    detect_prompts: Callable[[Sam3ImageFeatures, Sequence[Tensor]], Iterator[Sam3PromptOutput]]

    @property
    def _device(self) -> torch.device:
        return self.features.levels[0].device

    def _iterate_prompt_outputs(
        self, canvas: IncrementalPanopticCanvas | None = None
    ) -> Iterator[tuple[int, Sam3PromptOutput]]:
        """Yield each prompt's class index and output, after adding its queries to `canvas`."""
        outputs = self.detect_prompts(self.features, self.head.prompt_tokens)
        for class_index, output in zip(self.head.prompt_classes, outputs, strict=True):
            if canvas and len(indices := (output.scores > MIN_QUERY_SCORE).nonzero()[:, 0]):
                mask_logits = output.compute_mask_logits(indices)[:-1]
                canvas.add_queries(class_index, indices, output.scores[indices], mask_logits)
            yield class_index, output

    @torch.no_grad()
    def generate_candidates(self, threshold: float) -> Candidates:
        """Return each prompt's queries, plus its semantic map for stuff or if no query passes."""
        empty = torch.empty(0, dtype=torch.long, device=self._device)
        empty_masks = torch.empty(0, *self.features.levels[0].shape[2:], device=self._device)
        candidates = Candidates(empty_masks, empty, empty.float(), empty)
        for class_index, output in self._iterate_prompt_outputs():
            if output.presence < threshold:  # the presence score bounds all scores
                continue
            query_indices = (output.scores >= threshold).nonzero()[:, 0]
            source_queries = F.pad(query_indices, (0, 1), value=-1)
            prompt_candidates = Candidates(
                output.compute_mask_logits(query_indices),
                torch.full_like(source_queries, class_index),
                output.get_mask_weights(query_indices),
                source_queries,
            )
            if self.categories.is_thing[class_index] and len(query_indices):
                prompt_candidates = prompt_candidates.select_rows(list(range(len(query_indices))))
            candidates = concatenate_candidates((candidates, prompt_candidates))
            candidates = candidates.select_top_scoring(threshold)
        return candidates

    @torch.no_grad()
    def _decode_maps(self, tasks: Collection[str]) -> tuple[Result, Tensor]:
        """Return the result and the maximum class score [H, W].

        A running maximum avoids allocating the [classes, H, W] score volume.
        """
        bank_header = self.head.bank_header
        semantic, panoptic = "semantic" in tasks, "panoptic" in tasks
        canvas = IncrementalPanopticCanvas(self.geometry, self._device)
        max_scores = torch.zeros_like(canvas.max_scores)
        labels = torch.zeros_like(canvas.assignments)
        for class_index, output in self._iterate_prompt_outputs(canvas if panoptic else None):
            # A map is bounded by its weight, so one below the lowest pixel score changes no label.
            if semantic and output.presence > (min_score := max_scores.min()):
                scores = _compute_score_map(output, bank_header, self.geometry, min_score)
                labels.masked_fill_(scores > max_scores, class_index)
                max_scores.clamp_(min=scores)
        if bank_header and bank_header.background is not None:
            is_background = max_scores < _gather_class_thresholds(bank_header, labels)
            labels.masked_fill_(is_background, bank_header.background)
        result = canvas.to_result(self.categories) if panoptic else Result(self.categories.names)
        return replace(result, labels=labels.cpu().numpy() if semantic else None), max_scores

    def start_decoding(
        self, tasks: Collection[str], ensemble_weights: EnsembleWeightPair | None = None
    ) -> Callable[[], Result]:
        result, _ = self._decode_maps(tasks)
        return lambda: result

    def decode_with_confidence(self) -> tuple[Result, NDArray]:
        result, max_scores = self._decode_maps(MAP_TASKS)
        return result, max_scores.cpu().numpy()

    @torch.no_grad()
    def decode_tile(self) -> tuple[ClassMaps, Result]:
        bank_header, class_indices = self.head.bank_header, self.head.prompt_classes
        canvas = IncrementalPanopticCanvas(self.geometry, self._device)
        mask_height, mask_width = self.features.levels[0].shape[2:]
        mask_geometry = ImageGeometry(mask_height, mask_width)
        scores = torch.stack(
            [
                _compute_score_map(output, bank_header, mask_geometry, MIN_QUERY_SCORE)
                for _, output in self._iterate_prompt_outputs(canvas)
            ]
        )
        if bank_header and bank_header.background is not None:
            max_scores, labels = scores.max(0)
            thresholds = _gather_class_thresholds(bank_header, labels)
            scores = torch.cat((scores, thresholds[None] * (max_scores < thresholds)))
            class_indices = [*class_indices, bank_header.background]
        maps = ClassMaps(torch.tensor(class_indices, device=self._device), scores, self.geometry)
        return maps, canvas.to_result(self.categories)

    def compute_class_scores(self) -> Tensor:
        """Return one-hot scores, since decoding keeps only a running maximum."""
        labels = torch.tensor(self.decode(["semantic"]).labels)
        class_indices = torch.arange(len(self.categories.names))[:, None, None]
        return (labels == class_indices).to(self._device, torch.float32)
