"""Loading of the goldens, and comparisons with them. $EOVSAM_GOLDENS overrides their directory."""

import json
import os
from pathlib import Path

import numpy as np
import torch

from tools.benchmarks.synthetic_weights import build_golden_vocabulary

DEFAULT_GOLDEN_DIRECTORY = Path(__file__).parent / "goldens"
GOLDEN_DIRECTORY = Path(os.environ.get("EOVSAM_GOLDENS") or DEFAULT_GOLDEN_DIRECTORY)
# Without any image golden, a nonexistent name makes the tests fail instead of being skipped.
IMAGE_CASES = sorted(path.stem for path in GOLDEN_DIRECTORY.glob("image_*.npz")) or [
    "image_missing"
]


class Golden(dict):
    """The arrays of one golden file, by name. Large ones are stored subsampled by `strides`."""

    def __init__(self, name):
        super().__init__(np.load(GOLDEN_DIRECTORY / f"{name}.npz"))
        self.strides = json.loads(str(self.get("strides", "{}")))

    def get_tensor(self, name):
        """Return an array as a tensor, in fp32 if it is floating-point."""
        tensor = torch.from_numpy(self[name])
        return tensor.float() if tensor.is_floating_point() else tensor

    def compute_error(self, name, actual, rows=slice(None)):
        """Return max |actual - expected| / max |expected|. `rows` indexes axis 0 of `actual`."""
        slices = tuple(slice(None, None, stride) for stride in self.strides.get(name, [1]))
        actual, expected = torch.as_tensor(actual).detach()[slices], self.get_tensor(name)
        assert actual.shape == expected.shape, name
        errors = (actual - expected)[rows if isinstance(rows, slice) else rows[slices[0]]].abs()
        return (errors.max() / expected.abs().max()).item() if errors.numel() else 0.0

    @property
    def synonyms(self):
        """All names of each class."""
        return [str(entry).replace(", ", ",").split(",") for entry in self["classes"]]

    @property
    def class_names(self):
        """The first name of each class."""
        return tuple(names[0] for names in self.synonyms)

    def build_vocabulary(self):
        return build_golden_vocabulary(self)


def resolve_golden_path(name):
    """Return `name` in `GOLDEN_DIRECTORY` if it exists there, and else in the default directory."""
    path = GOLDEN_DIRECTORY / name
    return path if path.exists() else DEFAULT_GOLDEN_DIRECTORY / name


def read_tables():
    return json.loads(resolve_golden_path("tables.json").read_text())


def build_fixed_point_source(golden):
    """Return a replacement for `torch.rand` that always returns a prefix of the golden's points."""
    points = torch.from_numpy(golden["points"].astype(np.float32)) / 65536
    return lambda *shape, device: points[: shape[-2]].expand(shape)


def assert_maps_match(golden, result, max_mismatch_fraction):
    assert (result.labels != golden["semantic_labels"]).mean() <= max_mismatch_fraction
    assert (result.segment_map != golden["panoptic_map"]).mean() <= max_mismatch_fraction
    segments = [[segment.id, segment.class_index, segment.is_thing] for segment in result.segments]
    assert segments == golden["panoptic_segments"].tolist()


def assert_instances_match(
    golden, prefix, instances, score_tolerance, box_tolerance, area_tolerance_pixels
):
    actual = sorted(instances, key=lambda instance: (instance.query, instance.class_index))
    assert [x.query for x in actual] == golden[f"{prefix}_query"].tolist()
    assert [x.class_index for x in actual] == golden[f"{prefix}_class"].tolist()
    if actual:
        areas = [x.area for x in actual]
        assert golden.compute_error(f"{prefix}_score", [x.score for x in actual]) <= score_tolerance
        assert golden.compute_error(f"{prefix}_box", [x.box for x in actual]) <= box_tolerance
        assert abs(golden[f"{prefix}_area"] - areas).max() <= area_tolerance_pixels
        assert [x.mask.sum() for x in actual] == areas
