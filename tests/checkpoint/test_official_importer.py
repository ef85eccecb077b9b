"""Importing eovsam.pth, sam3.pt and the C-RADIO file, with real keys and shapes and mock values."""

import pytest
import torch

from eovsam.checkpoint.official_importer import OFFICIAL_URI, split_into_parts
from eovsam.checkpoint.safetensors_format import read_checkpoint, save_checkpoint
from eovsam.checkpoint.stored_model import build_untrained_model, load_model
from eovsam.errors import WeightsError
from eovsam.modeling import EOVSAM
from eovsam.modeling.backbones.radio import RadioBackbone, select_giant_text, select_radio
from eovsam.modeling.spec import Architecture
from eovsam.text.siglip_encoder import SiglipTextTower
from tests.published_files import RADIO_FILE_NAME, get_eovsam_rows, save_eovsam, save_radio
from tools.benchmarks.synthetic_weights import (
    build_state_dict,
    generate_constant_tensor,
    read_manifest,
)

FIRST_QKV_KEY = "radio_adaptor.student.model.blocks.original_blocks.0.attn.qkv.weight"


def build_manifest_state(name):
    return build_state_dict(read_manifest(name), generate_constant_tensor)


def build_eovsam_state(layout="wrapped"):
    return build_state_dict(get_eovsam_rows(layout), generate_constant_tensor)


@pytest.mark.parametrize("layout", ["wrapped", "current", "as_saved", "no_radio"])
def test_load_model_accepts_every_key_layout(tmp_path, layout):
    save_radio(build_manifest_state("radio"), tmp_path / RADIO_FILE_NAME)
    stored = load_model(save_eovsam(build_eovsam_state(layout), tmp_path / "eovsam.pth"))
    expected = build_eovsam_state()
    assert (
        stored.model.backbone.radio.trunk.blocks[0].attn.qkv.weight[0, 0]
        == expected[FIRST_QKV_KEY][0, 0]
    )
    assert stored.model.siglip_logit_scale == expected["out_vocab_logit_scale"]
    assert stored.frozen.read_part_tensors("radio").keys() == select_radio(expected).keys()
    assert (stored.architecture.seen_weight, stored.architecture.unseen_weight) == (0.8, 1.0)


def test_load_model_strips_ddp_prefix(tmp_path):
    expected = build_eovsam_state("plain")
    tensors = {f"module.{key}": tensor for key, tensor in expected.items()}
    model = load_model(save_eovsam(tensors, tmp_path / "model_final.pth")).model
    assert model.siglip_logit_scale == expected["out_vocab_logit_scale"]
    qkv_weight = model.backbone.radio.trunk.blocks[0].attn.qkv.weight
    assert qkv_weight[0, 0] == expected[FIRST_QKV_KEY.replace("original_blocks.", "")][0, 0]


@pytest.mark.parametrize("name", ["eovsam", "sam3", "radio"])
def test_split_into_parts_drops_exactly_unused_tensors(name):
    rows = read_manifest(name)
    tensors = build_state_dict(rows, generate_constant_tensor)
    parts = {} if name == "radio" else split_into_parts(tensors, name)
    parts.pop("text_attention", None)  # only an ablation reads these
    parts["backbone"] = select_radio(tensors) | select_giant_text(tensors)
    selected_ids = {id(tensor) for part in parts.values() for tensor in part.values()}
    assert selected_ids == {id(tensors[row["key"]]) for row in rows if row["use"] != "unused"}


def test_giant_text_tower_loads_every_parameter(tmp_path):
    stored = load_model(save_eovsam(build_eovsam_state(), tmp_path / "eovsam.pth"))
    with torch.device("meta"):
        tower = SiglipTextTower(RadioBackbone.text_tower.config, RadioBackbone.siglip_width)
    stored.frozen.load_into(tower, "siglip_text")
    assert not any(parameter.is_meta for parameter in tower.parameters())


@pytest.mark.parametrize(
    "key",
    [
        "detector.transformer.decoder.layers.3.catext_norm.weight",
        "detector.backbone.vision_backbone.convs.1.dconv_2x2.weight",
        "detector.geometry_encoder.cls_embed.weight",
        "radio_adaptor.student.model.patch_generator.pos_embed",
        "void_embedding.weight",
        FIRST_QKV_KEY,
    ],
)
@pytest.mark.parametrize("defect", ["missing", "mismatched", "unexpected"])
def test_load_model_with_invalid_tensor_raises(tmp_path, key, defect):
    tensors = build_eovsam_state()
    if defect == "missing":
        del tensors[key]
    else:
        tensors[key + "_extra" * (defect == "unexpected")] = torch.zeros(1, 7)
    with pytest.raises(WeightsError, match=f"{defect}.*download it again"):
        load_model(save_eovsam(tensors, tmp_path / "eovsam.pth"))


def test_load_model_with_unsupported_or_truncated_file_raises(tmp_path):
    path = save_eovsam(
        build_eovsam_state() | {"other.weight": torch.zeros(1)}, tmp_path / "eovsam.pth"
    )
    with pytest.raises(WeightsError, match=r"unknown tensors, such as other\.weight"):
        load_model(path)
    for size_bytes in (path.stat().st_size // 2, 0):
        path.write_bytes(path.read_bytes()[:size_bytes])
        with pytest.raises(WeightsError, match="is truncated"):
            load_model(path)
    torch.save({"model": {}, "hook": print}, path)
    with pytest.raises(WeightsError, match="not safe to load"):
        load_model(path)
    torch.save(build_manifest_state("sam3"), tmp_path / "sam3.pt")
    with pytest.raises(WeightsError, match="not a trained EOVSAM model"):
        load_model(tmp_path / "sam3.pt")


def test_untrained_model_starts_from_sam3_and_saves_only_trained_part(tmp_path):
    sam3 = build_manifest_state("sam3")
    torch.save(sam3, tmp_path / "sam3.pt")
    radio_path = save_radio(build_manifest_state("radio"), tmp_path / RADIO_FILE_NAME)
    stored = build_untrained_model(
        Architecture(), {"sam3": str(tmp_path / "sam3.pt"), "radio": str(radio_path)}
    )
    query_key = "decoder.query_embed.weight"
    assert torch.equal(
        stored.model.state_dict()[query_key], sam3[f"detector.transformer.{query_key}"]
    )

    save_checkpoint(stored.to_checkpoint(), tmp_path / "model.safetensors")
    saved = read_checkpoint(tmp_path / "model.safetensors")
    parameter_count = sum(tensor.numel() for tensor in saved.model.values())
    assert parameter_count == 31_335_015 + 256  # 256 for the void embedding
    loaded = load_model(tmp_path).model
    for get_state in (EOVSAM.get_trained_state, lambda network: network.neck.state_dict()):
        torch.testing.assert_close(get_state(loaded), get_state(stored.model), rtol=0, atol=0)

    sam3["detector.geometry_encoder.cls_embed.weight"] = torch.full((1, 256), 7.0)
    torch.save(sam3, tmp_path / "other.pt")
    with pytest.raises(WeightsError, match="trained with other"):
        load_model(tmp_path, frozen={"sam3": tmp_path / "other.pt"})
    with pytest.raises(WeightsError, match=r"does not exist.*--frozen sam3=PATH"):
        load_model(tmp_path, frozen={"sam3": tmp_path / "absent.pt"})


def test_model_saved_from_official_file_records_hub_uri(tmp_path):
    path = save_eovsam(build_eovsam_state(), tmp_path / "eovsam.pth")
    saved_path = tmp_path / "run" / "model.safetensors"
    save_checkpoint(load_model(path).to_checkpoint(), saved_path)
    spec = read_checkpoint(saved_path).spec
    assert spec.frozen == dict.fromkeys(("radio", "sam3", "siglip"), OFFICIAL_URI)
    assert spec.fingerprints.keys() == {"radio", "sam3_fixed", "sam3_text", "siglip_text"}
    assert tmp_path.name not in spec.model_dump_json()
    assert set(load_model(saved_path).frozen.sources.values()) == {str(path)}  # with no download
