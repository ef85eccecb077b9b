"""Tests of image uploads and image keys."""

import json
import os

from PIL import Image

from tests.server.helpers import build_box_object, run_export, save_objects


def upload_image(client, name, data):
    headers = {"Content-Type": "application/octet-stream"}
    return client.post("/images", params={"name": name}, content=data, headers=headers)


def test_upload_never_overwrites_existing_image(client, image_directory):
    cat_bytes = (image_directory / "cat.jpg").read_bytes()
    person_bytes = (image_directory / "more/person.tif").read_bytes()
    assert upload_image(client, "cat.jpg", cat_bytes).json() == "cat.jpg"
    assert upload_image(client, "../cat.jpg", person_bytes).json() == "cat-2.jpg"
    assert (image_directory / "cat.jpg").read_bytes() == cat_bytes
    assert upload_image(client, "page.html", cat_bytes).status_code == 400
    assert upload_image(client, "a.jpg", b"text").status_code == 400
    file_names = sorted(path.name for path in image_directory.iterdir())
    assert file_names == ["cat-2.jpg", "cat.jpg", "more"]


def test_image_keys_allow_non_utf8_names_and_reject_external_paths(
    client, image_directory, tmp_path
):
    (image_directory / "cat.jpg").rename(image_directory / os.fsdecode(b"caf\xe9 %41#.jpg"))
    Image.new("RGB", (9, 9)).save(tmp_path / "private.png")
    (image_directory / "link.png").symlink_to(tmp_path / "private.png")
    non_utf8_image, _ = client.get("/project").json()["images"]
    objects = [build_box_object("a", "cat", (0, 0, 9, 9))]
    save_objects(client, non_utf8_image["key"], objects, checked=True)
    archive, _ = run_export(client, "coco_instances")
    assert len(json.loads(archive.read("annotations.json"))["images"])
    for image_key in ("link.png", "../private.png", "%2E%2E/private.png"):
        assert client.get("/preview", params={"image_key": image_key}).status_code == 404


def test_upload_keeps_subdirectories_inside_image_directory(client, image_directory, tmp_path):
    data = (image_directory / "cat.jpg").read_bytes()
    assert upload_image(client, "trip/day 1/cat.jpg", data).json() == "trip/day%201/cat.jpg"
    assert (image_directory / "trip/day 1/cat.jpg").read_bytes() == data
    (image_directory / "link").symlink_to(tmp_path)
    assert upload_image(client, "link/cat.jpg", data).status_code == 400
    assert not (tmp_path / "cat.jpg").exists()


def test_fingerprint_changes_with_pixels_but_not_metadata(client, image_directory):
    path, image = image_directory / "a.png", Image.linear_gradient("L")
    image.save(path)
    save_objects(client, "a.png", [], checked=True)
    expected = client.get("/fingerprint?image_key=a.png").json()
    image.save(path, dpi=(300, 300))
    assert client.get("/fingerprint?image_key=a.png").json() == expected
    image.rotate(180).save(path)
    assert client.get("/fingerprint?image_key=a.png").json()["sha256"] != expected["sha256"]
