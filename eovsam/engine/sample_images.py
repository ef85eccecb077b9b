"""Images for the logs: training samples with their targets, and predictions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from detectron2.utils.events import get_event_storage
from PIL import Image, ImageOps

from eovsam.data.dataset import Dataset
from eovsam.engine.mapper import ModelInput
from eovsam.engine.meta_arch import EOVSAMMetaArch
from eovsam.inference.pipeline import Pipeline
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment
from eovsam.structures.targets import OUT_OF_VOCABULARY_LABEL, UNNAMED_STUFF_LABEL, Targets
from eovsam.structures.vocabulary import Category, Vocabulary

LOGGED_IMAGE_COUNT = 4  # of each test set, and of a training batch
CELL_SIZE, CELL_MARGIN = 512, 6  # of a grid, in pixels
# Both are drawn as things, so that adjacent targets get different colors.
CLASSLESS_CATEGORIES = {
    UNNAMED_STUFF_LABEL: Category(("(unnamed stuff)",), is_thing=True),
    OUT_OF_VOCABULARY_LABEL: Category(("(unnamed object)",), is_thing=True),
}


def _build_cell_image(model: EOVSAMMetaArch, example: ModelInput) -> Image.Image:
    """Return the example's RGB image, with its longer side resized to `CELL_SIZE`."""
    pixels = model.get_rgb_image(example).permute(1, 2, 0).cpu().numpy()
    return ImageOps.contain(Image.fromarray(pixels), (CELL_SIZE, CELL_SIZE))


def _draw_targets(
    image: Image.Image, example: ModelInput, classes: Sequence[Category]
) -> Image.Image:
    """Draw an example's targets over `image`. Masks are resized to it, and empty ones omitted."""
    if "image_classes" in example:  # in DENSE_TRAINING, each dataset has its own classes
        classes = [Category(tuple(names), True) for names in example["image_classes"].synonyms]
    targets: Targets = example["targets"]
    categories = dict(enumerate(classes)) | CLASSLESS_CATEGORIES
    class_index_by_label = {label: index for index, label in enumerate(categories)}
    objects: list[tuple[Segment, Region]] = []
    for label, mask in zip(targets.labels.tolist(), targets.masks.cpu().numpy(), strict=True):
        resized_mask = Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST)
        region, category = Region.from_mask(np.asarray(resized_mask)), categories[label]
        segment = Segment(
            id=len(objects) + 1,
            class_index=class_index_by_label[label],
            name=category.names[0],
            score=1.0,
            box=region.box,
            area=region.area,
            is_thing=category.is_thing,
        )
        objects.append((segment, region))
    class_names = tuple(category.names[0] for category in categories.values())
    result = Result.from_regions(class_names, objects, image.height, image.width)
    return replace(result, image=image).draw(boxes=True, legend=False)


def _build_grid(images: Sequence[Image.Image], column_count: int) -> Image.Image:
    width, height = (max(image.size[axis] for image in images) + CELL_MARGIN for axis in (0, 1))
    row_count = math.ceil(len(images) / column_count)
    grid_size = column_count * width - CELL_MARGIN, row_count * height - CELL_MARGIN
    grid = Image.new("RGB", grid_size, "white")
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        grid.paste(image, (column * width, row * height))
    return grid


def draw_sample_sheet(model: EOVSAMMetaArch, examples: Sequence[ModelInput]) -> Image.Image:
    """Draw training examples as the model receives them, each beside its targets.

    Args:
        model: The model in training, whose classes the targets index.
        examples: At least one training example.

    Returns:
        A grid with two examples in each row.
    """
    classes, cells = model.stored_model.training_classes, []
    for example in examples:
        image = _build_cell_image(model, example)
        cells += [image, _draw_targets(image, example, classes)]
    return _build_grid(cells, column_count=min(len(cells), 4))


def _put_image(name: str, image: Image.Image) -> None:
    get_event_storage().put_image(name, np.array(image).transpose(2, 0, 1))


def log_training_batch(model: EOVSAMMetaArch, examples: Sequence[ModelInput]) -> None:
    """Add an image to the event storage, with targets on the left and predictions on the right.

    Args:
        model: The model in training.
        examples: This rank's shard of a batch, of which the first `LOGGED_IMAGE_COUNT` are drawn.
    """
    classes, cells = model.stored_model.training_classes, []
    pipeline = Pipeline(model.predictor, Vocabulary.from_categories(classes), exhaustive=True)
    for example in examples[:LOGGED_IMAGE_COUNT]:
        image = _build_cell_image(model, example)
        loaded_image = model.preprocess_input(
            {"image": example["image"], "width": image.width, "height": image.height}
        )["loaded_image"]
        prediction = pipeline.decode(pipeline.predict(loaded_image))
        cells += [_draw_targets(image, example, classes), prediction.draw(legend=False)]
    _put_image("train/targets_and_predictions", _build_grid(cells, column_count=2))


def log_test_predictions(model: EOVSAMMetaArch, test_sets: Mapping[str, Dataset]) -> None:
    """Add overlays of the first `LOGGED_IMAGE_COUNT` images of each test set to the event storage.

    Args:
        model: The model in training.
        test_sets: The datasets by name.
    """
    for name, dataset in test_sets.items():
        pipeline = Pipeline(model.predictor, dataset.vocabulary, exhaustive=True)
        for index, record in enumerate(dataset.records[:LOGGED_IMAGE_COUNT]):
            _put_image(f"{name}/{index}", pipeline(record.image_path).draw())
