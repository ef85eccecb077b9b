"""ConceptBank's stages, against outputs of the authors' code and analytically derived values."""

import numpy as np
import pytest
import torch

from eovsam.calibration import stages
from eovsam.calibration.settings import CalibrationSettings
from eovsam.calibration.supports import compute_crop_box


@pytest.mark.parametrize(
    ("box", "padding", "expected"),
    [
        ((200, 100, 219, 109), 0.2, (145, 40, 273, 168)),
        ((100, 50, 199, 249), 0.2, (9, 9, 289, 289)),
        ((100, 50, 199, 249), 0.05, (39, 39, 259, 259)),
        ((0, 0, 9, 9), 0.2, (0, 0, 69, 69)),
    ],
)
def test_crop_box_matches_release(box, padding, expected):
    mask = np.zeros((300, 400), bool)
    mask[box[1] : box[3] + 1, box[0] : box[2] + 1] = True
    assert np.subtract(compute_crop_box(mask, padding), (0, 0, 1, 1)).tolist() == list(expected)


def test_fuse_concepts_averages_per_token_and_ignores_zero_weight():
    short, long = ({"sam3": torch.tensor(x)[:, None]} for x in ([1.0, 2, 3], [5.0, 6, 7, 8]))
    fused = stages.fuse_concepts([short, long], torch.tensor([0.75, 0.25]))
    assert fused["sam3"][:, 0].tolist() == [2, 3, 4, 8]
    assert stages.fuse_concepts([short, long], torch.tensor([1.0, 0]))["sam3"][:, 0].tolist() == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("scores", "settings", "expected"),
    [
        ([0.5, 0.5 + 0.05 * np.log(3), 0.2], {}, [0.25, 0.75, 0]),
        ([0.5, 0.9, 0.9], {"top_j": 1}, [0, 1, 0]),
        ([0.89, 0.9, 0.9], {"top_j": 1}, [1, 0, 0]),  # the name is within 0.02
        ([0.1, 0.9], {"gate": 1, "temperature": 1e6}, [0.5, 0.5]),
    ],
)
def test_fusion_weights_match_expected(scores, settings, expected):
    assert stages.compute_fusion_weights(
        torch.tensor(scores), CalibrationSettings(**settings)
    ).tolist() == pytest.approx(expected, abs=1e-5)


def test_overlap_pooling_and_threshold_match_expected():
    mask, scores = torch.tensor([[True, True, False, False]]), torch.tensor([[0.9, 0.6, 0.4, 0.1]])
    assert [
        stages.compute_overlap_score(scores, mask, metric) for metric in ("dice", "iou")
    ] == pytest.approx([0.75, 0.6])
    assert stages.pool_masked_features(mask, torch.tensor([[[3.0], [9.0]]])).tolist() == [3]
    assert 0.58 < stages.fit_score_threshold([scores], [mask], base_threshold=0.3) <= 0.6
    assert stages.fit_score_threshold([scores], [mask], base_threshold=0) == 0.5


class MockCalibrationModel:
    """Crops are 2-D embeddings. "good" is the correct phrase if the first component is positive."""

    def encode_phrases(self, phrases):
        return [{"siglip": torch.tensor([[float(phrase == "good")]])} for phrase in phrases]

    def encode_crop(self, crop):
        return crop[0], crop[0]

    def predict_score_maps(self, embedding, class_index, concepts):
        return [
            concept["siglip"] if embedding[0] > 0 else 1 - concept["siglip"] for concept in concepts
        ]


@pytest.mark.parametrize(("mining", "expected_phrase"), [(True, "good"), (False, "name")])
def test_mining_selects_representative_crops(mining, expected_phrase):
    crops = [(torch.tensor([x, 0.1]), torch.tensor([[True]])) for x in (-1.0, 1, 1, 1)]
    entry, _ = stages.calibrate_class(
        MockCalibrationModel(),
        0,
        ["name", "good"],
        crops,
        CalibrationSettings(top_k=1, mining=mining),
    )
    assert max(entry.phrases, key=lambda phrase: phrase.weight).text == expected_phrase
    assert (entry.after > entry.before) == mining
