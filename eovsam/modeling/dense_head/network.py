"""The dense head's per-class network: from similarities to a mask and a presence logit."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.dense_head.context import COLOR_CHANNEL_COUNT, ImageContext
from eovsam.modeling.dense_head.similarities import SIMILARITY_COUNT, compute_similarities
from eovsam.modeling.dense_head.static_ops import compute_surroundings
from eovsam.structures.class_table import FLAGS, ClassTable, NounTable

STATE_WIDTH = 32
MESSAGE_WIDTH = 8  # of what a patch sends along each kind of affinity
LAYER_COUNT = 3
REFINEMENT_WIDTH = 12
INITIAL_BLEND_WEIGHTS = (0.7, 0.3, 0.0)


def build_gelu_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Build two linear layers of the given widths, with a GELU between them."""
    return nn.Sequential(
        nn.Linear(input_width, hidden_width), nn.GELU(), nn.Linear(hidden_width, output_width)
    )


class DenseOutput(NamedTuple):
    """The per-class network's output for one image.

    Attributes:
        mask_logits: [K, H, W], each class's mask given that the class is present.
        presence_logits: [K].
        pair_logits: [K, Q], whether each proposal is an instance of each class.
        blend_weights: [K, Q, 3], for `blend_mask_logits`.
        patch_states: [K, P, STATE_WIDTH].
        proposal_states: [K, Q, STATE_WIDTH].
        patch_logits: [K, 2, P], the scaled text logit of each smoothed patch, and of the proposals
            that cover it.
        flags: [K, len(FLAGS)], from the class table.
        hyponymy: [K, K], from `ClassTable.compute_hyponymy`.
    """

    mask_logits: Tensor
    presence_logits: Tensor
    pair_logits: Tensor
    blend_weights: Tensor
    patch_states: Tensor
    proposal_states: Tensor
    patch_logits: Tensor
    flags: Tensor
    hyponymy: Tensor


class MixingLayer(nn.Module):
    """Mixes each patch with its neighbors, similar patches, the proposals on it and the image."""

    def __init__(self) -> None:
        super().__init__()
        width = STATE_WIDTH
        self.local = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.messages = nn.Linear(width, 2 * MESSAGE_WIDTH)
        self.query_update = build_gelu_mlp(4 * width, 2 * width, width)
        self.from_queries = nn.Linear(width, width)
        self.from_image = nn.Linear(2 * width, width)
        self.from_patches = nn.Linear(width + 2 * MESSAGE_WIDTH, width)
        self.output = nn.Linear(width, width)

    def forward(
        self,
        patches: Tensor,
        proposals: Tensor,
        context: ImageContext,
        pooling: Tensor,
        scattering: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Update the states of all classes independently.

        Args:
            patches: [K, P, STATE_WIDTH].
            proposals: [K, Q, STATE_WIDTH].
            context: The image.
            pooling: [2Q, P], averages patches over each proposal, then over its surroundings.
            scattering: [P, Q], averages the proposals that cover each patch.

        Returns:
            The new `patches` and `proposals`.
        """
        peak = patches.amax(1, keepdim=True)
        inside, around = (pooling @ patches).unflatten(1, (2, -1)).unbind(1)
        proposal_inputs = proposals, inside, around, peak.expand_as(proposals)
        proposals = proposals + self.query_update(torch.cat(proposal_inputs, -1))
        messages = self.messages(patches).unflatten(2, (2, MESSAGE_WIDTH)).permute(2, 1, 0, 3)
        propagated = (context.affinities @ messages.flatten(2)).unflatten(2, (-1, MESSAGE_WIDTH))
        propagated = propagated.permute(2, 1, 0, 3).flatten(2)
        local = self.local(patches.unflatten(1, context.grid_shape).permute(0, 3, 1, 2))
        hidden = (
            self.from_patches(torch.cat((patches, propagated), -1))
            + local.flatten(2).mT
            + scattering @ self.from_queries(proposals)
            + self.from_image(torch.cat((peak, patches.mean(1, keepdim=True)), -1))
        )
        return patches + self.output(F.gelu(hidden)), proposals


def _build_proposal_inputs(context: ImageContext, similarities: Tensor) -> Tensor:
    """Append to `similarities` [K, Q, *] their gap to the best proposal, and 6 mask statistics."""
    objectness, probabilities = context.objectness, context.mask_logits.sigmoid().flatten(1)
    best = (similarities - 16 * (objectness == 0)[:, None]).amax(1, keepdim=True)
    sharpness = probabilities.square().sum(1) / (probabilities.sum(1) + 1e-3)
    log_areas = (context.coverage.sum(1) + 0.1).log()
    statistics = 2 * objectness, (objectness + 0.01).log() / 2, log_areas / 2, 2 * sharpness
    mask_statistics = torch.cat((torch.stack(statistics, 1), 2 * context.source_scores), 1)
    mask_statistics = mask_statistics.expand(similarities.shape[0], -1, -1)
    return torch.cat((similarities, similarities - best, mask_statistics), -1)


def _compute_discriminants(guide: Tensor, probabilities: Tensor) -> list[Tensor]:
    """Separate each mask [K, HW] from its surroundings linearly, by texture and by color."""
    region_weights = probabilities.square(), probabilities.sqrt() * (1 - probabilities).square()
    region_means = F.normalize(torch.stack(region_weights, 1), p=1, dim=2) @ guide.T
    foreground, background = region_means.unbind(1)
    discriminants = []
    for channels in (slice(None, -COLOR_CHANNEL_COUNT), slice(-COLOR_CHANNEL_COUNT, None)):
        direction = (foreground - background)[:, channels]
        norms = (direction.norm(dim=1, keepdim=True) + 0.1) * direction.shape[1] ** 0.25
        direction = direction / norms
        midpoint = (direction * (foreground + background)[:, channels]).sum(1, keepdim=True) / 2
        discriminants.append(direction @ guide[channels] - midpoint)
    return discriminants


class DenseNetwork(nn.Module):
    """Scores each class independently, with one stream of patches and one of proposals.

    The constant factors and offsets in this module bring inputs and outputs to about unit scale.
    """

    def __init__(self) -> None:
        super().__init__()
        width, patch_feature_count = STATE_WIDTH, 3 * SIMILARITY_COUNT
        self.patch_input = nn.Linear(2 * patch_feature_count + 1, width)
        self.query_input = nn.Linear(4 * SIMILARITY_COUNT + 6, width)
        self.image_input = nn.Linear(2 * patch_feature_count + len(FLAGS), 2 * width)
        self.patch_embed = nn.Linear(width, width)
        self.query_embed = nn.Linear(width, width)
        self.layers = nn.ModuleList(MixingLayer() for _ in range(LAYER_COUNT))
        self.coarse = nn.Linear(width, 2)
        self.pair = build_gelu_mlp(width, 2 * width, 2 + len(INITIAL_BLEND_WEIGHTS))
        self.presence = build_gelu_mlp(3 * width, width, 1)
        self.refine = nn.Sequential(
            nn.Linear(7, REFINEMENT_WIDTH), nn.ReLU(), nn.Linear(REFINEMENT_WIDTH, 1)
        )
        self.blend_offsets = nn.Buffer(torch.tensor(INITIAL_BLEND_WEIGHTS), persistent=False)

    def _embed_inputs(
        self, patch_features: Tensor, proposal_inputs: Tensor, covered: Tensor, flags: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the initial states, with patches relative to the image's peak and mean."""
        peak, mean = patch_features.amax(1, keepdim=True), patch_features.mean(1, keepdim=True)
        patch_inputs = (
            patch_features - peak,
            2 * (patch_features - mean) / (peak - mean + 0.25),
            covered[None, :, None].expand(peak.shape[0], -1, -1),
        )
        image_inputs = torch.cat((peak, mean, flags[:, None]), -1)
        patch_bias, proposal_bias = self.image_input(image_inputs).chunk(2, -1)
        return (
            self.patch_embed(F.gelu(self.patch_input(torch.cat(patch_inputs, -1)) + patch_bias)),
            self.query_embed(F.gelu(self.query_input(proposal_inputs) + proposal_bias)),
        )

    def _predict_masks(self, context: ImageContext, patches: Tensor, votes: Tensor) -> Tensor:
        """Return logits [K, H, W] from the patch states and two `votes` [K, 2, Q] per proposal."""
        vote_maps = votes @ context.mask_logits.sigmoid().flatten(1)
        upsampled = context.upsample_maps(self.coarse(patches).mT.flatten(0, 1))
        upsampled = upsampled.flatten(1).unflatten(0, (-1, 2))
        logits = 4 * upsampled[:, 0] + 2 * vote_maps[:, 1] - 2
        probabilities = logits.detach().sigmoid()
        discriminants = _compute_discriminants(context.guide.flatten(1), probabilities)
        uncertainty = 4 * probabilities * (1 - probabilities)
        inputs = (
            logits / 4,
            upsampled[:, 1],
            2 * vote_maps[:, 0].clamp(max=1),
            *discriminants,
            *(uncertainty * discriminant for discriminant in discriminants),
        )
        residuals = self.refine(torch.stack(inputs, -1))[..., 0]
        return (logits + 2 * residuals).unflatten(1, context.guide.shape[1:])

    def forward(
        self,
        context: ImageContext,
        table: ClassTable,
        nouns: NounTable,
        mask_count: int | None = None,
    ) -> DenseOutput:
        """Predict each class's mask, presence and matching proposals.

        Args:
            context: The image.
            table: The classes.
            nouns: The lexicon.
            mask_count: If set, only this many leading classes get `mask_logits`. Training lists
                the present classes first, and needs no masks for the absent ones.

        Returns:
            The per-class predictions.
        """
        similarities = compute_similarities(context, table, nouns)
        patch, smoothed, proposal, corrected = context.split_sources(similarities, 1)
        weights = context.coverage * context.objectness[:, None]
        scattering = (weights / (weights.sum(0) + 0.05)).T
        surroundings = compute_surroundings(context.coverage.unflatten(1, context.grid_shape))
        pooling = torch.cat((context.coverage, surroundings.flatten(1)))
        pooling = pooling / (pooling.sum(1, keepdim=True) + 1e-3)
        patch_features = torch.cat((patch, smoothed, scattering @ proposal), -1)
        # The correction is learned on the queries' training classes, and is noise for others.
        corrected = corrected * table.get_flag("is_trained")[:, None, None]
        proposal_inputs = _build_proposal_inputs(context, torch.cat((proposal, corrected), -1))
        patches, proposals = self._embed_inputs(
            patch_features, proposal_inputs, weights.sum(0).clamp(max=1), table.flags
        )
        for layer in self.layers:
            patches, proposals = layer(patches, proposals, context, pooling, scattering)

        pair_outputs = self.pair(proposals)
        pair_logits = 2 * pair_outputs[..., 0] - 3 - 20 * (context.objectness == 0)
        best_proposal = (pair_logits.softmax(1)[..., None] * proposals).sum(1)
        summary = torch.cat((patches.amax(1), patches.mean(1), best_proposal), -1)
        votes = torch.stack((pair_logits.sigmoid(), pair_outputs[..., 1] * context.objectness), 1)
        return DenseOutput(
            mask_logits=self._predict_masks(context, patches[:mask_count], votes[:mask_count]),
            presence_logits=self.presence(summary)[:, 0],
            pair_logits=pair_logits,
            blend_weights=pair_outputs[..., 2:] / 2 + self.blend_offsets,
            patch_states=patches,
            proposal_states=proposals,
            patch_logits=patch_features[..., SIMILARITY_COUNT::SIMILARITY_COUNT].mT,
            flags=table.flags,
            hyponymy=table.compute_hyponymy(),
        )
