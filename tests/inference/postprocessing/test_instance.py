"""Tests of instance decoding."""

import torch

from eovsam.inference.postprocessing.instance import decode_instances
from eovsam.inference.resizing import ImageGeometry
from eovsam.structures.predictions import Queries
from tests.inference.helpers import build_categories


def test_decode_instances_excludes_stuff_before_top_k_unless_release():
    probabilities = torch.tensor([[0.1, 0.8, 0.1]]).expand(150, -1)
    queries = Queries(probabilities, torch.ones(150, 4, 4), torch.rand(150, 4))
    categories, geometry = build_categories(2), ImageGeometry(4, 4)
    assert len(decode_instances(queries, categories, geometry)) == 100
    assert decode_instances(queries, categories, geometry, release=True) == []
