"""Calibration settings. The defaults are those of the ConceptBank release for natural scenes."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from eovsam.errors import InputError
from eovsam.utils.validation import format_validation_error


class CalibrationSettings(BaseModel):
    """The keywords of `Segmenter.calibrate`, which in upper case are the CALIBRATION config keys.

    Attributes:
        max_crops: The maximum number of crops per class. Their features are all held in memory.
        crop_padding: The margin around a class's box, as a fraction of its longer side.
        mining: Whether to select representative crops (stages I and II), or else use the first.
        top_k: The number of crops that phrases are scored on.
        scoring: The metric for phrases in stage III. `none` weights all phrases equally.
        top_j: The maximum number of phrases to fuse; 0 for all.
        gate: How far below the best score a fused phrase may be.
        temperature: The softmax temperature of the fusion weights.
        pseudo_labels: Whether to use the model's predictions instead of labels.
        unlabelled: The meaning of pixels without a class. With `background`, the bank leaves such
            pixels unlabeled. `auto` is `background` for a single class or a dataset of instances,
            and otherwise `ignored`.
        visual: Whether to also fit a linear probe on dense features. Ignored by SAM 3.
        background: SAM 3 only: the class for pixels whose best score is below its threshold.
        threshold: SAM 3 only: that threshold, or its lower bound with `fit_thresholds`.
        fit_thresholds: SAM 3 only: whether to fit a threshold for each class.
        confidence: SAM 3 only: queries whose score is at most this value are dropped.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_crops: PositiveInt = 100
    crop_padding: NonNegativeFloat = 0.2
    mining: bool = True
    top_k: PositiveInt = 10
    scoring: Literal["dice", "iou", "none"] = "dice"
    top_j: NonNegativeInt = 0
    gate: NonNegativeFloat = 0.3
    temperature: PositiveFloat = 0.05
    pseudo_labels: bool = False
    unlabelled: Literal["auto", "ignored", "background"] = "auto"
    visual: bool = True
    background: str = ""
    threshold: NonNegativeFloat = 0.0
    fit_thresholds: bool = False
    confidence: NonNegativeFloat = 0.3

    @staticmethod
    def from_mapping(values: Mapping[str, Any]) -> CalibrationSettings:
        """Validate user-supplied settings.

        Args:
            values: Field values by name. Missing fields get their defaults.

        Returns:
            The settings.

        Raises:
            InputError: If a name is unknown or a value is invalid.
        """
        try:
            return CalibrationSettings(**values)
        except ValidationError as error:
            raise InputError(
                f"Invalid calibration setting {format_validation_error(error)}"
            ) from error
