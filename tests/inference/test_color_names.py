"""Tests of the HSV ranges of color names."""

import torch

from eovsam.inference.color_names import compute_color_masks


def test_color_masks_match_named_swatches():
    swatches = {
        "black": (20, 20, 25),
        "white": (240, 240, 235),
        "red": (200, 20, 30),
        "yellow": (240, 220, 30),
        "green": (40, 140, 50),
        "blue": (30, 60, 200),
        "pink": (250, 150, 200),
    }
    pixels = torch.tensor(list(swatches.values())).T[:, None] / 255
    assert torch.equal(compute_color_masks(pixels, list(swatches))[:, 0], torch.eye(len(swatches)))
