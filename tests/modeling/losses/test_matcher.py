"""Tests of one-to-many matching."""

import torch

from eovsam.modeling.losses.matcher import match_auxiliary_queries


def test_auxiliary_queries_are_unmatched_and_assigned_to_one_target():
    cost = torch.tensor([[[0.0, 9], [1, 2], [9, 0], [3, 4], [9, 8]]])
    query_indices, is_valid = match_auxiliary_queries(
        cost, torch.tensor([[0, 2]]), torch.tensor([0, 0]), 1, 2
    )
    assert is_valid[:, 0].tolist() == [[True, True], [True, False]]
    assert query_indices[is_valid].tolist() == [1, 4, 3]


def test_auxiliary_queries_of_different_images_do_not_compete():
    cost = torch.tensor([[[0.0, 5], [1, 4], [2, 3]]])
    match, image_indices = torch.tensor([[0, 2]]), torch.tensor([0, 1])
    query_indices, is_valid = match_auxiliary_queries(cost, match, image_indices, 2, 2)
    assert is_valid.all()
    assert query_indices[:, 0].T.tolist() == [[1, 2], [1, 0]]
