"""Score how well one point or one box selects an object. See docs/evaluate.md.

python tools/score_selection.py DIRECTORY [--every N]    # images/ and a COCO instances.json

The point is the ground-truth mask's innermost pixel, and the box is its bounding box.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from scipy import ndimage

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from eovsam import Segmenter
from eovsam.structures.regions import Region
from eovsam.utils.progress import track_progress
from tools.sample_sets import BinaryMask, SampleImage, compute_iou, read_sample_set


def build_prompts(mask: BinaryMask) -> dict[str, Any]:
    """Return the `points` and `box` arguments of `Segmenter.select` for a mask [H, W]."""
    # The padding makes the image border count as outside the mask.
    distances = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(distances.argmax(), mask.shape)
    return {"points": [(x, y)], "box": Region.from_mask(mask).box}


def score_selection(segmenter: Segmenter, images: Sequence[SampleImage]) -> dict[str, float]:
    """Return the mean IoU in percent over all instances of `images`, for each type of prompt."""
    ious = defaultdict(list)
    for image in track_progress(images, "Selecting"):
        encoded_image = segmenter.encode(image.path)
        for rle in chain.from_iterable(image.instances.values()):
            mask = coco_mask.decode(rle).astype(bool)
            for prompt_type, prompt in build_prompts(mask).items():
                result = segmenter.select(encoded_image, **{prompt_type: prompt})
                ious[prompt_type].append(compute_iou(np.asarray(result.segment_map) > 0, mask))
    return {prompt_type: 100 * fmean(values) for prompt_type, values in ious.items()}


def main() -> None:
    """Print the scores for the command line's arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--every", type=int, default=1, help="score every Nth image")
    parser.add_argument("--model", default="lite")
    arguments = parser.parse_args()
    images = read_sample_set(arguments.directory)[0][:: arguments.every]
    scores = score_selection(Segmenter.from_pretrained(arguments.model), images)
    for prompt_type, iou in scores.items():
        print(f"{prompt_type}: IoU {iou:.1f} on {len(images)} images")


if __name__ == "__main__":
    main()
