"""Tests of the training sampler."""

from itertools import islice

from eovsam.engine.loader import sample_batches


def sample_test_batches(start_step=0, rank=0, world_size=1):
    return sample_batches(10, 4, seed=7, start_step=start_step, rank=rank, world_size=world_size)


def test_sample_batches_reshuffles_each_epoch():
    indices = [index for batch in islice(sample_test_batches(), 5) for index, _ in batch]
    assert sorted(indices[:10]) == sorted(indices[10:]) == list(range(10))
    assert indices[:10] != indices[10:]


def test_sample_batches_is_independent_of_start_step_and_world_size():
    expected = list(islice(sample_test_batches(), 4))[3]
    shards = [next(sample_test_batches(start_step=3, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(key for shard in shards for key in shard) == sorted(expected)


def test_release_sampling_draws_with_replacement_and_resumes():
    def sample_indices(start_step, step_count):
        batches = sample_batches(1000, 100, 7, start_step, 0, 1, with_replacement=True)
        return [index for batch in islice(batches, step_count) for index, _ in batch]

    indices = sample_indices(0, 13)
    assert 590 < len(set(indices[:1000])) < 670  # the expected fraction is 1 - 1/e
    assert sample_indices(9, 4) == indices[900:]
