"""Tests of tiled inference, with a mock model that reads objects from the pixels, and with lite."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data

from eovsam.errors import InputError
from eovsam.inference.postprocessing.semantic import ClassMaps
from eovsam.inference.prediction import TASKS
from eovsam.inference.resizing import ImageGeometry
from eovsam.inference.tiling import segment_tiles
from eovsam.inference.tiling.instance_merging import TileSegmentMerger
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment
from eovsam.utils.tile_grid import compute_tile_spans
from tests.inference.helpers import CATEGORIES

CLASS_NAMES = ("field", "car")
TILE_SIZE = 64


def run_tiled(image, tasks, segment_tile):
    result, _ = segment_tiles(image, TILE_SIZE, tasks == ["semantic"], segment_tile)
    return result.select_tasks(tasks)


def predict_ground_truth(tile):
    """Label black as field, and each connected region of any other gray level as a car."""
    levels = np.asarray(tile)
    ids = (levels == 0).astype(np.int32)
    for level in np.unique(levels[levels > 0]):
        regions = ndimage.label(levels == level)[0]
        ids = np.where(regions, regions + max(ids.max(), 1), ids).astype(np.int32)
    segments = [
        Segment(i, int(i > 1), CLASS_NAMES[i > 1], 0.9, (0, 0, 0, 0), int((ids == i).sum()), i > 1)
        for i in range(1, ids.max() + 1)
    ]
    scores = torch.tensor(np.stack((levels == 0, levels > 0))).float()
    maps = ClassMaps(torch.arange(2), scores, ImageGeometry(*levels.shape))
    return maps, Result(CLASS_NAMES, None, ids, segments)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 112, 113, 1000])
def test_tile_spans_overlap_and_cores_partition_pixels(length):
    tiles = compute_tile_spans(length, TILE_SIZE)
    core_pixels = [pixel for tile in tiles for pixel in range(length)[tile.image_slice][tile.core]]
    assert core_pixels == list(range(length))
    assert all(tile.overlap >= 16 for tile in tiles[1:])
    assert {tile.stop - tile.start for tile in tiles} == {min(length, TILE_SIZE)}


@pytest.mark.parametrize("seed", range(8))
def test_tiled_result_matches_ground_truth(seed):
    rng = np.random.default_rng(seed)
    levels = np.zeros(rng.integers(150, 400, 2), np.uint8)
    for level in range(1, 40):  # rectangles up to three tiles long, which may touch
        (y, x), (h, w) = rng.integers(levels.shape), rng.permutation([8, rng.integers(4, 200)])
        if not levels[y : y + h, x : x + w].any():
            levels[y : y + h, x : x + w] = level
    result = run_tiled(Image.fromarray(levels), TASKS, predict_ground_truth)
    assert (result.labels == (levels > 0)).all()
    pairs = set(zip(levels.ravel().tolist(), result.segment_map.ravel().tolist(), strict=True))
    assert len(pairs) == len(np.unique(levels)) == len(result.segments)
    for segment, (y, x) in zip(
        result.segments, ndimage.find_objects(result.segment_map), strict=True
    ):
        assert segment.box == (x.start, y.start, x.stop, y.stop)
        assert segment.area == (result.segment_map == segment.id).sum()
    assert len(result.instances) == len(result.segments) - 1
    assert all((i.mask == (result.segment_map == i.query)).all() for i in result.instances)


def test_object_disconnected_within_one_tile_is_merged():
    levels = np.zeros((64, 200), np.uint8)
    levels[10:50, 10:190], levels[20:40, 10:180] = 1, 0  # a U, connected only in the last tile
    result = run_tiled(Image.fromarray(levels), ["instance"], predict_ground_truth)
    assert [instance.area for instance in result.instances] == [levels.sum()]
    assert result.labels is result.segments is None


@pytest.mark.parametrize("rotation_count", range(4))
def test_object_missed_by_one_tile_is_not_truncated(rotation_count):
    levels = np.zeros((64, 112), np.uint8)
    levels[20:30, 10:100], levels[0, 0] = 1, 2

    def predict_with_missing_objects(tile):
        maps, result = predict_ground_truth(tile)
        has_marker = np.asarray(tile).max() == 2
        return maps, result if has_marker else Result(CLASS_NAMES, None, 0 * result.segment_map, [])

    rotated = np.rot90(levels, rotation_count).copy()
    result = run_tiled(Image.fromarray(rotated), ["instance"], predict_with_missing_objects)
    assert sorted(instance.area for instance in result.instances) == [1, 900]


@pytest.mark.parametrize("incorrect_tile_index", [0, 1, 4])
def test_false_positive_filling_one_tile_is_removed(incorrect_tile_index):
    tile_indices = iter(range(9))

    def predict_with_false_positive(tile):
        is_incorrect = next(tile_indices) == incorrect_tile_index
        return predict_ground_truth(Image.new("L", tile.size, 1) if is_incorrect else tile)

    levels = np.zeros((160, 160), np.uint8)
    levels[140:150, 140:150] = 1
    result = run_tiled(Image.fromarray(levels), ["instance"], predict_with_false_positive)
    assert [instance.area for instance in result.instances] == [100]


def test_disagreeing_tiles_blend_without_discontinuity():
    noise = torch.rand(64, 112, generator=torch.Generator().manual_seed(0))
    tile_probabilities = iter((noise[:, :64] * 0.5 + 0.5, noise[:, 48:] * 0.5))

    def predict_with_bias(tile):
        probabilities = next(tile_probabilities)
        scores = torch.stack((1 - probabilities, probabilities))
        return ClassMaps(torch.arange(2), scores, ImageGeometry(64, 64)), Result(CLASS_NAMES)

    result = run_tiled(Image.new("L", (112, 64)), ["semantic"], predict_with_bias)
    car_fractions = result.labels.mean(0)
    assert (car_fractions[0], car_fractions[-1]) == (1, 0)
    assert abs(np.diff(car_fractions)).max() < 0.35


def test_merger_keeps_full_mask_of_occluded_object():
    person, shirt = np.zeros((2, 64, 112), bool)
    person[10:60, 30:90], shirt[20:40, 40:80] = True, True
    merger = TileSegmentMerger(64, 112)
    for columns in compute_tile_spans(112, TILE_SIZE):
        regions = [Region.from_mask(mask[:, columns.image_slice]) for mask in (person, shirt)]
        segments = [
            Segment(index + 1, index, "", 0.9, region.box, region.area, True)
            for index, region in enumerate(regions)
        ]
        tile = Result.from_regions(CATEGORIES.names, zip(segments, regions, strict=True), 64, 64)
        merger.add_tile(compute_tile_spans(64, TILE_SIZE)[0], columns, tile)
    labels = np.where(shirt, 1, np.where(person, 0, -1)).astype(np.int32)
    result = Result(CATEGORIES.names, labels, *merger.build_segments(labels, 3))
    assert [(s.class_index, s.whole_area) for s in result.segments] == [(0, 3000), (1, 800)]
    assert ((result.filter("person").labels == 0) == person).all()


def test_lite_detects_small_object_across_tiles(lite):
    image = Image.new("RGB", (1100, 384), "#8a8")
    image.paste(Image.fromarray(data.chelsea()).resize((240, 160)), (200, 110))
    result = lite(image, "bicycle, cat", tile=384)
    (cat,) = result.segments
    assert cat.name == "cat"
    assert cat.box[0] < 239 < 384 < cat.box[2]  # where the second tile starts and the first ends
    assert (result.labels[140:240, 250:380] == 1).mean() > 0.95
    assert (result.labels[:, 500:] == -1).all()
    with pytest.raises(InputError, match="at least 64"):
        lite(image, "cat", tile=0)
