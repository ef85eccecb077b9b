"""Tests of `/api/segment` and `/api/select`."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from eovsam.server.app import build_app
from eovsam.structures.vocabulary import to_vocabulary
from tests.server.helpers import create_client, serve_in_thread


@pytest.fixture
def client(executor, image_directory):
    return create_client(build_app(executor, image_directory=image_directory, max_upload_mb=1))


def test_segment_upload_or_path_matches_python_api(client, segmenter, image_directory):
    form = {"classes": "dog, cat", "threshold": 0.1}
    upload = {"image": (image_directory / "cat.jpg").read_bytes()}
    body = client.post("/api/segment", data=form, files=upload).json()
    assert body == client.post("/api/segment", data=form | {"path": "cat.jpg"}).json()
    result = segmenter(image_directory / "cat.jpg", "dog, cat", threshold=0.1)
    assert (body["width"], body["height"], body["classes"]) == (451, 300, ["dog", "cat"])
    assert "cat" in [item["name"] for item in body["objects"]]
    polygon_form = form | {"masks": "polygons"}
    polygon_body = client.post("/api/segment", data=polygon_form, files=upload).json()
    for rle_object, polygon_object, segment in zip(
        body["objects"], polygon_body["objects"], result.segments, strict=True
    ):
        expected = result.to_instance(segment)
        assert (rle_object["name"], rle_object["score"]) == (expected.name, expected.score)
        assert np.array_equal(coco_mask.decode(rle_object["rle"]), expected.mask)
        rasterized_polygons = coco_mask.frPyObjects(polygon_object["polygons"], 300, 451)
        assert coco_mask.iou(rasterized_polygons, [rle_object["rle"]], [0]) > 0.95


def test_segment_exhaustive_covers_every_pixel_once(executor, image_directory):
    classes = to_vocabulary("cat, dog")
    app = build_app(executor, image_directory=image_directory, default_classes=classes)
    form = {"path": "cat.jpg", "exhaustive": True}
    body = create_client(app).post("/api/segment", data=form).json()
    assert (sum(coco_mask.decode(item["rle"]) for item in body["objects"]) == 1).all()


def test_select_with_points_matches_python_api(client, segmenter, image_directory):
    form = {"path": "more/person.tif", "point": ["220,120", "200,300"], "negative_point": "480,30"}
    [actual] = client.post("/api/select", data=form | {"classes": "dog, cat"}).json()["objects"]
    points, negative_points = [(220, 120), (200, 300)], [(480, 30)]
    image_path = image_directory / "more/person.tif"
    [expected] = segmenter.select(image_path, points, negative_points, classes="dog, cat").instances
    assert (actual["name"], actual["rle"]) == (expected.name, expected.rle)


@pytest.mark.parametrize(
    ("route", "form", "status_code", "message"),
    [
        ("segment", {"classes": "cat"}, 400, "either a file"),
        ("segment", {"path": "cat.jpg"}, 400, "at least one class"),
        ("segment", {"path": "cat.jpg", "classes": "a," * 2001}, 400, "limit of 2,000"),
        ("segment", {"path": "cat.jpg", "threshold": "nan"}, 422, "threshold"),
        ("segment", {"url": "a.jpg"}, 422, "url"),
        ("segment", {"image": "a.jpg"}, 422, "image"),
        ("segment", {"path": "bad.png", "classes": "cat"}, 400, "Cannot read bad.png"),
        ("segment", {"path": "drawing.png", "classes": "cat"}, 400, "PostScript"),
        ("select", {"path": "cat.jpg"}, 400, "a `point` or a `box`"),
        ("select", {"path": "cat.jpg", "point": "1"}, 400, "must be (x, y) pairs"),
        ("select", {"path": "cat.jpg", "box": "a,b"}, 400, "`box` must be comma-separated numbers"),
        ("select", {"path": "cat.jpg", "image": "", "point": "", "box": ""}, 400, "a `point`"),
        ("select", {"path": "cat.jpg", "point": "900,1"}, 400, "outside"),
    ],
)
def test_invalid_form_returns_status_and_message(
    client, image_directory, route, form, status_code, message
):
    (image_directory / "bad.png").write_text("not an image")
    postscript = "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"
    (image_directory / "drawing.png").write_text(postscript)
    response = client.post(f"/api/{route}", data=form)
    assert response.status_code == status_code
    assert message in response.json()["detail"]


def test_path_outside_image_directory_is_rejected(client, executor, image_directory, tmp_path):
    private_path = (image_directory / "cat.jpg").copy(tmp_path / "private.jpg")
    (image_directory / "link.jpg").symlink_to(private_path)
    (image_directory / "up").symlink_to(tmp_path)
    paths = "../private.jpg", str(private_path), "link.jpg", "up/private.jpg", private_path.as_uri()
    for path in (*paths, "a\0.jpg", "a" * 5000 + ".jpg"):
        assert client.post("/api/segment", data={"path": path, "classes": "cat"}).status_code == 404
    form = {"path": "a", "point": "1,1"}
    response = create_client(build_app(executor)).post("/api/select", data=form)
    assert "without --folder" in response.json()["detail"]


def test_oversized_body_with_or_without_content_length_returns_413(client):
    assert client.post("/api/segment", files={"image": bytes(2**20 + 1)}).status_code == 413
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    chunks = (b"a=" + b"b" * 2**18 + b"&" for _ in range(5))
    assert client.post("/api/segment", content=chunks, headers=headers).status_code == 413


def test_concurrent_requests_match_sequential_requests(executor, image_directory):
    requests = [
        ("segment", {"path": "cat.jpg", "classes": "dog, cat"}),
        ("segment", {"path": "more/person.tif", "classes": "person, dog"}),
        ("select", {"path": "cat.jpg", "box": "100,50,350,280"}),
        ("select", {"path": "more/person.tif", "point": "220,120", "classes": "person, dog"}),
    ]
    app = build_app(executor, image_directory=image_directory)
    with serve_in_thread(app) as url, httpx2.Client(timeout=None, trust_env=False) as client:

        def send_request(request):
            route, form = request
            return client.post(f"{url}/api/{route}", data=form).raise_for_status().json()

        expected = list(map(send_request, requests))
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(send_request, requests * 4)) == expected * 4
