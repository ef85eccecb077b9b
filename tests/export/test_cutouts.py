"""Export of objects as transparent PNGs."""

import io
import pickle

import numpy as np
import pandas
import pytest
from PIL import Image
from skimage import data

from eovsam import save_dataset
from tests.export.overlapping_result import IMAGE, MASKS, build_overlapping_result


@pytest.mark.parametrize("build_column", [lambda cells: np.array(cells, object), pandas.Series])
def test_cutouts_from_dataframe_column_of_bytes(lite, tmp_path, build_column):
    """Simulate Ray Data, where paths may be on another machine and results are pickled."""
    files = [io.BytesIO(), io.BytesIO()]
    for file, pixels in zip(files, (data.chelsea(), data.coffee()), strict=True):
        Image.fromarray(pixels).save(file, "JPEG")
    results = lite.map(build_column([file.getvalue() for file in files]), "cat, cup")
    paths = build_column(["bucket/a.jpg", "bucket/b.jpg"])
    pairs = zip(paths, pickle.loads(pickle.dumps(list(results))), strict=True)
    save_dataset(pairs, "cutouts", tmp_path / "out", images="bucket")
    actual = {(path.parent.name, path.name[0]) for path in tmp_path.rglob("*.png")}
    assert actual == {("cat", "a"), ("cup", "b")}


def test_cutouts_have_full_masks_and_sanitized_names(result_saver):
    output_directory = result_saver("cutouts", build_overlapping_result("../up", "nul", "../UP"))
    names = "_._up/a-3.png", "_nul/a-7.png", "_._UP-2/a-300.png"
    paths = output_directory.rglob("*.png")
    assert {path.relative_to(output_directory).as_posix() for path in paths} == set(names)
    for name, mask in zip(names, MASKS, strict=True):
        expected = Image.fromarray(np.asarray(IMAGE.convert("RGBA")) * mask[..., None])
        actual = Image.open(output_directory / name)
        assert actual.tobytes() == expected.crop(expected.getbbox()).tobytes()
