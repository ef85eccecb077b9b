"""Building a concept bank from a support set: fused prompts first, then a linear probe."""

import itertools
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from eovsam.calibration.adapters import OnePassAdapter, Sam3Adapter
from eovsam.calibration.cache_keys import compute_cache_key
from eovsam.calibration.candidate_phrases import deduplicate_phrases
from eovsam.calibration.distributed import map_across_ranks
from eovsam.calibration.few_shot import check_unique_labels, fit_few_shot_classes
from eovsam.calibration.few_shot_examples import build_view_from_labels
from eovsam.calibration.few_shot_sampling import (
    ViewSamples,
    allocate_points_per_view,
    sample_view_features,
)
from eovsam.calibration.probe_fitting import (
    LabeledPoints,
    ProbeFit,
    fit_linear_probe,
    sample_labeled_points,
)
from eovsam.calibration.pseudo_labels import read_pseudo_labels, write_pseudo_labels
from eovsam.calibration.settings import CalibrationSettings
from eovsam.calibration.stages import CalibrationModel, Crop, calibrate_class
from eovsam.calibration.supports import Support, compute_crop_box
from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.concept_bank.header import BankHeader
from eovsam.errors import InputError
from eovsam.inference.predictors.base import Predictor
from eovsam.inference.predictors.one_pass import OnePassPredictor, to_one_pass
from eovsam.structures.vocabulary import Vocabulary
from eovsam.utils.concurrency import map_with_prefetch

if TYPE_CHECKING:
    from eovsam.inference.predictors.sam3 import Sam3Predictor

MAX_PROBE_IMAGES = 100
# Thin classes need more patches, so a larger input size is tried, and used if it gains enough mIoU.
UPSCALE_FACTOR = 1.5
MAX_UPSCALED_SIZE_PIXELS = 1024
MIN_UPSCALE_MIOU_GAIN = 0.01


def _crop_class(support: Support, class_index: int, padding: float) -> Crop:
    image, labels = support.load_pair()
    x0, y0, x1, y1 = box = compute_crop_box(labels == class_index, padding)
    return image.crop(box), torch.from_numpy(labels[y0:y1, x0:x1] == class_index)


def _subsample_evenly(indices: Sequence[int], limit: int) -> list[int]:
    """Return at most `limit` evenly spaced indices, since adjacent images are often similar."""
    count = min(limit, len(indices))
    return [indices[step * len(indices) // count] for step in range(count)]


def _select_round_robin(indices_by_class: Sequence[Sequence[int]], limit: int) -> list[int]:
    """Select at most `limit` image indices, cycling over classes so that rare ones are included."""
    rounds = itertools.zip_longest(
        *(_subsample_evenly(indices, limit) for indices in indices_by_class)
    )
    unique_indices = dict.fromkeys(
        index for indices in rounds for index in indices if index is not None
    )
    return sorted(list(unique_indices)[:limit])


def _find_background_index(
    predictor: Predictor, vocabulary: Vocabulary, settings: CalibrationSettings
) -> int | None:
    if not (settings.background or settings.threshold or settings.fit_thresholds):
        return None
    labels = [label.lower() for label in vocabulary.labels]
    if settings.background.lower() not in labels:
        raise InputError(
            "The calibration setting `background` must name one of the classes when it, "
            f"`threshold` or `fit_thresholds` is set, got {settings.background!r}."
        )
    if to_one_pass(predictor) is not None:
        raise InputError(
            "The calibration settings `background`, `threshold` and `fit_thresholds` are for SAM 3 "
            f"only. Remove them: this model treats {settings.background!r} as an ordinary class."
        )
    return labels.index(settings.background.lower())


def _build_initial_header(
    predictor: Predictor, vocabulary: Vocabulary, settings: CalibrationSettings
) -> BankHeader:
    covers_image = settings.unlabelled == "ignored"
    if settings.unlabelled == "auto":
        covers_image = len(vocabulary) > 1
    if not covers_image:
        check_unique_labels(vocabulary)
    return BankHeader(
        size=predictor.size,
        model=predictor.get_bank_fingerprint(),
        classes=(),
        covers_image=covers_image,
        background=_find_background_index(predictor, vocabulary, settings),
        confidence=settings.confidence,
        held_out_metric="IoU" if settings.scoring == "iou" else "Dice",
        settings=settings.model_dump(),
    )


def _pseudo_label_supports(
    predictor: Predictor, vocabulary: Vocabulary, supports: Sequence[Support], cache_directory: Path
) -> list[Support]:
    def label_support(index: int) -> Path:
        image = supports[index].load_image()
        return write_pseudo_labels(predictor, vocabulary, image, cache_directory)

    paths = map_across_ranks(label_support, len(supports), "Pseudo-masks")
    return [
        Support(support.load_image, partial(read_pseudo_labels, path))
        for support, path in zip(supports, paths, strict=True)
    ]


def _find_present_classes(support: Support) -> set[int]:
    pixel_counts = np.bincount(support.load_labels().ravel() + 1)[1:]
    return set(np.flatnonzero(pixel_counts).tolist())


def _calibrate_prompts(
    predictor: Predictor,
    header: BankHeader,
    vocabulary: Vocabulary,
    supports_by_class: Sequence[Sequence[Support]],
    settings: CalibrationSettings,
    cache_directory: Path,
) -> ConceptBank:
    """Run the paper's three stages, caching each finished class as a single-class bank."""
    one_pass = to_one_pass(predictor)
    model: CalibrationModel = (
        Sam3Adapter(cast("Sam3Predictor", predictor))
        if one_pass is None
        else OnePassAdapter(one_pass, vocabulary)
    )
    phrases_by_class = [deduplicate_phrases(names) for names in vocabulary.synonyms]
    # Fill the embedding cache in one call, so that the text models load only once.
    model.encode_phrases([phrase for phrases in phrases_by_class for phrase in phrases])

    def build_class_bank(class_index: int) -> ConceptBank:
        crop_support = partial(_crop_class, class_index=class_index, padding=settings.crop_padding)
        crops = list(map_with_prefetch(crop_support, supports_by_class[class_index]))
        crop_keys = [
            compute_cache_key(image.tobytes(), mask.numpy().tobytes()) for image, mask in crops
        ]
        path = cache_directory / compute_cache_key(
            header, predictor.precision_name, vocabulary, class_index, crop_keys
        )
        if not path.exists():
            phrases = phrases_by_class[class_index]
            entry, concept = calibrate_class(model, class_index, phrases, crops, settings)
            entry = entry.copy_with(
                name=vocabulary.labels[class_index],
                is_thing=vocabulary.is_thing[class_index],
                id=vocabulary.ids[class_index] if vocabulary.ids else None,
                threshold=0.0 if class_index == header.background else entry.threshold,
            )
            ConceptBank(header.copy_with(classes=(entry,)), [concept]).save(path)
        return ConceptBank.load(path)

    class_banks = map_across_ranks(build_class_bank, len(vocabulary), "Classes")
    header = header.copy_with(classes=tuple(bank.header.classes[0] for bank in class_banks))
    return ConceptBank(header, [bank.concepts[0] for bank in class_banks])


def _to_optional_floats(ious: Tensor) -> list[float | None]:
    return [None if math.isnan(iou) else iou for iou in ious.tolist()]


def _add_closed_set_probe(
    predictor: OnePassPredictor, bank: ConceptBank, supports: Sequence[Support]
) -> ConceptBank:
    """Return `bank` with a probe over all classes, its input size and its cross-validated IoUs."""
    encoder = predictor.text_encoder
    names = tuple(entry.phrases[0].text for entry in bank.header.classes)
    encoded_names = encoder.convert_concepts_to_vocabulary(encoder.encode_concepts(names), names)
    decoders = predictor.prepare_encoded(encoded_names, names), predictor.prepare_concepts(bank)

    def fit_at_size(size: int) -> ProbeFit:
        resized_predictor = predictor.copy_with_size(size)

        def sample_support(index: int) -> LabeledPoints:
            image, labels = supports[index].load_pair()
            return sample_labeled_points(resized_predictor, decoders, image, labels, len(supports))

        return fit_linear_probe(
            map_across_ranks(sample_support, len(supports), f"Images at {size}")
        )

    header, fit = bank.header, fit_at_size(predictor.size)
    name_ious = fit.name_ious
    upscaled_size = 32 * math.ceil(UPSCALE_FACTOR * predictor.size / 32)
    can_upscale = not predictor.is_size_explicit and upscaled_size <= MAX_UPSCALED_SIZE_PIXELS
    if fit.held_out_ious is not None and can_upscale:
        upscaled_fit = fit_at_size(upscaled_size)
        if (
            upscaled_fit.held_out_ious is not None
            and (upscaled_fit.held_out_ious - fit.held_out_ious).nanmean() > MIN_UPSCALE_MIOU_GAIN
        ):
            header, fit = header.copy_with(size=upscaled_size), upscaled_fit
    if name_ious is not None and fit.held_out_ious is not None:
        scores = _to_optional_floats(name_ious), _to_optional_floats(fit.held_out_ious)
        classes = tuple(
            entry.copy_with(before=before, after=after)
            for entry, before, after in zip(header.classes, *scores, strict=True)
        )
        header = header.copy_with(classes=classes, held_out_metric="IoU")
    if fit.probe is None:
        return replace(bank, header=header)
    header = header.copy_with(visual_share=fit.probe.blend_weight)
    return ConceptBank(header, bank.concepts, fit.probe.weights)


def _add_open_set_probe(
    predictor: OnePassPredictor,
    bank: ConceptBank,
    supports: Sequence[Support],
    classes_by_support: Sequence[set[int]],
    is_fully_labeled: bool,
) -> ConceptBank:
    """Return `bank` with a one-vs-rest probe and prototypes for each class that has supports."""
    decoder = predictor.prepare_concepts(bank)
    point_counts = allocate_points_per_view(classes_by_support)

    def sample_support(index: int) -> ViewSamples:
        view = build_view_from_labels(*supports[index].load_pair(), decoder.categories.is_thing)
        return sample_view_features(predictor, decoder, view, point_counts, is_fully_labeled)

    view_samples = map_across_ranks(sample_support, len(supports), "Full images")
    return fit_few_shot_classes(bank, view_samples, is_fully_labeled)


@torch.no_grad()
def _run_calibration(
    predictor: Predictor,
    supports: Sequence[Support],
    vocabulary: Vocabulary,
    settings: CalibrationSettings,
    cache_directory: Path,
) -> ConceptBank:
    header = _build_initial_header(predictor, vocabulary, settings)
    if settings.pseudo_labels:
        indices = _subsample_evenly(range(len(supports)), 10 * settings.max_crops)
        supports = [supports[index] for index in indices]
        supports = _pseudo_label_supports(predictor, vocabulary, supports, cache_directory)
    classes_by_support = map_across_ranks(
        lambda index: _find_present_classes(supports[index]),
        len(supports),
        "Indexing labels",
        use_threads=True,
    )
    if not any(classes_by_support):
        cause = "the model detected no class" if settings.pseudo_labels else "no pixel has a class"
        raise InputError(f"The support set is empty: {cause} in its {len(supports)} image(s).")
    indices_by_class = [
        [index for index, classes in enumerate(classes_by_support) if class_index in classes]
        for class_index in range(len(vocabulary))
    ]

    probe_predictor = to_one_pass(predictor) if settings.visual else None
    supports_by_class = []
    for indices, names in zip(indices_by_class, vocabulary.synonyms, strict=True):
        # With a probe, crops only choose among phrases, and open-set classes do not use phrases.
        needs_crops = probe_predictor is None or (
            header.covers_image and len(deduplicate_phrases(names)) > 1
        )
        crop_indices = _subsample_evenly(indices, settings.max_crops) if needs_crops else []
        supports_by_class.append([supports[index] for index in crop_indices])
    bank = _calibrate_prompts(
        predictor, header, vocabulary, supports_by_class, settings, cache_directory
    )
    if probe_predictor is None:
        return bank

    probe_indices = _select_round_robin(indices_by_class, MAX_PROBE_IMAGES)
    supports = [supports[index] for index in probe_indices]
    classes_by_support = [classes_by_support[index] for index in probe_indices]
    entries = tuple(
        entry.copy_with(supports=sum(class_index in classes for classes in classes_by_support))
        for class_index, entry in enumerate(bank.header.classes)
    )
    bank = replace(bank, header=bank.header.copy_with(classes=entries))
    if header.covers_image:
        return _add_closed_set_probe(probe_predictor, bank, supports)
    is_fully_labeled = not settings.pseudo_labels
    return _add_open_set_probe(
        probe_predictor, bank, supports, classes_by_support, is_fully_labeled
    )


def build_bank(
    predictor: Predictor,
    supports: Sequence[Support],
    vocabulary: Vocabulary,
    settings: CalibrationSettings,
    cache_directory: Path | None = None,
) -> ConceptBank:
    """Calibrate a frozen model on a support set. In a process group, every rank must call this.

    Args:
        predictor: The model: a one-pass model or vanilla SAM 3.
        supports: The labeled images.
        vocabulary: The classes, with their candidate phrases as synonyms.
        settings: The calibration settings.
        cache_directory: Where finished classes and pseudo-labels are saved, so that an interrupted
            build can resume. Defaults to a temporary directory.

    Returns:
        The bank, on every rank.

    Raises:
        InputError: If a support is invalid, no support has a class, or the settings do not apply to
            the model or vocabulary.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = cache_directory or Path(temporary_directory)
        return _run_calibration(predictor, supports, vocabulary, settings, cache_directory)
