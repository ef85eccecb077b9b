"""Tiled inference, which keeps the small objects of a large image large enough to detect."""

from collections import defaultdict
from collections.abc import Callable
from itertools import product
from numbers import Integral
from statistics import fmean

from PIL import Image

from eovsam.errors import InputError
from eovsam.inference.postprocessing.semantic import ClassMaps
from eovsam.inference.postprocessing.semantic_to_panoptic import ConfidenceFunction
from eovsam.inference.tiling.instance_merging import TileSegmentMerger
from eovsam.inference.tiling.score_blending import TileScoreBlender
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.utils.progress import track_progress
from eovsam.utils.tile_grid import compute_tile_spans

MIN_TILE_SIZE = 64  # pixels


def check_tile_size(tile_size: int | None) -> None:
    """Validate the `tile` option.

    Args:
        tile_size: The side of a tile in pixels, or None for no tiling.

    Raises:
        InputError: If `tile_size` is not an integer of at least `MIN_TILE_SIZE`.
    """
    if tile_size is not None and (not isinstance(tile_size, Integral) or tile_size < MIN_TILE_SIZE):
        raise InputError(f"tile must be an integer of at least {MIN_TILE_SIZE}, got {tile_size!r}.")


def segment_tiles(
    image: Image.Image,
    tile_size: int,
    labels_only: bool,
    segment_tile: Callable[[Image.Image], tuple[ClassMaps, Result]],
) -> tuple[Result, ConfidenceFunction]:
    """Segment overlapping tiles, blend their class scores, and merge their segments.

    Args:
        image: The full image.
        tile_size: The side of a tile, in pixels.
        labels_only: Whether to skip the segments.
        segment_tile: Returns one tile's class scores and panoptic result.

    Returns:
        The result for the full image, and a function that gives a class's confidence: its
        normalized score where it is the argmax, averaged over tiles.
    """
    shape = image.height, image.width
    blender = TileScoreBlender(*shape)
    merger = None if labels_only else TileSegmentMerger(*shape)
    tiles = list(product(*(compute_tile_spans(length, tile_size) for length in shape)))
    class_confidences: dict[int, list[float]] = defaultdict(list)
    for rows, columns in track_progress(tiles, "Tiles", transient=True):
        tile = image.crop((columns.start, rows.start, columns.stop, rows.stop))
        maps, tile_result = segment_tile(tile)
        blender.finalize_rows(rows.start)
        blender.add_tile(rows, columns, maps)
        if merger:
            merger.add_tile(rows, columns, tile_result)
            top_classes, confidences = maps.compute_top_classes()
            for class_index in top_classes.unique().tolist():
                mean_confidence = float(confidences[top_classes == class_index].mean())
                class_confidences[class_index].append(mean_confidence)
    blender.finalize_rows(image.height)

    def get_confidence(class_index: int, _: Region) -> float:
        return fmean(class_confidences.get(class_index) or [0.0])

    class_names, segment_map, segments = tile_result.class_names, None, None
    if merger:
        segment_map, segments = merger.build_segments(blender.labels, len(class_names))
    return Result(class_names, blender.labels, segment_map, segments), get_confidence
