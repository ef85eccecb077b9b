"""The importer for the ConceptBank authors' files (pgsmall/ConceptBank, v0.1)."""

from pathlib import Path

from eovsam.checkpoint.concept_bank.header import (
    SAM3_FINGERPRINT_PREFIX,
    BankClass,
    BankHeader,
    BankPhrase,
    Concept,
)
from eovsam.checkpoint.tensor_files import read_torch_file
from eovsam.errors import WeightsError

# Bank key -> (query confidence, base background threshold). The authors keep these in their
# configs, not in the bank files.
DATASET_THRESHOLDS = {
    **dict.fromkeys(("voc21", "context60", "coco_object"), (0.3, 0.5)),
    **dict.fromkeys(("voc20", "context59", "city_scapes", "coco_stuff164k", "ade20k"), (0.3, 0.0)),
    "loveda": (0.3, 0.1),
    "isaid": (0.1, 0.3),
    **dict.fromkeys(("potsdam", "vaihingen"), (0.1, 0.0)),
}


def import_bank(path: Path, key: str) -> tuple[BankHeader, list[Concept]]:
    """Read one bank from a file of the ConceptBank authors.

    Args:
        path: The `.pt` file.
        key: The bank's dataset key. It may be empty if the file has only one bank.

    Returns:
        The header, and each class's SAM 3 prompt tokens without padding.

    Raises:
        WeightsError: If the file is missing or has another layout, or `key` selects no bank.
    """
    if not path.is_file():
        raise WeightsError(f"{path} does not exist.")
    content = read_torch_file(path)
    try:
        banks = content.get("users") or {key or content.get("user_name", ""): content}
        key = key or (next(iter(banks)) if len(banks) == 1 else "")
        if key not in banks:
            raise WeightsError(
                f"{path}:KEY must name one of the file's banks ({', '.join(banks)}), got {key!r}."
            )
        bank, (confidence, base_threshold) = banks[key], DATASET_THRESHOLDS.get(key, (0.3, 0.0))
        names, text_outputs = bank["query_words"], bank["text_outputs"]
        metadata = bank.get("meta", {})
        tokens = text_outputs["language_features"].transpose(0, 1).float()  # [classes, tokens, 256]
        padding_masks = text_outputs["language_mask"]
        background_index, thresholds = metadata.get("bg_idx", 0), bank.get("bg_thr_per_class")
        if thresholds is None or thresholds.max() <= 1e-6:
            thresholds = [
                base_threshold * (index != background_index) for index in range(len(names))
            ]
        class_records = metadata.get("chosen_info") or [{}] * len(names)
        classes = tuple(
            BankClass(
                name=name,
                phrases=tuple(
                    BankPhrase(text=text, weight=weight, score=score)
                    for text, weight, score in record.get("chosen", ())
                ),
                supports=record.get("num_reps", 0),
                threshold=float(threshold),
            )
            for name, record, threshold in zip(names, class_records, thresholds, strict=True)
        )
        concepts = [
            {"sam3": class_tokens[~is_padding]}
            for _, class_tokens, is_padding in zip(names, tokens, padding_masks, strict=True)
        ]
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise WeightsError(f"{path} is not a ConceptBank file: {error!r}") from error
    header = BankHeader(
        model=SAM3_FINGERPRINT_PREFIX,
        classes=classes,
        background=background_index,
        confidence=confidence,
    )
    return header, concepts
