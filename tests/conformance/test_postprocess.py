"""Conformance of the ensemble and the three post-processors, starting from stored logits."""

import torch

from eovsam.inference.postprocessing.instance import decode_instances
from eovsam.inference.postprocessing.semantic import CategoryMap, decode_maps
from eovsam.inference.resizing import ImageGeometry, iterate_mask_bands
from eovsam.modeling.classifiers import compute_geometric_ensemble
from eovsam.structures.predictions import Queries
from tests.conformance.goldens import Golden, assert_instances_match, assert_maps_match


def test_semantic_panoptic_and_instance_outputs_match_golden():
    golden = Golden("postprocess")
    ensemble_inputs = map(golden.get_tensor, ("sam_logits", "siglip_logits", "is_seen"))
    probabilities = compute_geometric_ensemble(*ensemble_inputs, (0.7, 1.0))
    assert golden.compute_error("probs", probabilities) <= 1e-3

    queries = Queries(probabilities, golden.get_tensor("mask_logits"), golden.get_tensor("boxes"))
    names = golden.class_names
    categories = CategoryMap(names, tuple(range(len(names))), tuple(golden["is_thing"]))
    geometry = ImageGeometry(*golden["output_size"].tolist())
    bands = iterate_mask_bands(queries.mask_logits, geometry)
    scores = torch.cat([band.masks @ probabilities[:, :-1] for band in bands])
    semantic_scores = scores.T.unflatten(1, (geometry.height, -1))
    assert golden.compute_error("semantic_scores", semantic_scores) <= 3e-3
    assert_maps_match(golden, decode_maps(queries, categories, geometry), 1e-3)
    for prefix, things_only in (("instance", False), ("thing_instance", True)):
        instances = decode_instances(
            queries, categories, geometry, release=True, things_only=things_only
        )
        assert_instances_match(golden, prefix, instances, 3e-3, 1e-3, area_tolerance_pixels=3)
