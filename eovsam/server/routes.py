"""The public HTTP API: `/api/status`, `/api/segment` and `/api/select`."""

from itertools import batched
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Form, UploadFile
from pydantic import BaseModel, ConfigDict, Field, model_validator

from eovsam import __version__
from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.errors import InputError
from eovsam.export.polygons import trace_polygon
from eovsam.server.image_sources import RequestImage, resolve_image_file
from eovsam.server.model_executor import ModelExecutor
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.vocabulary import Vocabulary, to_vocabulary

MAX_NAME_COUNT = 2000
MAX_POINT_COUNT = 64
MaskFormat = Literal["rle", "polygons"]


class ImageForm(BaseModel):
    """The form fields that `/api/segment` and `/api/select` have in common."""

    model_config = ConfigDict(extra="forbid")

    image: UploadFile | None = Field(None, description="An image file.")
    path: str = Field("", description="Instead of `image`: a path within the service's --folder.")
    classes: str = Field("", description="Class names, as in `dog, sofa|couch`.")
    masks: MaskFormat = "rle"

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Treat empty fields as absent, since HTML forms also submit fields left blank."""
        return {name: value for name, value in fields.items() if value not in ("", [""])}


class SegmentForm(ImageForm):
    """The form fields of `/api/segment`."""

    threshold: float | None = Field(
        None, ge=0, le=1, description="Minimum score. Lower finds more objects.", examples=[""]
    )
    min_area: int = Field(0, ge=0, description="Minimum object area, in pixels.")
    exhaustive: bool = Field(False, description="Give every pixel a class, with a mask per class.")


class SelectForm(ImageForm):
    """The form fields of `/api/select`."""

    point: list[str] = Field([], max_length=MAX_POINT_COUNT, description="`x,y` on the object.")
    negative_point: list[str] = Field(
        [], max_length=MAX_POINT_COUNT, description="`x,y` outside the object."
    )
    box: str = Field("", description="`x0,y0,x1,y1` around the object.")


class RleResponse(BaseModel):
    """A mask in COCO's compressed RLE."""

    size: tuple[int, int] = Field(description="Height and width.")
    counts: str


class ObjectResponse(BaseModel):
    """One object, or one class with `exhaustive`. It has either `rle` or `polygons`."""

    name: str
    class_index: int
    score: float | None = Field(None, description="Absent with `exhaustive`.")
    box: tuple[int, int, int, int] = Field(description="x0, y0, x1, y1; x1 and y1 are exclusive.")
    area: int
    rle: RleResponse | None = None
    polygons: list[list[float]] | None = Field(default=None, description="COCO's x, y, x, y, ...")


class SegmentationResponse(BaseModel):
    """The objects in one image."""

    width: int
    height: int
    classes: list[str]
    objects: list[ObjectResponse]


class StatusResponse(BaseModel):
    """The version of eovsam and the settings of the model."""

    version: str
    size: int = Field(description="The longer side of the model's input, in pixels.")
    default_threshold: float


def check_name_count(vocabulary: Vocabulary) -> Vocabulary:
    """Limit the number of names that a client can have the text encoder process.

    Args:
        vocabulary: The requested classes.

    Returns:
        `vocabulary`, unchanged.

    Raises:
        InputError: If it has more than `MAX_NAME_COUNT` names, synonyms included.
    """
    if (name_count := len(vocabulary.names)) > MAX_NAME_COUNT:
        raise InputError(
            f"The classes have {name_count:,} names, over the limit of {MAX_NAME_COUNT:,}."
        )
    return vocabulary


def _parse_numbers(text: str, field_name: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError as error:
        raise InputError(
            f"`{field_name}` must be comma-separated numbers, as in 120,80, got {text!r:.60}."
        ) from error


def _parse_points(values: list[str], field_name: str) -> list[tuple[float, ...]]:
    """Parse (x, y) pairs. A value may hold several: some clients join repeated fields by commas."""
    return [
        point
        for text in values
        for point in batched(_parse_numbers(text, field_name), 2, strict=False)
    ]


def _build_response(result: Result, mask_format: MaskFormat) -> SegmentationResponse:
    """Serialize the full mask of each segment, or of each class if `result` has no segments."""
    assert result.image is not None
    width, height = result.image.size

    def serialize_object(class_index: int, score: float | None, region: Region) -> ObjectResponse:
        response = ObjectResponse(
            name=result.class_names[class_index],
            class_index=class_index,
            score=score,
            box=region.box,
            area=region.area,
        )
        if mask_format == "rle":
            response.rle = RleResponse(**region.to_rle(height, width))
        else:
            response.polygons = [(trace_polygon(region.crop) + region.box[:2]).ravel().tolist()]
        return response

    if result.segments is not None:
        objects = [
            serialize_object(segment.class_index, segment.score, result.region(segment))
            for segment in result.segments
        ]
    else:
        assert result.labels is not None
        objects = [
            serialize_object(class_index, None, Region.from_mask(result.labels == class_index))
            for class_index in np.unique(result.labels).tolist()
            if class_index >= 0
        ]
    class_names = list(result.class_names)
    return SegmentationResponse(width=width, height=height, classes=class_names, objects=objects)


def build_api_router(
    executor: ModelExecutor,
    image_directory: Path | None,
    default_classes: Vocabulary | ConceptBank | None,
) -> APIRouter:
    """Build the routes of the public API.

    Args:
        executor: Runs the model.
        image_directory: Resolved root of the `path` form field. If None, `path` is rejected.
        default_classes: Classes for requests without a `classes` field.

    Returns:
        A router with the prefix `/api`.
    """
    router, segmenter = APIRouter(prefix="/api"), executor.segmenter
    multipart_form = Form(media_type="multipart/form-data")

    def get_image_source(form: ImageForm) -> RequestImage:
        if form.image and not form.path:
            return form.image.file.read()
        if form.image or not form.path:
            raise InputError("Send either a file as `image` or a `path`, but not both.")
        if image_directory is None:
            raise InputError("`path` is not accepted: the service was started without --folder.")
        return resolve_image_file(image_directory, Path(form.path))

    def get_classes(form: ImageForm) -> Vocabulary | ConceptBank | None:
        return check_name_count(to_vocabulary(form.classes)) if form.classes else default_classes

    @router.get("/status")
    async def get_status() -> StatusResponse:
        """Get the service's version and settings, without waiting for the model."""
        threshold = segmenter.predictor.default_threshold
        return StatusResponse(version=__version__, size=segmenter.size, default_threshold=threshold)

    @router.post("/segment", response_model_exclude_none=True)
    def segment_image(form: Annotated[SegmentForm, multipart_form]) -> SegmentationResponse:
        """Find every object of the named classes."""
        if (classes := get_classes(form)) is None:
            raise InputError("`classes` must name at least one class; the service has no default.")
        if form.exhaustive and (form.threshold or form.min_area):
            raise InputError(
                "`exhaustive` gives every pixel a class, so it takes no `threshold` or `min_area`; "
                f"got threshold={form.threshold}, min_area={form.min_area}."
            )
        source = get_image_source(form)
        with executor.reserve_memory(source):
            image = segmenter.predictor.load_image(executor.decode_image(source))
            result = executor.run_on_model_thread(
                segmenter,
                image,
                executor.prepare_classes(classes, form.exhaustive),
                tasks=["semantic" if form.exhaustive else "panoptic"],
                threshold=form.threshold,
                min_area=form.min_area,
            )
            return _build_response(result, form.masks)

    @router.post("/select", response_model_exclude_none=True)
    def select_object(form: Annotated[SelectForm, multipart_form]) -> SegmentationResponse:
        """Get the one object at some points or in a box. Recent images' features are cached."""
        if not form.point and not form.box:
            raise InputError("Send a `point` or a `box`; both are empty.")
        classes, source = get_classes(form), get_image_source(form)
        with executor.reserve_memory(source):
            result = executor.run_on_model_thread(
                segmenter.select,
                executor.encode_image(source),
                points=_parse_points(form.point, "point"),
                negative_points=_parse_points(form.negative_point, "negative_point"),
                box=_parse_numbers(form.box, "box") if form.box else None,
                classes=executor.prepare_classes(classes) if classes else None,
            )
            return _build_response(result, form.masks)

    return router
