"""Reruns of `eovsam segment` on an existing output directory."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from eovsam.inference.pipeline import Pipeline

ARGUMENTS = "images", "--classes", "cat", "--output", "out"
OTHER_CLASS_ARGUMENTS = "images", "--classes", "dog, cat", "--output", "out"
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "half zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


def edit_label_map(path):
    """Change one pixel and keep the text chunks, as some editors do. Return the new bytes."""
    image, text = Image.open(path), PngInfo()
    for key, value in image.text.items():
        text.add_text(key, value)
    image.putpixel((0, 0), 255)
    image.save(path, pnginfo=text)
    return Path(path).read_bytes()


def test_results_stay_current_after_move_or_copy(mocked_command):
    mocked_command(*ARGUMENTS)
    shutil.move("images", "moved")
    assert "1 done before" in mocked_command("moved", *ARGUMENTS[1:])
    for directory in ("moved", "out"):
        # copyfile does not preserve timestamps.
        shutil.copytree(directory, f"new/{directory}", copy_function=shutil.copyfile)
    assert "1 done before" in mocked_command("new/moved", *ARGUMENTS[1:4], "new/out")


def test_changed_image_with_same_size_and_mtime_is_outdated(mocked_command):
    path = Path("images/tile.bmp")
    Image.new("RGB", (8, 8), "red").save(path)
    mocked_command(*ARGUMENTS)
    original_stat = path.stat()
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert "another version of" in mocked_command(*ARGUMENTS, exit_code=2)
    assert "1 segmented, 1 done before" in mocked_command(*ARGUMENTS, "--overwrite")


def test_digest_cache_rehashes_once_after_touch(mocked_command, monkeypatch):
    hashed_names = []
    file_digest = hashlib.file_digest

    def record_digest_call(file, name):
        hashed_names.append(Path(file.name).name)
        return file_digest(file, name)

    monkeypatch.setattr(hashlib, "file_digest", record_digest_call)
    mocked_command(*ARGUMENTS)
    mocked_command(*ARGUMENTS)
    assert hashed_names.count("cat.png") == 1
    os.utime("images/cat.png", (0, 0))
    mocked_command(*ARGUMENTS)
    mocked_command(*ARGUMENTS)
    assert hashed_names.count("cat.png") == 2


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_output_is_rewritten(mocked_command, corruption):
    mocked_command(*ARGUMENTS)
    for name in ("labels/cat.png", "segments/cat.png", "segments/cat.json", "overlays/cat.jpg"):
        path = Path("out", name)
        original_bytes = path.read_bytes()
        path.write_bytes(CORRUPTIONS[corruption](original_bytes))
        assert ("1 drawn again" if "overlays" in name else "1 segmented") in mocked_command(
            *ARGUMENTS
        )
        assert path.read_bytes() == original_bytes


def test_empty_json_allows_overwrite_and_preserves_edits(mocked_command):
    mocked_command(*ARGUMENTS)
    Path("out/segments/cat.json").write_text("")
    mocked_command(*OTHER_CLASS_ARGUMENTS, "--overwrite")
    assert Image.open("out/labels/cat.png").getpixel((0, 0)) == 1
    edited_bytes = edit_label_map("out/labels/cat.png")
    Path("out/segments/cat.json").write_text("")
    assert "1 segmented" in mocked_command(*OTHER_CLASS_ARGUMENTS, "--overwrite")
    assert Path("out/labels/cat.png").read_bytes() == edited_bytes


def test_edited_labels_survive_rerun_stem_collision_and_overwrite(mocked_command):
    mocked_command(*ARGUMENTS)
    edited_bytes = edit_label_map("out/labels/cat.png")
    Path("out/overlays/cat.jpg").unlink()
    Image.new("RGB", (8, 8)).save("images/cat.jpg")
    assert "1 segmented, 1 drawn again" in mocked_command(*ARGUMENTS)
    assert "1 segmented, 1 done before" in mocked_command(*ARGUMENTS, "--overwrite")
    assert "was changed" in mocked_command(*OTHER_CLASS_ARGUMENTS, "--overwrite", exit_code=2)
    assert Path("out/labels/cat.png").read_bytes() == edited_bytes
    assert {path.name for path in Path("out/labels").glob("c*")} == {"cat.png", "cat.jpg.png"}
    Path("images/cat.png").unlink()
    assert "1 done before" in mocked_command(*ARGUMENTS)


def test_edited_json_and_non_image_file_are_never_replaced(mocked_command):
    mocked_command(*ARGUMENTS)
    path = Path("out/segments/cat.json")
    edited = path.read_text().replace('"score": 0.9', '"score": 1')
    path.write_text(edited)
    assert "was changed" in mocked_command(*OTHER_CLASS_ARGUMENTS, "--overwrite", exit_code=2)
    path.write_text(invalid_json := edited.replace('"score":', "score:"))
    assert "no longer valid JSON" in mocked_command(*ARGUMENTS, "--overwrite", exit_code=1)
    assert path.read_text() == invalid_json
    path.write_text(edited)
    Path("out/labels/cat.png").write_text("gimp xcf")
    assert "is not an image" in mocked_command(*ARGUMENTS, exit_code=1)
    assert Path("out/labels/cat.png").read_text() == "gimp xcf"


def test_results_without_checksums_are_replaced_unless_modified_later(mocked_command):
    mocked_command(*ARGUMENTS)
    path = Path("out/segments/cat.json")
    origin = {"image": "/images/cat.png", "modified": 1, "settings": "old"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": origin}))
    Image.new("L", (4, 4)).save("out/labels/cat.png")
    os.utime(path, (0, 0))
    assert "was changed" in mocked_command(*ARGUMENTS, "--overwrite", exit_code=2)
    path.touch()
    assert "1 segmented" in mocked_command(*ARGUMENTS, "--overwrite")


def test_output_directory_never_mixes_class_lists(mocked_command, monkeypatch):
    Image.new("RGB", (8, 8)).save("images/other.png")
    mocked_command("images/cat.png", *ARGUMENTS[1:])
    for flags in ((), ("--overwrite",)):
        assert "another class list" in mocked_command(
            "images/other.png", *OTHER_CLASS_ARGUMENTS[1:], *flags, exit_code=2
        )
    mocked_command(*ARGUMENTS)
    run_batch = Pipeline.run_batch

    def fail_on_second_image(pipeline, images):
        if images[0].original.size == (8, 8):
            raise MemoryError
        return run_batch(pipeline, images)

    monkeypatch.setattr(Pipeline, "run_batch", fail_on_second_image)
    mocked_command(*OTHER_CLASS_ARGUMENTS, "--overwrite", exit_code=1)
    assert [np.asarray(Image.open(path))[0, 0] for path in Path("out/labels").glob("*.png")] == [1]


def test_partial_overwrite_resumes(mocked_command):
    Image.new("RGB", (8, 8)).save("images/other.png")
    mocked_command(*ARGUMENTS)
    overwrite_arguments = *ARGUMENTS[1:], "--exhaustive", "--overwrite"
    mocked_command("images/cat.png", *overwrite_arguments)
    assert "1 segmented, 1 done before" in mocked_command("images", *overwrite_arguments)
    assert "2 segmented" in mocked_command("images", *overwrite_arguments)


def test_results_in_unmarked_directories_are_not_inputs(mocked_command):
    for directory in ("labels", "overlays", "segments"):
        Path("images", directory).mkdir()
    Image.new("RGB", (8, 8)).save("images/labels/wine.jpg")
    arguments = *ARGUMENTS[:4], "images"
    assert "2 segmented" in mocked_command(*arguments)
    assert "\n2 done before" in mocked_command(*arguments)
    assert "\n2 segmented" in mocked_command(*ARGUMENTS)
