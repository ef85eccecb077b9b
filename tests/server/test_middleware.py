"""Tests of access control and request limits."""

import http.client
import select
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import httpx2
import numpy as np
import pytest
import torch

from eovsam.server import middleware
from eovsam.server.app import build_app
from eovsam.text.embedding_cache import EmbeddingCache
from eovsam.text.encoder import _encode_with_cache
from eovsam.utils.cancellation import cancellation_event
from tests.server.helpers import create_client, serve_in_thread

TOKEN = "a-long-enough-token"


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "site.test:8000", "Origin": "http://site.test:8000"}, 403),
        ({"Host": "127.0.0.1.site.test"}, 403),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_access_without_token_requires_same_origin_loopback(executor, headers, status_code):
    client = create_client(build_app(executor))
    assert client.get("/api/status", headers=headers).status_code == status_code


def test_access_with_token_requires_bearer_header(executor):
    client = create_client(build_app(executor, token=TOKEN))
    for credentials, status_code in ((None, 401), ("Bearer wrong", 401), (f"Bearer {TOKEN}", 200)):
        headers = {"Host": "site.test"} | ({"Authorization": credentials} if credentials else {})
        assert client.get("/api/status", headers=headers).status_code == status_code
    assert client.post("/api/segment", data={"classes": "cat"}).status_code == 401


def test_full_queue_returns_503_without_waiting_for_model(executor, image_directory):
    release_event, form = threading.Event(), {"path": "cat.jpg", "classes": "dog, cat"}
    app = build_app(executor, image_directory=image_directory, max_queue_size=2)
    with (
        serve_in_thread(app) as url,
        httpx2.Client(base_url=url, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        pool.submit(executor.run_on_model_thread, release_event.wait, 60)
        futures = [pool.submit(client.post, "/api/segment", data=form) for _ in range(3)]
        first_response = next(as_completed(futures)).result()
        is_responsive = client.get("/api/status").is_success
        release_event.set()
        assert (first_response.status_code, first_response.headers["Retry-After"]) == (503, "1")
        assert is_responsive
        assert sorted(future.result().status_code for future in futures) == [200, 200, 503]
        assert client.post("/api/segment", data=form).is_success


def start_upload(url, body, content_length):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    headers = {
        "Content-Length": content_length,
        "Content-Type": "application/x-www-form-urlencoded",
    }
    connection.request("POST", "/api/segment", body, headers)
    return connection


def test_trickling_upload_returns_408(executor, monkeypatch):
    monkeypatch.setattr(middleware, "UPLOAD_TIMEOUT_SECONDS", 0.2)
    with (
        serve_in_thread(build_app(executor)) as url,
        closing(start_upload(url, b"a", 99)) as upload,
    ):
        for _ in range(90):
            if select.select([upload.sock], [], [], 0.05)[0]:
                break
            upload.send(b"a")
        else:
            pytest.fail("The server accepted a byte every 0.05 s for longer than its timeout.")
        assert upload.getresponse().status == 408


def test_unfinished_uploads_do_not_fill_queue(executor):
    with serve_in_thread(build_app(executor, max_queue_size=1)) as url:
        with closing(start_upload(url, b"a", 9)), closing(start_upload(url, b"a", 9)):
            response = httpx2.post(f"{url}/api/segment", data={"classes": "a"}, trust_env=False)
        assert "either a file" in response.json()["detail"]


def test_disconnect_stops_text_encoding(executor, image_directory, monkeypatch):
    started_event, encoded_names = threading.Event(), []

    def encode_names(names):
        started_event.set()
        cancellation_event.get().wait(60)
        encoded_names.extend(names)
        return [torch.ones(1)] * len(names)

    def prepare_classes(vocabulary, _):
        _encode_with_cache(vocabulary.names, EmbeddingCache("test"), lambda: encode_names, 1)

    monkeypatch.setattr(executor.segmenter, "prepare", prepare_classes)
    body = b"path=cat.jpg&classes=a,b,c"
    with serve_in_thread(build_app(executor, image_directory=image_directory)) as url:
        with closing(start_upload(url, body, len(body))):
            assert started_event.wait(60)
        executor.run_on_model_thread(int)  # returns after the abandoned call
    assert encoded_names == ["a"]


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_failed_allocation_returns_507(executor, image_directory, monkeypatch, allocate):
    monkeypatch.setattr(executor.segmenter, "encode", lambda _: allocate(2**58))
    client = create_client(build_app(executor, image_directory=image_directory))
    response = client.post("/api/select", data={"path": "cat.jpg", "point": "1,1"})
    assert response.status_code == 507
    assert "out of memory" in response.json()["detail"]
