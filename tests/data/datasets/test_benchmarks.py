"""Benchmark readers and converters, on small files in each download's format."""

import io
import json
import zipfile
from pathlib import PureWindowsPath

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from scipy.io import savemat

from eovsam.data.dataset import read_record
from eovsam.data.datasets.benchmarks import BENCHMARKS, MissingDatasetError
from eovsam.data.datasets.layouts import match_template
from eovsam.data.datasets.prepare import (
    POTSDAM_VAL_KEYS,
    DownloadedImage,
    index_by_key,
    prepare_dataset,
)
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_label_table
from eovsam.utils.tile_grid import compute_tile_starts

VOC_ROOT, CONTEXT_ROOT, ADE_ROOT = (
    "VOCdevkit/VOC2012/",
    "VOCdevkit/VOC2010/",
    "ADEChallengeData2016/",
)
CITYSCAPES_PREFIX, CITYSCAPES_IMAGE = (
    "cityscapes/gtFine/val/ulm/ulm_1_gtFine_",
    "cityscapes/leftImg8bit/val/ulm/ulm_1_leftImg8bit.png",
)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return tmp_path


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".mat":
        savemat(path, {"LabelMap": np.array(content, np.uint16)})
    else:
        Image.fromarray(np.array(content, np.uint16 if np.max(content) > 255 else np.uint8)).save(
            path
        )


def read_single_annotation(name):
    (record,) = BENCHMARKS[name]().records
    return read_record(record)[1]


def encode_rgb_row(values):
    return [[(v & 255, v >> 8, 0) for v in values]]


@pytest.mark.parametrize(
    ("name", "labels", "image", "stored", "expected"),
    [
        ("coco_2017_test_stuff_sem_seg", "coco/stuffthingmaps/val2017/1.png", "coco/val2017/1.jpg", [0, 12, 181, 255], [0, 11, 170, -1]),
        ("coco_2017_test_stuff_sem_seg", "coco_stuff/stuffthingmaps_detectron2/val2017/1.png", "coco_stuff/val2017/1.jpg", [0, 170, 255], [0, 170, -1]),
        ("coco_2017_test_stuff_sem_seg", "coco_stuff/stuffthingmaps_detectron2/val2017/1.png", "coco/val2017/1.jpg", [5], [5]),
        ("coco_2017_test_stuff_sem_seg", "coco_stuff164k/annotations/val2017/1_labelTrainIds.png", "coco_stuff164k/images/val2017/1.jpg", [11], [11]),
        ("coco_object_sem_seg_val", "coco/stuffthingmaps/val2017/1.png", "coco/val2017/1.jpg", [0, 12, 181, 255], [1, 12, 0, 0]),
        ("ade20k_sem_seg_val", ADE_ROOT + "annotations/validation/a.png", ADE_ROOT + "images/validation/a.jpg", [0, 1, 150], [-1, 0, 149]),
        ("ade20k_sem_seg_train", f"ade/{ADE_ROOT}annotations_detectron2/training/a.png", f"ade/{ADE_ROOT}images/training/a.jpg", [0, 255], [0, -1]),
        ("ade20k_full_sem_seg_val", "ADE20K_2021_17_01/annotations_detectron2/validation/a.tif", "ADE20K_2021_17_01/images_detectron2/validation/a.jpg", [255, 846, 65535], [255, 846, -1]),
        ("pascal20_sem_seg_val", VOC_ROOT + "SegmentationClass/a.png", VOC_ROOT + "JPEGImages/a.jpg", [0, 1, 20, 255], [-1, 0, 19, -1]),
        ("pascal21_sem_seg_val", VOC_ROOT + "SegmentationClass/a.png", VOC_ROOT + "JPEGImages/a.jpg", [0, 1, 20, 255], [0, 1, 20, -1]),
        ("pascal20_sem_seg_val", VOC_ROOT + "annotations_ovs/val/a.png", VOC_ROOT + "JPEGImages/a.jpg", [0, 255], [0, -1]),
        ("pascal21_sem_seg_val", "pascal_voc_d2/annotations_pascal21/validation/a.png", "pascal_voc_d2/images/validation/a.jpg", [20], [20]),
        ("pascal_ctx60_sem_seg_val", CONTEXT_ROOT + "SegmentationClassContext/a.png", CONTEXT_ROOT + "JPEGImages/a.jpg", [0, 59], [0, 59]),
        ("pascal_ctx59_sem_seg_val", CONTEXT_ROOT + "SegmentationClassContext/a.png", CONTEXT_ROOT + "JPEGImages/a.jpg", [0, 59], [-1, 58]),
        ("pascal_ctx459_sem_seg_val", CONTEXT_ROOT + "trainval/a.mat", CONTEXT_ROOT + "JPEGImages/a.jpg", [0, 255, 431], [-1, 254, 430]),
        ("pascal_ctx459_sem_seg_val", "pascal_ctx_d2/annotations_ctx459/validation/a.tif", "pascal_ctx_d2/images/validation/a.jpg", [458, 65535], [458, -1]),
        ("cityscapes_sem_seg_val", CITYSCAPES_PREFIX + "labelIds.png", CITYSCAPES_IMAGE, [0, 7, 9, 33], [-1, 0, -1, 18]),
        ("cityscapes_sem_seg_val", CITYSCAPES_PREFIX + "labelTrainIds.png", CITYSCAPES_IMAGE, [7, 255], [7, -1]),
        ("loveda_sem_seg_val", "LoveDA/Val/Rural/masks_png/1.png", "LoveDA/Val/Rural/images_png/1.png", [0, 1, 7], [-1, 0, 6]),
        ("potsdam_sem_seg_val", "potsdam/ann_dir/val/a.png", "potsdam/img_dir/val/a.png", [0, 1, 6], [-1, 0, 5]),
        ("isaid_sem_seg_val", "iSAID/ann_dir/val/a_instance_color_RGB.png", "iSAID/img_dir/val/a.png", [0, 15, 255], [0, 15, -1]),
    ],
)  # fmt: skip
def test_label_map_layout_decodes_class_indices(root, name, labels, image, stored, expected):
    write_file(root / labels, [stored])
    write_file(root / image, np.zeros((1, len(stored), 3)))
    write_file(root / VOC_ROOT / "ImageSets/Segmentation/val.txt", "a\r\n\r\n")
    write_file(root / CONTEXT_ROOT / "ImageSets/SegmentationContext/val.txt", "a\n")
    assert read_single_annotation(f"openvocab_{name}").labels.tolist() == [expected]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_missing_dataset_error_lists_paths_and_url(root, name):
    with pytest.raises(MissingDatasetError, match=f"(?s){root} .*/.*http"):
        BENCHMARKS[name]()


def test_ade20k_panoptic_overlays_instances_on_stuff(root):
    write_file(root / ADE_ROOT / "images/validation/a.jpg", np.zeros((1, 5, 3)))
    write_file(
        root / ADE_ROOT / "annotations/validation/a.png", [[1, 8, 8, 8, 0]]
    )  # wall, bed x 3, ignored
    write_file(
        root / ADE_ROOT / "annotations_instance/validation/a.png",
        encode_rgb_row([0, 257, 513, 0, 0]),
    )
    panoptic = read_single_annotation("openvocab_ade20k_panoptic_val")
    assert panoptic.labels.tolist() == [[0, 7, 7, -1, -1]]
    assert panoptic.segment_map.tolist() == [[1, 2, 3, 0, 0]]
    assert panoptic.semantic.labels.tolist() == [[0, 7, 7, 7, -1]]
    assert read_single_annotation("openvocab_ade20k_instance_val").labels.tolist() == [
        [-1, 0, 0, -1, -1]
    ]


def build_panoptic_json(vocabulary, ids, image, png, category):
    return json.dumps(
        {
            "images": [{"id": "a", "file_name": image}],
            "annotations": [
                {
                    "image_id": "a",
                    "file_name": png,
                    "segments_info": [{"id": 300, "category_id": category}],
                }
            ],
            "categories": [
                {"id": i, "name": row["name"], "isthing": int(row["is_thing"])}
                for i, row in zip(ids, load_label_table(vocabulary), strict=True)
            ],
        }
    )


def test_ade20k_reads_fc_clip_layout(root):
    write_file(root / ADE_ROOT / "images/validation/a.jpg", np.zeros((1, 2, 3)))
    write_file(root / ADE_ROOT / "annotations_detectron2/validation/a.png", [[0, 7]])
    write_file(root / ADE_ROOT / "ade20k_panoptic_val/a.png", encode_rgb_row([300, 0]))
    write_file(
        root / ADE_ROOT / "ade20k_panoptic_val.json",
        build_panoptic_json("ade20k_150", range(150), "a.jpg", "a.png", 0),
    )
    annotation = read_single_annotation("openvocab_ade20k_panoptic_val")
    assert (annotation.labels.tolist(), annotation.semantic.labels.tolist()) == (
        [[0, -1]],
        [[0, 7]],
    )


def test_cityscapes_panoptic_reads_raw_and_prepared_layouts(root):
    write_file(root / CITYSCAPES_IMAGE, np.zeros((1, 5, 3)))
    write_file(root / f"{CITYSCAPES_PREFIX}instanceIds.png", [[3, 7, 26, 26000, 26001]])
    raw = read_single_annotation("openvocab_cityscapes_fine_panoptic_val")
    assert (raw.classes.tolist(), raw.is_crowd.tolist()) == (
        [0, 13, 13, 13],
        [False, True, False, False],
    )

    ids, png = (
        [int(row["raw_id"]) for row in load_label_table("cityscapes")],
        "ulm_1_gtFine_panoptic.png",
    )
    write_file(
        root / "cityscapes/gtFine/cityscapes_panoptic_val" / png, encode_rgb_row([300, 0, 0, 0, 0])
    )
    write_file(
        root / "cityscapes/gtFine/cityscapes_panoptic_val.json",
        build_panoptic_json("cityscapes", ids, "other.png", png, 26),
    )
    assert read_single_annotation("openvocab_cityscapes_fine_panoptic_val").labels.tolist() == [
        [13, -1, -1, -1, -1]
    ]


def write_zip(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, pixels in members.items():
            Image.fromarray(pixels).save(
                data := io.BytesIO(), "PNG" if name.endswith("png") else "TIFF"
            )
            archive.writestr(name, data.getvalue())


def test_tile_counts_match_published_values():
    assert len(compute_tile_starts(6000, 512, 512)) ** 2 * len(POTSDAM_VAL_KEYS) == 2016
    assert (compute_tile_starts(1024, 512, 512), compute_tile_starts(1500, 896, 512)) == (
        [0, 512],
        [0, 512, 604],
    )


@pytest.mark.parametrize(
    ("name", "directory", "image", "labels", "expected"),
    [
        ("potsdam", "potsdam", "2_Ortho_RGB/top_potsdam_2_13_RGB.tif", "top_potsdam_2_13_label_noBoundary.tif", [{-1: 0, 1: 512}, {-1: 88, 1: 424}]),
        ("vaihingen", "vaihingen", "top/top_mosaic_09cm_area2.tif", "top_mosaic_09cm_area2_noBoundary.tif", [{-1: 0, 1: 512}, {-1: 88, 1: 424}]),
        ("isaid", "iSAID/val", "images/P0003.png", "images/P0003_instance_color_RGB.png", [{-1: 296, 0: 88, 11: 512}]),
    ],
)  # fmt: skip
def test_prepare_tiles_aerial_datasets_from_archives(
    root, name, directory, image, labels, expected
):
    colors = np.zeros((512, 600, 3), np.uint8)
    colors[:, :512, 2] = 255  # blue, then black
    write_zip(root / directory / "images.zip", {image: colors})
    write_zip(root / directory / "labels.zip", {labels: colors})
    prepare_dataset(name, root)
    rows = [
        read_record(record)[1].labels[0]
        for record in BENCHMARKS[f"openvocab_{name}_sem_seg_val"]().records
    ]
    assert [
        {k: (row == k).sum() for k in counts} for row, counts in zip(rows, expected, strict=True)
    ] == expected


def test_prepare_potsdam_thresholds_off_palette_colors(root):
    colors = np.zeros((512, 512, 3), np.uint8)
    colors[0, :4] = (252, 255, 0), (3, 127, 128), (250, 251, 249), (9, 0, 4)
    write_zip(
        root / "potsdam/all.zip",
        {"top_potsdam_6_7_RGB.tif": colors, "top_potsdam_6_7_label_noBoundary.tif": colors},
    )
    prepare_dataset("potsdam", root)
    labels = read_single_annotation("openvocab_potsdam_sem_seg_train").labels
    assert labels[0, :4].tolist() == [4, 1, 0, -1]  # car, building, impervious surface, border


def test_patterns_match_windows_paths():
    paths = map(PureWindowsPath, (r"gt\ulm\a.png", r"gt\ulm\deeper\b.png", r"gt\ulm\.c.png"))
    assert match_template("gt/{city}/{n}.png", paths) == [{"city": "ulm", "n": "a"}]
    plain_file = DownloadedImage(PureWindowsPath(r"C:\data\top\area1.tif"))
    member = DownloadedImage(PureWindowsPath(r"C:\data\a.zip"), "top/area2.tif")
    assert index_by_key([plain_file, member], r"top/area(\d+)\.tif") == {
        "1": plain_file,
        "2": member,
    }


@pytest.mark.parametrize("class_count", [59, 60, 459])
def test_missing_pascal_context_error_lists_each_download(class_count):
    with pytest.raises(
        MissingDatasetError, match=r"(?s)voc2010/.*_merged\.json.*trainval\.tar\.gz"
    ):
        BENCHMARKS[f"openvocab_pascal_ctx{class_count}_sem_seg_val"]()


def test_prepare_ade20k_847_downscales_and_resumes(root):
    directory, colors = (
        root / "ADE20K_2021_17_01/images/ADE/validation/a",
        np.zeros((1024, 1100, 3)),
    )
    colors[:, :550, :2] = 110, 162  # 11 x 256 + 162 = 2978, the wall
    for stem in ("ADE_val_1", "ADE_val_2"):
        write_file(directory / f"{stem}_seg.png", colors)
    write_file(directory / "ADE_val_1.jpg", colors)
    write_file(directory / "ADE_val_2.jpg", "corrupt")
    with pytest.raises(InputError, match="ADE_val_2"):
        prepare_dataset("ade20k_847", root)
    with pytest.raises(MissingDatasetError, match=r"prepare\.py ade20k_847"):
        BENCHMARKS["openvocab_ade20k_full_sem_seg_val"]()

    write_file(directory / "ADE_val_2.jpg", colors)
    write_file(directory / "ADE_val_1.jpg", "already converted, so not read again")
    prepare_dataset("ade20k_847", root)
    for record in BENCHMARKS["openvocab_ade20k_full_sem_seg_val"]().records:
        assert read_record(record)[1].labels.tolist() == [[0] * 275 + [-1] * 275] * 512


def test_prepare_pascal_context_reads_detail_json(root):
    def build_region(category, columns):
        rle = coco_mask.encode(np.asfortranarray([columns], np.uint8))
        return {
            "image_id": 1,
            "category_id": category,
            "segmentation": rle | {"counts": rle["counts"].decode()},
        }

    image = {"image_id": 1, "file_name": "a.jpg", "height": 1, "width": 3, "phase": "val"}
    content = {
        "images": [image],
        "annos_segmentation": [build_region(9, [1, 0, 0]), build_region(1, [0, 1, 0])],
    }
    write_file(root / CONTEXT_ROOT / "trainval_merged.json", json.dumps(content))
    write_file(root / CONTEXT_ROOT / "JPEGImages/a.jpg", np.zeros((1, 3, 3)))
    write_file(root / CONTEXT_ROOT / "trainval/a.mat", [[9, 1, 0]])
    prepare_dataset("pascal_context", root)
    actual = [
        read_single_annotation(f"openvocab_pascal_ctx{n}_sem_seg_val").labels.tolist()
        for n in (60, 59, 459)
    ]
    assert actual == [[[2, 0, 0]], [[1, -1, -1]], [[8, 0, -1]]]
