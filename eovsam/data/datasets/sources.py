"""Where each benchmark is published, and which files it consists of.

The checksums are those of public download scripts, such as torchvision's. An archive for which none
was found has none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

SPLITS = ("train", "val")


@dataclass(frozen=True)
class Archive:
    """One published file: a zip or tar archive, or a plain file.

    Attributes:
        url: Its address, or only its name if it cannot be downloaded directly.
        directory: The directory to unpack it in, relative to the datasets root.
        outputs: Paths relative to `directory`. If all exist, the archive is not needed.
        checksum: "algorithm:hexadecimal digest", or empty if none is published.
        split: The only split that needs it, or empty if both do.
        inner_archives: Zip archives within it, which are unpacked in `directory` too.
    """

    url: str
    directory: str
    outputs: tuple[str, ...]
    checksum: str = ""
    split: str = ""
    inner_archives: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The file's name."""
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class DatasetSource:
    """What one name of datasets/prepare.py stands for.

    Attributes:
        benchmarks: The keys of `BENCHMARK_TEMPLATES` that it provides.
        archives: The files to unpack.
        image_counts: The published number of images, by split.
        manual_steps: If it cannot be downloaded directly, what the user must do. `{root}` is the
            datasets root.
    """

    benchmarks: tuple[str, ...]
    archives: tuple[Archive, ...] = ()
    image_counts: Mapping[str, int] = field(default_factory=dict)
    manual_steps: str = ""


COCO_IMAGE_COUNTS = {"train": 118_287, "val": 5_000}
COCO_IMAGES = tuple(
    Archive(
        f"http://images.cocodataset.org/zips/{split}2017.zip",
        "coco",
        (f"{split}2017",),
        checksum,
        split,
    )
    for split, checksum in (
        ("train", "md5:cced6f7f71b7629ddf16f17bbcfab6b2"),
        ("val", "md5:442b8da7639aecaf257c1dceb8ba8c80"),
    )
)
COCO_PANOPTIC_LABELS = Archive(
    "http://images.cocodataset.org/annotations/panoptic_annotations_trainval2017.zip",
    "coco",
    tuple(
        template.format(split)
        for template in ("panoptic_{}2017", "annotations/panoptic_{}2017.json")
        for split in SPLITS
    ),
    inner_archives=tuple(f"annotations/panoptic_{split}2017.zip" for split in SPLITS),
)
COCO_STUFF_LABELS = Archive(
    "http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset/"
    "stuffthingmaps_trainval2017.zip",
    "coco/stuffthingmaps",
    ("train2017", "val2017"),
)
ADE20K_ARCHIVES = (
    Archive(
        "https://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
        "",
        ("ADEChallengeData2016/images", "ADEChallengeData2016/annotations"),
        "sha1:219e1696abb36c8ba3a3afe7fb2f4b4606a897c7",
    ),
    Archive(
        "http://sceneparsing.csail.mit.edu/data/ChallengeData2017/annotations_instance.tar",
        "ADEChallengeData2016",
        ("annotations_instance",),
    ),
)
VOC_2012 = Archive(
    "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
    "",
    tuple(f"VOCdevkit/VOC2012/{name}" for name in ("ImageSets", "JPEGImages", "SegmentationClass")),
    "md5:6cd6e144f989b92b3379bac3b3de84fd",
)
PASCAL_CONTEXT_ARCHIVES = (
    Archive(
        "https://thor.robots.ox.ac.uk/pascal/VOC/voc2010/VOCtrainval_03-May-2010.tar",
        "",
        ("VOCdevkit/VOC2010/JPEGImages",),
        "md5:da459979d0c395079b5c75ee67908abb",
    ),
    Archive(
        "https://codalabuser.blob.core.windows.net/public/trainval_merged.json",
        "VOCdevkit/VOC2010",
        ("trainval_merged.json",),
        "sha1:169325d9f7e9047537fedca7b04de4dddf10b881",
    ),
    Archive(
        "https://cs.stanford.edu/~roozbeh/pascal-context/trainval.tar.gz",
        "VOCdevkit/VOC2010",
        ("trainval",),
    ),
)
LOVEDA_ARCHIVES = tuple(
    Archive(
        f"https://zenodo.org/records/5706578/files/{name}.zip",
        "LoveDA",
        (name,),
        checksum,
        name.lower(),
    )
    for name, checksum in (
        ("Train", "md5:de2b196043ed9b4af1690b3f9a7d558f"),
        ("Val", "md5:84cae2577468ff0b5386758bb386d31d"),
    )
)
ISPRS_URL = "https://www.isprs.org/education/benchmarks/UrbanSemLab"

DATASET_SOURCES = {
    "coco_panoptic": DatasetSource(
        ("coco_2017_{s}_panoptic",), (COCO_PANOPTIC_LABELS, *COCO_IMAGES), COCO_IMAGE_COUNTS
    ),
    "coco_stuff": DatasetSource(
        ("openvocab_coco_2017_{t}_stuff_sem_seg", "openvocab_coco_object_sem_seg_{s}"),
        (COCO_STUFF_LABELS, *COCO_IMAGES),
        COCO_IMAGE_COUNTS,
    ),
    "ade20k": DatasetSource(
        tuple(f"openvocab_ade20k_{task}_{{s}}" for task in ("sem_seg", "panoptic", "instance")),
        ADE20K_ARCHIVES,
        {"train": 20_210, "val": 2_000},
    ),
    "voc": DatasetSource(
        ("openvocab_pascal20_sem_seg_{s}", "openvocab_pascal21_sem_seg_{s}"),
        (VOC_2012,),
        {"train": 1_464, "val": 1_449},
    ),
    "pascal_context": DatasetSource(
        tuple(f"openvocab_pascal_ctx{count}_sem_seg_{{s}}" for count in (59, 60, 459)),
        PASCAL_CONTEXT_ARCHIVES,
    ),
    "loveda": DatasetSource(
        ("openvocab_loveda_sem_seg_{s}",), LOVEDA_ARCHIVES, {"train": 2_522, "val": 1_669}
    ),
    "ade20k_847": DatasetSource(
        ("openvocab_ade20k_full_sem_seg_{s}",),
        manual_steps="Register at https://ade20k.csail.mit.edu, and unpack the full dataset so "
        "that {root}/ADE20K_2021_17_01/images exists.",
    ),
    "cityscapes": DatasetSource(
        ("openvocab_cityscapes_sem_seg_{s}", "openvocab_cityscapes_fine_panoptic_{s}"),
        tuple(
            Archive(f"{name}_trainvaltest.zip", "cityscapes", (name,))
            for name in ("leftImg8bit", "gtFine")
        ),
        manual_steps="Register at https://www.cityscapes-dataset.com, and put "
        "leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip in {root}/cityscapes.",
    ),
    "potsdam": DatasetSource(
        ("openvocab_potsdam_sem_seg_{s}",),
        manual_steps=f"From {ISPRS_URL}, put 2_Ortho_RGB.zip and 5_Labels_all_noBoundary.zip in "
        "{root}/potsdam.",
    ),
    "vaihingen": DatasetSource(
        ("openvocab_vaihingen_sem_seg_{s}",),
        manual_steps=f"From {ISPRS_URL}, put ISPRS_semantic_labeling_Vaihingen.zip and "
        "ISPRS_semantic_labeling_Vaihingen_ground_truth_eroded_COMPLETE.zip in {root}/vaihingen.",
    ),
    "isaid": DatasetSource(
        ("openvocab_isaid_sem_seg_{s}",),
        manual_steps="From https://captain-whu.github.io/iSAID, put DOTA v1.0's images/part*.zip "
        "and iSAID's Semantic_masks/images.zip under both {root}/iSAID/train and {root}/iSAID/val.",
    ),
}


def format_instructions(name: str, root: Path) -> str:
    """Tell the user how to get a dataset.

    Args:
        name: A key of `DATASET_SOURCES`.
        root: The datasets root.

    Returns:
        One or more sentences, which name every file and the command to run.
    """
    source, command = DATASET_SOURCES[name], f"python datasets/prepare.py {name}"
    if source.manual_steps:
        return f"{source.manual_steps.format(root=root)} Then run `{command}`."
    urls = "".join(f"\n  {archive.url}" for archive in source.archives)
    return f"Run `{command} --download`, which fetches{urls}"
