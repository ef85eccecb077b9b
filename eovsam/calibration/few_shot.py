"""Few-shot learning: prototypes and a one-vs-rest linear probe for each class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.calibration.few_shot_examples import Examples, build_example_views, ensure_encoded
from eovsam.calibration.few_shot_sampling import (
    COMPLETE_OBJECT_IOU_THRESHOLD,
    MAX_POINTS_PER_VIEW,
    ClassSamples,
    ViewSamples,
    allocate_points_per_view,
    downsample_region,
    sample_view_features,
)
from eovsam.calibration.logistic import fit_logistic_regression
from eovsam.calibration.stages import rank_by_prototype_similarity
from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.concept_bank.header import (
    PROTOTYPES_KEY,
    BankClass,
    BankHeader,
    BankPhrase,
    Concept,
)
from eovsam.errors import InputError
from eovsam.inference.concept_bank.linear_probe import UNSUPPORTED_CLASS_BIAS, Prototypes
from eovsam.inference.interactive import InteractiveSelector
from eovsam.inference.predictors.base import LoadedImage
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.structures.regions import Region
from eovsam.structures.vocabulary import Vocabulary, to_vocabulary
from eovsam.text.class_taxonomy import infer_is_thing

# Tuned with lite, on half of the object and car part samples.
L2_PENALTY = 2e-4
CROSS_VIEW_NEGATIVE_WEIGHT = 0.2  # relative to the heavier of a class's positives and negatives
# The similarity that maps to a score of 0.5 is this margin below that among the examples, clamped.
SIMILARITY_MARGIN = 0.2
MIN_SIMILARITY_THRESHOLD = 0.45
MAX_SIMILARITY_THRESHOLD = 0.65
MAX_PROTOTYPES_PER_CLASS = 32


def _collect_cross_view_negatives(
    view_samples: Sequence[ViewSamples], class_index: int, is_fully_labeled: bool
) -> Tensor | None:
    """Return [P, channels] negative features from the views that lack the class, if there are any.

    Unless `is_fully_labeled`, only other classes' positives are certain to be negatives.
    """
    other_samples = [
        samples
        for view in view_samples
        if class_index not in view.by_class
        for samples in view.by_class.values()
    ]
    if not other_samples:
        return None
    point_count, negatives = max(MAX_POINTS_PER_VIEW // len(other_samples), 1), []
    for samples in other_samples:
        indices = (is_fully_labeled | (samples.targets.argmax(1) == 1)).nonzero()[:, 0]
        negatives.append(samples.features[indices[:: len(indices) // point_count + 1]])
    return torch.cat(negatives)


def _fit_binary_probe(samples: ClassSamples, extra_negatives: Tensor | None) -> Tensor:
    """Return [channels + 1] weights, upweighting the rarer label by the square root of the odds."""
    features, targets = samples.features, samples.targets
    negative_area, positive_area = targets.sum(0)
    negative_area = negative_area.clamp(min=1)
    targets = targets * torch.stack((negative_area, positive_area)).rsqrt()
    if extra_negatives is not None:
        total_weight = CROSS_VIEW_NEGATIVE_WEIGHT * negative_area.maximum(positive_area).sqrt()
        negative_target = total_weight / len(extra_negatives) * torch.tensor([1.0, 0])
        features = torch.cat((features, extra_negatives))
        targets = torch.cat((targets, negative_target.expand(len(extra_negatives), 2)))
    negative_weights, positive_weights = fit_logistic_regression(features, targets, [L2_PENALTY])[0]
    return (positive_weights - negative_weights).clamp(max=-UNSUPPORTED_CLASS_BIAS / 2)


def _estimate_similarity_threshold(
    embeddings_by_view: Sequence[Tensor], baseline_cosine: float
) -> float:
    """Derive a threshold from the median leave-one-view-out similarity, given three views or more.

    Examples that are very similar to each other thus require a closer match.
    """
    if len(embeddings_by_view) < 3:
        return MIN_SIMILARITY_THRESHOLD
    similarities = []
    for index, held_out in enumerate(embeddings_by_view):
        others = torch.cat([*embeddings_by_view[:index], *embeddings_by_view[index + 1 :]])
        similarities.append(Prototypes(others, baseline_cosine).compute_similarity(held_out))
    threshold = torch.cat(similarities).quantile(0.5) - SIMILARITY_MARGIN
    return float(threshold.clamp(MIN_SIMILARITY_THRESHOLD, MAX_SIMILARITY_THRESHOLD))


def fit_few_shot_classes(
    bank: ConceptBank, view_samples: Sequence[ViewSamples], is_fully_labeled: bool
) -> ConceptBank:
    """Fit a binary probe, prototypes and a similarity threshold for each class that has samples.

    Args:
        bank: A bank with a prompt for every class.
        view_samples: The result of `sample_view_features` for each view.
        is_fully_labeled: Whether every instance in the views is annotated.

    Returns:
        A copy of `bank` with the fits. Its probe never predicts a class that has no samples.
    """
    entries, concepts, weights_by_class = list(bank.header.classes), list(bank.concepts), {}
    baseline_cosine = fmean(view.baseline_cosine for view in view_samples)
    for index in sorted({index for view in view_samples for index in view.by_class}):
        samples_by_view = [view.by_class[index] for view in view_samples if index in view.by_class]
        samples = ClassSamples(*map(torch.cat, zip(*samples_by_view, strict=True)))
        extra_negatives = _collect_cross_view_negatives(view_samples, index, is_fully_labeled)
        weights_by_class[index] = _fit_binary_probe(samples, extra_negatives)
        ranking = rank_by_prototype_similarity(samples.embeddings)
        prototypes = samples.embeddings[ranking[:MAX_PROTOTYPES_PER_CLASS]]
        concepts[index] = concepts[index] | {PROTOTYPES_KEY: prototypes}
        embeddings_by_view = [view.embeddings for view in samples_by_view]
        entries[index] = entries[index].copy_with(
            threshold=_estimate_similarity_threshold(embeddings_by_view, baseline_cosine),
            is_whole=bool(samples.query_ious.mean() > COMPLETE_OBJECT_IOU_THRESHOLD),
        )
    fitted_weights = torch.stack(list(weights_by_class.values()))
    probe_weights = torch.zeros(len(entries), fitted_weights.shape[1])
    probe_weights[:, -1] = UNSUPPORTED_CLASS_BIAS
    probe_weights[list(weights_by_class)] = fitted_weights
    header = bank.header.copy_with(classes=tuple(entries), unrelated=baseline_cosine)
    return ConceptBank(header, concepts, probe_weights)


def _build_visual_prompt(
    predictor: OnePassPredictor, name: str, examples: Sequence[tuple[LoadedImage, Region]]
) -> tuple[str, Concept]:
    """Return a phrase and a concept: the examples' mean feature in SigLIP's text embedding space.

    The concept does not depend on `name`. A network with SAM 3's parts also needs prompt tokens, so
    it gets the phrase and tokens of the most similar training class.
    """
    pooled_features = []
    for image, region in examples:
        features = image.features.siglip[0].float()
        weights = downsample_region(region, predictor.get_geometry(image), features.shape[:2])
        pooled_features.append(weights.to(features.device).flatten() @ features.flatten(0, 1))
    embedding = F.normalize(F.normalize(torch.stack(pooled_features)).mean(0, keepdim=True)).cpu()
    if not predictor.stored.architecture.sam3_parts:
        return name, {"siglip": embedding}
    encoder = predictor.text_encoder
    training_names = [category.names[0] for category in predictor.stored.training_classes]
    similarities = encoder.encode_siglip(training_names) @ embedding.T
    nearest_name = training_names[int(similarities.argmax())]
    (tokens,) = encoder.sam3_token_encoder([nearest_name])
    return nearest_name, {"siglip": embedding, "sam3": tokens}


def check_unique_labels(vocabulary: Vocabulary) -> None:
    """Check that no two classes have the same label, ignoring case.

    Args:
        vocabulary: The classes.

    Raises:
        InputError: If a label is repeated.
    """
    label, count = Counter(label.lower() for label in vocabulary.labels).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} classes are named {label!r}. Class names must be unique.")


@torch.no_grad()
def learn_bank(selector: InteractiveSelector, examples: Examples) -> ConceptBank:
    """Build an open-set bank from example masks and boxes, for `Segmenter.learn`.

    Args:
        selector: Segments the object in a box, and supplies the model.
        examples: (image, [H, W] mask or (x0, y0, x1, y1) box) pairs, by class name.

    Returns:
        A bank that finds objects like the examples, and leaves other pixels unlabeled.

    Raises:
        InputError: If a class name or an example is invalid.
    """
    if not isinstance(examples, Mapping) or not all(isinstance(name, str) for name in examples):
        raise InputError(
            'examples must be a mapping by name, such as {"weed": [(image, mask_or_box), ...]}, '
            f"got {examples!r:.60}."
        )
    predictor, vocabulary = selector.predictor, to_vocabulary(list(examples))
    check_unique_labels(vocabulary)
    views = build_example_views(selector, examples)
    entries, concepts = [], []
    for index, (name, pairs) in enumerate(zip(vocabulary.labels, examples.values(), strict=True)):
        class_examples = [
            (ensure_encoded(predictor, view.image), region)
            for view in views
            for class_index, region in view.examples
            if class_index == index
        ]
        text, concept = _build_visual_prompt(predictor, name, class_examples)
        phrases = (BankPhrase(text=text, score=None, weight=1.0),)
        (is_thing,) = infer_is_thing(
            [[name]], [vocabulary.is_thing[index]], predictor.stored.training_classes
        )
        entries.append(
            BankClass(name=name, phrases=phrases, supports=len(pairs), is_thing=is_thing)
        )
        concepts.append(concept)
    header = BankHeader(
        model=predictor.get_bank_fingerprint(),
        size=predictor.size,
        classes=tuple(entries),
        covers_image=False,
    )
    bank = ConceptBank(header, concepts)
    decoder = predictor.prepare_concepts(bank)
    classes_by_view = [{class_index for class_index, _ in view.examples} for view in views]
    point_counts = allocate_points_per_view(classes_by_view)
    view_samples = [sample_view_features(predictor, decoder, view, point_counts) for view in views]
    return fit_few_shot_classes(bank, view_samples, is_fully_labeled=False)
