"""Fixtures for the export tests."""

import pytest

from eovsam import save_dataset
from tests.export.overlapping_result import OVERLAPPING_RESULT


@pytest.fixture
def result_saver(tmp_path):
    """A function that exports one result and returns the output directory."""

    def save_result(format, result=OVERLAPPING_RESULT, name="a.png"):
        save_dataset([(tmp_path / name, result)], format, tmp_path / "out", images=tmp_path)
        return tmp_path / "out"

    return save_result
