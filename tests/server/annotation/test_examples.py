"""Tests of few-shot examples whose object or image changes."""

import pytest
from PIL import Image

from tests.server.helpers import build_box_object, save_objects


def save_example_object(client, name):
    save_objects(client, "cat.jpg", [build_box_object("a", name, (10, 10, 300, 290))])


def count_examples(client):
    classes = client.get("/project").json()["classes"]
    return {entry["name"]: len(entry["examples"]) for entry in classes}


@pytest.fixture
def taught_client(client):
    client.post("/classes", json={"text": "Cat, dog"})
    save_example_object(client, "cat")
    example = {"photo": "cat.jpg", "id": "a"}
    client.post("/examples", json={"name": "cat", "example": example, "is_example": True})
    return client


def test_example_follows_its_object_to_another_class(taught_client):
    assert count_examples(taught_client) == {"Cat": 1, "dog": 0}
    save_example_object(taught_client, "dog")
    assert count_examples(taught_client) == {"Cat": 0, "dog": 1}
    taught_client.delete("/classes?name=Cat")
    assert count_examples(taught_client) == {"dog": 1}


def test_resized_example_is_reported_and_does_not_stop_suggestions(taught_client, image_directory):
    Image.new("RGB", (90, 60)).save(image_directory / "cat.jpg")
    [warning] = taught_client.get("/project").json()["warnings"]
    assert "cat.jpg has changed" in warning
    route = "/model/suggestions?image_key=more/person.tif"
    assert taught_client.post(route, json={"threshold": 0.5}).status_code == 200
