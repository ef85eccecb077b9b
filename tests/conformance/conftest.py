"""The synthetic full-size checkpoint that all conformance tests use."""

import shutil

import pytest

from eovsam.checkpoint.stored_model import load_model
from tests.published_files import get_eovsam_rows, save_eovsam
from tools.benchmarks.synthetic_weights import build_state_dict


@pytest.fixture(scope="package")
def checkpoint_path(tmp_path_factory):
    """A 4.3 GB eovsam.pth with the goldens' weights, without unused tensors or SigLIP's text."""
    directory = tmp_path_factory.mktemp("synthetic_weights")
    rows = [row for row in get_eovsam_rows("wrapped") if row["use"] in ("image", "sam_text")]
    yield save_eovsam(build_state_dict(rows), directory / "eovsam.pth")
    shutil.rmtree(directory)


@pytest.fixture(scope="package")
def stored_model(checkpoint_path):
    """The model, with the seen weight of the authors' commit that computed the goldens."""
    stored = load_model(checkpoint_path)
    stored.model.arch = stored.architecture.model_copy(update={"seen_weight": 0.7})
    return stored
