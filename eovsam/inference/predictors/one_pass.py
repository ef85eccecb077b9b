"""The EOVSAM predictor, which scores all classes in one forward pass."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

import torch

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.safetensors_format import save_checkpoint
from eovsam.checkpoint.stored_model import (
    WEIGHTS_FILE_NAMES,
    StoredModel,
    find_bundled_model,
    load_model,
)
from eovsam.data.io.images import ImageLike, read_image
from eovsam.inference.background_classes import BackgroundWeights, split_classes
from eovsam.inference.decoders import ExhaustiveDecoder
from eovsam.inference.description_filter import DescriptionFilter
from eovsam.inference.heads.concept_bank import build_bank_head
from eovsam.inference.heads.dense import (
    DenseEvidenceHead,
    DenseObjectHead,
    ParsedClasses,
    flag_fine_tuned_classes,
    parse_descriptions,
)
from eovsam.inference.heads.query import QueryHead
from eovsam.inference.postprocessing.query_candidates import DEFAULT_SCORE_THRESHOLD
from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.inference.prediction import EnsembleWeightPair, ImagePrediction
from eovsam.inference.predictors.base import (
    LoadedImage,
    Predictor,
    PredictorDecoder,
    select_unique_classes,
)
from eovsam.inference.predictors.one_pass_prediction import OnePassPrediction
from eovsam.inference.resizing import ImageGeometry, resize_image, to_network_input
from eovsam.inference.runner import OnePassRunner, build_inference_model
from eovsam.modeling.optimization import compile_layers
from eovsam.modeling.spec import Protocol
from eovsam.runtime.precision import resolve_precision_name
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features, Prediction
from eovsam.structures.vocabulary import Vocabulary
from eovsam.text.class_taxonomy import includes_coco_classes, infer_is_thing
from eovsam.text.encoder import TextEncoder

type OnePassDecoder = PredictorDecoder[QueryHead]


class OnePassPredictor(Predictor[QueryHead]):
    """Runs a snapshot of a one-pass model's weights, taken at construction.

    Args:
        stored: The model.
        device: See `Predictor`.
        size: See `Predictor`.
        precision: See `Predictor`.
        protocol: See `Predictor`.
        compile: Whether to compile the network with `torch.compile`. Only CUDA uses it.

    Attributes:
        runner: Executes the network, with CUDA graphs on a GPU.
        model: The frozen network, `runner.model`.
        text_encoder: Encodes class names.
    """

    ensemble_weights: EnsembleWeightPair

    def __init__(
        self,
        stored: StoredModel,
        *,
        device: str | torch.device | None = None,
        size: int | None = None,
        precision: str = "auto",
        protocol: Protocol = "default",
        compile: bool = False,
    ) -> None:
        super().__init__(device, stored.architecture.size, size, precision, protocol)
        allows_int8 = stored.model.backbone.is_accurate_in_int8
        self._requested_precision = precision
        self.precision_name = resolve_precision_name(precision, self.device, allows_int8)
        if protocol == "release":  # the authors' code runs only the backbone in reduced precision
            self.dtype = torch.float32
        self.stored = stored
        self.runner = self._build_runner()
        self.model, self.ensemble_weights = self.runner.model, self.runner.ensemble_weights
        if compile and self.device.type == "cuda":
            compile_layers(self.model)
        self.text_encoder = TextEncoder(stored, self.device, self.dtype)
        self.postprocessing = self.model.postprocessing
        # A fine-tuned model's own classes have the queries' scores, with or without a dense head.
        self.default_threshold = DEFAULT_SCORE_THRESHOLD
        if self.model.dense_head is not None and includes_coco_classes(stored.training_classes):
            self.default_threshold = self.postprocessing.score_threshold

    def _build_runner(self) -> OnePassRunner:
        stored = self.stored
        stored.prepare_backbone(self.device, self.precision_name)
        model = build_inference_model(stored, self.device, self.dtype)
        return OnePassRunner(model, stored.frozen, self.device, self.dtype)

    def get_fingerprint(self) -> str:
        return self.stored.compute_fingerprint()

    def get_bank_fingerprint(self) -> str:
        return self.stored.compute_bank_fingerprint()

    def preload_text_models(self) -> None:
        self.text_encoder.preload_models()

    def save_pretrained(self, path: str | os.PathLike[str]) -> Path:
        file_path = Path(path)
        if file_path.suffix != ".safetensors":
            file_path /= WEIGHTS_FILE_NAMES[0]
        save_checkpoint(self.stored.to_checkpoint(), file_path)
        return file_path

    def _build_query_head(
        self,
        encoded: EncodedVocabulary,
        names: tuple[str, ...],
        class_indices: Sequence[int] = (),
        background: BackgroundWeights | None = None,
    ) -> QueryHead:
        """Build a head; `class_indices` maps its foreground classes to indices in `names`."""
        text = self.runner.prepare_text(encoded)
        class_indices = tuple(class_indices or range(len(names)))
        if background:
            class_indices += (-1,)
        is_thing = (*encoded.is_thing.tolist(), True)[: len(class_indices)]
        return QueryHead(CategoryMap(names, class_indices, is_thing), self.runner, text, background)

    def _build_exhaustive_head(
        self, encoded: EncodedVocabulary, names: tuple[str, ...], class_indices: Sequence[int]
    ) -> QueryHead:
        """Use per-patch evidence if it applies: to lite's classifier, unless it is fine-tuned."""
        head, arch = self._build_query_head(encoded, names, class_indices), self.model.arch
        if (
            self.model.dense_head is None
            or arch.sam3_parts
            or arch.aggregation == "none"
            or not includes_coco_classes(self.stored.training_classes)
        ):
            return head
        return DenseEvidenceHead(head.categories, head.runner, head.text, head.background)

    def _add_dense_head(self, head: QueryHead, parsed: ParsedClasses) -> DenseObjectHead:
        builder, device = self.text_encoder.class_table_builder, self.device
        uses_queries = flag_fine_tuned_classes(parsed.nouns, self.stored.training_classes)
        table_classes, text = sorted(set(parsed.source_classes)), head.text
        if not all(uses_queries):
            table = builder.build_table(
                [parsed.nouns[index] for index in table_classes],
                is_thing=[head.categories.is_thing[index] for index in table_classes],
            )
            vocabulary = replace(text.vocabulary, class_table=table, noun_table=builder.noun_table)
            text = text._replace(vocabulary=vocabulary.to(device))
        return DenseObjectHead(
            head.categories,
            head.runner,
            text,
            head.background,
            torch.tensor(table_classes, device=device),
            torch.tensor(parsed.source_classes, device=device),
            torch.tensor(uses_queries, device=device) if any(uses_queries) else None,
            {
                index: DescriptionFilter(
                    expression, lambda names: builder.encode_names(names).to(device)
                )
                for index, expression in parsed.expressions.items()
            },
        )

    def _build_vocabulary_head(self, vocabulary: Vocabulary, exhaustive: bool) -> QueryHead:
        class_indices = select_unique_classes(vocabulary, self.protocol)
        training_classes = self.stored.training_classes
        classes = [vocabulary.synonyms[index] for index in class_indices]
        parsed = None
        if self.model.dense_head is not None and not exhaustive:
            parsed = parse_descriptions(classes, training_classes)
            classes = parsed.nouns
        declared_things = [vocabulary.is_thing[index] for index in class_indices]
        is_thing = infer_is_thing(classes, declared_things, training_classes)
        if exhaustive:
            encoded = self.text_encoder(classes, is_thing, self.protocol)
            return self._build_exhaustive_head(encoded, vocabulary.labels, class_indices)
        # The queries must not lose a fine-tuned class to the names that the dense head finds.
        is_included = flag_fine_tuned_classes(classes, training_classes)
        if parsed is None or not any(is_included):
            is_included = [True] * len(classes)
        included_classes = list(compress(classes, is_included))
        split = split_classes(included_classes, training_classes, self.text_encoder.encode_siglip)
        extended_names = dict(zip(included_classes, split.named_classes, strict=True))
        split = split._replace(named_classes=[extended_names.get(key, key) for key in classes])
        encoded = self.text_encoder(
            split.named_classes + [category.names for category in split.background_classes],
            is_thing + [category.is_thing for category in split.background_classes],
            self.protocol,
        )
        background = None
        if split.background_classes or not all(is_included):
            background = BackgroundWeights.from_split(split, encoded.is_seen)
            background.named_weights.mul_(torch.tensor(is_included, device=self.device))
        head = self._build_query_head(encoded, vocabulary.labels, class_indices, background)
        return head if parsed is None else self._add_dense_head(head, parsed)

    def _build_bank_head(self, bank: ConceptBank, exhaustive: bool) -> QueryHead:
        if bank.needs_names and not exhaustive:
            return build_bank_head(
                bank, self._build_vocabulary_head(bank.phrase_vocabulary, exhaustive)
            )
        return build_bank_head(bank, self.prepare_concepts(bank).head)

    def _resolve_bank_model(self, bank: ConceptBank) -> Self:
        """Load the weights of another release of `lite` if they built `bank`."""
        fingerprint, bank_fingerprint = self.get_bank_fingerprint(), bank.header.model
        if (
            fingerprint != bank_fingerprint
            and find_bundled_model(fingerprint)
            and (model_name := find_bundled_model(bank_fingerprint))
        ):
            return type(self)(
                load_model(model_name, self.stored.frozen.sources),
                device=self.device,
                precision=self._requested_precision,
                protocol=self.protocol,
            )
        return super()._resolve_bank_model(bank)

    def prepare_encoded(self, encoded: EncodedVocabulary, names: tuple[str, ...]) -> OnePassDecoder:
        """Prepare precomputed text embeddings, without background classes or dense evidence.

        Args:
            encoded: The text embeddings.
            names: The display name of each class in `encoded`.

        Returns:
            An exhaustive decoder.
        """
        return ExhaustiveDecoder(self._build_query_head(encoded, names))

    def prepare_concepts(self, bank: ConceptBank) -> OnePassDecoder:
        """Prepare a bank's text prompts, without its visual classifier.

        Args:
            bank: A bank built with this model.

        Returns:
            An exhaustive decoder.
        """
        vocabulary = bank.vocabulary
        phrases = [entry.phrases[0].text for entry in bank.header.classes]
        encoded = self.text_encoder.convert_concepts_to_vocabulary(
            bank.concepts, phrases, vocabulary.is_thing
        )
        return self.prepare_encoded(encoded, vocabulary.labels)

    def load_image(self, image: ImageLike) -> LoadedImage:
        original = read_image(image, use_color_profile=self.protocol != "release")
        # On a GPU, Pillow would take a third of the time, and 16-bit arithmetic rounds away the
        # difference between its output and PyTorch's.
        use_pillow = self.device.type != "cuda" or self.dtype == torch.float32
        resized = resize_image(original, self.size, use_pillow)
        return LoadedImage(original, resized, model_token=self.model_token)

    def _extract_features(self, image: LoadedImage) -> Features:
        return self.runner.extract_features(to_network_input(image.resized, self.device))

    def get_geometry(self, image: LoadedImage) -> ImageGeometry:
        if self.protocol == "release":  # the authors' code does not crop the padding
            return super().get_geometry(image)
        return ImageGeometry.from_shapes(image.original.size[::-1], image.resized.shape[:2])

    def _build_prediction(
        self, image: LoadedImage, head: QueryHead, output: Prediction
    ) -> OnePassPrediction:
        geometry = self.get_geometry(image)
        return OnePassPrediction(
            image.original, geometry, head.categories, output, head, self.protocol
        )

    def predict(self, image: LoadedImage, decoder: OnePassDecoder) -> OnePassPrediction:
        head = decoder.head
        for text, output in image.prediction_cache:
            if text is head.text:
                return self._build_prediction(image, head, output)
        pixels = to_network_input(image.resized, self.device)
        output = self.runner.run_network(pixels, head.text, image.features)
        if image.features:
            image.prediction_cache[:] = [(head.text, output)]
        return self._build_prediction(image, head, output)

    def predict_other_classes(
        self, prediction: ImagePrediction, decoder: OnePassDecoder
    ) -> OnePassPrediction:
        assert isinstance(prediction, OnePassPrediction) and prediction.output.pixels is not None
        head, output = decoder.head, prediction.output
        output = self.runner.run_network(prediction.output.pixels, head.text, output.features)
        return replace(prediction, categories=head.categories, output=output, head=head)

    def predict_batch(
        self, images: Sequence[LoadedImage], decoder: OnePassDecoder
    ) -> list[OnePassPrediction]:
        """Run one forward pass per padded shape, so that batching adds no padding to any image."""
        head, predictions = decoder.head, {}
        pixels = [to_network_input(image.resized, self.device) for image in images]
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            if image.features:
                predictions[index] = self.predict(image, decoder)
            else:
                indices_by_shape[pixels[index].shape].append(index)
        for indices in indices_by_shape.values():
            batch_output = self.runner.run_network(
                torch.cat([pixels[index] for index in indices]), head.text
            )
            for batch_index, index in enumerate(indices):
                output = batch_output.select_image(batch_index)
                predictions[index] = self._build_prediction(images[index], head, output)
        return [predictions[index] for index in range(len(images))]


def to_one_pass(predictor: Predictor[Any]) -> OnePassPredictor | None:
    """Return the interface for the features that only one-pass models have.

    These are point and box prompts, visual classifiers, attention maps and ONNX export.

    Args:
        predictor: Any predictor.

    Returns:
        `predictor`, or None if it is vanilla SAM 3.
    """
    return predictor if isinstance(predictor, OnePassPredictor) else None
