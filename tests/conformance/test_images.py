"""Conformance of every inference stage, starting from the image or from the backbone features."""

import pytest
import torch
from PIL import Image

from eovsam import Segmenter
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.inference.resizing import ImageGeometry, iterate_mask_bands, resize_image
from eovsam.modeling.classifiers import compute_geometric_ensemble
from eovsam.runtime.precision import has_native_bf16
from eovsam.structures.predictions import Features
from eovsam.text.encoder import compute_is_seen
from tests.conformance.goldens import IMAGE_CASES, Golden, assert_instances_match, assert_maps_match

# These depend on thresholded masks, so a mask logit near 0 can change them discontinuously.
MASK_DEPENDENT_STAGES = ("mask_pooled", "sam_logits", "probs")


@pytest.fixture(scope="module")
def predictor(stored_model):
    return OnePassPredictor(stored_model, device="cpu", precision="fp32", protocol="release")


def segment_and_record_calls(predictor, golden, from_features):
    """Return the result of all tasks, that of the instance task alone, and the module calls.

    The calls map each module's name to its (inputs, output) pairs during the first segmentation.
    """
    model, segmenter, calls = predictor.model, Segmenter(predictor), {}
    modules = {
        name: module for name, module in model.named_modules() if not name.startswith("backbone.")
    }
    modules |= {"model": model, "trunk": model.backbone.radio.trunk}

    def build_hook(name):
        return lambda _, inputs, output: calls.setdefault(name, []).append((inputs, output))

    handles = [module.register_forward_hook(build_hook(name)) for name, module in modules.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictor, "size", int(golden["size"]))
        if from_features:
            maps = (golden.get_tensor(key).permute(1, 2, 0)[None] for key in ("f_sam", "f_siglip"))
            features = Features(*maps)
            patch.setattr(predictor.model.backbone, "forward", lambda pixels: features)
        classes = predictor.prepare_encoded(golden.build_vocabulary(), golden.class_names)
        result = segmenter(golden["image"], classes, tasks=["semantic", "panoptic", "instance"])
        for handle in handles:
            handle.remove()
        features = calls["backbone"][0][1]
        patch.setattr(predictor.model.backbone, "forward", lambda pixels: features)
        return result, segmenter(golden["image"], classes, tasks=["instance"]), calls


def collect_stage_outputs(predictor, golden, calls):
    """Return the intermediate tensors with the goldens' names and layouts."""

    def get_output(name):
        return calls[name][0][1]

    def get_input(name, index):
        return calls[name][0][0][index]

    rows, cols = get_output("backbone").sam.shape[1:3]
    sam_logits, siglip_logits, mask_logits, boxes = (x[0, -1] for x in get_output("model")[:4])
    probabilities = compute_geometric_ensemble(
        sam_logits, siglip_logits, golden.get_tensor("is_seen"), predictor.ensemble_weights
    )
    geometry = ImageGeometry(*golden["image"].shape[:2])
    bands = iterate_mask_bands(mask_logits, geometry)
    scores = torch.cat([band.masks @ probabilities[:, :-1] for band in bands])
    neck_levels = zip((4, 2, 1), get_output("neck"), strict=True)
    outputs = {
        "f_sam": get_output("backbone").sam[0].permute(2, 0, 1),
        "f_siglip": get_output("backbone").siglip[0].permute(2, 0, 1),
        **{f"neck_x{scale}": level[0] for scale, level in neck_levels},
        "position": get_input("encoder", 1).T.unflatten(1, (rows, cols)),
        "f_enh": get_output("encoder")[0].T.unflatten(1, (rows, cols)),
        "geometry_token": get_output("geometry")[0],
        "queries": torch.cat([output for _, output in calls["decoder.norm"]]),
        "reference_boxes": torch.cat([inputs[0] for inputs, _ in calls["decoder.box_bias"]]),
        "boxes": boxes,
        "attention_heads": get_output("decoder").attention[-1][0],
        "attention_pooled": get_output("aggregation")[0],
        "object_embeddings": get_input("sam_classifier", 2)[0],
        "text_adapted": get_output("cdt")[0],
        "f_seg": get_output("mask_head")[0],
        "mask_logits": mask_logits,
        "mask_pooled": get_input("sam_classifier", 1)[0],
        "sam_logits": sam_logits,
        "siglip_logits": siglip_logits,
        "probs": probabilities,
        "semantic_scores": scores.T.unflatten(1, (geometry.height, geometry.width)),
    }
    if "trunk" in calls:
        outputs["trunk"] = get_output("trunk")[0].permute(2, 0, 1)
    return outputs


@pytest.mark.parametrize("from_features", [False, True], ids=["from_image", "from_features"])
@pytest.mark.parametrize("name", IMAGE_CASES)
def test_every_stage_matches_golden(predictor, name, from_features):
    golden = Golden(name)
    default_tolerance, stable_mask_tolerance, score_tolerance, max_mismatch_fraction = (
        (3e-3, 0.1, 0.05, 5e-3) if from_features else (1e-3, 1e-3, 3e-3, 1e-3)
    )
    result, instance_result, calls = segment_and_record_calls(predictor, golden, from_features)
    outputs = collect_stage_outputs(predictor, golden, calls)
    assert from_features or "trunk" in outputs

    tolerances = dict.fromkeys(MASK_DEPENDENT_STAGES, 0.1) | {"semantic_scores": score_tolerance}
    errors = {stage: golden.compute_error(stage, output) for stage, output in outputs.items()}
    failures = {
        stage: error
        for stage, error in errors.items()
        if not error <= tolerances.get(stage, default_tolerance)
    }
    assert failures == {}
    has_stable_mask = golden.get_tensor("mask_margin") > 2e-4
    for stage in MASK_DEPENDENT_STAGES:
        error = golden.compute_error(stage, outputs[stage], has_stable_mask)
        assert error <= stable_mask_tolerance, stage

    assert_maps_match(golden, result, max_mismatch_fraction)
    area_tolerance_pixels = max(5, max_mismatch_fraction * result.labels.size / 4)
    instance_tolerances = score_tolerance, default_tolerance, area_tolerance_pixels
    assert_instances_match(golden, "thing_instance", result.instances, *instance_tolerances)
    assert_instances_match(golden, "instance", instance_result.instances, *instance_tolerances)


@pytest.mark.parametrize("name", IMAGE_CASES)
def test_inputs_match_golden_exactly(stored_model, name):
    golden = Golden(name)
    resized = resize_image(Image.fromarray(golden["image"]), int(golden["size"]))
    assert torch.equal(resized, golden.get_tensor("resized"))
    is_seen = compute_is_seen(golden.synonyms, stored_model.training_classes, "release")
    assert is_seen == golden["is_seen"].tolist()
    assert list(map(len, golden.synonyms)) == golden["names_per_class"].tolist()


@pytest.mark.skipif(not has_native_bf16(torch.device("cpu")), reason="emulated bf16 takes minutes")
def test_bf16_labels_mostly_match_golden(stored_model, predictor):
    """With these weights, the official bf16 backbone changes about 2% of the labels."""
    bf16_predictor = OnePassPredictor(
        stored_model, device="cpu", precision="bf16", protocol="release"
    )
    agreements = []
    for golden in map(Golden, IMAGE_CASES[:2]):
        bf16_predictor.size = int(golden["size"])
        classes = bf16_predictor.prepare_encoded(golden.build_vocabulary(), golden.class_names)
        result = Segmenter(bf16_predictor)(golden["image"], classes)
        agreements.append((result.labels == golden["semantic_labels"]).mean())
    assert sum(agreements) / len(agreements) >= 0.95
