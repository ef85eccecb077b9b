"""Conformance of tokenization, text embeddings, prompt templates and benchmark vocabularies."""

import pytest
import torch
from open_clip.tokenizer import SimpleTokenizer

from eovsam.inference.resizing import compute_resized_shape
from eovsam.structures.vocabulary import load_builtin_vocabulary
from eovsam.text import siglip_encoder
from eovsam.text.encoder import TextEncoder, compute_is_seen, pool_sam3_tokens
from tests.conformance.goldens import IMAGE_CASES, Golden, read_tables

BENCHMARK_VOCABULARIES = {
    "A-150": "ade20k_150",
    "A-847": "ade20k_847",
    "PC-59": "pascal_context59",
    "PC-459": "pascal_context459",
    "PAS-20": "voc20",
}


@pytest.fixture(scope="module")
def encoder(stored_model):
    return TextEncoder(stored_model, torch.device("cpu"), torch.float32)


def test_sam3_tokens_of_edge_case_names_match_golden(encoder):
    golden = Golden("text")
    names, sam3_encoder = golden["names"].tolist(), encoder.sam3_token_encoder.load_model()
    assert sam3_encoder.tokenizer(names).tolist() == golden["token_ids"].tolist()
    assert [len(tokens) for tokens in sam3_encoder(names)] == golden["token_counts"].tolist()
    for _ in ("encoded", "cached"):
        embeddings, tokens = pool_sam3_tokens(encoder.sam3_token_encoder(names))
        assert golden.compute_error("sam_text", embeddings) <= 1e-4
        assert golden.compute_error("sam_tokens", tokens) <= 1e-4


@pytest.mark.parametrize("case", IMAGE_CASES)
def test_sam3_embeddings_of_image_vocabulary_match_golden(encoder, case):
    golden = Golden(case)
    names = [name for synonyms in golden.synonyms for name in synonyms]
    embeddings, tokens = pool_sam3_tokens(encoder.sam3_token_encoder(names))
    assert golden.compute_error("sam_text", embeddings) <= 1e-4
    assert golden.compute_error("sam_tokens", tokens) <= 1e-4


def test_siglip_prompts_and_mean_embedding_match_golden():
    golden = Golden("text")
    names = golden["siglip_names"].tolist()
    prompts = [prompt for name in names for prompt in siglip_encoder.build_prompts(name, "vild")]
    assert prompts == golden["siglip_prompts"].tolist()
    embeddings = golden.get_tensor("siglip_prompt_embeddings").unflatten(0, (len(names), -1))
    assert (
        golden.compute_error("siglip_text", siglip_encoder.average_template_embeddings(embeddings))
        <= 1e-4
    )


def test_templates_training_names_and_resized_shapes_match_golden(stored_model):
    tables = read_tables()
    assert list(siglip_encoder.PROMPT_TEMPLATES["vild"]) == tables["siglip_templates"]
    training_names = [category.names for category in stored_model.training_classes]
    assert training_names == [(name,) for name in tables["training_names"]]
    for height, width, size, *expected_shape in tables["resize_h_w_size_to_h_w"]:
        assert compute_resized_shape(height, width, size) == tuple(expected_shape)


@pytest.mark.parametrize("benchmark", BENCHMARK_VOCABULARIES)
def test_benchmark_vocabulary_matches_golden(stored_model, benchmark):
    vocabulary = load_builtin_vocabulary(BENCHMARK_VOCABULARIES[benchmark])
    seen_flags = compute_is_seen(vocabulary.synonyms, stored_model.training_classes, "release")
    assert read_tables()["benchmarks"][benchmark] == {
        "classes": len(vocabulary),
        "names": len(vocabulary.names),
        "sam_tokens": SimpleTokenizer(context_length=32)(vocabulary.names).count_nonzero(),
        "seen": [index for index, is_seen in enumerate(seen_flags) if is_seen],
    }
