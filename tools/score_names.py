"""Score how well a model segments named classes, with default settings. See docs/evaluate.md.

python tools/score_names.py ade coco voc descriptions things [--model MODEL] [--every 2]
python tools/score_names.py DIRECTORY    # images/ and instances.json, with neg_category_ids
python tools/score_names.py DIRECTORY --per-class --instances
"""

import argparse
import csv
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from eovsam import Segmenter
from eovsam.data.dataset import Annotation, DatasetRecord
from eovsam.data.datasets.benchmarks import BENCHMARKS
from eovsam.data.datasets.coco import read_coco
from eovsam.evaluation.instance import FALSE_POSITIVE, TRUE_POSITIVE, count_objects, match_instances
from eovsam.evaluation.semantic import compute_semantic_metrics, count_pixels
from eovsam.structures.class_names import normalize_class_name
from eovsam.structures.vocabulary import Vocabulary, load_builtin_vocabulary
from eovsam.utils.progress import track_progress
from tools.sample_sets import BinaryMask, compute_iou, read_sample_set

# Model-labelled: a COCO val image id, a description, and a point on the one matching object.
DESCRIPTIONS_PATH = Path(__file__).parent / "descriptions.tsv"
COCO_DATASET = "coco_2017_val_panoptic"
VOC_DATASET = "openvocab_pascal21_sem_seg_val"
ADE_DATASETS = "openvocab_ade20k_sem_seg_val", "openvocab_ade20k_sem_seg_train"
ABSENT_NAMES_PER_IMAGE = 4
COCO_THING_COUNT = 80

type Scores = dict[str, float]


class ImageTrials(NamedTuple):
    """The trials on one image. Each trial segments it with a single class name.

    Attributes:
        path: The image file.
        masks: The ground-truth mask [H, W] of each class that is in the image.
        absent_names: Classes that are not in the image.
        is_labelled: The pixels [H, W] that count towards the IoU, or True for all.
    """

    path: Path
    masks: dict[str, BinaryMask]
    absent_names: list[str]
    is_labelled: BinaryMask | bool = True


def build_sample_set_trials(
    directory: Path, subset: slice, max_absent: int | None = None
) -> Iterator[ImageTrials]:
    """Yield the trials of the `subset` of a sample set, with up to `max_absent` absent names."""
    for image in read_sample_set(directory)[0][subset]:
        masks = {name: image.decode_class_mask(name) for name in image.instances}
        yield ImageTrials(image.path, masks, image.absent_names[:max_absent])


def build_benchmark_trials(
    records: Iterable[DatasetRecord], names: dict[int, str]
) -> Iterator[ImageTrials]:
    """Build trials from label maps, with a seeded sample of absent names.

    Args:
        records: The benchmark's images.
        names: The name to use for each class index that is to be scored.

    Yields:
        The trials of each record.
    """
    rng = np.random.default_rng(0)
    for record in records:
        labels = record.load_annotation().labels
        masks = {name: labels == index for index, name in names.items() if index in labels}
        absent_names = rng.permutation([name for name in names.values() if name not in masks])
        yield ImageTrials(
            record.image_path, masks, absent_names[:ABSENT_NAMES_PER_IMAGE].tolist(), labels >= 0
        )


def score_trials(
    segmenter: Segmenter, trials: Iterable[ImageTrials], per_class: bool = False
) -> Scores:
    """Return the named IoU, optionally of each class, and the false-positive rates, in percent."""
    ious, is_missed, absent_fractions = [], [], []
    ious_by_name = defaultdict(list)
    for path, masks, absent_names, is_labelled in track_progress(list(trials), "Scoring"):
        image = segmenter.encode(path)
        for name in (*masks, *absent_names):
            predicted = np.asarray(segmenter(image, [name], tasks="semantic").labels) == 0
            if name in masks:
                ious.append(compute_iou(predicted & is_labelled, masks[name]))
                ious_by_name[name].append(ious[-1])
                is_missed.append(not predicted.any())
            else:
                absent_fractions.append(predicted.mean())
    scores: Scores = {}
    if ious:
        scores["named IoU"] = 100 * np.mean(ious)
        scores["% with no detection"] = 100 * np.mean(is_missed)
    scores["trials"] = len(ious)
    if absent_fractions:
        scores["% of pixels in absent trials"] = 100 * np.mean(absent_fractions)
        scores["% of absent trials with a detection"] = 100 * np.mean(
            np.greater(absent_fractions, 0)
        )
        scores["absent trials"] = len(absent_fractions)
    if per_class:
        for name, class_ious in sorted(ious_by_name.items()):
            scores[f"{name} ({len(class_ious)} trials)"] = 100 * np.mean(class_ious)
    return scores


def score_instances(
    segmenter: Segmenter, trials: Iterable[tuple[Path, Vocabulary, Annotation]]
) -> Scores:
    """Return instance recall and precision at IoU 0.5, over (image, class list, ground truth)."""
    outcomes, object_count = [], 0
    for path, vocabulary, ground_truth in trials:
        instances = segmenter(path, vocabulary, tasks="instance").instances or []
        outcomes += match_instances(0, ground_truth, instances)["outcome"][:, 0].tolist()
        object_count += int(count_objects(ground_truth, np.array(vocabulary.is_thing)).sum())
    true_positive_count = outcomes.count(TRUE_POSITIVE)
    detection_count = true_positive_count + outcomes.count(FALSE_POSITIVE)
    return {
        "recall": 100 * true_positive_count / max(object_count, 1),
        "precision": 100 * true_positive_count / max(detection_count, 1),
        "objects": object_count,
    }


def score_things(segmenter: Segmenter, records: Sequence[DatasetRecord]) -> Scores:
    """Return instance recall and precision, with COCO's 133 classes as one list."""
    vocabulary = load_builtin_vocabulary("coco_panoptic")
    trials = (
        (record.image_path, vocabulary, record.load_annotation())
        for record in track_progress(records, "Scoring")
    )
    return score_instances(segmenter, trials)


def build_instance_trials(
    directory: Path, subset: slice
) -> Iterator[tuple[Path, Vocabulary, Annotation]]:
    """Yield each labelled image of a sample set's `subset`, with its own classes as the list."""
    dataset = read_coco(directory / "instances.json", directory / "images")
    for record in track_progress(dataset.records[subset], "Scoring"):
        annotation = record.load_annotation()
        class_indices, classes = np.unique(annotation.classes, return_inverse=True)
        if len(class_indices):
            vocabulary = dataset.vocabulary.select_classes(class_indices.tolist())
            yield record.image_path, vocabulary, replace(annotation, classes=classes)


def score_voc(segmenter: Segmenter, records: Sequence[DatasetRecord]) -> Scores:
    """Return the mIoU over VOC's 20 names and the background, which is every unlabelled pixel."""
    names, pixel_counts = load_builtin_vocabulary("voc20").labels, []
    for record in track_progress(records, "Scoring"):
        ground_truth = record.load_annotation()
        labels = np.asarray(segmenter(record.image_path, names, tasks="semantic").labels)
        pixel_counts.append(
            count_pixels(ground_truth.segment_map, ground_truth.classes, labels + 1, len(names) + 1)
        )
    return {"mIoU": compute_semantic_metrics(np.sum(pixel_counts, 0))[0]["mIoU_labelled"] or 0.0}


def score_descriptions(
    segmenter: Segmenter, records: Sequence[DatasetRecord], subset: slice
) -> Scores:
    """Return the percentage of descriptions that give exactly one segment, with IoU over 0.5."""
    rows_by_image, is_correct = defaultdict(list), []
    with open(DESCRIPTIONS_PATH, encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            rows_by_image[int(row["image"])].append(row)
    records = [record for record in records if int(record.image_path.stem) in rows_by_image]
    for record in track_progress(records[subset], "Scoring"):
        image, segment_map = (
            segmenter.encode(record.image_path),
            record.load_annotation().segment_map,
        )
        for row in rows_by_image[int(record.image_path.stem)]:
            result = segmenter(image, [row["description"]])
            expected = segment_map == segment_map[int(row["y"]), int(row["x"])]
            iou = compute_iou(np.asarray(result.labels) == 0, expected)
            is_correct.append(len(result.segments or ()) == 1 and iou > 0.5)
    if not is_correct:
        return {"cases": 0}
    return {"% correct": 100 * np.mean(is_correct), "cases": len(is_correct)}


def find_ade_names_outside_coco() -> dict[int, str]:
    """Return the first name, by index, of each ADE20K class that has no name in COCO's list."""
    coco_names = set(map(normalize_class_name, load_builtin_vocabulary("coco_panoptic").names))
    return {
        index: names[0]
        for index, names in enumerate(load_builtin_vocabulary("ade20k_150").synonyms)
        if coco_names.isdisjoint(map(normalize_class_name, names))
    }


def load_records(*dataset_names: str) -> list[DatasetRecord]:
    """Return the records of the named benchmarks, concatenated."""
    return [record for name in dataset_names for record in BENCHMARKS[name]().records]


def score_measure(
    segmenter: Segmenter,
    measure: str,
    subset: slice,
    *,
    per_class: bool = False,
    instances: bool = False,
    max_absent: int | None = None,
) -> Scores:
    """Compute one measure.

    Args:
        segmenter: The model to score.
        measure: `ade`, `coco`, `things`, `voc`, `descriptions`, or a sample set's directory.
        subset: The images to use.
        per_class: Add the named IoU of each class.
        instances: For a sample set, return instance recall and precision instead of named IoU.
        max_absent: For a sample set, the maximum number of absent names per image.

    Returns:
        The scores by name.
    """
    match measure:
        case "ade":
            records = load_records(*ADE_DATASETS)[subset]
            trials = build_benchmark_trials(records, find_ade_names_outside_coco())
        case "coco":
            names = load_builtin_vocabulary("coco_panoptic").labels[:COCO_THING_COUNT]
            records = load_records(COCO_DATASET)[subset]
            trials = build_benchmark_trials(records, dict(enumerate(names)))
        case "things":
            return score_things(segmenter, load_records(COCO_DATASET)[subset])
        case "voc":
            return score_voc(segmenter, load_records(VOC_DATASET)[subset])
        case "descriptions":
            return score_descriptions(segmenter, load_records(COCO_DATASET), subset)
        case _ if instances:
            return score_instances(segmenter, build_instance_trials(Path(measure), subset))
        case _:
            trials = build_sample_set_trials(Path(measure), subset, max_absent)
    return score_trials(segmenter, trials, per_class)


def main() -> None:
    """Print the scores of each measure on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+")
    parser.add_argument("--model", default="lite")
    parser.add_argument("--size", type=int)
    parser.add_argument("--every", type=int, default=1, help="score every Nth image")
    parser.add_argument("--start", type=int, default=0, help="index of the first image")
    parser.add_argument("--stop", type=int, help="index after the last image")
    parser.add_argument("--max-absent", type=int, help="absent names per image of a sample set")
    parser.add_argument("--per-class", action="store_true", help="add each class's named IoU")
    parser.add_argument(
        "--instances", action="store_true", help="score a sample set's instances instead"
    )
    arguments = parser.parse_args()
    subset = slice(arguments.start, arguments.stop, arguments.every)
    segmenter = Segmenter.from_pretrained(arguments.model, size=arguments.size)
    for measure in arguments.measures:
        scores = score_measure(
            segmenter,
            measure,
            subset,
            per_class=arguments.per_class,
            instances=arguments.instances,
            max_absent=arguments.max_absent,
        )
        print(f"{measure}:", ", ".join(f"{name} {value:.4g}" for name, value in scores.items()))


if __name__ == "__main__":
    main()
