"""Tests of the vanilla SAM 3 predictor, with a reduced ViT and random weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eovsam import ConceptBank, Segmenter
from eovsam.errors import InputError, WeightsError
from eovsam.inference.postprocessing.semantic import CategoryMap, decode_maps
from eovsam.inference.predictors import sam3, sam3_detector
from eovsam.inference.predictors.sam3_prediction import IncrementalPanopticCanvas
from eovsam.inference.resizing import ImageGeometry
from eovsam.structures.predictions import Queries
from tests.inference.predictors import tiny_sam3

IMAGE, PROMPTS = tiny_sam3.build_inputs()
CROPPED_IMAGE, ALL_QUERIES = IMAGE[:120].numpy(), torch.arange(200)
NAMES = ["sky", "heavens", "dog", "hound", "cat"]


@pytest.fixture(scope="module")
def predictor(tmp_path_factory, private_cache):
    path = tmp_path_factory.mktemp("sam3") / "sam3.pt"
    torch.save(tiny_sam3.build_weights(), path)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(sam3_detector, "VIT_CONFIG", sam3_detector.VIT_CONFIG | tiny_sam3.VIT_CONFIG)
        sam3_predictor = Segmenter.from_pretrained(
            "sam3", device="cpu", precision="fp32", frozen={"sam3": path}
        ).predictor
        generator = torch.Generator().manual_seed(1)
        sam3_predictor.token_encoder.get_cache().write_embeddings(
            {n: torch.randn(len(n), 256, generator=generator) for n in NAMES}
        )
        yield sam3_predictor


@pytest.mark.parametrize("batch_size", [1, 2])
def test_detector_matches_meta_package(predictor, monkeypatch, batch_size):
    monkeypatch.setitem(sam3.PROMPT_BATCH_SIZES, "cpu", batch_size)
    golden, features = (
        np.load(tiny_sam3.GOLDEN_PATH),
        predictor.encode_image(IMAGE.numpy()).features,
    )
    for i, output in enumerate(predictor.detect_prompts(features, PROMPTS)):
        actual = {
            "weights": output.get_mask_weights(ALL_QUERIES),
            "logits": output.compute_mask_logits(ALL_QUERIES[::10])[:, ::3, ::3],
        }
        for name, tensor in actual.items():
            expected = golden[f"{name}_{i}"]
            assert abs(tensor.numpy() - expected).max() < 2e-4 * abs(expected).max(), name


def run_detector(predictor, tokens):
    return list(predictor.detect_prompts(predictor.encode_image(CROPPED_IMAGE).features, tokens))


def test_running_maximum_matches_full_volume_argmax(predictor):
    result = Segmenter(predictor)(
        CROPPED_IMAGE, [["sky", "heavens"], "dog", "cat"], exhaustive=True
    )
    outputs = run_detector(predictor, predictor.token_encoder(["sky", "heavens", "dog", "cat"]))
    classes, logits = (
        torch.tensor([0, 0, 1, 2]),
        torch.stack([output.compute_mask_logits(ALL_QUERIES) for output in outputs]),
    )
    weights = torch.stack([output.get_mask_weights(ALL_QUERIES) for output in outputs])
    volume = (logits.sigmoid() * weights[..., None, None]).amax(1)
    expected = classes[
        F.interpolate(volume[None], CROPPED_IMAGE.shape[:2], mode="bilinear")[0].argmax(0)
    ]
    assert len(expected.unique()) > 1
    assert (result.labels != expected.numpy()).mean() < 1e-3


def test_incremental_canvas_matches_batch_decoding():
    logits = F.interpolate(8 * torch.randn(1, 9, 3, 4) - 6, (12, 16), mode="bicubic")[0]
    scores, classes, geometry = 0.1 + torch.rand(9), torch.arange(9) // 3, ImageGeometry(40, 50)
    categories = CategoryMap(("a", "b", "c"), (0, 1, 2), (True, False, True))
    expected = decode_maps(
        Queries(F.one_hot(classes, 4) * scores[:, None], logits, None), categories, geometry
    )
    canvas = IncrementalPanopticCanvas(geometry, "cpu")
    for k in range(3):
        canvas.add_queries(
            k, (classes == k).nonzero()[:, 0], scores[classes == k], logits[classes == k]
        )
    actual = canvas.to_result(categories)
    assert actual.segments == expected.segments != []
    assert (actual.segment_map == expected.segment_map).all()


def test_calibration_encodes_each_crop_once_and_bank_needs_no_text_encoder(
    predictor, lite, monkeypatch, tmp_path
):
    labels, trunk_calls = np.tile(np.arange(168) // 84, (120, 1)), []
    hook = predictor.detector.model.vision_encoder.backbone.register_forward_hook(
        lambda *_: trunk_calls.append(1)
    )
    classes = [["sky", "heavens"], ["dog", "hound"], ["cat", "sky"]]
    settings = {"top_k": 1, "background": "sky", "threshold": 0.2, "fit_thresholds": True}
    Segmenter(predictor).calibrate(
        [(CROPPED_IMAGE, labels), (CROPPED_IMAGE[::-1], labels)], classes, **settings
    ).save(tmp_path / "bank")
    hook.remove()
    bank = ConceptBank.load(tmp_path / "bank")
    sky, dog, cat = bank.header.classes
    assert len(trunk_calls) == 4
    assert (sky.threshold, cat.threshold, [p.text for p in cat.phrases]) == (0, 0.2, ["cat"])
    assert 0.2 <= dog.threshold <= 0.7
    assert 0 < dog.after < 1

    maps = []
    for output in run_detector(predictor, [concept["sam3"] for concept in bank.concepts]):
        query_indices = torch.tensor(
            [q for q in output.scores.argsort(descending=True)[:30] if output.scores[q] > 0.3]
        ).long()
        resized = F.interpolate(
            output.compute_mask_logits(query_indices)[None], labels.shape, mode="bilinear"
        )[0]
        maps.append(
            (resized.sigmoid() * output.get_mask_weights(query_indices)[:, None, None]).amax(0)
        )
    max_scores, best_classes = torch.stack(maps).max(0)
    expected = best_classes * (max_scores >= torch.tensor([0, dog.threshold, 0.2])[best_classes])
    monkeypatch.setattr(predictor, "token_encoder", None)
    actual = Segmenter(predictor)(CROPPED_IMAGE, bank, exhaustive=True, tasks=["semantic"]).labels
    assert (actual != expected.numpy()).mean() < 1e-3
    with pytest.raises(WeightsError, match="another model"):
        lite(CROPPED_IMAGE, bank)


def test_official_bank_imports_and_runs(predictor, tmp_path):
    features, padding = torch.randn(32, 2, 256).half(), torch.arange(32) >= torch.tensor([[3], [5]])
    bank = {
        "query_words": ["background", "ship"],
        "text_outputs": {"language_features": features, "language_mask": padding},
        "bg_thr_per_class": torch.zeros(2),
        "meta": {"bg_idx": 0, "chosen_info": [{"num_reps": 3, "chosen": [("boat", 1.0, 0.5)]}] * 2},
    }
    torch.save({"users": {"isaid": bank, "loveda": bank}}, tmp_path / "cb.pt")
    with pytest.raises(WeightsError, match=r"banks \(isaid, loveda\)"):
        ConceptBank.load(tmp_path / "cb.pt")
    imported = ConceptBank.load(f"{tmp_path}/cb.pt:isaid")
    assert torch.equal(imported.concepts[1]["sam3"], features[:5, 1].float())
    assert (imported.header.confidence, [c.threshold for c in imported.header.classes]) == (
        0.1,
        [0, 0.3],
    )
    assert Segmenter(predictor)(CROPPED_IMAGE, imported, tasks=["semantic"]).class_names == (
        "background",
        "ship",
    )


def test_instance_task_raises(predictor):
    with pytest.raises(InputError, match="semantic, panoptic, got"):
        Segmenter(predictor)(CROPPED_IMAGE, "dog", tasks=["instance"])
