"""Serialized access to one model from many request threads, within a memory budget."""

import hashlib
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import lru_cache

from PIL import Image

from eovsam.api import Segmenter
from eovsam.inference.predictors.base import LoadedImage
from eovsam.inference.predictors.one_pass import to_one_pass
from eovsam.server.image_sources import RequestImage, count_pixels, read_request_image
from eovsam.server.memory import ByteLimitedCache, WeightedSemaphore
from eovsam.utils.cancellation import raise_if_cancelled

BYTES_PER_PIXEL = 4  # Pillow pads RGB to 32 bits
IMAGE_CACHE_BYTES = 768 * 2**20  # holds one image of the largest accepted size
IMAGE_CACHE_ENTRIES = 8  # bounds the features, whose size depends on the model, not on the image
DECODER_CACHE_SIZE = 8
MAX_CONCURRENT_IMAGES = 3  # one each in decoding, inference, and response serialization
MAX_CONCURRENT_PIXELS = 75_000_000


def _get_original(entry: Image.Image | LoadedImage) -> Image.Image:
    return entry.original if isinstance(entry, LoadedImage) else entry


def _measure_entry_bytes(entry: Image.Image | LoadedImage) -> int:
    width, height = _get_original(entry).size
    return width * height * BYTES_PER_PIXEL


def _build_cache_key(source: RequestImage) -> Hashable:
    """Identify an upload by its digest, so that the cache does not retain its bytes."""
    return hashlib.sha256(source).digest() if isinstance(source, bytes) else source


class ModelExecutor:
    """Run model calls on a single thread, so that results do not depend on concurrent requests.

    Args:
        segmenter: The model. Its text encoders stay loaded.

    Attributes:
        is_interactive: Whether the model supports point and box prompts, learning from examples,
            and attention maps.
        image_cache: Recent images, either decoded or also encoded by the model.
        prepare_classes: `Segmenter.prepare` with an LRU cache.
    """

    def __init__(self, segmenter: Segmenter) -> None:
        segmenter.predictor.preload_text_models()
        self.segmenter = segmenter
        self.is_interactive = to_one_pass(segmenter.predictor) is not None
        self.image_cache = ByteLimitedCache(
            IMAGE_CACHE_BYTES, IMAGE_CACHE_ENTRIES, _measure_entry_bytes
        )
        self._inference_semaphore = WeightedSemaphore(MAX_CONCURRENT_PIXELS, MAX_CONCURRENT_IMAGES)
        self._decoding_semaphore = WeightedSemaphore(MAX_CONCURRENT_PIXELS, MAX_CONCURRENT_IMAGES)
        self._thread_pool = ThreadPoolExecutor(1, "model")
        self.prepare_classes = lru_cache(DECODER_CACHE_SIZE)(
            lambda classes, exhaustive=False: self.run_on_model_thread(
                segmenter.prepare, classes, exhaustive
            )
        )

    def run_on_model_thread[**P, R](
        self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Queue a call on the model thread, and block until it finishes.

        Args:
            function: The callable. Any exception that it raises propagates to the caller.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The return value of `function`.

        Raises:
            WorkCancelledError: If the client disconnected before the call started.
        """

        def call_unless_cancelled() -> R:
            raise_if_cancelled()
            return function(*args, **kwargs)

        return self._thread_pool.submit(copy_context().run, call_unless_cancelled).result()

    @contextmanager
    def reserve_memory(self, source: RequestImage) -> Generator[None]:
        """Wait until an image fits in `MAX_CONCURRENT_PIXELS`. Run the model within the block.

        Args:
            source: The image.

        Raises:
            WorkCancelledError: If the client disconnected while waiting.
        """
        with self._inference_semaphore.acquire(count_pixels(source)):
            raise_if_cancelled()
            yield

    def decode_image(self, source: RequestImage) -> Image.Image:
        """Decode an image without caching it, once it fits in `MAX_CONCURRENT_PIXELS`.

        Args:
            source: The image.

        Returns:
            The upright RGB image.

        Raises:
            InputError: If the image cannot be read.
        """
        pixel_count = count_pixels(source)
        with self._decoding_semaphore.acquire(pixel_count):
            self.image_cache.evict_for(pixel_count * BYTES_PER_PIXEL)
            return read_request_image(source)

    def read_image(self, source: RequestImage) -> Image.Image:
        """Get a decoded image from the cache, or decode and cache it.

        Args:
            source: The image.

        Returns:
            The upright RGB image, which the caller must not modify.

        Raises:
            InputError: If the image cannot be read.
        """
        key = _build_cache_key(source)
        if (entry := self.image_cache.get(key)) is None:
            entry = self.decode_image(source)
            self.image_cache.put(key, entry)
        return _get_original(entry)

    def encode_image(self, source: RequestImage) -> LoadedImage:
        """Get an image's features from the cache, or compute and cache them.

        Args:
            source: The image.

        Returns:
            The result of `Segmenter.encode`.

        Raises:
            InputError: If the image cannot be read.
        """
        key = _build_cache_key(source)
        if not isinstance(entry := self.image_cache.get(key), LoadedImage):
            image = entry or self.decode_image(source)
            entry = self.run_on_model_thread(self.segmenter.encode, image)
            self.image_cache.put(key, entry)
        return entry
