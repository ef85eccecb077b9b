"""`Segmenter`, the public entry point for open-vocabulary segmentation."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from eovsam.calibration.build import build_bank
from eovsam.calibration.few_shot import learn_bank
from eovsam.calibration.few_shot_examples import Examples
from eovsam.calibration.settings import CalibrationSettings
from eovsam.calibration.supports import build_supports_from_pairs
from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.data.io.images import ImageLike
from eovsam.inference.decoders import ResultDecoder
from eovsam.inference.interactive import InteractiveSelector
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.prediction import MAP_TASKS
from eovsam.inference.predictors.base import LoadedImage, Predictor
from eovsam.inference.predictors.factory import load_predictor
from eovsam.modeling.spec import Protocol
from eovsam.runtime.precision import disable_autocast
from eovsam.structures.result import Result
from eovsam.structures.vocabulary import Classes, to_vocabulary


class Segmenter:
    """Segments images by class names, concept banks, points or boxes.

    Create one with `from_pretrained`, then call it with an image and a list of class names.

    Args:
        predictor: The loaded model.

    Attributes:
        predictor: The loaded model. For a one-pass model, `predictor.model` is the network.
    """

    def __init__(self, predictor: Predictor[Any]) -> None:
        self.predictor = predictor

    @staticmethod
    def from_pretrained(
        name: str | os.PathLike[str] = "lite",
        *,
        device: str | torch.device | None = None,
        size: int | None = None,
        precision: str = "auto",
        protocol: Protocol = "default",
        compile: bool = False,
        frozen: Mapping[str, str] | None = None,
    ) -> Segmenter:
        """Load a model, downloading its weights if necessary.

        Args:
            name: "lite", "eovsam", "sam3", a checkpoint file, a directory that contains one, a
                Hugging Face hub id, or a .onnx file from `eovsam export`.
            device: "cpu", "cuda", "cuda:N" or "mps". None selects CUDA, then MPS, then the CPU.
            size: The length that an image's longer side is resized to, from 16 to 2048 pixels.
                None uses the model's default, or a concept bank's size when running a bank.
            precision: "auto", "fp32", "bf16", "fp16" or "int8". "auto" selects one for the
                device and the model.
            protocol: "default", or "release" to reproduce the authors' code.
            compile: Whether to compile the network on a CUDA device. The first calls are slower,
                and later calls are faster.
            frozen: Local paths for frozen models, such as
                `{"radio": "c-radio_v4-h_half.pth.tar"}`.

        Returns:
            The segmenter.

        Raises:
            InputError: If an option is invalid, or `device` is unavailable.
            WeightsError: If the weights cannot be found or read.
        """
        options = {"device": device, "size": size, "precision": precision, "protocol": protocol}
        return Segmenter(load_predictor(name, frozen=frozen, compile=compile, **options))

    def save_pretrained(self, path: str | os.PathLike[str]) -> Path:
        """Write the trained weights, without the frozen models or any optimizer state.

        Args:
            path: A .safetensors file, or a directory to write one in.

        Returns:
            The path of the written file, which `from_pretrained` accepts.

        Raises:
            InputError: If the model is "sam3", which has no trained weights.
        """
        return self.predictor.save_pretrained(path)

    @property
    def device(self) -> torch.device:
        """The device that the model runs on."""
        return self.predictor.device

    @property
    def size(self) -> int:
        """The length that an image's longer side is resized to, in pixels. It can be assigned."""
        return self.predictor.size

    @size.setter
    def size(self, size: int) -> None:
        self.predictor.size = size

    def encode(self, image: ImageLike) -> LoadedImage:
        """Run the backbone, the slowest step, once for an image that is used several times.

        Args:
            image: An image in any form that `__call__` accepts, other than an encoded image.

        Returns:
            The encoded image, which `__call__`, `map`, `select` and `learn` accept as an image.

        Raises:
            InputError: If `image` cannot be read.
        """
        return self.predictor.encode_image(image)

    def prepare(self, classes: Classes | ConceptBank, exhaustive: bool = False) -> ResultDecoder:
        """Encode a class list or a concept bank in advance.

        `__call__` does this itself and caches the most recent classes, so `prepare` is useful when
        alternating between several class lists.

        Args:
            classes: Class names or a concept bank, as for `__call__`.
            exhaustive: Whether calls with the returned classes label every pixel.

        Returns:
            The prepared classes, which `__call__`, `map` and `select` accept as `classes`.

        Raises:
            InputError: If `classes` is invalid.
            WeightsError: If the bank was built with another model.
        """
        return self.predictor.prepare(classes, exhaustive)

    def __call__(
        self,
        image: ImageLike | LoadedImage,
        classes: Classes | ConceptBank | ResultDecoder,
        *,
        exhaustive: bool = False,
        tasks: Collection[str] = MAP_TASKS,
        tile: int | None = None,
        threshold: float | None = None,
        min_area: int = 0,
        multiscale: bool = False,
    ) -> Result:
        """Segment one image.

        Args:
            image: A path, a binary file or its bytes, a PIL image, an [H, W, 3] uint8 RGB array, a
                [3, H, W] or [H, W, 3] tensor (uint8, or floats from 0 to 1), or the result of
                `encode`.
            classes: A list of names, in which an inner list holds synonyms; a string such as
                "dog, sofa|couch"; a benchmark's name such as "voc20"; a `ConceptBank`; or the
                result of `prepare`.
            exhaustive: Whether to give every pixel a class, as benchmarks do. Otherwise, pixels
                that match no class get the label -1.
            tasks: One or more of "semantic", "panoptic" and "instance". The result's fields for
                other tasks are None. "sam3" has no instance task.
            tile: If set, a larger image is segmented as overlapping square tiles of this side, at
                least 64 pixels, and the results are merged.
            threshold: The minimum score of an object, from 0 to 1. A lower value detects more
                objects. None uses the model's default, or no limit if every pixel gets a class.
            min_area: The minimum area of an object, in pixels.
            multiscale: Whether to also run on four crops and, if a part is named, on up to eight
                crops around its parent objects. It finds smaller objects and parts, and takes 5 to
                13 times as long. It cannot be combined with `exhaustive`.

        Returns:
            The result, at the image's original size.

        Raises:
            InputError: If `image` cannot be read, or `classes` or an option is invalid.
            WeightsError: If the bank was built with another model.
        """
        pipeline = Pipeline(
            self.predictor,
            classes,
            exhaustive=exhaustive,
            tasks=tasks,
            tile=tile,
            threshold=threshold,
            min_area=min_area,
            multiscale=multiscale,
        )
        return pipeline(image)

    def map(
        self,
        images: Iterable[ImageLike | LoadedImage],
        classes: Classes | ConceptBank | ResultDecoder,
        *,
        batch_size: int | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Segment many images lazily and in batches, while worker threads load the next ones.

        Args:
            images: Any iterable of images, each as for `__call__`.
            classes: As for `__call__`.
            batch_size: The number of images per batch. The default is 8 on a CUDA device without
                `tile`, and otherwise 1.
            **options: The `exhaustive`, `tasks`, `tile`, `threshold`, `min_area` and `multiscale`
                arguments of `__call__`.

        Returns:
            An iterator over one result per image, in order.

        Raises:
            InputError: If `images` is a single image, or `classes` or an option is invalid. The
                iterator raises it on reaching an unreadable image.
            WeightsError: If the bank was built with another model.
        """
        return Pipeline(self.predictor, classes, **options).map(images, batch_size)

    @cached_property
    def _selector(self) -> InteractiveSelector:
        return InteractiveSelector(self.predictor)

    @disable_autocast()
    def select(
        self,
        image: ImageLike | LoadedImage,
        points: Sequence[Sequence[float]] | None = None,
        negative_points: Sequence[Sequence[float]] | None = None,
        box: Sequence[float] | None = None,
        classes: Classes | ConceptBank | ResultDecoder | None = None,
    ) -> Result:
        """Segment the one object that points or a box refer to.

        Args:
            image: As for `__call__`. Use `encode` first to prompt the same image repeatedly.
            points: (x, y) pixel coordinates on the object.
            negative_points: (x, y) pixel coordinates outside the object. The two lists may hold
                at most 64 points in total.
            box: The object's (x0, y0, x1, y1) box, in pixels.
            classes: As for `__call__`. The object gets the best matching class. Without
                `classes`, it is named "object".

        Returns:
            A result with at most one segment, and the fields of all three tasks.

        Raises:
            InputError: If there is neither a point nor a box, if the prompt is malformed or
                outside the image, or if the model is "sam3".
            WeightsError: If the bank was built with another model.
        """
        return self._selector(image, points, negative_points, box, classes)

    @disable_autocast()
    def learn(self, examples: Examples) -> ConceptBank:
        """Build a concept bank that detects objects similar to a few examples.

        The bank leaves all other pixels unlabeled.

        Args:
            examples: A few (image, mask or box) pairs for each class name, as in
                `{"weed": [(image, mask), (image, box)]}`. A mask is [H, W], and a box is
                (x0, y0, x1, y1) in pixels. The names are arbitrary, and images may be encoded.

        Returns:
            The bank, to pass as `classes`.

        Raises:
            InputError: If `examples` is empty or malformed, or if the model is "sam3".
        """
        return learn_bank(self._selector, examples)

    @disable_autocast()
    def calibrate(
        self, pairs: Iterable[tuple[ImageLike, NDArray | None]], classes: Classes, **settings: Any
    ) -> ConceptBank:
        """Build a concept bank that adapts the classes to a domain, from labeled images.

        Args:
            pairs: (image, labels) pairs. Labels are [H, W] class indices, with -1 for pixels to
                ignore; they may be None with `pseudo_labels=True`.
            classes: Class names, as for `__call__`. A class's synonyms are its candidate phrases.
            **settings: Fields of `eovsam.calibration.settings.CalibrationSettings`.

        Returns:
            The bank, to pass as `classes`.

        Raises:
            InputError: If a setting or a label map is invalid, or no pixel has a class.
        """
        vocabulary = to_vocabulary(classes)
        supports = build_supports_from_pairs(pairs, len(vocabulary))
        return build_bank(
            self.predictor, supports, vocabulary, CalibrationSettings.from_mapping(settings)
        )
