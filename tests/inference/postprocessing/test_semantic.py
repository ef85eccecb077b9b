"""Tests of banded map decoding against a reference that builds every full-size tensor."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eovsam.inference import resizing
from eovsam.inference.postprocessing.instance import decode_instances
from eovsam.inference.postprocessing.semantic import decode_maps
from eovsam.inference.resizing import ImageGeometry
from eovsam.structures.predictions import Queries
from tests.inference.helpers import build_categories, build_random_queries


@pytest.mark.parametrize("shape", [(90, 130), (5, 7), (1, 1), (1, 300)])
@pytest.mark.parametrize("class_count", [1, 5, 200])
@pytest.mark.parametrize("seed", range(3))
def test_banded_decoding_matches_full_size_reference(monkeypatch, seed, class_count, shape):
    monkeypatch.setitem(resizing.MAX_BAND_ELEMENTS, "cpu", 20_000)
    queries = build_random_queries(seed, class_count)
    categories, geometry = build_categories(class_count), ImageGeometry(*shape)
    masks = F.interpolate(queries.mask_logits[None], shape, mode="bilinear")[0].sigmoid()
    result = decode_maps(queries, categories, geometry)
    scores = torch.einsum("qk,qhw->khw", queries.probabilities[:, :-1], masks)
    assert (result.labels != scores.argmax(0).numpy()).mean() < 1e-3

    panoptic_result = decode_maps(queries, categories, geometry, semantic=False)
    assert panoptic_result.labels is None
    assert panoptic_result.segments == result.segments
    assert set(np.unique(result.segment_map)) - {0} == {segment.id for segment in result.segments}
    for segment in result.segments:
        y, x = np.nonzero(result.segment_map == segment.id)
        assert segment.area == len(x)
        assert segment.box == (x.min(), y.min(), x.max() + 1, y.max() + 1)
    for instance in decode_instances(queries, categories, geometry):
        assert instance.class_index % 2 == 0
        assert (instance.mask != (masks[instance.query] > 0.5).numpy()).sum() <= 1


def test_decoding_crops_padding_before_resizing():
    # 20 x 32 pixels are padded to 32 x 32. The object fills the top 12 rows.
    logits = torch.where(torch.arange(8) < 3, 9.0, -9.0)[None, :, None].expand(1, 8, 8)
    queries = Queries(torch.tensor([[0.9, 0.1]]), logits, torch.tensor([[0.5, 6 / 32, 1, 12 / 32]]))
    categories, geometry = build_categories(1), ImageGeometry.from_shapes((200, 320), (20, 32))
    assert decode_maps(queries, categories, geometry).segments[0].box == (0, 0, 320, 120)
    assert decode_instances(queries, categories, geometry)[0].box == pytest.approx((0, 0, 320, 120))


def test_decode_maps_all_void_gives_no_segments():
    queries = Queries(torch.tensor([[0.1, 0.9]]), torch.ones(1, 4, 4), torch.rand(1, 4))
    result = decode_maps(queries, build_categories(1), ImageGeometry(6, 6))
    assert result.segments == []
    assert not result.segment_map.any()
