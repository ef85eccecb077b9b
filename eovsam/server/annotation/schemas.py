"""The stored JSON files: one project file, and one annotation file per image.

The field names, `photo` and `colour` included, are the file format that docs/label.md describes.
"""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from eovsam.data.io.images import MAX_PIXELS
from eovsam.structures.rle import Rle
from eovsam.structures.vocabulary import MAX_NAME_LENGTH

Identifier = Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
ClassName = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Score = Annotated[float, Field(ge=0, le=1)]


class FrozenModel(BaseModel):
    """Base class of immutable, hashable models that reject unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def decode_run_lengths(counts: str) -> np.ndarray:
    """Decode the `counts` string of a compressed COCO RLE.

    Each character holds 5 bits of a signed value and a continuation bit. From the fourth run on,
    the value is the difference from the run two positions earlier.

    Args:
        counts: The encoded string.

    Returns:
        int64 [runs]: lengths of alternating background and foreground runs, in column-major order.

    Raises:
        ValueError: If the last value is unterminated, or a value has more than 6 characters.
    """
    codes = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    end_indices = np.flatnonzero(codes & 32 == 0)
    digit_counts = np.diff(end_indices, prepend=-1)
    if digit_counts.sum() != len(codes) or digit_counts.max() > 6:
        raise ValueError(f"`counts` is not a valid COCO RLE string: {counts!r:.60}")
    start_indices = end_indices + 1 - digit_counts
    digit_positions = np.arange(len(codes)) - np.repeat(start_indices, digit_counts)
    runs = np.add.reduceat((codes & 31) << 5 * digit_positions, start_indices)
    runs -= (codes[end_indices] & 16 != 0) * (1 << 5 * digit_counts)  # sign extension
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


class RleMask(FrozenModel):
    """A non-empty mask in COCO's compressed RLE, at the image's full resolution.

    Attributes:
        size: Height and width, in pixels.
        counts: The encoded run lengths.
    """

    size: tuple[PositiveInt, PositiveInt]
    counts: Annotated[str, Field(pattern="^[0-o]+$")]

    @model_validator(mode="after")
    def _validate_runs(self) -> Self:
        """Check the runs against `size`. pycocotools does not, and may write out of bounds."""
        runs, pixel_count = decode_run_lengths(self.counts), self.size[0] * self.size[1]
        if pixel_count > MAX_PIXELS:
            raise ValueError(f"`size` {self.size} exceeds {MAX_PIXELS:,} pixels")
        if runs.min() < 0 or runs.sum() != pixel_count or not runs[1::2].any():
            raise ValueError(f"`counts` must encode a non-empty mask of `size` {self.size}")
        return self

    @property
    def rle(self) -> Rle:
        """The mask as a pycocotools dictionary."""
        return {"size": list(self.size), "counts": self.counts}


class NamedMask(FrozenModel):
    """A mask and its class name."""

    name: ClassName
    mask: RleMask


class PredictedObject(NamedMask):
    """An object that the model found. The page assigns its id."""

    score: Score


class AnnotatedObject(NamedMask):
    """An object that the user drew or the model suggested.

    Attributes:
        id: Unique within the image.
        score: The model's score, or None if the user drew the object.
        origin: The original suggestion, if the user has changed its name or mask.
        removed: Marks a deleted suggestion, which stays stored so that it is not suggested again.
    """

    id: Identifier
    score: Score | None = None
    origin: NamedMask | None = None
    removed: bool = False

    @property
    def is_unmodified_suggestion(self) -> bool:
        """Whether the model suggested the object, and no user has corrected or deleted it."""
        return self.score is not None and self.origin is None and not self.removed


class ImageFingerprint(FrozenModel):
    """Identifies an image, to detect that it was moved or changed.

    Attributes:
        width: In pixels.
        height: In pixels.
        sha256: The hash of the file.
        byte_count: The size of the file. None if it was stored in format 1.
        pixel_sha256: The hash of the upright RGB pixels. None if it was stored in format 1.
    """

    width: PositiveInt
    height: PositiveInt
    sha256: str
    byte_count: int | None = None
    pixel_sha256: str | None = None

    def has_same_pixels(self, current: ImageFingerprint) -> bool:
        """Compare the decoded images, ignoring their files' metadata.

        Args:
            current: A newly computed fingerprint.

        Returns:
            Whether the pixels are known to be equal.
        """
        return (self.width, self.pixel_sha256) == (current.width, current.pixel_sha256)


class ImageAnnotations(FrozenModel):
    """The content of one image's annotation file.

    Attributes:
        format: Version of the file format.
        revision: Number of edits applied so far.
        edit_ids: The ids of the latest edits, oldest first, so that a retry is not applied twice.
        photo: The fingerprint of the image that was annotated.
        checked: Whether the user has confirmed that `objects` is complete, which stops suggestions.
        objects: The stored objects, deleted suggestions included.
    """

    format: Literal[2] = 2
    revision: int = 0
    edit_ids: tuple[Identifier, ...] = ()
    photo: ImageFingerprint | None = None
    checked: bool = False
    objects: tuple[AnnotatedObject, ...] = ()

    @property
    def active_objects(self) -> list[AnnotatedObject]:
        """The objects that are not marked as removed."""
        return [item for item in self.objects if not item.removed]


class AnnotationUpdate(FrozenModel):
    """The result of one edit, which replaces the revision that the client applied it to.

    Attributes:
        edit_id: Unique to the edit, and the same in each retry.
        base_revision: The revision that the client applied the edit to.
        photo: The fingerprint of the image that the masks belong to.
        checked: As in `ImageAnnotations`.
        objects: As in `ImageAnnotations`.
    """

    edit_id: Identifier
    base_revision: int
    photo: ImageFingerprint
    checked: bool
    objects: tuple[AnnotatedObject, ...]

    @model_validator(mode="after")
    def _validate_objects(self) -> Self:
        if len({item.id for item in self.objects}) < len(self.objects):
            raise ValueError("`objects` must have unique ids")
        size = self.photo.height, self.photo.width
        for item in self.objects:
            if item.mask.size != size or (item.origin and item.origin.mask.size != size):
                raise ValueError(f"The mask of object {item.id} must have the photo's size {size}")
        return self


class ExampleReference(FrozenModel):
    """A reference to a stored object that serves as a few-shot example.

    Attributes:
        photo: The image key, from `encode_image_key`.
        id: The object's id in that image.
    """

    photo: str
    id: str


class ProjectClass(FrozenModel):
    """One entry of a project's class list.

    Attributes:
        name: The displayed and exported name.
        synonyms: The text prompts for the model.
        is_thing: Thing or stuff, or None if unspecified.
        id: The category id from the user's class file, if any.
        colour: Index into the page's palette.
        examples: If any, the model detects the class from these instead of `synonyms`.
    """

    name: ClassName
    synonyms: Annotated[tuple[ClassName, ...], Field(min_length=1)]
    is_thing: bool | None = None
    id: int | None = None
    colour: Annotated[int, Field(ge=0)] = 0
    examples: tuple[ExampleReference, ...] = ()


class ProjectSettings(FrozenModel):
    """The content of `project.json`.

    Attributes:
        format: Version of the file format.
        classes: The class list, which all users share.
        threshold: The score threshold that any user set last.
    """

    format: Literal[1] = 1
    classes: tuple[ProjectClass, ...] = ()
    threshold: Score | None = None
