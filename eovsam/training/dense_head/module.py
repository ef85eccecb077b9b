"""The module that trains the dense head: it maps a list of examples to a dict of losses."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eovsam.modeling.dense_head.context import ImageContext
from eovsam.modeling.dense_head.upsampling import compute_patch_coverage
from eovsam.modeling.losses.dense_head import (
    DenseTargets,
    compute_network_losses,
    compute_scorer_loss,
)
from eovsam.structures.class_table import FLAGS, ClassTable
from eovsam.text.class_tables import ClassTableBuilder
from eovsam.training.dense_head.contexts import ContextEncoder
from eovsam.training.dense_head.names import (
    SampledClass,
    sample_absent_classes,
    sample_present_classes,
    sample_subclasses,
)
from eovsam.training.dense_head.per_image_module import PerImageTrainingModule
from eovsam.training.module import Example
from eovsam.training.targets import downsample_masks

PRESENT_CLASS_COUNT, ABSENT_CLASS_COUNT = 5, 6
# The dropouts make training resemble new domains: names that neither the lexicon nor the queries
# know, and objects that the queries miss.
LEXICON_DROPOUT = 0.25
TRAINED_FLAG_DROPOUT = 0.4
PROPOSAL_DROPOUT_IMAGE_FRACTION = 0.25
PROPOSAL_DROPOUT = 0.4
NEAREST_COSINE_NOISE = 0.05
# Decoding objects doubles the cost of an image, and the scorer needs few samples.
SCORER_IMAGE_FRACTION = 0.6


def build_dense_targets(
    masks: Tensor, is_crowd: Tensor, present: Sequence[SampledClass]
) -> DenseTargets:
    """Select the instances of the sampled classes.

    Args:
        masks: [targets, H, W] in [0, 1], at the resolution of the head's masks.
        is_crowd: [targets] bool.
        present: The K sampled classes.

    Returns:
        The targets of the K classes.
    """
    membership = torch.zeros(len(present), len(masks), dtype=torch.bool, device=masks.device)
    for row, sampled in enumerate(present):
        membership[row, list(sampled.instances)] = True
    class_masks = torch.einsum("kt,thw->khw", membership.float(), masks).clamp(max=1)
    is_instance = membership.any(0) & ~is_crowd.to(masks.device)
    return DenseTargets(class_masks, masks[is_instance], membership[:, is_instance])


class DenseTrainingModule(PerImageTrainingModule):
    """Trains the dense network and the object scorer together, on one image at a time.

    Besides "targets", an example has "resized_image" ([rows, columns, 3] uint8, unpadded),
    "is_crowd" ([targets] bool) and "image_classes" (`ImageClasses`).

    Args:
        context_encoder: Runs the frozen part of the model.
        table_builder: Builds the tables of the sampled names.
    """

    def __init__(self, context_encoder: ContextEncoder, table_builder: ClassTableBuilder) -> None:
        super().__init__()
        self.context_encoder = context_encoder
        self.table_builder = table_builder
        self.noun_table = table_builder.noun_table.to(context_encoder.device)

    def _sample_classes(
        self, example: Example, masks: Tensor, context: ImageContext
    ) -> tuple[list[SampledClass], list[SampledClass]]:
        """Return the present and the absent classes to query an image with."""
        classes, labels = example["image_classes"], example["targets"].labels.tolist()
        smoothed_patches = context.split_sources(context.embeddings)[1]

        def compute_logits(names: Sequence[str]) -> Tensor:
            return self.table_builder.encode_names(names).to(masks.device) @ smoothed_patches.T

        def classify_targets(names: Sequence[str]) -> list[int]:
            return (compute_logits(names) @ compute_patch_coverage(masks).T).argmax(0).tolist()

        subclasses = sample_subclasses(classes, labels, classify_targets)
        present = sample_present_classes(classes, labels, PRESENT_CLASS_COUNT)
        present += [subclass for subclass in subclasses if subclass.instances]
        absent = sample_absent_classes(
            classes, ABSENT_CLASS_COUNT, lambda names: compute_logits(names).amax(1).tolist()
        )
        absent += [subclass for subclass in subclasses if not subclass.instances]
        return present, absent

    def _build_class_table(self, classes: Sequence[SampledClass]) -> ClassTable:
        use_lexicon = [random.random() > LEXICON_DROPOUT for _ in classes]
        table = self.table_builder.build_table([names for names, _ in classes], use_lexicon)
        table.flags[:, FLAGS.index("is_trained")] *= torch.rand(len(classes)) > TRAINED_FLAG_DROPOUT
        noise = NEAREST_COSINE_NOISE * torch.randn(len(classes))
        table.flags[:, FLAGS.index("nearest_cosine")] += noise
        return table.to(self.context_encoder.device)

    def _compute_image_losses(self, example: Example) -> dict[str, Tensor]:
        head = self.context_encoder.head
        context = self.context_encoder.encode_image(example["resized_image"])
        masks = downsample_masks(example["targets"].masks.to(context.guide.device))
        present, absent = self._sample_classes(example, masks, context)
        if random.random() < PROPOSAL_DROPOUT_IMAGE_FRACTION:
            is_kept = torch.rand_like(context.objectness) > PROPOSAL_DROPOUT
            context = context._replace(objectness=context.objectness * is_kept)

        has_scorer_loss = random.random() < SCORER_IMAGE_FRACTION
        mask_count = None if has_scorer_loss else max(len(present), 1)
        table = self._build_class_table(present + absent)
        output = head.network(context, table, self.noun_table, mask_count)
        targets = build_dense_targets(masks, example["is_crowd"], present)
        losses = compute_network_losses(context, output, targets)
        if has_scorer_loss:
            settings = self.context_encoder.model.postprocessing
            with torch.no_grad():
                candidates, inputs = head.decoder.propose_candidates(context, output, settings)
            scorer_loss = compute_scorer_loss(head.decoder.scorer, candidates, inputs, targets)
        else:  # DDP requires a gradient for every parameter
            scorer_loss = 0 * nn.utils.parameters_to_vector(head.decoder.parameters()).sum()
        return losses | {"loss_scorer": scorer_loss}
