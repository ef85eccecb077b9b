"""Tests of the meta-architecture with detectron2's unmodified predictor, loaders and trainer."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import (
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.utils.visualizer import Visualizer
from PIL import Image
from skimage import data

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.engine import EOVSAM, EOVSAMTrainer, SegmentationEvaluator, add_eovsam_config
from eovsam.engine.config import CONFIG_DIRECTORY
from eovsam.runtime.precision import resolve_precision_name
from tests.engine import user_project
from tests.engine.helpers import REPOSITORY_ROOT, TINY_OVERRIDES, flatten_overrides

COCO_CAT_INDEX = 15


def build_lite_config(output_directory, *overrides):
    cfg = get_cfg()
    add_eovsam_config(cfg)
    user_project.add_my_config(cfg)
    cfg.merge_from_file(str(CONFIG_DIRECTORY / "eovsam_lite.yaml"))
    cfg.merge_from_list(["OUTPUT_DIR", str(output_directory), "MODEL.DEVICE", "cpu", *overrides])
    return cfg


@pytest.fixture(scope="module")
def box_dataset_overrides(tmp_path_factory):
    user_project.register_box_dataset("my_boxes", tmp_path_factory.mktemp("boxes"))
    return "DATASETS.TRAIN", ("my_boxes",), "DATASETS.TEST", ("my_boxes",)


def test_meta_arch_is_registered_under_exported_name():
    assert META_ARCH_REGISTRY.get("EOVSAM") is EOVSAM


def test_default_predictor_matches_segmenter_and_works_with_visualizer(tmp_path):
    # In a config, "auto" is never int8.
    precision = resolve_precision_name("auto", torch.device("cpu"))
    segmenter = Segmenter.from_pretrained("lite", device="cpu", precision=precision)
    cfg, image = build_lite_config(tmp_path, "MODEL.WEIGHTS", "lite"), data.chelsea()
    outputs = DefaultPredictor(cfg)(image[:, :, ::-1])
    expected = segmenter(image, "coco_panoptic", exhaustive=True)
    assert outputs["sem_seg"].shape == (133, 300, 451)
    assert (outputs["sem_seg"].argmax(0).numpy() == expected.labels).mean() > 0.999
    assert (outputs["panoptic_seg"][0].numpy() == expected.segment_map).all()
    assert outputs["instances"].pred_classes[0] == COCO_CAT_INDEX

    metadata = MetadataCatalog.get(cfg.DATASETS.TEST[0])
    visualizations = (
        Visualizer(image, metadata).draw_sem_seg(outputs["sem_seg"].argmax(0)),
        Visualizer(image, metadata).draw_panoptic_seg(*outputs["panoptic_seg"]),
        Visualizer(image, metadata).draw_instance_predictions(outputs["instances"][:1]),
    )
    for visualization in visualizations:
        is_changed = (visualization.get_image() != image).any(2)
        assert is_changed[expected.labels == COCO_CAT_INDEX].mean() > 0.9


def test_inference_on_dataset_matches_trainer_test(box_dataset_overrides, tmp_path):
    overrides = "MODEL.WEIGHTS", "lite", "INPUT.MAX_SIZE_TEST", 224
    cfg = build_lite_config(tmp_path, *box_dataset_overrides, *overrides)
    model = build_model(cfg)
    loader = build_detection_test_loader(cfg, "my_boxes")
    metrics = inference_on_dataset(model, loader, SegmentationEvaluator("my_boxes"))
    assert metrics["segm"]["AP50"] > 20
    # Only the trainer knows which classes are seen, and adds a metric for them.
    expected = EOVSAMTrainer.test(cfg, model)["segm"]
    expected = {name: value for name, value in expected.items() if not name.endswith("seen")}
    assert metrics["segm"] == pytest.approx(expected)


class StockTrainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return SegmentationEvaluator(dataset_name)


class StockLoaderTrainer(EOVSAMTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_detection_train_loader(cfg)


@pytest.mark.parametrize(
    ("trainer_class", "checkpoint_name"),
    [
        (StockTrainer, "model_final.pth"),
        (EOVSAMTrainer, "model_final.safetensors"),
        (StockLoaderTrainer, "model_final.safetensors"),
    ],
)
def test_trainer_uses_custom_key_backbone_and_loss(
    box_dataset_overrides, tmp_path, trainer_class, checkpoint_name
):
    overrides = TINY_OVERRIDES | {
        "MODEL.NETWORK.BACKBONE": "patch-embedding",
        "MY_NOTE": "custom",
        "SOLVER.MAX_ITER": 2,
        "SOLVER.AMP.ENABLED": False,  # the stock trainer supports AMP only on GPUs
        "INPUT.MIN_SIZE_TRAIN": (64,),
    }
    cfg = build_lite_config(tmp_path, *box_dataset_overrides, *flatten_overrides(overrides))
    trainer = trainer_class(cfg)
    trainer.resume_or_load(resume=False)
    network = trainer.model.model
    initial_bias = network.get_trained_state()["decoder.norm.bias"].clone()
    trainer.train()

    rows = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    assert 0 < next(row["loss_center"] for row in rows if "loss_center" in row) < np.inf
    assert any("segm/AP" in row for row in rows)
    loaded = Segmenter.from_pretrained(tmp_path / checkpoint_name, precision="fp32").predictor.model
    assert type(loaded.backbone) is user_project.PatchEmbeddingBackbone
    torch.testing.assert_close(loaded.get_trained_state(), network.get_trained_state())
    assert not torch.equal(loaded.get_trained_state()["decoder.norm.bias"], initial_bias)
    if issubclass(trainer_class, EOVSAMTrainer):
        assert "MY_NOTE: custom" in (tmp_path / "config.yaml").read_text()
        assert read_checkpoint(tmp_path / checkpoint_name).optimizer


def test_demo_accepts_detectron2_flags(tmp_path, monkeypatch):
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    arguments = (
        *("--config-file", "eovsam_lite.yaml", "--input", f"{tmp_path}/*.png"),
        *("--output", f"{tmp_path}/out"),
        *("--opts", "MODEL.WEIGHTS", "lite", "INPUT.MAX_SIZE_TEST", "224"),
    )
    monkeypatch.setattr(sys, "argv", ["demo.py", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(REPOSITORY_ROOT / "demo" / "demo.py", run_name="__main__")
    assert exit_info.value.code == 0
    assert np.asarray(Image.open(tmp_path / "out/labels/cat.png"))[150, 225] == COCO_CAT_INDEX


def test_missing_compiled_operator_raises_not_implemented():
    from detectron2 import _C

    if getattr(_C, "__file__", None):
        pytest.skip("detectron2 has its compiled operators")
    with pytest.raises(NotImplementedError, match="compiled"):
        _C.deform_conv_forward()
