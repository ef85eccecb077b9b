"""Vanilla SAM 3 as an open-vocabulary predictor, with one detector pass per class name."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.concept_bank.header import SAM3_FINGERPRINT_PREFIX
from eovsam.checkpoint.frozen import VANILLA_SAM3_PARTS, FrozenParts
from eovsam.data.io.images import ImageLike, read_image
from eovsam.errors import InputError
from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.inference.prediction import MAP_TASKS
from eovsam.inference.predictors import sam3_detector
from eovsam.inference.predictors.base import (
    LoadedImage,
    Predictor,
    PredictorDecoder,
    select_unique_classes,
)
from eovsam.inference.predictors.sam3_detector import (
    Sam3Detector,
    Sam3ImageFeatures,
    Sam3PromptOutput,
)
from eovsam.inference.predictors.sam3_prediction import Sam3Head, Sam3Prediction
from eovsam.modeling.optimization import freeze_module, pack_linears
from eovsam.modeling.spec import Protocol
from eovsam.structures.vocabulary import Vocabulary
from eovsam.text.class_taxonomy import infer_is_thing
from eovsam.text.encoder import Sam3TokenEncoder

# SAM 3 scores each name independently, so it needs a threshold but no background classes.
SAM3_SCORE_THRESHOLD = 0.5
# By device type. Other devices use 1, since a CPU is fastest when activations fit in its cache.
PROMPT_BATCH_SIZES = {"cuda": 16}


def _build_categories(vocabulary: Vocabulary) -> CategoryMap:
    is_thing = infer_is_thing(vocabulary.synonyms, vocabulary.is_thing, ())
    return CategoryMap(vocabulary.labels, tuple(range(len(vocabulary))), tuple(is_thing))


class Sam3Predictor(Predictor[Sam3Head]):
    """Runs vanilla SAM 3. It has no instance task, and only one input size.

    Args:
        source: The path or hub location of SAM 3's checkpoint.
        device: See `Predictor`.
        size: See `Predictor`.
        precision: See `Predictor`. The 8-bit precisions are not supported.
        protocol: See `Predictor`.

    Attributes:
        detector: The image model.
        token_encoder: Maps names to prompt tokens.

    Raises:
        InputError: If an option is invalid.
    """

    tasks = MAP_TASKS
    default_threshold = SAM3_SCORE_THRESHOLD

    def __init__(
        self,
        source: str,
        *,
        device: str | torch.device | None = None,
        size: int | None = None,
        precision: str = "auto",
        protocol: Protocol = "default",
    ) -> None:
        super().__init__(device, sam3_detector.VIT_CONFIG["image_size"], size, precision, protocol)
        if precision == "int8":
            raise InputError(f"Vanilla SAM 3 does not support precision={precision!r}.")
        self.frozen = FrozenParts(VANILLA_SAM3_PARTS, {"sam3": source})
        model = sam3_detector.build_empty_model()
        self.frozen.load_into(model, "sam3_image")
        self.detector = Sam3Detector(
            pack_linears(freeze_module(model, self.device, self.dtype)), self.device, self.dtype
        )
        self.token_encoder = Sam3TokenEncoder(self.frozen, self.device)

    def get_fingerprint(self) -> str:
        return SAM3_FINGERPRINT_PREFIX + self.frozen.get_fingerprint("sam3_image")

    def preload_text_models(self) -> None:
        self.token_encoder.preload_model()

    def load_image(self, image: ImageLike) -> LoadedImage:
        required_size = sam3_detector.VIT_CONFIG["image_size"]
        if self.size != required_size:
            raise InputError(f"size must be {required_size} for SAM 3, got {self.size}.")
        original = read_image(image, use_color_profile=self.protocol != "release")
        resized = np.array(original.resize((self.size, self.size), Image.Resampling.BILINEAR))
        return LoadedImage(original, torch.from_numpy(resized), model_token=self.model_token)

    def _build_vocabulary_head(self, vocabulary: Vocabulary, exhaustive: bool) -> Sam3Head:
        class_indices = select_unique_classes(vocabulary, self.protocol)
        prompt_classes, names = zip(
            *((index, name) for index in class_indices for name in vocabulary.synonyms[index]),
            strict=True,
        )
        prompt_tokens = self.token_encoder(names)
        return Sam3Head(_build_categories(vocabulary), prompt_tokens, list(prompt_classes))

    def _build_bank_head(self, bank: ConceptBank, exhaustive: bool) -> Sam3Head:
        prompt_tokens = [concept["sam3"] for concept in bank.concepts]
        prompt_classes = list(range(len(prompt_tokens)))
        categories = _build_categories(bank.vocabulary)
        return Sam3Head(categories, prompt_tokens, prompt_classes, bank.header)

    @torch.no_grad()
    def _extract_features(self, image: LoadedImage) -> Sam3ImageFeatures:
        with self.use_precision():
            return self.detector.compute_image_features(self.detector.run_trunk(image.resized))

    def detect_prompts(
        self, features: Sam3ImageFeatures, prompts: Sequence[Tensor]
    ) -> Iterator[Sam3PromptOutput]:
        """Run the detector for each prompt, lazily and in batches.

        Args:
            features: The features of one image.
            prompts: The text tokens of each prompt, [tokens, width].

        Yields:
            The output of each prompt, in order.
        """
        batch_size = PROMPT_BATCH_SIZES.get(self.device.type, 1)
        for start in range(0, len(prompts), batch_size):
            with self.use_precision():
                outputs = self.detector.detect_batch(features, prompts[start : start + batch_size])
            yield from outputs

    def predict(self, image: LoadedImage, decoder: PredictorDecoder[Sam3Head]) -> Sam3Prediction:
        return Sam3Prediction(
            image.original,
            self.get_geometry(image),
            decoder.categories,
            image.features or self._extract_features(image),
            decoder.head,
            self.detect_prompts,
        )
