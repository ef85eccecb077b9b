"""Tests of duplicate query merging."""

import torch

from eovsam.modeling.duplicates import merge_duplicates


def test_merge_duplicates_sums_probabilities_and_averages_masks():
    logits = torch.full((4, 2, 20), -4.0)
    logits[0, :, :10], logits[1, :, :12], logits[2, :, 10:] = 2, 6, 4  # mask 3 is empty
    probabilities = torch.tensor([[0.1, 0.1, 0.8], [0.6, 0, 0.4], [0, 0.9, 0.1], [0.2, 0, 0.8]])
    merged, masks = merge_duplicates(probabilities, logits)
    expected = [[0, 0, 1], [0.7, 0.1, 0.2], [0, 0.9, 0.1], [0.2, 0, 0.8]]
    torch.testing.assert_close(merged, torch.tensor(expected))
    torch.testing.assert_close(masks[1], 0.25 * logits[0] + 0.75 * logits[1])
    torch.testing.assert_close(masks[2:], logits[2:])
