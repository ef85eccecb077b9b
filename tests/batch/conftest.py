"""Fixtures that run `eovsam segment` in a temporary directory."""

import numpy as np
import pytest
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from eovsam import Segmenter
from eovsam.cli.main import app
from eovsam.inference.pipeline import Pipeline
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment


@pytest.fixture
def segment_command(tmp_path, monkeypatch, lite):
    """A runner for the command, with images/cat.png in the working directory and lite preloaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Segmenter, "from_pretrained", lambda *_, **__: lite)
    (tmp_path / "images" / "deep").mkdir(parents=True)
    Image.fromarray(data.chelsea()).save("images/cat.png")

    def run_command(*arguments, exit_code=0, input=None):
        result = CliRunner().invoke(app, ["segment", *arguments], input, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run_command


def predict_left_half(pipeline, image):
    """Return a result whose left half is one object of the last class."""
    names = pipeline.decoder.categories.names
    width, height = image.original.size
    segment_map = np.zeros((height, width), np.int32)
    segment_map[:, : width // 2] = 1
    box = 0, 0, width // 2, height
    segment = Segment(1, len(names) - 1, names[-1], 0.9, box, int(segment_map.sum()), True)
    return Result(
        class_names=names,
        labels=segment_map * len(names) - 1,
        segment_map=segment_map,
        segments=[segment],
        class_is_thing=(True,) * len(names),
        image=image.original,
    )


@pytest.fixture
def mocked_command(segment_command, monkeypatch):
    """`segment_command`, with inference replaced by `predict_left_half`."""
    monkeypatch.setattr(
        Pipeline,
        "run_batch",
        lambda self, images: [predict_left_half(self, image) for image in images],
    )
    return segment_command
