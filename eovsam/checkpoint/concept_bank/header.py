"""The JSON header of a concept bank. Its field names are part of the file format."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

BANK_FORMAT_VERSION = 2  # the defaults of fields that format 1 lacks reproduce format 1's results
# Starts the fingerprint of every vanilla SAM 3. By itself it matches any SAM 3 weights, for the
# ConceptBank authors' files, which do not record theirs.
SAM3_FINGERPRINT_PREFIX = "sam3-"
PROTOTYPES_KEY = "prototypes"
# The embeddings of one class: any of "sam3" [tokens, 256], "siglip" [1, SigLIP width] and
# PROTOTYPES_KEY [examples, C].
Concept = dict[str, Tensor]


class BankRecord(BaseModel):
    """The base of the header's immutable records, which reject unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def copy_with(self, **fields: Any) -> Self:
        """Copy the record with some fields replaced.

        Args:
            **fields: The new values, which are not validated.

        Returns:
            The copy.
        """
        return self.model_copy(update=fields)


class BankPhrase(BankRecord):
    """A candidate phrase for a class.

    Attributes:
        text: The phrase.
        score: Its mean Dice or IoU on the class's supports; None if it was not scored.
        weight: Its weight in the fused prompt.
    """

    text: str
    score: float | None
    weight: float


class BankClass(BankRecord):
    """The calibration record of one class.

    Attributes:
        name: The class label.
        phrases: Its candidate phrases.
        supports: The number of crops, images or examples that it was calibrated on.
        id: Its category id in the dataset, if it has one.
        is_thing: Whether it is a thing rather than stuff; None to infer that from the name.
        threshold: The score below which its pixels become the background class. For a class with
            prototypes, the similarity that maps to a score of 0.5.
        is_whole: Whether its examples matched query masks, as complete objects do and parts do not.
        before: The held-out score with the class name as the only prompt.
        after: The held-out score after calibration.
    """

    name: str
    phrases: tuple[BankPhrase, ...]
    supports: int
    id: int | None = None
    is_thing: bool | None = None
    threshold: float = 0.0
    is_whole: bool = False
    before: float | None = None
    after: float | None = None


class BankHeader(BankRecord):
    """All of a concept bank except its tensors.

    Attributes:
        format: The format version.
        model: The fingerprint of the model that built the bank.
        classes: One record per class.
        size: The input size in pixels that the bank was built at, and runs at by default.
        background: The index of the background class, for SAM 3's thresholds.
        confidence: SAM 3 drops queries whose score is at most this value.
        covers_image: Whether every pixel gets a class (closed set). If not, pixels that match no
            class stay unlabeled (open set).
        visual_share: The weight of the linear probe in the semantic scores.
        unrelated: The baseline cosine between the features of unrelated patches, which prototype
            similarities are measured from.
        held_out_metric: The metric of `BankClass.before` and `BankClass.after`.
        settings: The calibration settings.
    """

    format: int = BANK_FORMAT_VERSION
    model: str
    classes: tuple[BankClass, ...]
    size: int | None = None
    background: int | None = None
    confidence: float = 0.3
    covers_image: bool = True
    visual_share: float = 0.0
    unrelated: float = 0.0
    held_out_metric: str = "Dice"
    settings: dict[str, Any] = {}
