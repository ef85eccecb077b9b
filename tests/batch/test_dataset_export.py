"""Datasets exported by `eovsam segment --format`."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam.data.datasets.coco import read_coco
from eovsam.data.datasets.label_maps import read_label_maps
from eovsam.data.datasets.yolo import read_yolo
from eovsam.export import corrected_results
from eovsam.text.class_list_file import read_class_file

ARGUMENTS = "images", "--classes", "wall, cat", "--output", "out"


def test_export_added_later_skips_inference(segment_command, lite):
    segment_command(*ARGUMENTS)
    assert "1 done before" in segment_command(*ARGUMENTS, "--format", "coco-panoptic,yolo")
    dataset = read_coco(
        Path("out/coco_panoptic/annotations.json"), Path("out/coco_panoptic/images")
    )
    assert dataset.vocabulary.is_thing == (False, True)
    expected = lite(dataset.records[0].image_path, "wall, cat").segment_map
    assert (dataset.records[0].load_annotation().segment_map == expected).all()
    assert Path("out/yolo/images/cat.png").read_bytes() == Path("images/cat.png").read_bytes()


def test_export_uses_label_stems_and_decodes_no_label_map(mocked_command, monkeypatch):
    Image.open("images/cat.png").save("images/cat.jpg")
    mocked_command(*ARGUMENTS)
    decoded_paths = []
    read_labels = corrected_results.read_label_values
    monkeypatch.setattr(
        corrected_results,
        "read_label_values",
        lambda path: decoded_paths.append(path) or read_labels(path),
    )
    mocked_command(*ARGUMENTS, "--format", "yolo")
    assert {path.parent.name for path in decoded_paths} == {"segments"}
    for directory in ("out/labels", "out/yolo/labels", "out/yolo/images"):
        assert {path.stem for path in Path(directory).glob("c*")} == {"cat.jpg", "cat.png"}


def test_export_with_symlinks_is_replaced_and_targets_are_preserved(mocked_command):
    image_bytes = Path("images/cat.png").read_bytes()
    Path("out/yolo/images").mkdir(parents=True)
    Path("out/yolo/images/cat.png").symlink_to(Path("images/cat.png").resolve())
    Path("out/yolo/data.yaml").write_text("names")
    contents = hashlib.sha256(b"data.yaml" + b"names" + b"images" + b"images/cat.png").hexdigest()
    manifest = {"contents": contents, "settings": "old", "images": ["/images/cat.png"]}
    Path("out/yolo/.eovsam-results").write_text(json.dumps(manifest))
    mocked_command(*ARGUMENTS)
    assert "1 done before" in mocked_command(*ARGUMENTS, "--format", "yolo", "--overwrite")
    assert not Path("out/yolo/images/cat.png").is_symlink()
    assert Path("images/cat.png").read_bytes() == image_bytes


def test_export_stays_current_after_move_and_updates_after_edit(mocked_command):
    mocked_command(*ARGUMENTS, "--format", "yolo")
    Path("out/yolo/labels.cache").touch()
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    shutil.move("images", "dataset")
    arguments = "dataset", *ARGUMENTS[1:4], "copy", "--format", "yolo"
    assert "is up to date" in mocked_command(*arguments)
    Image.new("L", Image.open("dataset/cat.png").size).save("copy/segments/cat.png")
    assert "Wrote" in mocked_command(*arguments)
    assert Path("copy/yolo/labels/cat.txt").read_text() == ""


def test_export_adds_images_but_never_drops_images_or_edits(mocked_command):
    mocked_command(*ARGUMENTS, "--format", "coco_instances")
    Image.new("RGB", (9, 9)).save("images/deep/new.png")
    Path("images/broken.png").touch()
    mocked_command(*ARGUMENTS, "--format", "coco_instances", exit_code=1)
    path = Path("out/coco_instances/annotations.json")
    names = [image["file_name"] for image in json.loads(path.read_text())["images"]]
    assert names == ["cat.png", "deep/new.png"]
    subset_arguments = "images/cat.png", *ARGUMENTS[1:], "--format", "coco_instances"
    assert "--overwrite" in mocked_command(*subset_arguments, exit_code=2)
    path.write_text("corrected")
    assert "was changed" in mocked_command(*subset_arguments, "--overwrite", exit_code=2)
    assert path.read_text() == "corrected"


def test_label_maps_16_bit_with_same_stem_load_as_dataset(segment_command, lite):
    Image.open("images/cat.png").save("images/cat.jpg")
    names = ["cat"] * 300  # so that some pixels are unlabeled
    Path("names.json").write_text(json.dumps(names))
    segment_command("images", "--classes-file", "names.json", "--output", "out")
    classes = read_class_file(Path("out/segments/cat.png.json"))
    dataset = read_label_maps(Path("images"), Path("out/labels"), classes, ())
    values = np.array(Image.open("out/labels/cat.png.png"))
    assert values.dtype == np.uint16
    assert len(dataset.records) == 2
    for record in dataset.records:
        assert (record.load_annotation().labels == lite(record.image_path, names).labels).all()


def test_export_every_format_matches_api_result(segment_command, lite):
    Image.fromarray(data.astronaut()).save("images/cat.png")
    names = "person, flag, helmet, wall"
    formats = "coco_panoptic,coco_instances,yolo"
    segment_command("images", "--classes", names, "--output", "out", "--format", formats)
    result = lite("images/cat.png", names)
    assert len(result.segments) > 1
    assert (np.asarray(Image.open("out/labels/cat.png")) == result.labels.astype(np.uint8)).all()
    class_of_id = np.array([-1] + [s.class_index for s in result.segments])
    for dataset, tolerance in (
        (
            read_coco(Path("out/coco_panoptic/annotations.json"), Path("out/coco_panoptic/images")),
            0,
        ),
        (
            read_coco(
                Path("out/coco_instances/annotations.json"), Path("out/coco_instances/images")
            ),
            0,
        ),
        (read_yolo(Path("out/yolo/data.yaml"), Path("out/yolo/images")), 0.005),
    ):
        annotation = dataset.records[0].load_annotation()
        assert annotation.classes.tolist() == class_of_id[1:].tolist()
        assert (annotation.labels != class_of_id[result.segment_map]).mean() <= tolerance


def test_geojson_without_georeferenced_input_fails_before_inference(mocked_command):
    assert "no input is one" in mocked_command(*ARGUMENTS, "--format", "geojson", exit_code=2)
    assert not Path("out").exists()


@pytest.mark.parametrize("format", ["yolo", "coco_instances"])
def test_reexport_keeps_user_files_and_modes(mocked_command, format):
    mocked_command(*ARGUMENTS, "--format", format)
    directory = Path("out", format)
    names = "images/cat.npy", "labels.cache", ".gitignore", ".git/config", "runs/a/notes.txt"
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    (directory / "empty").mkdir()
    (directory / "link").symlink_to("runs")
    directory.chmod(0o700)
    (directory / "images/cat.png").chmod(0o600)
    Image.new("RGB", (9, 9)).save("images/new.png")
    mocked_command(*ARGUMENTS, "--format", format)
    assert (directory / "images/new.png").exists()
    mocked_command("images/cat.png", *ARGUMENTS[1:], "--format", format, "--overwrite")
    assert not (directory / "images/new.png").exists()
    assert tuple((directory / name).read_text() for name in names) == names
    assert (directory / "empty").is_dir()
    assert (directory / "link").readlink() == Path("runs")
    assert directory.stat().st_mode & 0o777 == 0o700
    assert (directory / "images/cat.png").stat().st_mode & 0o777 == 0o600


def test_reexport_stops_at_user_file_with_name_of_output(mocked_command):
    mocked_command(*ARGUMENTS, "--format", "yolo")
    Path("out/yolo/labels/new.txt").write_text("user labels")
    Image.new("RGB", (9, 9)).save("images/new.png")
    assert "new.txt was not written" in mocked_command(*ARGUMENTS, "--format", "yolo", exit_code=2)
    assert Path("out/yolo/labels/new.txt").read_text() == "user labels"


def test_reexport_stops_at_edited_image_of_same_size(mocked_command):
    Image.new("RGB", (9, 9)).save("images/a.bmp")
    mocked_command(*ARGUMENTS, "--format", "yolo")
    Image.new("RGB", (9, 9), "red").save("out/yolo/images/a.bmp")
    output = mocked_command(*ARGUMENTS, "--format", "yolo", "--overwrite", exit_code=2)
    assert "a.bmp was changed" in output
