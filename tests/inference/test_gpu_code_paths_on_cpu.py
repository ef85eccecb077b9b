"""Tests, on a CPU, that GPU decoding keeps all queries and never synchronizes with the host."""

import threading
from dataclasses import replace

import pytest
import torch
from skimage import data
from torch._subclasses import FakeTensorMode

from eovsam.errors import InputError
from eovsam.inference import pipeline, resizing
from eovsam.inference.heads.dense import combine_candidates
from eovsam.inference.postprocessing import candidate_selection
from eovsam.inference.postprocessing.semantic import compute_map_tensors, decode_maps
from eovsam.inference.postprocessing.static_selection import select_objects_statically
from eovsam.inference.resizing import ImageGeometry
from eovsam.modeling import layers
from eovsam.structures.class_table import FLAGS, RELATIONS, ClassTable, NounTable
from eovsam.structures.predictions import Queries
from tests.inference.helpers import (
    assert_results_close,
    build_categories,
    build_random_queries,
    disable_row_pruning,
)
from tests.modeling.graph_helpers import HostUploadRecorder, build_model_and_inputs


@pytest.mark.parametrize("class_count", [1, 3, 40])
@pytest.mark.parametrize("seed", range(5))
def test_decode_maps_without_row_pruning_is_unchanged(monkeypatch, seed, class_count):
    queries, categories = build_random_queries(seed, class_count), build_categories(class_count)
    expected = decode_maps(queries, categories, ImageGeometry(45, 70))
    disable_row_pruning(monkeypatch)
    assert_results_close(decode_maps(queries, categories, ImageGeometry(45, 70)), expected)


@pytest.mark.parametrize("exhaustive", [False, True])
def test_lite_without_row_pruning_is_unchanged(lite, monkeypatch, exhaustive):
    image = lite.encode(data.coffee())
    expected = lite(image, "cup, spoon, table", exhaustive=exhaustive)
    assert expected.segments
    disable_row_pruning(monkeypatch)
    assert_results_close(lite(image, "cup, spoon, table", exhaustive=exhaustive), expected)


@pytest.mark.parametrize("threshold", [None, 1.0])
def test_resizing_whole_masks_equals_resizing_boxes(lite, monkeypatch, threshold):
    image = lite.encode(data.coffee())
    expected = lite(image, "cup, spoon, table", threshold=threshold)
    assert bool(expected.segments) == (threshold is None)
    monkeypatch.setattr(candidate_selection, "is_experimental_cuda_enabled", lambda device: True)
    monkeypatch.delattr(candidate_selection, "resize_region")
    assert_results_close(lite(image, "cup, spoon, table", threshold=threshold), expected)


def test_map_finishes_results_on_threads_in_order_until_an_unreadable_image(
    lite, monkeypatch, tmp_path
):
    images = [lite.encode(image) for image in (data.coffee(), data.chelsea())]
    expected = [lite(image, "cat, cup") for image in images]
    threads, attach_image = set(), pipeline.attach_image
    monkeypatch.setattr(pipeline, "is_experimental_cuda_enabled", lambda device: True)
    monkeypatch.setattr(
        pipeline,
        "attach_image",
        lambda *arguments: threads.add(threading.current_thread()) or attach_image(*arguments),
    )
    inputs = [*images, images[0], tmp_path / "missing.jpg", images[1]]
    results = lite.map(inputs, "cat, cup", batch_size=2)
    for index in (0, 1, 0):
        assert_results_close(next(results), expected[index])
    with pytest.raises(InputError, match=r"missing\.jpg"):
        next(results)
    assert threads and threading.current_thread() not in threads


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors require a CUDA build")
def test_compute_map_tensors_has_no_host_transfers(monkeypatch):
    monkeypatch.setattr(
        resizing,
        "_get_device_taps",  # its asynchronous uploads need pinned memory
        lambda device, size, *_: [
            torch.empty(size, dtype=dtype, device=device)
            for dtype in (torch.long, torch.long, torch.float32)
        ],
    )
    geometry = ImageGeometry(45, 70)
    resizing._get_source_rows(45, 12, 1.0)  # fills a host cache, which fake tensors cannot do
    with FakeTensorMode():  # reading a value from a fake tensor raises
        queries = Queries(
            *(torch.empty(9, *shape, device="cuda") for shape in ([4], [12, 16], [4]))
        )
        class_indices = torch.empty(3, dtype=torch.long, device="cuda")
        is_thing = torch.empty(3, dtype=torch.bool, device="cuda")
        with HostUploadRecorder() as uploads:
            tensors = compute_map_tensors(queries, class_indices, is_thing, geometry, True, True)
    assert uploads.operators == []
    assert tensors["labels"].shape == tensors["segment_map"].shape == (45, 70)
    assert len(tensors["table"]) == 9


@torch.no_grad()
def test_dense_head_and_post_processor_have_no_host_transfers(monkeypatch):
    disable_row_pruning(monkeypatch)
    monkeypatch.setattr(layers, "_get_cached_grid_positions", layers._compute_grid_positions)
    with FakeTensorMode():  # reading a value, or a data-dependent shape, raises
        model, pixels, text = build_model_and_inputs("lite", "cpu")
        nouns = NounTable(*map(torch.empty, [(20, 768), (20,), (2, 20), (2, 20)]))
        columns = map(torch.empty, [(3, len(RELATIONS), 20), (3, 2), (3, len(FLAGS))])
        table = ClassTable(torch.empty(4, 768), torch.zeros(3, 2).long(), *columns)
        vocabulary = replace(text.vocabulary, class_table=table, noun_table=nouns)
        with HostUploadRecorder() as uploads:
            prediction = model(pixels[:1], vocabulary)
            queries = model.classify_queries(prediction, vocabulary.is_seen, (0.7, 1))
            candidates = combine_candidates(prediction.candidates, queries, vocabulary.is_seen)
            objects = select_objects_statically(
                candidates, vocabulary.is_thing, 0.3, model.postprocessing
            )
            map_queries = model.classify_with_patches(prediction, vocabulary, (0.7, 1))
    assert uploads.operators == []
    assert objects.mask_logits.shape == (model.arch.queries + 112 + 32, 8, 16)
    assert map_queries.mask_logits.shape == (model.arch.queries + 3, 8, 16)
