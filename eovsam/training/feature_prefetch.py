"""Running the frozen backbone on the next batch while the present batch trains."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from eovsam.errors import InputError
from eovsam.runtime.precision import use_autocast
from eovsam.structures.predictions import Features
from eovsam.training.module import Example, TrainingModule
from eovsam.training.step import split_micro_batches


class FeaturePrefetcher:
    """Iterator that adds "features" to the examples of each batch, on a second CUDA stream.

    A training step alone leaves a GPU idle while the host matches targets and launches small
    kernels. The backbone's large kernels fill those intervals.

    Args:
        batches: An infinite iterator. A batch that contains an `InputError` is passed unchanged.
        module: Provides the backbone, the device and the precision.
        images_per_pass: The maximum number of images in one call of the backbone.
        get_rgb_image: Returns an example's image as [3, H, W] RGB uint8.
        seed_generators: Called with each batch's index from 0, before its backbone runs, so that
            position jitter does not depend on when the batch is prefetched.

    Attributes:
        load_seconds: How long the most recently loaded batch was waited for.
    """

    def __init__(
        self,
        batches: Iterator[list[Any]],
        module: TrainingModule,
        images_per_pass: int,
        get_rgb_image: Callable[[Any], Tensor],
        seed_generators: Callable[[int], None],
    ) -> None:
        self._batches, self._module = enumerate(batches), module
        self._images_per_pass = images_per_pass
        self._get_rgb_image, self._seed_generators = get_rgb_image, seed_generators
        self._device = module.vocabulary.is_thing.device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._next_batch: list[Any] | None = None
        self.load_seconds = 0.0

    def _add_features(self, examples: list[Example]) -> list[Example]:
        images = [self._get_rgb_image(x).to(self._device, non_blocking=True) for x in examples]
        pixels = torch.stack(images).contiguous(memory_format=torch.channels_last) / 255
        with use_autocast(self._device, self._module.dtype):
            features = self._module.model.extract_features(pixels)
        return [
            {**example, "features": Features(*image_features)}
            for example, *image_features in zip(examples, *features, strict=True)
        ]

    def prefetch_batch(self) -> None:
        """Load the next batch and enqueue its backbone, unless that is done. It reseeds PyTorch."""
        if self._next_batch is not None:
            return
        start_time = time.perf_counter()
        index, batch = next(self._batches)
        self.load_seconds = time.perf_counter() - start_time
        if not any(isinstance(item, InputError) for item in batch):
            self._seed_generators(index)
            with self._stream or nullcontext():
                micro_batches = split_micro_batches(batch, self._images_per_pass)
                batch = [x for examples in micro_batches for x in self._add_features(examples)]
        self._next_batch = batch

    def __iter__(self) -> FeaturePrefetcher:
        return self

    def __next__(self) -> list[Any]:
        """Return the next batch, grouped by image shape, ready for the current CUDA stream."""
        self.prefetch_batch()
        batch, self._next_batch = self._next_batch, None
        assert batch is not None
        if self._stream and not any(isinstance(item, InputError) for item in batch):
            current_stream = torch.cuda.current_stream(self._device)
            current_stream.wait_stream(self._stream)
            for example in batch:
                for tensor in example["features"]:
                    tensor.record_stream(current_stream)
        return batch
