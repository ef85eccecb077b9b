"""The registry of benchmark datasets: each name's classes, tasks and supported file layouts."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from eovsam.data.dataset import INSTANCE_TASKS, PANOPTIC_TASKS, SEMANTIC_TASKS, Dataset
from eovsam.data.datasets.instance_maps import AdeInstanceRecord, CityscapesRecord
from eovsam.data.datasets.layouts import (
    CocoJsonLayout,
    DatasetLayout,
    InstanceMapLayout,
    LabelMapLayout,
    SplitLocator,
)
from eovsam.data.datasets.sources import DATASET_SOURCES, SPLITS, format_instructions
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_builtin_vocabulary, load_label_table


class MissingDatasetError(InputError):
    """No supported layout of a benchmark exists under the datasets root."""


def get_datasets_root() -> Path:
    """Locate the directory that contains the benchmarks.

    Returns:
        The absolute path of `$DETECTRON2_DATASETS`, by default `./datasets`.
    """
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser().absolute()


def format_benchmark_name(template: str, split: str) -> str:
    """Build the registered name of one split.

    Args:
        template: A key of `BENCHMARK_TEMPLATES`.
        split: "train" or "val".

    Returns:
        A key of `BENCHMARKS`.
    """
    return template.format(s=split, t="test" if split == "val" else split)


def infer_image_id(image_path: Path) -> int | str:
    """Derive an image's id from its name, as the JSON files of COCO, ADE20K and Cityscapes do.

    Args:
        image_path: The image file.

    Returns:
        The stem without Cityscapes' suffix, or its value if it has COCO's 12 digits.
    """
    stem = image_path.stem.removesuffix("_leftImg8bit")
    return int(stem) if re.fullmatch("[0-9]{12}", stem) else stem


@dataclass(frozen=True)
class Benchmark:
    """One split of a public dataset. It is callable, like a `DatasetCatalog` entry.

    Attributes:
        vocabulary: Name of the built-in vocabulary.
        tasks: The tasks that its annotations can evaluate.
        layouts: Supported file layouts. The first that has files is read.
        split: "train" or "val".
    """

    vocabulary: str
    tasks: tuple[str, ...]
    layouts: list[DatasetLayout]
    split: str = "val"

    def list_category_ids(self) -> list[int]:
        """List the ids that the benchmark's JSON files, and its official evaluation, use.

        Returns:
            The id of each class, which is its index if the benchmark has no such files.
        """
        rows = load_label_table(self.vocabulary)
        match self.vocabulary:
            case "coco_panoptic" | "cityscapes":
                return [int(row["raw_id"]) for row in rows]
            case "coco_stuff171":  # a raw pixel value is the category id minus 1
                return [int(row["raw_id"]) + 1 for row in rows]
            case "ade20k_instance":  # the index among all 150 classes
                all_things = load_builtin_vocabulary("ade20k_150").is_thing
                return [index for index, is_thing in enumerate(all_things) if is_thing]
        return list(range(len(rows)))

    def __call__(self) -> Dataset:
        """Find the split's files under the datasets root.

        Returns:
            The dataset, whose records load their labels lazily.

        Raises:
            MissingDatasetError: If no layout has files.
        """
        locator = SplitLocator(get_datasets_root(), self.split, self.vocabulary)
        for layout in self.layouts:
            if (records := layout.find_records(locator)) and records[0].image_path.parent.is_dir():
                return Dataset(load_builtin_vocabulary(self.vocabulary), records, self.tasks)
        expected_paths = "\n  ".join(
            f"{locator.fill_split(layout.labels)} with {locator.fill_split(layout.images)}"
            for layout in self.layouts
        )
        source_name = next(
            name
            for name, source in DATASET_SOURCES.items()
            for template in source.benchmarks
            if BENCHMARK_TEMPLATES[template].vocabulary == self.vocabulary
        )
        raise MissingDatasetError(
            f"{locator.root} contains none of\n  {expected_paths}\n"
            "If the dataset is elsewhere, set DETECTRON2_DATASETS to its parent directory. "
            + format_instructions(source_name, locator.root)
        )


def _build_prepared_layout(name: str, image_extension: str = "png") -> LabelMapLayout:
    """Return the layout that datasets/prepare.py writes."""
    return LabelMapLayout(
        f"prepared/{name}/labels/{{s}}/{{n}}.png",
        f"prepared/{name}/images/{{s}}/{{n}}.{image_extension}",
    )


def _build_mmseg_aerial_layout(directory: str) -> LabelMapLayout:
    return LabelMapLayout(
        directory + "/ann_dir/{s}/{n}.png", directory + "/img_dir/{s}/{n}.png", "shifted"
    )


def _build_coco_panoptic_benchmark(suffix: str = "") -> Benchmark:
    layout = CocoJsonLayout(
        "coco/annotations/panoptic_{s}2017" + suffix + ".json",
        "coco/{s}2017",
        "coco/panoptic_{s}2017",
    )
    return Benchmark("coco_panoptic", PANOPTIC_TASKS, [layout])


def _build_coco_stuff_layouts(mmseg_suffix: str) -> list[DatasetLayout]:
    images = "coco_stuff164k/images/{s}2017/{digits}.jpg"
    return [
        LabelMapLayout("coco/stuffthingmaps/{s}2017/{n}.png", "coco/{s}2017/{n}.jpg", "raw"),
        LabelMapLayout("coco_stuff164k/annotations/{s}2017/{digits}.png", images, "raw"),
        LabelMapLayout(
            "coco_stuff164k/annotations/{s}2017/{digits}_" + mmseg_suffix + ".png", images
        ),
    ]


def _build_voc_layouts(class_count: int) -> list[DatasetLayout]:
    split_file = VOC_ROOT + "ImageSets/Segmentation/{s}.txt"
    return [
        LabelMapLayout(
            VOC_ROOT + "SegmentationClass/{n}.png",
            VOC_ROOT + "JPEGImages/{n}.jpg",
            "raw",
            split_file,
        ),
        LabelMapLayout(
            f"pascal_voc_d2/annotations_pascal{class_count}/{{d}}/{{n}}.png",
            "pascal_voc_d2/images/{d}/{n}.jpg",
        ),
    ]


def _build_ade_layouts(directory: str) -> dict[str, list[DatasetLayout]]:
    """Return the ADE20K layouts for each annotation type."""
    images = directory + "images/{d}/{n}.jpg"
    raw = LabelMapLayout(directory + "annotations/{d}/{n}.png", images, "raw")
    converted = LabelMapLayout(directory + "annotations_detectron2/{d}/{n}.png", images)
    instances = InstanceMapLayout(
        directory + "annotations_instance/{d}/{n}.png", images, AdeInstanceRecord
    )
    panoptic = CocoJsonLayout(
        directory + "ade20k_panoptic_{s}.json", directory + "images/{d}", semantic=converted
    )
    return {
        "semantic": [raw, converted],
        "panoptic": [panoptic, replace(instances, stuff=raw)],
        "instance": [
            CocoJsonLayout(directory + "ade20k_instance_{s}.json", directory + "images/{d}"),
            instances,
        ],
    }


def _get_cityscapes_image_name(label_name: str) -> str:
    """Return the relative image path for the name of a panoptic PNG."""
    return f"{label_name.split('_')[0]}/{label_name.replace('gtFine_panoptic', 'leftImg8bit')}"


VOC_ROOT = "VOCdevkit/VOC2012/"
CONTEXT_ROOT = "VOCdevkit/VOC2010/"
CONTEXT_IMAGES = CONTEXT_ROOT + "JPEGImages/{n}.jpg"
CONTEXT_D2_IMAGES = "pascal_ctx_d2/images/{d}/{n}.jpg"
CONTEXT_SPLIT_FILE = CONTEXT_ROOT + "ImageSets/SegmentationContext/{s}.txt"
CONTEXT_60_LAYOUTS = [
    LabelMapLayout("prepared/pascal_context/labels/{s}/{n}.png", CONTEXT_IMAGES),
    LabelMapLayout(
        CONTEXT_ROOT + "SegmentationClassContext/{n}.png",
        CONTEXT_IMAGES,
        split_file=CONTEXT_SPLIT_FILE,
    ),
]
CITYSCAPES_LABEL_PREFIX = "cityscapes/gtFine/{s}/{city}/{n}_gtFine_"
CITYSCAPES_IMAGES = "cityscapes/leftImg8bit/{s}/{city}/{n}_leftImg8bit.png"
ADE_LAYOUTS = _build_ade_layouts("ADEChallengeData2016/")
ADE_NESTED_LAYOUTS = _build_ade_layouts("ade/ADEChallengeData2016/")

# In the names, {s} is "train" or "val", and {t} is "train" or "test".
BENCHMARK_TEMPLATES = {
    "coco_2017_{s}_panoptic": _build_coco_panoptic_benchmark(),
    "openvocab_coco_2017_{s}_panoptic_with_sem_seg": _build_coco_panoptic_benchmark(),
    "openvocab_coco_2017_{t}_stuff_sem_seg": Benchmark(
        "coco_stuff171",
        SEMANTIC_TASKS,
        [
            *_build_coco_stuff_layouts("labelTrainIds"),
            *(
                LabelMapLayout(
                    label_root + "/stuffthingmaps_detectron2/{s}2017/{n}.png",
                    image_root + "/{s}2017/{n}.jpg",
                )
                for label_root, image_root in (
                    ("coco", "coco"),
                    ("coco_stuff", "coco_stuff"),
                    ("coco_stuff", "coco"),
                )
            ),
        ],
    ),
    "openvocab_coco_object_sem_seg_{s}": Benchmark(
        "coco_object", SEMANTIC_TASKS, _build_coco_stuff_layouts("instanceTrainIds")
    ),
    "openvocab_ade20k_sem_seg_{s}": Benchmark(
        "ade20k_150",
        SEMANTIC_TASKS,
        ADE_LAYOUTS["semantic"] + ADE_NESTED_LAYOUTS["semantic"],
    ),
    "openvocab_ade20k_panoptic_{s}": Benchmark(
        "ade20k_150",
        PANOPTIC_TASKS,
        ADE_LAYOUTS["panoptic"] + ADE_NESTED_LAYOUTS["panoptic"],
    ),
    "openvocab_ade20k_instance_{s}": Benchmark(
        "ade20k_instance",
        INSTANCE_TASKS,
        ADE_LAYOUTS["instance"] + ADE_NESTED_LAYOUTS["instance"],
    ),
    "openvocab_ade20k_full_sem_seg_{s}": Benchmark(
        "ade20k_847",
        SEMANTIC_TASKS,
        [
            _build_prepared_layout("ade20k_847", "jpg"),
            *(
                LabelMapLayout(
                    directory + "/annotations_detectron2/{d}/{n}.tif",
                    directory + "/images_detectron2/{d}/{n}.jpg",
                )
                for directory in ("ADE20K_2021_17_01", "ade/ADE20K_2021_17_01")
            ),
        ],
    ),
    "openvocab_pascal20_sem_seg_{s}": Benchmark(
        "voc20",
        SEMANTIC_TASKS,
        [
            *_build_voc_layouts(20),
            LabelMapLayout(
                VOC_ROOT + "annotations_ovs/{s}/{n}.png", VOC_ROOT + "JPEGImages/{n}.jpg"
            ),
        ],
    ),
    "openvocab_pascal21_sem_seg_{s}": Benchmark("voc21", SEMANTIC_TASKS, _build_voc_layouts(21)),
    "openvocab_pascal_ctx60_sem_seg_{s}": Benchmark(
        "pascal_context60", SEMANTIC_TASKS, [*CONTEXT_60_LAYOUTS]
    ),
    "openvocab_pascal_ctx59_sem_seg_{s}": Benchmark(
        "pascal_context59",
        SEMANTIC_TASKS,
        [
            *(replace(layout, encoding="shifted") for layout in CONTEXT_60_LAYOUTS),
            LabelMapLayout("pascal_ctx_d2/annotations_ctx59/{d}/{n}.png", CONTEXT_D2_IMAGES),
            LabelMapLayout(
                CONTEXT_ROOT + "annotations_detectron2_ovs/pc59_{s}/{n}.png", CONTEXT_IMAGES
            ),
        ],
    ),
    "openvocab_pascal_ctx459_sem_seg_{s}": Benchmark(
        "pascal_context459",
        SEMANTIC_TASKS,
        [
            LabelMapLayout(
                CONTEXT_ROOT + "trainval/{n}.mat",
                CONTEXT_IMAGES,
                "raw",
                "prepared/pascal_context/{s}.txt",
            ),
            LabelMapLayout(
                CONTEXT_ROOT + "trainval/{n}.mat", CONTEXT_IMAGES, "raw", CONTEXT_SPLIT_FILE
            ),
            LabelMapLayout("pascal_ctx_d2/annotations_ctx459/{d}/{n}.tif", CONTEXT_D2_IMAGES),
            LabelMapLayout(
                CONTEXT_ROOT + "annotations_detectron2_ovs/pc459_{s}/{n}.tif", CONTEXT_IMAGES
            ),
        ],
    ),
    "openvocab_cityscapes_sem_seg_{s}": Benchmark(
        "cityscapes",
        SEMANTIC_TASKS,
        [
            LabelMapLayout(
                CITYSCAPES_LABEL_PREFIX + "labelIds.png",
                CITYSCAPES_IMAGES,
                "raw",
                ignore_unlisted_values=True,
            ),
            LabelMapLayout(CITYSCAPES_LABEL_PREFIX + "labelTrainIds.png", CITYSCAPES_IMAGES),
        ],
    ),
    "openvocab_cityscapes_fine_panoptic_{s}": Benchmark(
        "cityscapes",
        PANOPTIC_TASKS,
        [
            CocoJsonLayout(
                "cityscapes/gtFine/cityscapes_panoptic_{s}.json",
                "cityscapes/leftImg8bit/{s}",
                get_image_name=_get_cityscapes_image_name,
            ),
            InstanceMapLayout(
                CITYSCAPES_LABEL_PREFIX + "instanceIds.png", CITYSCAPES_IMAGES, CityscapesRecord
            ),
        ],
    ),
    "openvocab_loveda_sem_seg_{s}": Benchmark(
        "loveda",
        SEMANTIC_TASKS,
        [
            LabelMapLayout(
                "LoveDA/{S}/{area}/masks_png/{n}.png", "LoveDA/{S}/{area}/images_png/{n}.png", "raw"
            ),
            _build_mmseg_aerial_layout("loveDA"),
        ],
    ),
    "openvocab_potsdam_sem_seg_{s}": Benchmark(
        "potsdam",
        SEMANTIC_TASKS,
        [_build_prepared_layout("potsdam"), _build_mmseg_aerial_layout("potsdam")],
    ),
    "openvocab_vaihingen_sem_seg_{s}": Benchmark(
        "vaihingen",
        SEMANTIC_TASKS,
        [_build_prepared_layout("vaihingen"), _build_mmseg_aerial_layout("vaihingen")],
    ),
    "openvocab_isaid_sem_seg_{s}": Benchmark(
        "isaid",
        SEMANTIC_TASKS,
        [
            _build_prepared_layout("isaid"),
            LabelMapLayout(
                "iSAID/ann_dir/{s}/{n}_instance_color_RGB.png", "iSAID/img_dir/{s}/{n}.png"
            ),
        ],
    ),
}
BENCHMARKS = {
    format_benchmark_name(name, split): replace(benchmark, split=split)
    for name, benchmark in BENCHMARK_TEMPLATES.items()
    for split in SPLITS
} | {
    "coco_2017_train_things_only_panoptic": replace(
        _build_coco_panoptic_benchmark("_things_only"), split="train"
    )
}
