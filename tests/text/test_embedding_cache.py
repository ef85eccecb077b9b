"""Tests of the on-disk embedding cache."""

import os

import torch

from eovsam.text import embedding_cache
from eovsam.text.embedding_cache import EmbeddingCache


def test_cache_evicts_least_recently_used_entries(monkeypatch, tmp_path):
    monkeypatch.setenv("EOVSAM_CACHE", str(tmp_path))
    monkeypatch.setattr(embedding_cache, "MAX_CACHE_BYTES", 3 * embedding_cache.BLOCK_BYTES)
    cache = EmbeddingCache("encoder")
    cache.write_embeddings(dict.fromkeys("abc", torch.ones(8)))
    for path in cache.directory.iterdir():
        os.utime(path, (0, 0))
    cache.read_embeddings(["a", "c"])
    EmbeddingCache("encoder").write_embeddings({"d": torch.ones(8)})
    assert list(cache.read_embeddings(list("abcd"))) == ["a", "c", "d"]
