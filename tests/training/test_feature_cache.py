"""Tests of the feature cache's keys, eviction and error handling."""

from concurrent.futures import ThreadPoolExecutor

import torch

from eovsam.training.feature_cache import FeatureCache
from tests.tiny_model import MeanColorBackbone, build_example

IMAGES = torch.stack([build_example(seed, 3)["image"] for seed in range(12)])
ENTRY_BYTES = 30_000  # an upper bound: 27,648 bytes of features, plus a header


def extract_features(images):
    return MeanColorBackbone()(images / 255)


def count_misses(cache, images):
    """Request the images one at a time, check the features, and return the number of misses."""
    missed_batches = []

    def record_miss(batch):
        missed_batches.append(batch)
        return extract_features(batch)

    for batch in images.split(1):
        expected = extract_features(batch).siglip.bfloat16()
        assert torch.equal(cache(batch, record_miss).siglip, expected)
    return len(missed_batches)


def list_entries(directory):
    return list(directory.glob("*.safetensors"))


def test_cache_is_keyed_by_image_content_and_backbone(tmp_path):
    cache = FeatureCache(tmp_path, "one", 10**6)
    all_misses = cache(IMAGES[:2], extract_features)
    hits_and_misses = cache(IMAGES[:4].flip(0), extract_features)
    expected = extract_features(IMAGES[:4].flip(0)).siglip.bfloat16()
    torch.testing.assert_close(hits_and_misses.siglip, expected)
    assert torch.equal(hits_and_misses.sam.flip(0)[:2], all_misses.sam)
    assert count_misses(FeatureCache(tmp_path, "one", 10**6), IMAGES[:4]) == 0
    assert count_misses(cache, IMAGES[:1].flip(3)) == 1
    assert count_misses(FeatureCache(tmp_path, "two", 10**6), IMAGES[:1]) == 1


def test_new_instance_evicts_oldest_unused_entry(tmp_path):
    count_misses(FeatureCache(tmp_path, "one", 3 * ENTRY_BYTES), IMAGES[:3])
    cache = FeatureCache(tmp_path, "one", 3 * ENTRY_BYTES)
    assert count_misses(cache, IMAGES[[0, 3]]) == 1
    assert count_misses(cache, IMAGES[[0, 2, 3]]) == 0
    assert len(list_entries(tmp_path)) == 3


def test_epoch_larger_than_limit_has_constant_hit_rate(tmp_path):
    cache = FeatureCache(tmp_path, "one", 3 * ENTRY_BYTES)
    assert [count_misses(cache, IMAGES[:5]) for _ in range(3)] == [5, 2, 2]


def test_lower_limit_evicts_entries_but_not_other_files(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(3 * ENTRY_BYTES))
    count_misses(FeatureCache(tmp_path, "one", 3 * ENTRY_BYTES), IMAGES[:3])
    assert count_misses(FeatureCache(tmp_path, "one", ENTRY_BYTES), IMAGES[2:3]) == 0
    assert len(list_entries(tmp_path)) == 2
    assert (tmp_path / "model.safetensors").exists()


def test_corrupt_entry_is_recomputed(tmp_path):
    cache = FeatureCache(tmp_path, "one", ENTRY_BYTES)
    count_misses(cache, IMAGES[:1])
    (entry,) = list_entries(tmp_path)
    entry.write_bytes(entry.read_bytes()[:-9000] + bytes(9000))
    assert [count_misses(cache, IMAGES[:1]) for _ in range(2)] == [1, 0]


def test_concurrent_writers_stay_within_one_limit(tmp_path):
    count_misses(FeatureCache(tmp_path, "previous", 3 * ENTRY_BYTES), IMAGES[:3])
    previous_entries = list_entries(tmp_path)
    # Separate instances coordinate only through the directory, as separate processes do.
    caches = [FeatureCache(tmp_path, "one", 3 * ENTRY_BYTES) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count_misses, caches, [IMAGES.roll(shift, 0) for shift in (0, 0, 3, 6)]))
    assert len(list_entries(tmp_path)) == 3
    assert not any(path.exists() for path in previous_entries)


def test_unwritable_directory_warns_once_and_computes_features(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = FeatureCache(tmp_path / "file" / "cache", "one", 3 * ENTRY_BYTES)
    assert count_misses(cache, IMAGES[[0, 0]]) == 2
    assert caplog.text.count("Disabling writes to the feature cache") == 1
