import gc
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from eovsam import Segmenter
from eovsam.data.datasets.synthetic_shapes import write_shapes
from tests.backbone_cache import enable_backbone_cache

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime
gc.set_threshold(200_000)  # as eovsam.__main__ does
# These files run first, so that both pytest workers finish at about the same time.
SLOW_FILES = {
    "test_fault_tolerance",
    "test_onnx",
    "test_docs",
    "test_docs_training",
    "test_calibrate",
    "test_train_net",
}
# These test how or when the backbone runs, so they must not get cached ones.
UNCACHED_PATHS = (
    "conformance",
    "modeling",
    "runtime",
    "server/test_routes.py",
    "training",
    "inference/test_gpu_code_paths_on_cpu.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each file to one worker, and all conformance files (a 4 GB fixture) to the same."""
    for item in items:
        directory_name = item.path.parent.name
        group = (
            directory_name
            if directory_name == "conformance"
            else f"{directory_name}-{item.path.stem}"
        )
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


@pytest.fixture(scope="session", autouse=True)
def thread_limit():
    """Two threaded PyTorch processes on the same cores slow each other fourfold."""
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    thread_count = max((os.process_cpu_count() or 1) // worker_count, 1)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EOVSAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def backbone_cache(request):
    relative_path = request.path.relative_to(Path(__file__).parent)
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(relative_path.is_relative_to, UNCACHED_PATHS)):
            enable_backbone_cache(patch)
        yield


@pytest.fixture(autouse=True)
def seeded_generators():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def lite(private_cache):
    return Segmenter.from_pretrained("lite", device="cpu")


@pytest.fixture(scope="session")
def small_lite(lite):
    """`lite` at a small input size, for tests that do not depend on its accuracy."""
    return Segmenter(lite.predictor.copy_with_size(192))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    write_shapes(root, "train", 6)
    write_shapes(root, "test", 3)
    return root
