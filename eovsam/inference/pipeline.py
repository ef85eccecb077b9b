"""The prepare, predict and decode steps that turn images into results."""

import operator
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, compress
from numbers import Integral
from typing import Any, NoReturn

from PIL import Image

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.data.io.images import ImageLike, read_image
from eovsam.errors import InputError
from eovsam.inference.decoders import DecodeOptions, OpenSetDecoder, PendingResult, ResultDecoder
from eovsam.inference.multiscale import MultiscaleSelector
from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.inference.prediction import MAP_TASKS, EnsembleWeightPair, ImagePrediction
from eovsam.inference.predictors.base import LoadedImage, Predictor
from eovsam.inference.tiling import check_tile_size
from eovsam.runtime.experimental import is_experimental_cuda_enabled
from eovsam.runtime.precision import disable_autocast
from eovsam.structures.result import Result, check_filter_limits
from eovsam.structures.vocabulary import Classes
from eovsam.utils.concurrency import map_with_prefetch

# By device type. Other devices use 1, since a CPU is fastest when activations fit in its cache.
BATCH_SIZES = {"cuda": 8}


def attach_image(image: Image.Image, result: Result, categories: CategoryMap) -> Result:
    """Attach the image and the thing flags to a result, and clear its no-data pixels.

    Args:
        image: The original image. Its `info["no_data"]` is an optional [H, W] bool mask.
        result: The decoded result.
        categories: The classes that `result` was decoded with.

    Returns:
        The completed result.
    """
    result = replace(result, class_is_thing=categories.class_is_thing, image=image)
    no_data = image.info.get("no_data")
    return result if no_data is None else result.remove_pixels(no_data)


def _snapshot_images(
    images: Iterable[ImageLike | LoadedImage],
) -> Iterator[ImageLike | LoadedImage | Exception]:
    """Yield each item of `images`, copying arrays and open files, which the iterator may reuse.

    An iteration error is yielded as the last item.
    """
    try:
        for image in images:
            if isinstance(image, str | bytes | os.PathLike | LoadedImage):
                yield image
            else:
                yield read_image(image)
    except Exception as error:
        yield error


def _raise_error(error: Exception) -> NoReturn:
    raise error


class Pipeline:
    """Segments images with one predictor, one class list and one set of options.

    Args:
        predictor: The model.
        classes: Class names, a concept bank, or a decoder from `Predictor.prepare`.
        exhaustive: Whether to label every pixel, as benchmarks do.
        tasks: One or more of the predictor's tasks.
        tile: The side of the overlapping tiles that larger images are split into, in pixels.
        threshold: The minimum object score, from 0 to 1. None uses the model's default.
        min_area: The minimum object area, in pixels.
        multiscale: Whether to also run on crops; see `MultiscaleSelector`.

    Attributes:
        predictor: The predictor that runs `classes`. A bank may need another size or weights.
        decoder: The prepared classes.
        batch_size: The default batch size of `map`.

    Raises:
        InputError: If `classes` or an option is invalid.
        WeightsError: If the bank was built with another model.
    """

    def __init__(
        self,
        predictor: Predictor[Any],
        classes: Classes | ConceptBank | ResultDecoder,
        *,
        exhaustive: bool = False,
        tasks: Collection[str] = MAP_TASKS,
        tile: int | None = None,
        threshold: float | None = None,
        min_area: int = 0,
        multiscale: bool = False,
    ) -> None:
        task_list = [tasks] if isinstance(tasks, str) else list(tasks)
        if not task_list or not set(task_list) <= set(predictor.tasks):
            raise InputError(
                f"tasks must be one or more of {', '.join(predictor.tasks)}, got {tasks!r}."
            )
        check_tile_size(tile)
        check_filter_limits(0 if threshold is None else threshold, min_area)
        self.tile_size = tile
        self.decoder = predictor.prepare(classes, exhaustive)
        self.predictor = self.decoder.bank_predictor or predictor
        self.batch_size = 1 if tile or multiscale else BATCH_SIZES.get(predictor.device.type, 1)
        default_threshold = self.decoder.head.default_threshold or self.predictor.default_threshold
        self.options = DecodeOptions(
            tasks=task_list,
            candidate_threshold=default_threshold if threshold is None else threshold,
            min_score=threshold or 0,
            min_area=min_area,
        )
        if multiscale:
            if not isinstance(self.decoder, OpenSetDecoder):
                raise InputError(
                    "multiscale=True finds more objects, so it cannot be combined with "
                    "exhaustive=True or with a bank that labels every pixel. Use `tile` instead."
                )
            selector = MultiscaleSelector(self.predictor, self.decoder)
            self.options = self.options._replace(select_objects=selector)

    def load_image(self, image: ImageLike | LoadedImage) -> LoadedImage:
        """Decode and resize an image. A `LoadedImage` of another model or size is reloaded.

        Args:
            image: The image.

        Returns:
            The image, loaded for this pipeline's predictor.

        Raises:
            InputError: If `image` cannot be read.
        """
        if not isinstance(image, LoadedImage):
            return self.predictor.load_image(image)
        is_same_model = image.model_token is self.predictor.model_token
        if is_same_model and max(image.resized.shape[:2]) == self.predictor.size:
            return image
        return self.predictor.load_image(image.original)

    def predict(self, image: LoadedImage) -> ImagePrediction:
        """Run the network on one image, without tiling.

        Args:
            image: An image from `load_image`.

        Returns:
            The prediction, for one or more calls of `decode`.
        """
        return self.predictor.predict(image, self.decoder)

    @disable_autocast()
    def decode(
        self, prediction: ImagePrediction, ensemble_weights: EnsembleWeightPair | None = None
    ) -> Result:
        """Convert a prediction to a result.

        Args:
            prediction: A prediction from `predict`.
            ensemble_weights: Overrides the model's weights in exhaustive mode.

        Returns:
            The filtered result, with the fields of the requested tasks.
        """
        options = self.options._replace(ensemble_weights=ensemble_weights)
        (pending_result,) = self.decoder.start_batch([prediction], options)
        return self._finalize_result(pending_result, prediction.image)

    @disable_autocast()
    def _finalize_result(self, pending_result: PendingResult, image: Image.Image) -> Result:
        result = attach_image(image, pending_result(), self.decoder.categories)
        if self.options.min_score or self.options.min_area:
            result = self.decoder.filter_result(result, self.options)
        return result.select_tasks(self.options.tasks)

    def _segment_tiled_image(self, image: Image.Image) -> PendingResult:
        assert self.tile_size
        result = self.decoder.decode_tiled_image(
            image,
            int(self.tile_size),
            lambda tile: self.predict(self.predictor.load_image(tile)),
            self.options,
        )
        return lambda: result

    @disable_autocast()
    def start_batch(self, images: Sequence[LoadedImage]) -> list[PendingResult]:
        """Enqueue the device work for several images. Those that need no tiling run as one batch.

        Args:
            images: Images from `load_image`.

        Returns:
            For each image, a function that finishes its result. Any thread may call it.
        """
        is_untiled = [
            not self.tile_size or max(image.original.size) <= self.tile_size for image in images
        ]
        predictions = self.predictor.predict_batch(list(compress(images, is_untiled)), self.decoder)
        untiled_results = iter(self.decoder.start_batch(predictions, self.options))
        del predictions  # frees the network outputs before the tiled images run
        results: list[PendingResult] = []
        for image, untiled in zip(images, is_untiled, strict=True):
            result = next(untiled_results) if untiled else self._segment_tiled_image(image.original)
            results.append(partial(self._finalize_result, result, image.original))
        return results

    def run_batch(self, images: Sequence[LoadedImage]) -> list[Result]:
        """Segment several images. Those that need no tiling run as one batch.

        Args:
            images: Images from `load_image`.

        Returns:
            One result per image, in order.
        """
        return [pending_result() for pending_result in self.start_batch(images)]

    def __call__(self, image: ImageLike | LoadedImage) -> Result:
        """Segment one image.

        Args:
            image: The image.

        Returns:
            The result.

        Raises:
            InputError: If `image` cannot be read.
        """
        return self.run_batch([self.load_image(image)])[0]

    def map(
        self, images: Iterable[ImageLike | LoadedImage], batch_size: int | None = None
    ) -> Iterator[Result]:
        """Segment images lazily and in batches, while worker threads load the next ones.

        Args:
            images: The images.
            batch_size: Overrides `self.batch_size`.

        Returns:
            An iterator over the results, in order. It raises on reaching an unreadable image.

        Raises:
            InputError: If `images` is a single image, or `batch_size` is not a positive integer.
        """
        if isinstance(images, str | bytes | os.PathLike | Image.Image):
            raise InputError(
                "`images` must be an iterable of images, such as a list of paths, "
                f"got a single {type(images).__name__}."
            )
        if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
            raise InputError(f"batch_size must be a positive integer, got {batch_size!r}.")
        return self._iterate_results(images, int(batch_size or self.batch_size))

    def _iterate_results(
        self, images: Iterable[ImageLike | LoadedImage], batch_size: int
    ) -> Iterator[Result]:
        pending_results = self._iterate_pending_results(images, batch_size)
        if is_experimental_cuda_enabled(self.predictor.device) and not self.tile_size:
            # Threads finish one batch's results while the GPU runs the next batch.
            yield from map_with_prefetch(operator.call, pending_results, batch_size)
        else:
            yield from map(operator.call, pending_results)

    def _iterate_pending_results(
        self, images: Iterable[ImageLike | LoadedImage], batch_size: int
    ) -> Iterator[PendingResult]:
        def try_load_image(image: ImageLike | LoadedImage | Exception) -> LoadedImage | Exception:
            try:
                return image if isinstance(image, Exception) else self.load_image(image)
            except InputError as error:
                return error

        # Images that need tiling are too large to prefetch many of. 0 is the default count.
        thread_count = 1 if self.tile_size else 0
        items = map_with_prefetch(try_load_image, _snapshot_images(images), thread_count)
        for batch in batched(items, batch_size, strict=False):
            results = self.start_batch([item for item in batch if isinstance(item, LoadedImage)])
            for item in batch:  # the images before an unreadable one still get their results
                if isinstance(item, Exception):
                    yield partial(_raise_error, item)
                    return
                yield results.pop(0)
