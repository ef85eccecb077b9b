"""Tests of background class pooling."""

import torch

from eovsam.inference.background_classes import BackgroundWeights


def test_pool_probabilities_merges_background_classes():
    probabilities = torch.tensor([[0.1, 0.1, 0.3, 0.3, 0.2], [0, 0, 0, 0, 1]])
    # In the first row, the named and the background classes each have a weighted sum of 0.6.
    weights = BackgroundWeights(torch.tensor([2.0, 4]), torch.tensor([0, 0, 1.5, 0.5]))
    expected = torch.tensor([[0.2, 0.2, 0.4, 0.2], [0, 0, 0, 1]])
    torch.testing.assert_close(weights.pool_probabilities(probabilities), expected)
