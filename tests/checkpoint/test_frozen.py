"""Locating frozen weights for a model that was trained with a local copy of them."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from eovsam.checkpoint import hub
from eovsam.checkpoint.frozen import FrozenParts, get_frozen_parts
from eovsam.checkpoint.official_importer import OFFICIAL_URI
from eovsam.checkpoint.safetensors_format import read_checkpoint, save_checkpoint
from eovsam.checkpoint.stored_model import load_model
from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides
from eovsam.errors import WeightsError
from eovsam.modeling.backbones.siglip_dino import DINO_REPOSITORY, SIGLIP_FILE
from eovsam.modeling.spec import Architecture, ModelSpec
from eovsam.text.encoder import SIGLIP_TOKENIZER_URI
from tests.engine.helpers import run_train_net

TINY_WEIGHTS_PATH = Path(__file__).parent / "format_1" / "weights.safetensors"
DINO_URI = f"{DINO_REPOSITORY}/model.safetensors"


@pytest.fixture
def checkpoint_path(tmp_path):
    (tmp_path / "my-dino").mkdir()
    (tmp_path / "my-dino" / "model.safetensors").symlink_to(hub.resolve_source(DINO_URI))
    path = tmp_path / "run" / "model.safetensors"
    save_checkpoint(
        load_model(TINY_WEIGHTS_PATH, {"dino": tmp_path / "my-dino"}).to_checkpoint(), path
    )
    return path


@pytest.fixture
def offline_dino_repo(checkpoint_path, monkeypatch):
    def mock_download(repo_id, revision, file_name):
        if "dino" in repo_id:
            raise WeightsError("Cannot download it.")
        return original_download(repo_id, revision, file_name)

    original_download = hub.download_from_hub
    monkeypatch.setattr(hub, "download_from_hub", mock_download)


def test_saved_file_records_hub_uri_and_no_path(checkpoint_path, tmp_path):
    assert read_checkpoint(checkpoint_path).spec.frozen["dino"] == DINO_URI
    assert tmp_path.name.encode() not in checkpoint_path.read_bytes()
    (tmp_path / "my-dino").rename(tmp_path / "gone")
    assert load_model(checkpoint_path).frozen.get_source("dino") == DINO_URI


def test_load_offline_finds_local_copy_or_suggests_flag(
    checkpoint_path, offline_dino_repo, tmp_path
):
    assert load_model(checkpoint_path).frozen.get_source("dino") == str(tmp_path / "my-dino")
    moved_path = (tmp_path / "my-dino").rename(tmp_path / "moved")
    with pytest.raises(WeightsError, match=r"'my-dino'.*--frozen dino=PATH.*MODEL.FROZEN.DINO"):
        load_model(checkpoint_path)
    assert load_model(checkpoint_path, {"dino": moved_path}).frozen.get_source("dino") == str(
        moved_path
    )
    sibling_path = moved_path.rename(checkpoint_path.with_name("my-dino"))
    assert load_model(checkpoint_path).frozen.get_source("dino") == str(sibling_path)


def test_training_with_local_copies_resumes_offline(tmp_path, shapes, monkeypatch):
    siglip_directory = hub.resolve_source(SIGLIP_FILE).parent
    hub.resolve_source(SIGLIP_TOKENIZER_URI)
    local_copies = (
        "MODEL.FROZEN.DINO",
        hub.resolve_source(DINO_URI),
        "MODEL.FROZEN.SIGLIP",
        siglip_directory,
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    settings = "OUTPUT_DIR", tmp_path, *local_copies, *get_shapes_overrides(shapes)
    with pytest.raises(WeightsError, match="Cannot download"):
        hub.resolve_source(DINO_URI)
    run_train_net("--config", TINY_WEIGHTS_PATH.with_name("config.yaml"), *settings)
    run_train_net("--config", tmp_path / "config.yaml", "--resume", "SOLVER.MAX_ITER", 5)
    assert "after 4 steps" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(
    ("path", "expected_uri"),
    [
        (f"/old/hub/models--a--b/snapshots/{'1' * 40}/c.pth", f"hf://a/b@{'1' * 40}/c.pth"),
        (rf"C:\hub\models--a--b\snapshots\{'1' * 40}", f"hf://a/b@{'1' * 40}"),
        ("/old/eovsam.pth", OFFICIAL_URI),
        ("/old/sam3.pt", "hf://facebook/sam3/sam3.pt"),
    ],
)
def test_format_1_stale_path_resolves_to_hub_uri(path, expected_uri):
    spec = ModelSpec(architecture=Architecture(), training_classes=(), frozen={"sam3": path})
    assert (
        FrozenParts(get_frozen_parts(spec.architecture), {}, spec).get_source("sam3_text")
        == expected_uri
    )
