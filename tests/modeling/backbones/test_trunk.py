"""Tests of position embedding interpolation."""

import pytest
import torch
import torch.nn.functional as F

from eovsam.modeling.backbones.trunk import PositionTableResizer


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(3, 20), (7, 7), (1, 9)])
def test_position_table_resizer_matches_interpolate(mode, size):
    table = torch.randn(1, 5, 7, 7)
    expected = F.interpolate(table, size, mode=mode).permute(0, 2, 3, 1)
    torch.testing.assert_close(PositionTableResizer()(table, *size, mode), expected)
