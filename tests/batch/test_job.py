"""End-to-end batch jobs: input discovery and output files."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from eovsam.inference import pipeline

ARGUMENTS = "images", "--classes", "cat", "--output", "out"


def test_job_output_files_match_api_result(segment_command, lite, tmp_path):
    (tmp_path / "names.txt").write_text("7 bus\n3 cat\n")
    segment_command(
        "images/cat.png", "--classes-file", "names.txt", "--output", "out", "--instances"
    )
    result = lite("images/cat.png", "bus, cat")
    assert (np.asarray(Image.open("out/labels/cat.png")) == result.labels.astype(np.uint8)).all()
    assert (np.asarray(Image.open("out/segments/cat.png")) == result.segment_map).all()
    content = json.loads((tmp_path / "out/segments/cat.json").read_text())
    assert [s["area"] for s in content["segments"]] == [s.area for s in result.segments]
    assert (content["instances"][0]["name"], content["instances"][0]["category_id"]) == ("cat", 3)
    assert Image.open("out/overlays/cat.jpg").size == (451, 300)


def test_job_many_classes_writes_16_bit_labels(segment_command):
    segment_command("images", "--vocabulary", "ade20k_847", "--output", "out")
    assert np.asarray(Image.open("out/labels/cat.png")).dtype == np.uint16


def test_job_assigns_unique_outputs_and_skips_corrupt_image(mocked_command, tmp_path):
    for name in ("cat.JPG", "deep/cat.png", "deep/[red]a.b.webp", ".hidden.png"):
        Image.new("RGB", (8, 8)).save(f"images/{name}")
    (tmp_path / "images/broken.jpg").write_text("not an image")
    for expected in ("4 segmented, 1 could not", "4 done before, 1 could not"):
        output = mocked_command("images", "--classes", "[/b]cat", "--output", "images", exit_code=1)
        assert "broken.jpg" in output
        assert expected in output
    labels = tmp_path / "images/labels"
    names = {str(path.relative_to(labels)) for path in labels.rglob("*.png")}
    assert names == {"cat.png.png", "cat.JPG.png", "deep/cat.png", "deep/[red]a.b.png"}


def test_job_resumes_and_requires_overwrite_for_other_classes(segment_command, tmp_path):
    segment_command("images", "--classes", "cat", "--output", "out")
    (tmp_path / "out/labels/cat.png").unlink()
    assert "1 segmented" in segment_command("images", "--classes", "cat", "--output", "out")
    assert "--overwrite" in segment_command(
        "images", "--classes", "dog", "--output", "out", exit_code=2
    )
    assert "1 segmented" in segment_command(
        "images", "--classes", "dog", "--output", "out", "--overwrite"
    )
    assert "is an input" in segment_command(
        "out/labels", "--classes", "dog", "--output", "out", "--overwrite", exit_code=2
    )


def test_job_never_overwrites_user_labels(segment_command, tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/cat.png").write_text("user data")
    assert "not written by eovsam" in segment_command(
        "images", "--classes", "cat", "--output", ".", "--overwrite", exit_code=2
    )
    assert (tmp_path / "labels/cat.png").read_text() == "user data"


def test_job_follows_symlinks_and_skips_existing_results(segment_command, tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/linked").symlink_to(tmp_path / "images")
    (tmp_path / "images/loop").symlink_to(tmp_path / "dataset")
    for output in ("dataset/first", "dataset/second"):
        assert "1 segmented" in segment_command("dataset", "--classes", "cat", "--output", output)


def test_job_fills_batches_and_matches_results_to_images(mocked_command, monkeypatch):
    for width in range(10, 19):
        Image.new("RGB", (width, 9)).save(f"images/{width}.png")
    sizes, run_batch = [], pipeline.Pipeline.run_batch
    monkeypatch.setitem(pipeline.BATCH_SIZES, "cpu", 4)
    monkeypatch.setattr(
        pipeline.Pipeline,
        "run_batch",
        lambda self, batch: sizes.append(len(batch)) or run_batch(self, batch),
    )
    Path("images/12.png").write_text("broken")
    mocked_command(*ARGUMENTS, exit_code=1)
    assert sizes == [4, 4, 1]
    assert all(Image.open(path).width == int(path.stem) for path in Path("out/labels").glob("1*"))
