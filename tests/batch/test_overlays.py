"""Overlays and blurred copies of a batch job."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eovsam.inference.pipeline import Pipeline

ARGUMENTS = "images", "--classes", "cat", "--output", "out"


def test_overlay_changed_options_redraw(mocked_command):
    overlays = set()
    for options in ((), ("--boxes",), ("--scores",), ("--no-legend",)):
        mocked_command(*ARGUMENTS, *options)
        assert "1 done before" in mocked_command(*ARGUMENTS, *options)
        overlays.add(Image.open("out/overlays/cat.jpg").tobytes())
    assert len(overlays) == 4


def test_visualizations_are_removed_with_result_and_user_files_are_preserved(mocked_command):
    mocked_command(*ARGUMENTS, "--blur")
    mocked_command(*ARGUMENTS, "--exhaustive", "--overwrite", "--no-overlays")
    assert not list(Path("out").glob("*/cat.jpg"))
    Image.new("RGB", (9, 9)).save("out/blurred/cat.jpg")
    mocked_command(*ARGUMENTS, "--high-recall", "--overwrite")
    assert "not written by eovsam" in mocked_command(*ARGUMENTS, "--blur", exit_code=2)
    assert Image.open("out/blurred/cat.jpg").size == (9, 9)


@pytest.mark.parametrize("directory", ["overlays", "blurred"])
@pytest.mark.parametrize("keeps_comment", [False, True])
def test_retouched_visualization_is_never_replaced(mocked_command, directory, keeps_comment):
    mocked_command(*ARGUMENTS, "--blur")
    path = Path("out", directory, "cat.jpg")
    Image.open(path).rotate(180).save(path, **({} if keeps_comment else {"comment": b""}))
    edited_bytes = path.read_bytes()
    assert "was edited" in mocked_command(*ARGUMENTS, "--blur", "--overwrite", exit_code=2)
    mocked_command(*ARGUMENTS, "--no-overlays", "--overwrite")
    assert path.read_bytes() == edited_bytes


def test_blur_writes_nothing_unblurred_and_names_omitted_images(mocked_command, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(200, 200), dtype=np.uint8)
    for name in ("cat.png", "noise.jpg"):
        Image.fromarray(noise).save(f"images/{name}")
        Path("images", name).chmod(0o600)
    Image.fromarray(noise[:99]).save("images/deep/nobody.jpg")
    run_batch = Pipeline.run_batch
    monkeypatch.setattr(
        Pipeline,
        "run_batch",
        lambda *arguments: [
            result.filter([] if result.image.height == 99 else None)
            for result in run_batch(*arguments)
        ],
    )
    formats = "coco_panoptic,coco_instances,yolo,labelme,cutouts,csv"
    for expected in ("3 segmented", "3 done before"):
        output = mocked_command(*ARGUMENTS, "--blur", "--format", formats)
        assert expected in output
        assert "nobody.jpg" in output.partition("1 file left out")[2]
    assert {path.parts[1] for path in Path("out").rglob("nobody*")} == {"labels", "segments"}
    assert "nobody.jpg" in Path("out/csv/counts.csv").read_text()
    patterns = "overlays/*.jpg", "blurred/*.jpg", "*/images/*g", "cutouts/*/*"
    paths = [path for pattern in patterns for path in Path("out").glob(pattern)]
    assert len(paths) == 2 * 7
    for path in paths:
        pixels = np.asarray(Image.open(path).convert("L"), float)[:, :100]
        assert np.median(np.abs(np.diff(pixels))) < 2, path  # unblurred, it is over 30
        assert path.stat().st_mode & 0o777 == 0o600


def test_blur_removes_copy_and_dataset_image_after_last_object_is_erased(mocked_command):
    mocked_command(*ARGUMENTS, "--blur", "--format", "yolo")
    Image.new("L", (451, 300)).save("out/segments/cat.png")
    assert "1 file left out" in mocked_command(*ARGUMENTS, "--blur", "--format", "yolo")
    assert {path.parts[1] for path in Path("out").rglob("cat.*")} == {"labels", "segments"}
