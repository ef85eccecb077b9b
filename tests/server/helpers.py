"""Helpers that run test servers, call the page's routes, and build annotation objects."""

import io
import secrets
import threading
import time
import zipfile
from contextlib import contextmanager

import numpy as np
from fastapi.testclient import TestClient
from pycocotools import mask as coco_mask

from eovsam.server.annotation.app import build_annotation_app
from eovsam.server.annotation.image_repository import ImageRepository
from eovsam.server.annotation.schemas import AnnotatedObject, RleMask
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.app import build_server
from eovsam.server.sockets import create_listener, get_listener_url


@contextmanager
def serve_in_thread(app, port=0):
    """Serve `app` on a loopback port, and yield its URL."""
    with create_listener("127.0.0.1", [port]) as listener:
        server, url = build_server(app), get_listener_url(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def create_client(app):
    return TestClient(app, base_url="http://127.0.0.1:8000")


def create_page_client(executor, image_directory):
    """Create a client for the routes under /api/page."""
    store = AnnotationStore(image_directory / "eovsam-labels")
    app = build_annotation_app(executor, ImageRepository(image_directory), store)
    return TestClient(app, base_url="http://127.0.0.1/api/page")


def save_objects(client, image_key, objects, checked=False):
    """Replace an image's stored objects."""
    query = {"image_key": image_key}
    update = {
        "edit_id": secrets.token_hex(8),
        "base_revision": client.get("/annotations", params=query).json()["revision"],
        "photo": client.get("/fingerprint", params=query).json(),
        "checked": checked,
        "objects": [item.model_dump() for item in objects],
    }
    client.put("/annotations", params=query, json=update).raise_for_status()


def run_export(client, export_format, scope="checked"):
    """Wait for an export, and return its archive and warnings."""
    request = {"format": export_format, "scope": scope, "threshold": 0.1}
    job = client.post("/exports", json=request).json()
    while job["state"] == "running":
        time.sleep(0.05)
        job = client.get(f"/exports/{job['id']}").json()
    assert job["state"] == "ready", job
    response = client.get(f"http://127.0.0.1/downloads/{job['id']}")
    return zipfile.ZipFile(io.BytesIO(response.content)), job["warnings"]


def encode_mask(pixels):
    rle = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    return RleMask(size=rle["size"], counts=rle["counts"].decode())


def build_box_object(object_id, name, box, size=(300, 451), **fields):
    """Build an object whose mask is the rectangle `box` in an image of `size` (height, width)."""
    pixels = np.zeros(size, bool)
    pixels[box[1] : box[3], box[0] : box[2]] = True
    return AnnotatedObject(id=object_id, name=name, mask=encode_mask(pixels), **fields)
