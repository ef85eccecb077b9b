"""Index maps as image files."""

import numpy as np
import pytest

from eovsam.data.io.images import read_label_values
from eovsam.export.label_images import build_index_image


@pytest.mark.parametrize("value_count", [255, 256, 65535, 70000])
def test_index_image_preserves_values(tmp_path, value_count):
    values = np.array([[0, 1, value_count - 1]], np.int32)
    build_index_image(values, value_count).save(tmp_path / "a.png")
    assert (read_label_values(tmp_path / "a.png") == values).all()
