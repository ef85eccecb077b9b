"""Tests of the dense head's modules, with random weights and a backbone without a layout."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from eovsam.modeling import EOVSAM
from eovsam.modeling.dense_head.proposals import Proposals, add_patch_proposals
from eovsam.modeling.dense_head.static_ops import label_components, suppress_duplicates
from eovsam.modeling.dense_head.upsampling import compute_upsampling_weights, upsample_maps
from eovsam.structures.predictions import MaskProposals
from eovsam.text.class_tables import ClassTableBuilder
from tests.tiny_model import (
    ARCHITECTURE,
    MeanColorBackbone,
    build_vocabulary,
    encode_names_randomly,
)


@pytest.fixture
def model():
    arch = ARCHITECTURE.model_copy(update={"dense_head": True, "patch_queries": True})
    model = EOVSAM(arch, MeanColorBackbone()).eval()
    model.dense_head.network.coarse.bias.data[0] = 1  # untrained class masks are otherwise empty
    return model


@pytest.fixture
def vocabulary():
    builder = ClassTableBuilder(lambda names: F.normalize(torch.randn(len(names), 768)), ())
    table = builder.build_table([("sofa", "couch"), ("face",), ("okapi",), ("sky",)])
    return replace(build_vocabulary(), class_table=table, noun_table=builder.noun_table)


@torch.no_grad()
def test_batch_gives_candidates_of_single_images(model, vocabulary):
    pixels = torch.rand(2, 3, 48, 64)
    prediction = model(pixels, vocabulary)
    assert prediction.candidates[1].mask_logits.shape == (112 + 32, 12, 16)
    expected = model(pixels[1:], vocabulary).candidates[0].scores.sort().values
    actual = prediction.select_image(1).candidates[0].scores.sort().values
    assert expected.max() > 0
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_class_mask_does_not_depend_on_other_classes(model, vocabulary):
    head, table, nouns = model.dense_head, vocabulary.class_table, vocabulary.noun_table
    prediction = model(torch.rand(1, 3, 48, 64), build_vocabulary())
    context = head.encode_context(prediction, (), model.postprocessing)
    expected = head.network(context, table, nouns).mask_logits[1]
    actual = head.network(context, table.select_classes(torch.tensor([1])), nouns).mask_logits[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["dense_head", "patch_queries"])
def test_inference_copy_keeps_dense_modules_in_fp32(model, name):
    inference_model = model.copy_for_inference(torch.device("cpu"), torch.bfloat16)
    actual, expected = (x.get_submodule(name).state_dict() for x in (inference_model, model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def build_column_logits(*column_ranges):
    logits = torch.full((len(column_ranges), 2, 12), -4.0)
    for mask, (start, stop) in zip(logits, column_ranges, strict=True):
        mask[:, start:stop] = 4
    return logits


def test_patch_proposals_merge_with_duplicates_and_add_new_masks():
    decoder = Proposals(
        torch.tensor([[0.6, 0], [0.3, 0], [0, 0]]),
        build_column_logits((0, 4), (4, 8), (0, 0)),
        torch.eye(3),
        torch.tensor([7, 8, 9]),
    )
    patch = MaskProposals(
        torch.tensor([0.8, 0.5, 0.4, 0.9]), build_column_logits((0, 5), (9, 11), (9, 11), (0, 0))
    )
    merged = add_patch_proposals(decoder, patch, count=1)
    expected_scores = torch.tensor([[0.6, 0.8], [0, 0.5], [0.3, 0], [0, 0]])
    torch.testing.assert_close(merged.source_scores, expected_scores)
    assert merged.query_indices.tolist() == [7, -1, 8, -1]
    assert merged.query_weights.tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0]]
    expected_masks = build_column_logits((0, 5), (9, 11), (4, 8), (0, 0)) > 0
    assert torch.equal(merged.mask_logits > 0, expected_masks)


def test_hyponymy_orders_nested_classes():
    names = "animal", "cat", "kitten", "car"
    table = ClassTableBuilder(encode_names_randomly, ()).build_table([(name,) for name in names])
    expected = torch.tensor([[0.0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    torch.testing.assert_close(table.compute_hyponymy(), expected, atol=0.01, rtol=0)


def test_upsampled_map_follows_guide_edge():
    """The left 6 of 16 columns of cells are one texture. Their edge bisects the second patch."""
    is_left = (torch.arange(16) < 6).expand(16, 16)
    guide = torch.stack((is_left, ~is_left)).float()
    evidence = torch.tensor([1.0, 0, -1, -1]).expand(1, 4, 4)
    assert torch.equal(upsample_maps(evidence, compute_upsampling_weights(guide))[0] > 0, is_left)


@pytest.mark.parametrize("seed", range(5))
def test_label_components_matches_scipy(seed):
    torch.manual_seed(seed)
    mask = F.interpolate(torch.randn(1, 1, 8, 10), (78, 104), mode="bicubic")[0] > 0.3
    expected, component_count = ndimage.label(mask[0].numpy(), np.ones((3, 3)))
    actual = label_components(mask)[0].tolist()
    assert len(set(actual)) == len(set(zip(actual, expected.flat, strict=True)))
    assert len(set(actual)) == component_count + 1


def test_suppressed_item_does_not_suppress_others():
    is_neighbor = (torch.arange(4)[:, None] - torch.arange(4)).abs() <= 1
    is_kept = suppress_duplicates(torch.tensor([0.9, 0.9, 0.7, 0.6]), is_neighbor)
    assert is_kept.tolist() == [True, False, True, False]
