"""Tests of the stored format.

Commit b5579af wrote `format_1_project/`, which uses every stored field. Do not regenerate it.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from eovsam.server.annotation.schemas import RleMask, decode_run_lengths
from tests.server.helpers import create_page_client, encode_mask, run_export

FORMAT_1_PROJECT = Path(__file__).parent / "format_1_project"


def test_decode_run_lengths_inverts_pycocotools_encoding():
    generator = np.random.default_rng(0)
    for foreground_fraction in (0.001, 0.1, 0.5, 1):
        pixels = generator.random((70, 90)) < foreground_fraction
        runs = decode_run_lengths(encode_mask(pixels).counts)
        assert np.array_equal(np.repeat(np.arange(len(runs)) % 2, runs), pixels.T.ravel())


@pytest.mark.parametrize("counts", ["", "4", "15", "12", "1o", "5O", "1\u00e93", "o" * 40 + "0"])
def test_rle_mask_rejects_invalid_counts(counts):
    assert RleMask(size=(2, 2), counts="13")
    with pytest.raises(ValidationError):
        RleMask(size=(2, 2), counts=counts)


@pytest.fixture
def format_1_client(executor, tmp_path):
    with create_page_client(executor, FORMAT_1_PROJECT.copy(tmp_path / "project")) as client:
        yield client


def read_fixture_json(relative_path):
    return json.loads((FORMAT_1_PROJECT / "eovsam-labels" / relative_path).read_bytes())


def test_format_1_project_opens_with_all_fields(format_1_client):
    project = format_1_client.get("/project").json()
    settings = read_fixture_json("project.json")
    assert (project["classes"], project["threshold"]) == (settings["classes"], 0.35)
    statuses = {image["name"]: image["status"] for image in project["images"]}
    assert statuses == {"edited.png": "edited", "set 2/checked.png": "checked"}
    for image in project["images"]:
        expected = read_fixture_json(f"photos/{image['name']}.json")
        query = {"image_key": image["key"]}
        fingerprint = format_1_client.get("/fingerprint", params=query).json()
        assert expected["photo"].items() <= fingerprint.items()
        expected["photo"] |= {"byte_count": None, "pixel_sha256": None}
        actual = format_1_client.get("/annotations", params=query).json()
        assert actual == expected | {"format": 2, "edit_ids": []}


def test_format_1_project_finds_renamed_image_and_its_example(format_1_client, tmp_path):
    (tmp_path / "project/set 2/checked.png").rename(tmp_path / "project/new.png")
    project = format_1_client.get("/project").json()
    assert project["images"][1] == {"key": "new.png", "name": "new.png", "status": "checked"}
    assert project["classes"][2]["examples"] == [{"photo": "new.png", "id": "corrected"}]


def test_format_1_project_exports_stored_objects_and_category_ids(format_1_client):
    archive, warnings = run_export(format_1_client, "coco_instances")
    coco = json.loads(archive.read("annotations.json"))
    category_ids = {category["name"]: category["id"] for category in coco["categories"]}
    assert warnings == []
    assert category_ids == {"box": 7, "grass": 3, "tile": 8}
    assert [image["file_name"] for image in coco["images"]] == ["set 2/checked.png"]
    expected = {
        category_ids[item["name"]]: item["mask"]
        for item in read_fixture_json("photos/set 2/checked.png.json")["objects"]
        if not item["removed"]
    }
    assert len(coco["annotations"]) == 3
    assert {item["category_id"]: item["segmentation"] for item in coco["annotations"]} == expected
