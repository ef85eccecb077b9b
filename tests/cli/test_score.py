"""`eovsam score`, on results whose scores are known, and its page in Chromium."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from eovsam import save_dataset
from eovsam.cli.main import app
from eovsam.export.result_files import ResultFiles, ResultOrigin, build_result_metadata
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment

MARKUP_NAME = "<img src=x onerror=alert(1)></script>{{ 7*7 }}"
TRUE_NAMES, PREDICTED_NAMES = ("dog", "cat", MARKUP_NAME), (MARKUP_NAME, "Dogs", "okapi")
IMAGE_NAME = "a&b 'c'.png"


def build_result(class_names, objects):
    """Build a 40x200 result from (class index, score, column) tuples of 20x20 squares."""
    regions = [Region(40 * column + 10, 10, np.ones((20, 20), bool)) for *_, column in objects]
    segments = [
        Segment(segment_id, index, class_names[index], score, (0, 0, 0, 0), 0, True)
        for segment_id, (index, score, _) in enumerate(objects, 1)
    ]
    result = Result.from_regions(class_names, zip(segments, regions, strict=True), 40, 200)
    return replace(result, class_is_thing=(True,) * len(class_names))


# One dog is found and one is missed. The cat, which was not asked for, is taken for a dog.
TRUE_OBJECTS = [(0, 1, 0), (0, 1, 1), (1, 1, 2), (2, 1, 3)]
PREDICTED_OBJECTS = [(1, 0.9, 0), (1, 0.2, 2), (0, 0.6, 3), (2, 0.9, 4)]
GROUND_TRUTH = build_result(TRUE_NAMES, TRUE_OBJECTS)
PREDICTION = build_result(PREDICTED_NAMES, PREDICTED_OBJECTS)
EXPECTED_AP = (100 * 51 / 101 + 100) / 2  # the dogs have precision 1 up to a recall of 0.5


def export_dataset(result, names, format_name, directory):
    pairs = [(Path("photos", name), result) for name in names]
    save_dataset(pairs, format_name, directory, images="photos")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Write out/ as `eovsam segment` does, and truth/. They have one image in common."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in (IMAGE_NAME, "unlabeled.png", "unsegmented.png"):
        Image.new("RGB", (200, 40), "teal").save(Path("photos", name))
    for name in (IMAGE_NAME, "unlabeled.png"):
        metadata = build_result_metadata(PREDICTION, ResultOrigin(name, "", ""), None)
        files = ResultFiles.from_stem(Path("out"), Path(Path(name).stem))
        files.write_result(PREDICTION, metadata)
    export_dataset(GROUND_TRUTH, [IMAGE_NAME, "unsegmented.png"], "coco_instances", "truth")


def run_score(predictions, ground_truth, *options, expected_status=0):
    arguments = ["score", predictions, "--ground-truth", ground_truth, "--output", "report"]
    result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result.output


def read_report():
    return json.loads(Path("report/results.json").read_text())["score"]


def test_common_images_and_classes_are_scored():
    output = run_score("out", "truth/annotations.json")
    assert "Images: 1 scored, 1 without ground truth, 1 without a prediction." in output
    assert 'Not in the ground truth: "okapi"' in output
    assert 'Scored under another name: "Dogs as dog"' in output
    assert "--threshold 0.40, with an F1 of 80.0" in output  # the middle of 0.21 to 0.60
    report = read_report()
    assert report["AP"] == pytest.approx(EXPECTED_AP)
    assert report["AP_unseen"] == 100
    assert [row["name"] for row in report["per_class"]] == ["dog", MARKUP_NAME]
    assert report["object_confusions"] == [
        {"true": "cat", "predicted": "dog", "count": 1, "percent": 100}
    ]


@pytest.mark.parametrize("format_name", ["coco_panoptic", "coco_instances", "yolo", "labelme"])
def test_each_export_works_as_ground_truth_and_as_predictions(format_name):
    ground_truth = build_result(("dog", "cat", "cow"), TRUE_OBJECTS)
    prediction = build_result(("cow", "Dogs", "okapi"), PREDICTED_OBJECTS)
    export_dataset(ground_truth, [IMAGE_NAME], format_name, "exported_truth")
    export_dataset(prediction, [IMAGE_NAME], format_name, "exported")
    run_score(shutil.make_archive("download", "zip", "exported"), "exported_truth")
    report = read_report()
    assert report["object_recall_by_size"][0]["recall"] == pytest.approx(200 / 3)
    expected_threshold = 0.4 if format_name.startswith("coco") else None  # only COCO has scores
    assert report.get("threshold", {}).get("suggested") == expected_threshold


def test_result_of_earlier_release_is_scored():
    path = Path("out/segments", IMAGE_NAME).with_suffix(".json")
    metadata = json.loads(path.read_text())
    del metadata["origin"]["original"], metadata["origin"]["file_checksums"]
    path.write_text(json.dumps(metadata))
    run_score("out", "truth")
    assert read_report()["AP"] == pytest.approx(EXPECTED_AP)


def test_corrected_label_image_is_scored():
    path = Path("out/labels", IMAGE_NAME)
    with Image.open(path) as image:
        image.paste(1, (50, 10, 70, 30))  # the missed dog
        image.save(path)
    run_score("out", "truth")
    assert read_report()["AP"] == 100


def test_label_images_are_scored_by_pixels():
    Path("masks").mkdir()
    Image.fromarray((GROUND_TRUTH.labels + 1).astype(np.uint8)).save(Path("masks", IMAGE_NAME))
    Path("classes.json").write_text(json.dumps(["background", *TRUE_NAMES]))
    assert "--classes-file" in run_score("out", "masks", "--images", "photos", expected_status=2)
    run_score("out", "masks", "--images", "photos", "--classes-file", "classes.json")
    report = read_report()
    assert report["mIoU"] == pytest.approx((100 / 3 + 100) / 2)
    assert (report["threshold"]["unit"], report["threshold"]["suggested"]) == ("pixel", 0.4)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("a&b", "other", "No image has both"),
        ('"name": "', '"name": "other ', "No class is in both"),
    ],
)
def test_unrelated_ground_truth_is_refused(old_text, new_text, message):
    path = Path("truth/annotations.json")
    path.write_text(path.read_text().replace(old_text, new_text))
    assert message in run_score("out", "truth", expected_status=2)


def test_size_mismatch_is_refused():
    Image.new("RGB", (100, 20)).save(Path("photos", IMAGE_NAME))
    small_result = replace(GROUND_TRUTH, segment_map=GROUND_TRUTH.segment_map[:20, :100].copy())
    export_dataset(small_result, [IMAGE_NAME], "coco_panoptic", "small")
    assert "(40, 200), but its ground truth has (20, 100)" in run_score(
        "out", "small", expected_status=2
    )


def test_other_files_in_output_directory_are_not_replaced():
    Path("report").mkdir()
    Path("report/index.html").write_text("the user's page")
    assert "--overwrite" in run_score("out", "truth", expected_status=2)
    assert Path("report/index.html").read_text() == "the user's page"
    run_score("out", "truth", "--overwrite")


def test_score_needs_no_images_detectron2_or_torch():
    shutil.rmtree("truth/images")
    program = (
        "import sys; sys.modules.update(torch=None, detectron2=None); "
        "from eovsam.cli.main import app; app('score out --ground-truth truth'.split())"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    assert "Add --images" in output


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_page_is_self_contained_and_sortable_and_keeps_names_as_text():
    run_score("out", "truth")
    url, requested_urls, errors = Path("report/index.html").absolute().as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        page = browser.new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        names = page.locator(".classes tbody tr:visible td:first-child")
        header = page.locator(".classes").get_by_role("button", name="AP")
        header.click()
        assert names.all_text_contents() == ["dog", MARKUP_NAME]  # as text, 100.0 precedes 50.5
        header.click()
        assert names.all_text_contents() == [MARKUP_NAME, "dog"]
        page.get_by_label("Filter by name").fill("DOG")
        assert names.all_text_contents() == ["dog"]
        assert page.locator("h4 bdi").all_text_contents() == [IMAGE_NAME]
        widths = page.locator("img").evaluate_all("images => images.map(i => i.naturalWidth)")
        assert widths == [448] * 4
    assert (requested_urls, errors) == ([url], [])
