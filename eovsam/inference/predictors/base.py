"""The interface that one-pass models and vanilla SAM 3 both implement."""

import copy
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, get_args

import torch
from PIL import Image
from torch import Tensor

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.data.io.images import ImageLike
from eovsam.errors import InputError
from eovsam.inference.decoders import (
    ClosedSetDecoder,
    ExhaustiveDecoder,
    OpenSetDecoder,
    ResultDecoder,
)
from eovsam.inference.heads.base import ClassHead
from eovsam.inference.precision import use_inference_precision
from eovsam.inference.prediction import TASKS, EnsembleWeightPair, ImagePrediction
from eovsam.inference.resizing import ImageGeometry
from eovsam.modeling.eovsam import PreparedText
from eovsam.modeling.spec import PostprocessingSettings, Protocol
from eovsam.runtime.gpu_support import find_gpu_support_error
from eovsam.runtime.precision import disable_autocast, resolve_precision, resolve_precision_name
from eovsam.structures.predictions import Prediction
from eovsam.structures.vocabulary import Classes, Vocabulary, to_vocabulary

# The range of the longer side of the network input, in pixels.
MIN_INPUT_SIZE, MAX_INPUT_SIZE = 16, 2048

type PredictorDecoder[HeadT: ClassHead] = ResultDecoder[HeadT, Predictor[HeadT]]


@dataclass(frozen=True)
class LoadedImage:
    """An image that is decoded and resized for one predictor, and optionally encoded.

    Attributes:
        original: The RGB image at its original size.
        resized: [rows, columns, 3] uint8, at the network's input size and without padding.
        features: The model's image features if `Predictor.encode_image` has run, else None.
        model_token: The `Predictor.model_token` of the predictor that loaded the image.
        prediction_cache: For an image encoded by a one-pass model, at most one entry: the most
            recent text input and network output, which a call with other options can reuse.
    """

    original: Image.Image
    resized: Tensor
    features: Any = None
    model_token: object = field(default=None, repr=False)
    prediction_cache: list[tuple[PreparedText, Prediction]] = field(
        default_factory=list, init=False, repr=False
    )


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Parse a device, and check that it is available.

    Args:
        device: "cpu", "cuda", "cuda:N" or "mps". None selects CUDA, then MPS, then the CPU, and
            skips a GPU that PyTorch has no kernels for, with a warning.

    Returns:
        The device.

    Raises:
        InputError: If `device` is malformed, unsupported or unavailable.
    """
    has_mps, choices = torch.backends.mps.is_available(), "cpu, cuda, cuda:N or mps"
    default_device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        resolved = torch.device(device or default_device)
    except RuntimeError as error:
        raise InputError(f"Unknown device {device!r}: expected {choices}.") from error
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(f"No device {resolved}: PyTorch detects {torch.cuda.device_count()} GPUs.")
    if resolved.type == "cuda" and (message := find_gpu_support_error(resolved)):
        if device:
            raise InputError(message)
        warnings.warn(f"{message} Running on the CPU.", stacklevel=2)
        return torch.device("cpu")
    if resolved.type == "mps" and not has_mps:
        raise InputError("No device mps: PyTorch detects no Apple GPU.")
    if resolved.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"The device {resolved} is not supported: expected {choices}.")
    return resolved


def select_unique_classes(vocabulary: Vocabulary, protocol: Protocol) -> list[int]:
    """Select the first of each group of classes that have the same names, ignoring case.

    A duplicate class would split the probability with its first occurrence.

    Args:
        vocabulary: The caller's classes.
        protocol: "release" keeps duplicates, as the authors' code does.

    Returns:
        The indices in `vocabulary` of the classes to run.
    """
    if protocol == "release":
        return list(range(len(vocabulary)))
    first_indices: dict[frozenset[str], int] = {}
    for index, names in enumerate(vocabulary.synonyms):
        first_indices.setdefault(frozenset(name.lower() for name in names), index)
    return list(first_indices.values())


class Predictor[HeadT: ClassHead](ABC):
    """Runs a model on images.

    `prepare` encodes the classes and returns a decoder, `predict` runs the network, and the
    decoder converts the prediction to a result. `Pipeline` chains the three steps.

    Args:
        device: See `resolve_device`.
        default_size: The model's input size, in pixels.
        size: Overrides `default_size`.
        precision: "auto", "fp32", "bf16", "fp16" or "int8".
        protocol: "default", or "release" to reproduce the authors' code.

    Attributes:
        tasks: The tasks that the model supports.
        ensemble_weights: The model's geometric ensemble weights, if it has an ensemble.
        default_threshold: The minimum score of an open-set object, unless the caller sets one.
        postprocessing: The constants of the tensor-only post-processor.
        model_token: Identifies the loaded model. Copies at other sizes have the same token.
        is_size_explicit: Whether the caller set `size`, which then overrides a bank's size.

    Raises:
        InputError: If `device`, `size`, `precision` or `protocol` is invalid.
    """

    tasks: tuple[str, ...] = TASKS
    ensemble_weights: EnsembleWeightPair | None = None
    default_threshold: float
    postprocessing = PostprocessingSettings()

    def __init__(
        self,
        device: str | torch.device | None,
        default_size: int,
        size: int | None,
        precision: str,
        protocol: Protocol,
    ) -> None:
        if protocol not in get_args(Protocol):
            raise InputError(f"protocol must be 'default' or 'release', got {protocol!r}.")
        self.model_token = object()
        self.device, self.protocol = resolve_device(device), protocol
        # Holds only the most recent decoder, keyed by the arguments of `prepare`.
        self._decoder_cache: dict[
            tuple[Vocabulary | ConceptBank, bool], PredictorDecoder[HeadT]
        ] = {}
        self._size, self.is_size_explicit = default_size, False
        if size is not None:
            self.size = size
        self.dtype = resolve_precision(precision, self.device)
        self.precision_name = resolve_precision_name(precision, self.device)

    @property
    def size(self) -> int:
        """The length that an image's longer side is resized to, in pixels."""
        return self._size

    @size.setter
    def size(self, size: int) -> None:
        if not isinstance(size, int) or not MIN_INPUT_SIZE <= size <= MAX_INPUT_SIZE:
            raise InputError(
                f"size must be an integer from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE}, got {size!r}."
            )
        self._size, self.is_size_explicit, self._decoder_cache = size, True, {}

    def copy_with_size(self, size: int) -> Self:
        """Return a predictor with another input size, which shares this one's weights.

        Args:
            size: The input size, in pixels.

        Returns:
            A shallow copy, or this predictor if `size` is its size.

        Raises:
            InputError: If `size` is out of range.
        """
        if size == self.size:
            return self
        predictor = copy.copy(self)
        predictor.size = size
        return predictor

    def use_precision(self) -> AbstractContextManager[None]:
        """Return the autocast and TF32 context in which the network runs."""
        return use_inference_precision(self.device, self.dtype)

    def save_pretrained(self, path: str | os.PathLike[str]) -> Path:
        """Write the trained weights.

        Args:
            path: A .safetensors file or a directory.

        Returns:
            The path of the written file.

        Raises:
            InputError: If the model has no trained weights, as is the case for vanilla SAM 3.
        """
        raise InputError(f"Cannot save to {path}: this model has no trained weights.")

    @abstractmethod
    def get_fingerprint(self) -> str:
        """Return a digest that identifies the model's weights."""

    def get_bank_fingerprint(self) -> str:
        """Return a digest of the weights on which a concept bank's tensors depend."""
        return self.get_fingerprint()

    @abstractmethod
    def preload_text_models(self) -> None:
        """Load the text encoders and keep them in memory, so that new names encode quickly."""

    @abstractmethod
    def load_image(self, image: ImageLike) -> LoadedImage:
        """Decode and resize an image. Worker threads can do this ahead of `predict`.

        Args:
            image: A path, a file or its bytes, a PIL image, or an RGB array or tensor.

        Returns:
            The image, without features.

        Raises:
            InputError: If `image` cannot be read.
        """

    @abstractmethod
    def _extract_features(self, image: LoadedImage) -> object:
        """Compute everything that depends on the image alone."""

    def encode_image(self, image: ImageLike) -> LoadedImage:
        """Load an image and run the backbone, for reuse with several class lists.

        Args:
            image: See `load_image`.

        Returns:
            The image, with features.

        Raises:
            InputError: If `image` cannot be read.
        """
        loaded_image = self.load_image(image)
        return replace(loaded_image, features=self._extract_features(loaded_image))

    def get_geometry(self, image: LoadedImage) -> ImageGeometry:
        """Return the extent of an image within the network input.

        Args:
            image: An image from `load_image`.

        Returns:
            The geometry. By default, the image spans the entire input.
        """
        return ImageGeometry(image.original.height, image.original.width)

    @abstractmethod
    def _build_vocabulary_head(self, vocabulary: Vocabulary, exhaustive: bool) -> HeadT: ...

    @abstractmethod
    def _build_bank_head(self, bank: ConceptBank, exhaustive: bool) -> HeadT: ...

    def _resolve_bank_model(self, bank: ConceptBank) -> Self:
        """Return a predictor with the weights that built `bank`, or raise WeightsError."""
        bank.check_model(self.get_bank_fingerprint())
        return self

    def _resolve_bank_predictor(self, bank: ConceptBank) -> Self:
        """Return the predictor for `bank`, at the bank's size unless the caller set a size."""
        predictor = self._resolve_bank_model(bank)
        size = self.size if self.is_size_explicit else bank.header.size or predictor.size
        return predictor.copy_with_size(size)

    def _build_decoder(
        self, classes: Vocabulary | ConceptBank, exhaustive: bool
    ) -> PredictorDecoder[HeadT]:
        if not isinstance(classes, ConceptBank):
            head = self._build_vocabulary_head(classes, exhaustive)
            return ExhaustiveDecoder(head) if exhaustive else OpenSetDecoder(head)
        predictor = self._resolve_bank_predictor(classes)
        head = predictor._build_bank_head(classes, exhaustive)
        # A cached decoder that referred to `self` would delay freeing the weights.
        bank_predictor: Predictor[HeadT] | None = None if predictor is self else predictor
        if exhaustive:
            return ExhaustiveDecoder(head, bank_predictor)
        if classes.header.covers_image:
            return ClosedSetDecoder(head, bank_predictor)
        return OpenSetDecoder(head, bank_predictor)

    @disable_autocast()
    def prepare(
        self, classes: Classes | ConceptBank | PredictorDecoder[HeadT], exhaustive: bool = False
    ) -> PredictorDecoder[HeadT]:
        """Encode a class list or a concept bank. The most recent result is cached.

        Args:
            classes: Class names, a bank, or a decoder from an earlier call.
            exhaustive: Whether to label every pixel, as benchmarks do. An exhaustive decoder in
                `classes` stays exhaustive.

        Returns:
            The decoder for the output mode that `classes` and `exhaustive` select.

        Raises:
            InputError: If `classes` is invalid, or if `exhaustive` is set for a decoder that was
                prepared with background classes.
            WeightsError: If the bank was built with another model.
        """
        if isinstance(classes, ResultDecoder):
            if not exhaustive:
                return classes
            if classes.categories.has_background:
                raise InputError(
                    "exhaustive=True requires `classes` from prepare(..., exhaustive=True); "
                    "these were prepared without it."
                )
            return ExhaustiveDecoder(classes.head, classes.bank_predictor)
        source = classes if isinstance(classes, ConceptBank) else to_vocabulary(classes)
        decoder = self._decoder_cache.get((source, exhaustive))
        if decoder is None:
            decoder = self._build_decoder(source, exhaustive)
            self._decoder_cache = {(source, exhaustive): decoder}
        return decoder

    @abstractmethod
    def predict(self, image: LoadedImage, decoder: PredictorDecoder[HeadT]) -> ImagePrediction:
        """Run the network on one image.

        Args:
            image: An image from `load_image` or `encode_image`.
            decoder: The classes, from `prepare`.

        Returns:
            The prediction, which can be decoded repeatedly.
        """

    def predict_other_classes(
        self, prediction: ImagePrediction, decoder: PredictorDecoder[HeadT]
    ) -> ImagePrediction:
        """Run the network on the image of an earlier prediction, reusing its features if possible.

        Args:
            prediction: A prediction of this predictor.
            decoder: The other classes, from `prepare`.

        Returns:
            The prediction for those classes.
        """
        return self.predict(self.load_image(prediction.image), decoder)

    def predict_batch(
        self, images: Sequence[LoadedImage], decoder: PredictorDecoder[HeadT]
    ) -> Sequence[ImagePrediction]:
        """Run the network on several images.

        Args:
            images: Images from `load_image` or `encode_image`.
            decoder: The classes, from `prepare`.

        Returns:
            One prediction per image, in order.
        """
        return [self.predict(image, decoder) for image in images]
