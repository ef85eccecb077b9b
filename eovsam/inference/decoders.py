"""Result decoders: one class for each output mode of `Predictor.prepare`.

| Decoder             | Used for                     | Labels                                 |
|---------------------|------------------------------|----------------------------------------|
| `ExhaustiveDecoder` | `exhaustive=True`            | The benchmarks' semantic map           |
| `ClosedSetDecoder`  | A bank that covers the image | The semantic map; segments follow it   |
| `OpenSetDecoder`    | Everything else              | The selected objects, and -1 elsewhere |

Decoders are model-independent. The model-specific part is the `ClassHead` that each one holds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from PIL import Image

from eovsam.inference.heads.base import ClassHead
from eovsam.inference.postprocessing.candidate_selection import (
    convert_objects_to_class_maps,
    convert_objects_to_result,
    start_result_conversion,
)
from eovsam.inference.postprocessing.semantic import CategoryMap, ClassMaps
from eovsam.inference.postprocessing.semantic_to_panoptic import (
    compute_region_mean,
    convert_semantic_to_panoptic,
)
from eovsam.inference.prediction import EnsembleWeightPair, ImagePrediction
from eovsam.inference.resizing import ImageGeometry
from eovsam.inference.tiling import segment_tiles
from eovsam.structures.candidates import Candidates
from eovsam.structures.result import Result
from eovsam.structures.segments import build_label_map

# Waits for the device and finishes a result on the host. Any thread may call it.
type PendingResult = Callable[[], Result]
type PredictFunction = Callable[[Image.Image], ImagePrediction]
# (prediction, threshold) -> the objects, and the image's extent within their masks.
type ObjectSelector = Callable[[ImagePrediction, float], tuple[Candidates, ImageGeometry]]


def _select_at_one_scale(
    prediction: ImagePrediction, threshold: float
) -> tuple[Candidates, ImageGeometry]:
    return prediction.select_objects(threshold), prediction.geometry


class DecodeOptions(NamedTuple):
    """The options of one `Segmenter` call that affect decoding.

    Attributes:
        tasks: The requested subset of `TASKS`.
        candidate_threshold: The minimum score of an open-set candidate: the caller's threshold,
            or the model's default.
        min_score: The minimum score of a segment or instance: the caller's threshold, or 0.
        min_area: The minimum area of a segment or instance, in pixels.
        ensemble_weights: Overrides the model's weights in untiled exhaustive decoding.
        select_objects: Selects the objects of an open-set result. `multiscale` replaces it.
    """

    tasks: list[str]
    candidate_threshold: float
    min_score: float
    min_area: int
    ensemble_weights: EnsembleWeightPair | None = None
    select_objects: ObjectSelector = _select_at_one_scale


@dataclass(frozen=True)
class ResultDecoder[HeadT: ClassHead, PredictorT](ABC):
    """A prepared class list or concept bank, which converts predictions to results.

    Attributes:
        head: The classes, encoded for one model.
        bank_predictor: The predictor that must run a bank built at another size or with other
            weights. None if the predictor that prepared the classes runs them.
    """

    head: HeadT
    bank_predictor: PredictorT | None = None

    @property
    def categories(self) -> CategoryMap:
        """The mapping from network classes to the caller's classes."""
        return self.head.categories

    @abstractmethod
    def start_batch(
        self, predictions: Sequence[ImagePrediction], options: DecodeOptions
    ) -> list[PendingResult]:
        """Enqueue all device work that decodes the predictions of untiled images.

        Args:
            predictions: One prediction per image, made with this decoder's head.
            options: The decoding options.

        Returns:
            For each prediction, its unfiltered result at the original image size, still pending.
        """

    @abstractmethod
    def decode_tiled_image(
        self, image: Image.Image, tile_size: int, predict: PredictFunction, options: DecodeOptions
    ) -> Result:
        """Predict overlapping tiles of an image, and merge them.

        Args:
            image: The full image.
            tile_size: The side of a tile, in pixels.
            predict: Runs the network on one tile.
            options: The decoding options.

        Returns:
            The unfiltered result for the full image.
        """

    def filter_result(self, result: Result, options: DecodeOptions) -> Result:
        """Remove the objects below `options.min_score` or `options.min_area`.

        Args:
            result: A result of this decoder.
            options: The decoding options.

        Returns:
            The filtered result.
        """
        return result.filter(None, options.min_score, options.min_area)


class ExhaustiveDecoder[HeadT: ClassHead, PredictorT](ResultDecoder[HeadT, PredictorT]):
    """Labels every pixel, and decodes each task independently, as benchmarks do."""

    def start_batch(
        self, predictions: Sequence[ImagePrediction], options: DecodeOptions
    ) -> list[PendingResult]:
        return [
            prediction.start_decoding(options.tasks, options.ensemble_weights)
            for prediction in predictions
        ]

    def decode_tiled_image(
        self, image: Image.Image, tile_size: int, predict: PredictFunction, options: DecodeOptions
    ) -> Result:
        labels_only = options.tasks == ["semantic"]
        result, _ = segment_tiles(
            image, tile_size, labels_only, lambda tile: predict(tile).decode_tile()
        )
        return result

    def filter_result(self, result: Result, options: DecodeOptions) -> Result:
        # Only segments and instances are filtered: every pixel keeps its semantic label.
        if options.tasks == ["semantic"]:
            return result
        return replace(super().filter_result(result, options), labels=result.labels)


class ClosedSetDecoder[HeadT: ClassHead, PredictorT](ResultDecoder[HeadT, PredictorT]):
    """Labels every pixel with a bank's class, and derives segments that agree with the labels."""

    def _start_image(self, prediction: ImagePrediction) -> PendingResult:
        result, confidence_map = prediction.decode_with_confidence()
        height, width = prediction.geometry.height, prediction.geometry.width
        return partial(
            convert_semantic_to_panoptic,
            result,
            self.categories,
            lambda _, region: compute_region_mean(confidence_map, region, height, width),
        )

    def start_batch(
        self, predictions: Sequence[ImagePrediction], options: DecodeOptions
    ) -> list[PendingResult]:
        return [self._start_image(prediction) for prediction in predictions]

    def decode_tiled_image(
        self, image: Image.Image, tile_size: int, predict: PredictFunction, options: DecodeOptions
    ) -> Result:
        result, get_confidence = segment_tiles(
            image, tile_size, False, lambda tile: predict(tile).decode_tile()
        )
        return convert_semantic_to_panoptic(result, self.categories, get_confidence)


class OpenSetDecoder[HeadT: ClassHead, PredictorT](ResultDecoder[HeadT, PredictorT]):
    """Selects objects among scored candidate masks, and leaves all other pixels unlabeled."""

    def start_batch(
        self, predictions: Sequence[ImagePrediction], options: DecodeOptions
    ) -> list[PendingResult]:
        # Enqueue the device work of every image before waiting for any of it.
        selections = [
            options.select_objects(prediction, options.candidate_threshold)
            for prediction in predictions
        ]
        return [
            start_result_conversion(objects.remove_unused_slots(), self.categories, geometry)
            for objects, geometry in selections
        ]

    def decode_tiled_image(
        self, image: Image.Image, tile_size: int, predict: PredictFunction, options: DecodeOptions
    ) -> Result:
        def segment_tile(tile: Image.Image) -> tuple[ClassMaps, Result]:
            objects, geometry = options.select_objects(predict(tile), options.candidate_threshold)
            objects = objects.remove_unused_slots().to_cpu()
            return (
                convert_objects_to_class_maps(objects, self.categories, geometry),
                convert_objects_to_result(objects, self.categories, geometry),
            )

        result, _ = segment_tiles(image, tile_size, False, segment_tile)
        assert result.segment_map is not None and result.segments is not None
        return replace(result, labels=build_label_map(result.segment_map, result.segments))
