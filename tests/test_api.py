"""Tests of `Segmenter` with the shipped lite model on real images."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam import Segmenter
from eovsam.errors import InputError

CAT, FACE = data.chelsea(), np.s_[80:220, 130:330]


def test_segmenter_detects_present_class_only(lite):
    result = lite(
        CAT, ["bicycle", ["kitty", "Cat"], "cat|kitty"], tasks=["semantic", "panoptic", "instance"]
    )
    assert (result.labels[FACE] == 1).mean() > 0.95
    assert set(np.unique(result.labels)) <= {-1, 1}
    assert max(result.segments, key=lambda segment: segment.area).name == "kitty"
    assert result.instances[0].class_index == 1
    assert result.instances[0].mask[FACE].mean() > 0.9


def test_absent_class_is_unlabeled_unless_exhaustive(lite):
    result = lite(CAT, ["bicycle"])
    assert (result.labels == -1).mean() > 0.98
    assert result.segments == []
    assert (lite(CAT, ["bicycle"], exhaustive=True).labels == 0).all()


def test_synonym_of_training_class_matches_it(lite):
    human, person = (lite(data.astronaut(), [name]).labels == 0 for name in ("human", "person"))
    assert (human & person).sum() > 0.7 * person.sum() > 30_000


def test_path_pil_and_array_inputs_agree(lite, tmp_path):
    mirrored = CAT[:, ::-1]
    Image.fromarray(mirrored).save(tmp_path / "cat.png")
    inputs = mirrored, tmp_path / "cat.png", str(tmp_path / "cat.png"), Image.fromarray(mirrored)
    first, *others = (lite(image, "cat, wall").labels for image in inputs)
    assert all((first == labels).all() for labels in others)


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (700, 2)])
def test_thin_images_keep_their_shape(lite, shape):
    result = lite(np.zeros((*shape, 3), np.uint8), "wall, sky", exhaustive=True)
    assert result.labels.shape == result.segment_map.shape == shape
    assert result.labels.min() >= 0


def test_saved_model_in_fp32_agrees_with_default_precision(lite, tmp_path):
    fp32_segmenter = Segmenter.from_pretrained(
        lite.save_pretrained(tmp_path).parent, device="cpu", precision="fp32"
    )
    labels = [
        s(data.astronaut(), "person, flag, wall", exhaustive=True).labels
        for s in (lite, fp32_segmenter)
    ]
    assert (labels[0] == labels[1]).mean() > 0.98


@pytest.mark.parametrize(
    "options",
    [{"size": 0}, {"size": 9999}, {"precision": "int4"}, {"device": "cuda:99"}, {"device": "gpu"}],
)
def test_from_pretrained_invalid_option_raises(options):
    with pytest.raises(InputError):
        Segmenter.from_pretrained("lite", **options)


def test_hypernym_matches_its_hyponyms(lite):
    image = lite.encode(CAT)
    for names, index in (("vehicle, animals", 1), ("animal, dog", 0)):
        assert (lite(image, names).labels[FACE] == index).mean() > 0.95
    assert len(lite(image, "animal, pet, cat").segments) == 1


def test_similar_class_is_rejected_and_translation_matches(lite):
    assert (lite(CAT, "wolf, goat").labels >= 0).mean() < 0.02
    assert (lite(CAT, "gato").labels[FACE] == 0).mean() > 0.95
