"""Resolving a point or box prompt from the page to one object."""

from typing import Annotated, Any

from pydantic import Field

from eovsam.server.annotation.schemas import ClassName, FrozenModel, NamedMask, RleMask, Score
from eovsam.server.annotation.suggestions import (
    MATCH_IOU_THRESHOLD,
    ObjectSuggester,
    compute_rle_overlaps,
)
from eovsam.server.image_sources import ImageFileVersion
from eovsam.server.routes import MAX_POINT_COUNT
from eovsam.structures.rle import coco_mask

PointList = Annotated[list[tuple[float, float]], Field(max_length=MAX_POINT_COUNT)]


class SelectionRequest(FrozenModel):
    """A point or box prompt, in image pixels.

    Attributes:
        points: (x, y) points on the object.
        box: (x0, y0, x1, y1) around the object.
        name: The class name to assign, or None to let the model choose a project class.
        threshold: The page's score threshold, which determines the suggestions already displayed.
    """

    points: PointList = []
    box: tuple[float, float, float, float] | None = None
    name: ClassName | None = None
    threshold: Score


def _predict_mask(
    suggester: ObjectSuggester, image_file: ImageFileVersion, request: SelectionRequest
) -> NamedMask | None:
    """Predict the prompted object, conditioned on the project's class names.

    A single click then selects the named object under it. If that object is already stored or
    suggested, or has another name than `request.name`, fall back to a class-agnostic mask.
    """
    executor, classes = suggester.executor, suggester.store.load_settings().classes
    vocabulary, _ = suggester.partition_classes(classes)
    image = executor.encode_image(image_file)
    decoder = executor.prepare_classes(vocabulary) if vocabulary else None

    def select_mask(**kwargs: Any) -> NamedMask | None:
        result = executor.run_on_model_thread(executor.segmenter.select, image, **kwargs)
        instance = result.to_instance(result.segments[0]) if result.segments else None
        return NamedMask(name=instance.name, mask=RleMask(**instance.rle)) if instance else None

    def is_existing_object(mask: RleMask) -> bool:
        annotations = suggester.store.load_annotations(image_file.relative_path)
        suggestions = suggester.suggest_objects(image_file, annotations, classes, request.threshold)
        existing_masks = [item.mask for item in (*annotations.objects, *suggestions)]
        return bool((compute_rle_overlaps([mask], existing_masks) > MATCH_IOU_THRESHOLD).any())

    prompt = request.model_dump(include={"points", "box"})
    selection = select_mask(**prompt, classes=decoder)
    is_single_click = len(request.points) == 1 and not request.box
    if not (selection and vocabulary and is_single_click):
        return selection
    if request.name in (None, selection.name) and not is_existing_object(selection.mask):
        return selection
    selection = select_mask(**prompt)
    if not selection or request.name:
        return selection
    # Classify the class-agnostic mask by prompting with its bounding box.
    left, top, width, height = coco_mask.toBbox(selection.mask.rle).tolist()
    classified = select_mask(box=(left, top, left + width, top + height), classes=decoder)
    return NamedMask(name=(classified or selection).name, mask=selection.mask)


def resolve_selection(
    suggester: ObjectSuggester, image_file: ImageFileVersion, request: SelectionRequest
) -> NamedMask | None:
    """Segment the prompted object.

    Args:
        suggester: Provides the model and the store.
        image_file: The image.
        request: The prompt.

    Returns:
        The object, or None if the model finds none.

    Raises:
        InputError: If the prompt is invalid, or the model does not support prompts.
    """
    if not (selection := _predict_mask(suggester, image_file, request)):
        return None
    return NamedMask(name=request.name or selection.name, mask=selection.mask)
