"""Implementations of `CalibrationModel` for one-pass models and for vanilla SAM 3."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.calibration.stages import CalibrationModel, Crop, pool_masked_features
from eovsam.checkpoint.concept_bank.header import Concept
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.inference.resizing import ImageGeometry, iterate_mask_bands, to_network_input
from eovsam.modeling.classifiers import compute_geometric_ensemble
from eovsam.structures.predictions import Features
from eovsam.structures.vocabulary import Vocabulary

if TYPE_CHECKING:
    from eovsam.inference.predictors.sam3 import Sam3Predictor

# The SAM 3 queries that contribute to a score map during calibration.
SAM3_TOP_K_QUERIES = 100
SAM3_MIN_QUERY_SCORE = 0.1


class EncodedCrop(NamedTuple):
    """A crop after a one-pass model's backbone.

    Attributes:
        features: The backbone features.
        pixels: [1, 3, H, W] padded network input.
        geometry: The crop's size, and the fraction of the padded input that it fills.
    """

    features: Features
    pixels: Tensor
    geometry: ImageGeometry


class OnePassAdapter(CalibrationModel):
    """Scores all of a class's phrases in one forward pass, each against the other class names.

    Args:
        predictor: The one-pass model.
        vocabulary: All classes being calibrated.
    """

    def __init__(self, predictor: OnePassPredictor, vocabulary: Vocabulary) -> None:
        self.predictor = predictor
        self.class_names = [names[0] for names in vocabulary.synonyms]
        self.name_concepts = self.encode_phrases(self.class_names)

    def encode_phrases(self, phrases: Sequence[str]) -> list[Concept]:
        return self.predictor.text_encoder.encode_concepts(phrases)

    def encode_crop(self, crop: Crop) -> tuple[EncodedCrop, Tensor]:
        crop_image, mask = crop
        image = self.predictor.encode_image(crop_image)
        pixels, features = to_network_input(image.resized, self.predictor.device), image.features
        geometry = self.predictor.get_geometry(image)
        # Pad the mask in the same proportion as the network input.
        pad_bottom = round(geometry.height / geometry.coverage[0]) - geometry.height
        pad_right = round(geometry.width / geometry.coverage[1]) - geometry.width
        padded_mask = F.pad(mask, (0, pad_right, 0, pad_bottom))
        embedding = pool_masked_features(padded_mask, features.siglip[0])
        return EncodedCrop(features, pixels, geometry), embedding

    def predict_score_maps(
        self, encoded_crop: EncodedCrop, class_index: int, concepts: Sequence[Concept]
    ) -> Iterator[Tensor]:
        predictor, geometry, phrase_count = self.predictor, encoded_crop.geometry, len(concepts)
        other_classes = [index for index in range(len(self.class_names)) if index != class_index]
        names = [self.class_names[index] for index in [class_index] * phrase_count + other_classes]
        vocabulary = predictor.text_encoder.convert_concepts_to_vocabulary(
            [*concepts, *(self.name_concepts[index] for index in other_classes)], names
        )
        with predictor.use_precision():
            output = predictor.model(
                encoded_crop.pixels, vocabulary, features=encoded_crop.features
            )
        sam_logits, siglip_logits = output.sam_logits[0, -1], output.siglip_logits[0, -1]
        objectness = 1 - sam_logits.softmax(-1)[:, -1]
        phrase_scores = []
        for phrase_index in range(phrase_count):
            columns = [phrase_index, *range(phrase_count, len(names))]
            probabilities = compute_geometric_ensemble(
                sam_logits[:, [*columns, -1]],
                siglip_logits[:, columns],
                vocabulary.is_seen[columns],
                predictor.ensemble_weights,
            )[:, :-1]
            phrase_scores.append(objectness * probabilities[:, 0] / probabilities.sum(1))
        query_weights = torch.stack([*phrase_scores, objectness], 1)  # [queries, phrases + 1]
        bands = iterate_mask_bands(output.mask_logits[0, -1], geometry)
        pixel_sums = torch.cat([band.masks @ query_weights for band in bands])
        pixel_scores = pixel_sums[:, :-1] / (pixel_sums[:, -1:] + 1e-6)  # [H * W, phrases]
        yield from pixel_scores.T.unflatten(1, (geometry.height, geometry.width))


class Sam3Adapter(CalibrationModel):
    """Scores each phrase with a separate pass of vanilla SAM 3's detector.

    Args:
        predictor: The SAM 3 model.
    """

    def __init__(self, predictor: Sam3Predictor) -> None:
        self.predictor = predictor

    def encode_phrases(self, phrases: Sequence[str]) -> list[Concept]:
        return [{"sam3": tokens} for tokens in self.predictor.token_encoder(phrases)]

    def encode_crop(self, crop: Crop) -> tuple[tuple[Tensor, ImageGeometry], Tensor]:
        crop_image, mask = crop
        detector = self.predictor.detector
        with self.predictor.use_precision():
            trunk_tokens = detector.run_trunk(self.predictor.load_image(crop_image).resized)
            coarse_features = detector.compute_coarse_level(trunk_tokens)
        embedding = pool_masked_features(mask, coarse_features[0].permute(1, 2, 0))
        # Keep the trunk's output, on the CPU: the neck's feature maps are five times as large.
        return (trunk_tokens.cpu(), ImageGeometry(*mask.shape)), embedding

    def predict_score_maps(
        self,
        encoded_crop: tuple[Tensor, ImageGeometry],
        class_index: int,
        concepts: Sequence[Concept],
    ) -> Iterator[Tensor]:
        trunk_tokens, geometry = encoded_crop
        with self.predictor.use_precision():
            features = self.predictor.detector.compute_image_features(trunk_tokens)
        prompts = [concept["sam3"] for concept in concepts]
        for output in self.predictor.detect_prompts(features, prompts):
            yield output.compute_concept_map(geometry, SAM3_TOP_K_QUERIES, SAM3_MIN_QUERY_SCORE)
