"""Score how well `Segmenter.learn` finds a class from a few examples. See docs/calibrate.md.

python tools/score_learning.py DIRECTORY [--examples N] [--boxes] [--together] [--names]

DIRECTORY has images/ and a COCO instances.json, whose images list `neg_category_ids`. Each class
is learnt from the first N images that contain it, under a meaningless name. Scores are averaged
over a class's other images, and then over classes.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from eovsam import Segmenter
from eovsam.structures.regions import Region
from eovsam.utils.progress import track_progress
from tools.sample_sets import SampleImage, compute_iou, read_sample_set


def build_examples(
    segmenter: Segmenter, images: Sequence[SampleImage], name: str, use_boxes: bool
) -> list[Any]:
    """Build one example of a class from each image.

    Args:
        segmenter: Encodes the images.
        images: Images that contain the class.
        name: The class name.
        use_boxes: Use the box of the class's first instance, in place of the class's mask.

    Returns:
        (encoded image, mask or box) pairs for `Segmenter.learn`.
    """
    examples = []
    for image in images:
        box = Region.from_rle(image.instances[name][0]).box
        annotation = box if use_boxes else image.decode_class_mask(name)
        examples.append((segmenter.encode(image.path), annotation))
    return examples


def parse_slice(text: str) -> slice:
    """Parse Python's slice notation, such as `1::2`."""
    return slice(*(int(part) if part else None for part in text.split(":")))


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse `argv`, or the process's arguments if it is None."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--examples", type=int, default=1)
    parser.add_argument("--boxes", action="store_true", help="use boxes instead of masks")
    parser.add_argument("--together", action="store_true", help="learn all classes as one bank")
    parser.add_argument("--names", action="store_true", help="score names on the same images")
    parser.add_argument("--classes", type=parse_slice, default=":", help="a slice, such as 1::2")
    parser.add_argument("--images", type=parse_slice, default=":", help="a slice, such as 50:")
    parser.add_argument("--model", default="lite")
    return parser.parse_args(argv)


def score_learning(segmenter: Segmenter, arguments: argparse.Namespace) -> dict[str, float]:
    """Learn each class, and score it on the images that were not its examples.

    Args:
        segmenter: The model to score.
        arguments: The result of `parse_arguments`.

    Returns:
        The scores by name, in percent, with their trial counts.
    """
    images, class_names = read_sample_set(arguments.directory)
    images = images[arguments.images]
    support_images = {
        name: [image for image in images if name in image.instances][: arguments.examples]
        for name in class_names[arguments.classes]
    }
    names = tuple(name for name, support in support_images.items() if support)
    groups = [names] if arguments.together else [(name,) for name in names]

    prepared_groups, learning_seconds = {}, []
    for group in track_progress(groups, "Learning"):
        classes: Any = list(group)
        if not arguments.names:
            examples = {
                f"class {index}": build_examples(
                    segmenter, support_images[name], name, arguments.boxes
                )
                for index, name in enumerate(group)
            }
            start_time = time.process_time()
            classes = segmenter.learn(examples)
            learning_seconds.append(time.process_time() - start_time)
        prepared_groups[group] = segmenter.prepare(classes)

    ious, absent_fractions = defaultdict(list), defaultdict(list)
    for image in track_progress(images, "Scoring"):
        labelled_names = {*image.instances, *image.absent_names}.intersection(names)
        test_names = {name for name in labelled_names if image not in support_images[name]}
        if not test_names:
            continue
        encoded_image = segmenter.encode(image.path)
        for group in filter(test_names.intersection, groups):
            labels = segmenter(encoded_image, prepared_groups[group]).labels
            assert labels is not None
            for name in test_names.intersection(group):
                predicted = labels == group.index(name)
                if name in image.absent_names:
                    absent_fractions[name].append(predicted.mean())
                else:
                    ious[name].append(compute_iou(predicted, image.decode_class_mask(name)))

    scores: dict[str, float] = {}
    for title, values in (("IoU", ious), ("% of pixels where absent", absent_fractions)):
        scores[title] = 100 * fmean(map(fmean, values.values()))
        scores[f"{title}, trials"] = sum(map(len, values.values()))
    if learning_seconds:
        scores["seconds to learn a bank from encoded images"] = fmean(learning_seconds)
    return scores


def main() -> None:
    """Print the scores for the command line's arguments."""
    arguments = parse_arguments()
    scores = score_learning(Segmenter.from_pretrained(arguments.model), arguments)
    for name, value in scores.items():
        print(f"{name}: {value:.4g}")


if __name__ == "__main__":
    main()
