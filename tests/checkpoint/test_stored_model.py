"""Resolving model names."""

import pytest

from eovsam.checkpoint.stored_model import load_model
from eovsam.errors import WeightsError


@pytest.mark.parametrize("name", ["litte", "runs/absent.pth", "runs/old/model"])
def test_load_model_with_unknown_name_raises(name):
    with pytest.raises(WeightsError, match="No model"):
        load_model(name)
