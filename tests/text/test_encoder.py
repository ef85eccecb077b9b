"""`TextEncoder` with lite's SigLIP text tower."""

import pytest
import torch
from transformers import AutoTokenizer, SiglipTextModel

from eovsam.checkpoint.hub import resolve_source
from eovsam.checkpoint.stored_model import load_model
from eovsam.structures.vocabulary import list_builtin_vocabularies, load_builtin_vocabulary
from eovsam.text import siglip_encoder
from eovsam.text.encoder import SIGLIP_TOKENIZER_URI, TextEncoder

SIGLIP_REPO_ID = "google/siglip2-base-patch16-224"


@pytest.fixture(scope="module")
def stored_model():
    return load_model("lite")


@pytest.fixture
def encoder(stored_model, tmp_path, monkeypatch):
    monkeypatch.setenv("EOVSAM_CACHE", str(tmp_path))
    return TextEncoder(stored_model, torch.device("cpu"), torch.float32)


def test_computed_and_bundled_embeddings_match_transformers(encoder):
    names = ["Dog", "café au lait", "犬 🐕", "hot_dog (food)", "very " * 80 + "long"]
    prompts = [prompt for name in names for prompt in siglip_encoder.build_prompts(name, "photo")]
    tokenizer = AutoTokenizer.from_pretrained(SIGLIP_REPO_ID)
    token_ids = tokenizer(
        prompts, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
    ).input_ids
    assert torch.equal(
        siglip_encoder.SiglipTokenizer(resolve_source(SIGLIP_TOKENIZER_URI))(prompts), token_ids
    )
    with torch.no_grad():
        embeddings = SiglipTextModel.from_pretrained(SIGLIP_REPO_ID)(token_ids).pooler_output
    expected = siglip_encoder.average_template_embeddings(embeddings.unflatten(0, (len(names), -1)))
    torch.testing.assert_close(encoder.encode_siglip(names), expected, atol=5e-4, rtol=0)


def test_text_tower_loads_only_on_cache_miss(encoder, tmp_path, monkeypatch):
    expected = encoder.encode_siglip(["../okapi", "dog"])
    (entry_path,) = (path for path in tmp_path.glob("text/**/*") if path.is_file())
    for corrupted_content in (b"corrupted", entry_path.read_bytes()[:-2000] + bytes(2000)):
        entry_path.write_bytes(corrupted_content)
        assert torch.equal(encoder.encode_siglip(["../okapi", "dog"]), expected)

    monkeypatch.setattr(encoder, "load_siglip", None)
    assert torch.equal(encoder.encode_siglip(["../Okapi", "DOG"]), expected)
    names = [
        name
        for table in list_builtin_vocabularies()
        for name in load_builtin_vocabulary(table).names
    ]
    assert len(encoder.encode_siglip(names)) == len(names)


def test_encoder_infers_is_seen_and_is_thing(encoder):
    classes, explicit_flags = (
        [["DOG"], ["okapi"], ["heaven", "Sky"], ["sky"]],
        [None, None, None, True],
    )
    assert encoder(classes, explicit_flags).is_thing.tolist() == [True, True, False, True]
    assert encoder(classes, explicit_flags).is_seen.tolist() == [True, False, True, True]
    assert encoder(classes, explicit_flags, "release").is_seen.tolist() == [
        False,
        False,
        False,
        True,
    ]
