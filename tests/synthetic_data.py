"""Results built from masks, without a model."""

from dataclasses import replace

from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment


def build_synthetic_result(names, objects, image, stuff=()):
    """Build a result from (segment id, class index, full mask) tuples.

    `stuff` lists the indices of the classes in `names` that are not things.
    """
    pairs = [
        (Segment(id_, k, names[k], 0.9, (0, 0, 0, 0), 0, k not in stuff), Region.from_mask(mask))
        for id_, k, mask in objects
    ]
    result = Result.from_regions(tuple(names), pairs, image.height, image.width)
    is_thing = tuple(k not in stuff for k in range(len(names)))
    return replace(result, class_is_thing=is_thing, image=image)
