"""Downloads with the real huggingface_hub client, from a mock hub on the loopback interface."""

import hashlib
import http.server
import threading
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from eovsam.checkpoint.frozen import FrozenParts
from eovsam.checkpoint.hub import resolve_source
from eovsam.checkpoint.stored_model import (
    PRETRAINED_SOURCES,
    build_untrained_model,
    find_weights,
    load_model,
)
from eovsam.errors import WeightsError
from eovsam.modeling.backbones import FrozenWeights
from eovsam.modeling.spec import Architecture

LITE_PATH = Path(PRETRAINED_SOURCES["lite"])
HOSTED_FILES = {
    f"/someone/{name}/resolve/main/model.safetensors": LITE_PATH for name in ("lite", "truncated")
}
REQUESTED_PATHS = []


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.body = b""
        REQUESTED_PATHS.append(self.path)
        if self.path in HOSTED_FILES:
            self.body = HOSTED_FILES[self.path].read_bytes()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
        else:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "sam3" in self.path else "RepoNotFound")
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body[:100] if "truncated" in self.path else self.body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        template = base_url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", base_url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


def test_hub_id_downloads_with_very_large_timeout(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert find_weights("someone/lite").read_bytes() == LITE_PATH.read_bytes()


def test_gated_repository_error_explains_access():
    with pytest.raises(WeightsError, match=r"gated.*huggingface.co/facebook/sam3.*hf auth login"):
        build_untrained_model(Architecture(), {"sam3": "hf://facebook/sam3/sam3.pt"})


@pytest.mark.parametrize(
    "name", ["eovsam", "HaominPeng/EOVSAM", "someone/absent", "someone/truncated"]
)
def test_failed_download_raises(name, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(WeightsError, match="Cannot download"):
        load_model(name)


@pytest.mark.parametrize("name", ["eovsam", "HaominPeng/EOVSAM"])
def test_official_weights_revision_is_pinned(name):
    with pytest.raises(WeightsError):
        find_weights(name)
    revision = "51a9003a32aa87254675e492f94087eaa55c4f6b"
    assert REQUESTED_PATHS[-1] == f"/HaominPeng/EOVSAM/resolve/{revision}/eovsam.pth"


def test_corrupted_download_is_detected_without_request(tmp_path, monkeypatch):
    save_file({"weight": torch.ones(1000)}, tmp_path / "plain")
    monkeypatch.setitem(
        HOSTED_FILES, "/someone/plain/resolve/main/model.safetensors", tmp_path / "plain"
    )
    frozen = FrozenParts(
        {"dino": FrozenWeights("dino", "hf://someone/plain/model.safetensors")}, {}
    )
    frozen.read_part_tensors("dino")
    pinned_uri = f"hf://someone/plain@{'0' * 40}/model.safetensors"
    assert frozen.export_spec_fields()["frozen"] == {"dino": pinned_uri}

    path = resolve_source(pinned_uri)
    content = path.read_bytes()
    path.write_bytes(content[:200] + bytes(8) + content[208:])
    request_count = len(REQUESTED_PATHS)
    with pytest.raises(WeightsError, match=r"blobs.* is corrupted"):
        frozen.read_part_tensors("dino")
    assert len(REQUESTED_PATHS) == request_count
