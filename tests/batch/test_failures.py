"""A per-file error does not abort a job; an error that affects every file does."""

import errno
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from eovsam.errors import InputError
from eovsam.export import yolo
from eovsam.inference import pipeline
from eovsam.inference.pipeline import Pipeline
from eovsam.structures.result import Result

ARGUMENTS = "images", "--classes", "cat", "--output", "out"


@pytest.mark.parametrize(
    ("stage", "error"),
    [
        ("load", MemoryError()),
        ("load", ValueError("decoder error")),
        ("segment", torch.OutOfMemoryError("CUDA out of memory")),
        ("segment", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        ("draw", MemoryError()),
    ],
)
def test_job_error_on_some_images_continues_with_others(
    mocked_command, lite, monkeypatch, stage, error
):
    for index in range(8):  # these sort before cat.png
        Image.new("RGB", (9, 9)).save(f"images/bad{index}.png")
    target, name, should_fail = {
        "load": (type(lite.predictor), "load_image", lambda _, path: "bad" in Path(str(path)).name),
        "segment": (
            Pipeline,
            "run_batch",
            lambda _, images: any(image.original.width == 9 for image in images),
        ),
        "draw": (Result, "draw", lambda result, *_: result.image.width == 9),
    }[stage]
    original = getattr(target, name)

    def raise_error(*arguments, **options):
        if should_fail(*arguments):
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(target, name, raise_error)
    monkeypatch.setitem(pipeline.BATCH_SIZES, "cpu", 5)  # batches cat.png with failing images
    output = mocked_command(*ARGUMENTS, "--format", "yolo", exit_code=1)
    assert f"bad7.png: {type(error).__name__}" in output
    assert "1 segmented, 8 could not" in output
    assert [path.name for path in Path("out/segments").glob("*.json")] == ["cat.json"]


def test_job_unwritable_output_is_reported_and_skipped(mocked_command):
    Image.new("RGB", (9, 9)).save("images/deep/a.png")
    Path("out/labels").mkdir(parents=True)
    Path("out/labels/deep").touch()
    output = mocked_command(*ARGUMENTS, exit_code=1)
    assert "out/labels/deep/a.png" in output
    assert "1 segmented, 1 could not" in output


@pytest.mark.parametrize("error", [RuntimeError("CUDA error"), InputError("Invalid tasks")])
def test_job_error_on_every_image_stops_early(mocked_command, monkeypatch, error):
    for index in range(40):
        Image.new("RGB", (9, 9)).save(f"images/a{index:02}.png")
    calls = []

    def raise_error(*_):
        calls.append(1)
        raise error

    monkeypatch.setattr(Pipeline, "run_batch", raise_error)
    assert f"{error}\nStopped" in mocked_command(*ARGUMENTS, exit_code=2)
    assert len(calls) < 20


def test_job_full_disk_stops_and_names_file(mocked_command, monkeypatch):
    write_bytes = Path.write_bytes

    def simulate_full_disk(path, data):
        if data.startswith(b"\x89PNG"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", simulate_full_disk)
        assert "out/labels/cat.png: No space left" in mocked_command(*ARGUMENTS, exit_code=2)
    assert "1 segmented" in mocked_command(*ARGUMENTS)


def test_job_large_metadata_is_read_and_truncated_header_is_skipped(mocked_command):
    metadata = PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    Image.new("RGB", (9, 9)).save("images/a.png", pnginfo=metadata)
    Path("images/b.ppm").write_bytes(b"P6\n16 ")
    output = mocked_command(*ARGUMENTS, "--format", "yolo", exit_code=1)
    assert "b.ppm" in output
    assert "2 segmented, 1 could not be segmented" in output
    assert sorted(path.name for path in Path("out/yolo/images").iterdir()) == ["a.png", "cat.png"]


def test_job_maximum_length_names_get_results(mocked_command):
    names = ["a" * 251 + ".png", "a" * 251 + ".jpg", "猫" * 83 + "ab.png", "b" * 251 + ".png"]
    for name in names:
        Image.new("RGB", (9, 9)).save(f"images/{name}")
    assert "5 segmented" in mocked_command(*ARGUMENTS, "--format", "yolo,coco_panoptic")
    assert "\n5 done before" in mocked_command(*ARGUMENTS)
    assert Path("out/labels", names[-1]).exists()
    assert len(list(Path("out/yolo/labels").iterdir())) == 5


def test_job_unreadable_directory_is_reported(mocked_command, monkeypatch):
    scandir = os.scandir

    def deny_access(path):
        if str(path).endswith("deep"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    output = mocked_command(*ARGUMENTS, exit_code=1)
    assert "images/deep: Permission denied" in output
    assert "1 segmented, 1 directory could not be read" in output


def test_export_failed_image_is_omitted_then_retried(mocked_command, monkeypatch):
    Image.new("RGB", (9, 9)).save("images/bad.png")
    trace_polygon = yolo.trace_polygon

    def raise_error(mask):
        if len(mask) == 9:
            raise MemoryError
        return trace_polygon(mask)

    with monkeypatch.context() as patch:
        patch.setattr(yolo, "trace_polygon", raise_error)
        assert "bad.png: MemoryError" in mocked_command(*ARGUMENTS, "--format", "yolo", exit_code=1)
    assert sorted(path.name for path in Path("out/yolo").glob("*/*")) == ["cat.png", "cat.txt"]
    mocked_command(*ARGUMENTS, "--format", "yolo")
    assert Path("out/yolo/labels/bad.txt").exists()
