"""Fixtures for the server tests."""

import pytest
from PIL import Image
from skimage import data

from eovsam.server.model_executor import ModelExecutor


@pytest.fixture(scope="session")
def segmenter(small_lite):
    return small_lite


@pytest.fixture
def executor(segmenter):
    return ModelExecutor(segmenter)


@pytest.fixture
def image_directory(tmp_path):
    """A 451x300 cat, and a 512x512 person as a TIFF, which browsers cannot display."""
    directory = tmp_path / "images"
    (directory / "more").mkdir(parents=True)
    Image.fromarray(data.chelsea()).save(directory / "cat.jpg")
    Image.fromarray(data.astronaut()).save(directory / "more" / "person.tif")
    return directory
