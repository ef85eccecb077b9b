"""Tests of the decoder that `prepare` returns for each output mode."""

import weakref

import numpy as np
import pytest
from skimage import data

from eovsam.errors import InputError
from eovsam.inference.decoders import ClosedSetDecoder, ExhaustiveDecoder, OpenSetDecoder


def test_prepare_names_selects_decoder_by_exhaustive(lite):
    assert isinstance(lite.prepare("cat"), OpenSetDecoder)
    decoder = lite.prepare("cat", exhaustive=True)
    assert isinstance(decoder, ExhaustiveDecoder)
    assert lite.predictor.prepare(decoder) is decoder


@pytest.mark.parametrize(
    ("unlabeled_mode", "decoder_class"),
    [("ignored", ClosedSetDecoder), ("background", OpenSetDecoder)],
)
def test_prepare_bank_selects_decoder_by_coverage(small_lite, unlabeled_mode, decoder_class):
    image = data.chelsea()[::4, ::4]
    labels = np.zeros(image.shape[:2], np.int32)
    labels[:, -20:] = 1
    bank = small_lite.calibrate(
        [(image, labels)], ["cat", "wall"], unlabelled=unlabeled_mode, visual=False, scoring="none"
    )
    assert isinstance(small_lite.prepare(bank), decoder_class)
    assert isinstance(small_lite.prepare(bank, exhaustive=True), ExhaustiveDecoder)


def test_prepare_exhaustive_with_background_classes_raises(lite):
    with pytest.raises(InputError, match="prepared without it"):
        lite.predictor.prepare(lite.prepare("cat"), exhaustive=True)


def test_cached_decoder_does_not_keep_predictor_alive(lite):
    predictor = lite.predictor.copy_with_size(64)
    predictor.prepare("cat")
    reference = weakref.ref(predictor)
    del predictor
    assert reference() is None
