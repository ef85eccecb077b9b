"""The EOVSAM network: from pixels and an encoded vocabulary to predictions or losses."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from eovsam.errors import InputError
from eovsam.modeling.aggregation import AttentionalAggregation, compute_mask_pooling_weights
from eovsam.modeling.backbones import STRIDE, Backbone
from eovsam.modeling.classifiers import (
    INITIAL_LOG_SCALE,
    SIGLIP_LOG_SCALE,
    ContentDependentTransfer,
    ResidualClassifier,
    SamClassifier,
    compute_cosine_logits,
    compute_geometric_ensemble,
)
from eovsam.modeling.decoder import DetectorDecoder
from eovsam.modeling.dense_head.exhaustive import classify_exhaustively
from eovsam.modeling.dense_head.head import DenseHead
from eovsam.modeling.duplicates import merge_duplicates
from eovsam.modeling.encoder import FusionEncoder, GeometryToken
from eovsam.modeling.layers import ProjectedKeyValue, get_grid_positions
from eovsam.modeling.losses.criterion import Criterion
from eovsam.modeling.mask_head import MaskHead, pool_mask_features
from eovsam.modeling.neck import build_neck
from eovsam.modeling.optimization import freeze_module
from eovsam.modeling.patch_queries import PatchQueries
from eovsam.modeling.spec import Architecture, PostprocessingSettings
from eovsam.runtime.precision import use_autocast
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features, Prediction, Queries
from eovsam.structures.targets import GlobalBatchCounts, Targets

# State-dict prefixes that hold SAM 3's frozen weights when `Architecture.sam3_parts` is set.
SAM3_PREFIXES = ("neck.", "geometry.")
# The modules that only open-set results use. They run in fp32, and DENSE_TRAINING trains them.
DENSE_MODULE_NAMES = ("patch_queries", "dense_head")
PATCH_QUERIES_PER_PROPOSAL = 5  # most of the highest-scoring ones are duplicates


class PreparedText(NamedTuple):
    """Tensors that depend on the vocabulary and the weights, but not on the image.

    Attributes:
        vocabulary: The encoded vocabulary.
        prompt_key_value: The prompt tokens as projected by the mask head, with `prompt_attention`.
        cdt_queries: The text embeddings as projected by CDT, [1, heads, names, head_width].
        prompt_tokens: [1, tokens, width], with `text_attention`.
    """

    vocabulary: EncodedVocabulary
    prompt_key_value: ProjectedKeyValue | None
    cdt_queries: Tensor | None
    prompt_tokens: Tensor | None


def _check_shapes(pixels: Tensor, targets: Sequence[Targets] | None) -> None:
    height, width = pixels.shape[2:]
    if height % STRIDE or width % STRIDE:
        raise InputError(
            f"pixels has size {width}x{height} (width x height). Pad the image and any target "
            f"masks to multiples of {STRIDE}."
        )
    for image_targets in targets or ():
        if image_targets.masks.shape[1:] != (height, width):
            mask_height, mask_width = image_targets.masks.shape[1:]
            raise InputError(
                f"targets.masks has size {mask_width}x{mask_height} (width x height). Pad the "
                f"masks to the size of pixels, {width}x{height}."
            )


class EOVSAM(nn.Module):
    """Open-vocabulary segmentation of all classes in one forward pass.

    Args:
        arch: The network's hyperparameters.
        backbone: The frozen backbone, which gives F_sam and F_siglip.
        criterion: Computes the losses. The default has the paper's weights.
        dropout: The dropout probability in the neck, the encoder and the decoder.

    Attributes:
        backbone_dtype: The backbone's autocast dtype, which is independent of the caller's.
        jitter_positions: Randomize the backbone's position embeddings in training, as happens in
            the official release, which leaves C-RADIO in training mode.
        dense_head: With `arch.dense_head`, the dense head. It does not require gradients by
            default, so that fine-tuning the queries keeps it.
        patch_queries: With `arch.patch_queries`, the patch queries, which are frozen likewise.
        postprocessing: The dense head's inference constants.
    """

    def __init__(
        self,
        arch: Architecture,
        backbone: Backbone,
        criterion: Criterion | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.arch = arch
        self.backbone = backbone
        self.backbone_dtype = torch.float32
        self.jitter_positions = False
        self.neck = build_neck(arch, backbone, dropout)
        self.geometry = None
        if arch.prompt_attention:
            self.geometry = GeometryToken(arch, dropout).requires_grad_(False)
        self.encoder = FusionEncoder(arch, dropout)
        self.decoder = DetectorDecoder(arch, dropout)
        self.mask_head = MaskHead(arch)
        self.sam_classifier = (
            SamClassifier(arch)
            if arch.sam3_parts
            else ResidualClassifier(arch, backbone.siglip_width)
        )
        self.aggregation = AttentionalAggregation(arch) if arch.aggregation == "attention" else None
        self.cdt = ContentDependentTransfer(backbone.siglip_width) if arch.cdt else None
        self.siglip_logit_scale = nn.Parameter(
            torch.tensor(INITIAL_LOG_SCALE if arch.cdt else SIGLIP_LOG_SCALE),
            requires_grad=arch.aggregation != "none",
        )
        self.criterion = criterion or Criterion()
        self.postprocessing = PostprocessingSettings()
        self.patch_queries: PatchQueries | None = None
        self.dense_head: DenseHead | None = None
        if arch.patch_queries:
            self.add_patch_queries()
        if arch.dense_head:
            self.add_dense_head()

    def add_patch_queries(self) -> None:
        """Attach newly initialized, frozen patch queries, and set `arch.patch_queries`."""
        self.arch = self.arch.model_copy(update={"patch_queries": True})
        with self.siglip_logit_scale.device:
            self.patch_queries = PatchQueries(self.backbone).requires_grad_(False)

    def add_dense_head(self) -> None:
        """Attach a newly initialized, frozen dense head, and set `arch.dense_head`."""
        self.arch = self.arch.model_copy(update={"dense_head": True})
        with self.siglip_logit_scale.device:
            self.dense_head = DenseHead(self.backbone.siglip_width).requires_grad_(False)

    def forward(
        self,
        pixels: Tensor,
        vocabulary: EncodedVocabulary | PreparedText,
        targets: Sequence[Targets] | None = None,
        *,
        features: Features | None = None,
        batch: GlobalBatchCounts | None = None,
    ) -> Prediction | dict[str, Tensor]:
        """Predict masks, boxes and class logits, or compute the training losses.

        Args:
            pixels: RGB in [0, 1], [B, 3, 16h, 16w].
            vocabulary: The classes. Pass the result of `prepare_text` to reuse it across calls.
            targets: The ground truth of each image, with masks of size [16h, 16w].
            features: The result of `extract_features(pixels)`, to skip the backbone.
            batch: The size of the global batch, by which the losses are normalized. The default is
                the size of this batch.

        Returns:
            Without `targets`, the last decoder layer's prediction. With `targets`, the weighted
            scalar losses of all layers, by name.

        Raises:
            InputError: If `pixels` is not padded to multiples of 16, or the masks in `targets`
                have a different size.
        """
        _check_shapes(pixels, targets)
        text = (
            self.prepare_text(vocabulary)
            if isinstance(vocabulary, EncodedVocabulary)
            else vocabulary
        )

        # The frozen backbone gives F_sam and F_siglip.
        features = features or self.extract_features(pixels)

        # SAM 3's fusion encoder and detector decoder detect objects in F_sam, without a prompt.
        levels = self.neck(features, pixels)
        width, rows, cols = levels[2].shape[1:]
        positions = get_grid_positions(rows, cols, width, pixels.device)
        f_enh = self.encoder(levels[2].flatten(2).mT.float(), positions, text.prompt_tokens)
        has_targets = targets is not None
        decoded = self.decoder(f_enh, positions, rows, cols, text.prompt_tokens, has_targets)
        queries, boxes = decoded.queries.flatten(1, 2), decoded.boxes.flatten(1, 2)

        # The pixel decoder gives F_seg, and each query a mask. Training may subsample the masks.
        f_seg = self.mask_head(f_enh, levels, text.prompt_key_value)
        mask_factors = self.mask_head.predict_masks(queries, boxes, f_seg)
        stride = self.criterion.sampler.matching_stride if has_targets else 1
        subsampled_factors = mask_factors.subsample(stride)
        with torch.no_grad():
            mask_logits = subsampled_factors.compute_logits()

        # Attentional Aggregation pools F_siglip into one embedding per object.
        if self.aggregation is not None:
            aggregation_weights = self.aggregation(decoded.attention)
        else:
            aggregation_weights = compute_mask_pooling_weights(mask_logits, rows)
        object_embeddings = aggregation_weights @ features.siglip.flatten(1, 2)

        # The SAM classifier and the SigLIP classifier each classify every query.
        mask_pooled = pool_mask_features(mask_logits, subsampled_factors.features)
        sam_logits, corrected_embeddings = self.sam_classifier(
            queries, mask_pooled, object_embeddings, text.vocabulary
        )
        if self.arch.aggregation == "none":
            siglip_logits = sam_logits[..., :-1].detach()  # the ensemble equals the SAM classifier
        else:
            siglip_logits = self._compute_siglip_logits(object_embeddings, features.siglip, text)

        layers_and_queries = decoded.queries.shape[1:3]
        prediction = Prediction(
            sam_logits.unflatten(1, layers_and_queries),
            siglip_logits.unflatten(1, layers_and_queries),
            mask_logits.unflatten(1, layers_and_queries),
            decoded.boxes,
            mask_factors,
            aggregation_weights,
            features,
            corrected_embeddings,
            pixels,
        )
        with use_autocast(pixels.device, torch.float32):
            if targets is not None:
                return self.criterion(prediction, targets, text.vocabulary.is_thing, batch)
            if self.dense_head is None or text.vocabulary.class_table is None:
                return prediction
            # The dense head turns the queries and F_siglip into scored masks for each name.
            layout, settings = self.backbone.sam_layout, self.postprocessing
            dense_input = self.add_patch_proposals(prediction)
            candidates = self.dense_head(dense_input, layout, text.vocabulary, settings)
            return prediction._replace(candidates=candidates)

    def add_patch_proposals(self, prediction: Prediction) -> Prediction:
        """Run the patch queries, if the model has any. It must run without autocast.

        Args:
            prediction: The decoder's output.

        Returns:
            A copy with `patch_proposals`.
        """
        if self.patch_queries is None:
            return prediction
        assert prediction.features and prediction.pixels is not None
        features = Features(*(x.float() for x in prediction.features))
        count = PATCH_QUERIES_PER_PROPOSAL * self.postprocessing.patch_proposals
        proposals = self.patch_queries.propose_masks(features, prediction.pixels.float(), count)
        return prediction._replace(patch_proposals=proposals)

    def _compute_siglip_logits(
        self, object_embeddings: Tensor, f_siglip: Tensor, text: PreparedText
    ) -> Tensor:
        text_embeddings = text.vocabulary.siglip_embeddings
        if self.cdt is not None:
            text_embeddings = self.cdt(text_embeddings, text.cdt_queries, f_siglip)
        name_logits = compute_cosine_logits(
            object_embeddings, text_embeddings, self.siglip_logit_scale
        )
        return text.vocabulary.reduce_synonym_logits(name_logits)

    @torch.no_grad()
    def extract_features(self, pixels: Tensor) -> Features:
        """Run the backbone in `backbone_dtype`, without gradients.

        Args:
            pixels: RGB in [0, 1], [B, 3, 16h, 16w].

        Returns:
            F_sam and F_siglip, cast to fp32 unless the caller has enabled autocast.
        """
        options = {"jitter_positions": True} if self.jitter_positions and self.training else {}
        with use_autocast(pixels.device, self.backbone_dtype):
            features = self.backbone(pixels, **options)
        if torch.is_autocast_enabled(pixels.device.type):
            return features
        return Features(features.sam.float(), features.siglip.float())

    def prepare_text(self, vocabulary: EncodedVocabulary) -> PreparedText:
        """Precompute the part of `forward` that does not depend on the image.

        Args:
            vocabulary: The classes, on the model's device.

        Returns:
            A `vocabulary` argument for `forward`, valid until the weights change.
        """
        prompt_key_value = cdt_queries = tokens = None
        if self.geometry is not None:
            assert vocabulary.prompt_tokens is not None
            tokens = torch.cat((vocabulary.prompt_tokens, self.geometry()))[None]
            prompt_key_value = self.mask_head.cross_attend_prompt.project_key_value(tokens, tokens)
        if self.cdt is not None:
            cdt_queries = self.cdt.attention.project_query(vocabulary.siglip_embeddings[None])
        return PreparedText(
            vocabulary, prompt_key_value, cdt_queries, tokens if self.arch.text_attention else None
        )

    def classify_queries(
        self, prediction: Prediction, is_seen: Tensor, weights: tuple[float, float]
    ) -> Queries:
        """Apply the geometric ensemble to the last layer, and merge duplicates if `arch` says so.

        Args:
            prediction: The output of `forward`.
            is_seen: [classes], bool: whether each class is a training class.
            weights: SigLIP's weight for seen and for unseen classes.

        Returns:
            The B * N queries of the batch, concatenated in image order.
        """
        sam_logits, siglip_logits, mask_logits, boxes = (x[:, -1] for x in prediction[:4])
        probabilities = compute_geometric_ensemble(sam_logits, siglip_logits, is_seen, weights)
        if self.arch.merge_duplicates:
            probabilities, mask_logits = merge_duplicates(probabilities, mask_logits)
        return Queries(probabilities.flatten(0, 1), mask_logits.flatten(0, 1), boxes.flatten(0, 1))

    def classify_with_patches(
        self, prediction: Prediction, vocabulary: EncodedVocabulary, weights: tuple[float, float]
    ) -> Queries:
        """Classify one image's queries, and append class maps that use per-patch evidence.

        It requires a dense head, and must run without autocast.

        Args:
            prediction: The output of `forward`, as a batch of one.
            vocabulary: The classes.
            weights: SigLIP's weight for seen and for unseen classes.

        Returns:
            The result of `classify_exhaustively`.
        """
        assert self.dense_head is not None
        settings, boxes = self.postprocessing, prediction.boxes[0, -1]
        context = self.dense_head.encode_context(prediction, self.backbone.sam_layout, settings)
        max_class_count = settings.max_exhaustive_classes
        return classify_exhaustively(context, boxes, vocabulary, weights, max_class_count)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep the backbone in eval mode.

        Args:
            mode: True for training, False for evaluation.

        Returns:
            This model.
        """
        super().train(mode)
        self.backbone.eval()
        return self

    def get_trained_state(self) -> dict[str, Tensor]:
        """Select the tensors that a weights file stores.

        Returns:
            The state dict without the backbone and SAM 3's frozen modules.
        """
        frozen_prefixes = ("backbone.", *SAM3_PREFIXES) if self.arch.sam3_parts else "backbone."
        return {
            key: tensor
            for key, tensor in self.state_dict().items()
            if not key.startswith(frozen_prefixes)
        }

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Create a frozen copy that further training of this model does not affect.

        Args:
            device: The copy's device.
            dtype: The autocast dtype under which the copy will run.

        Returns:
            A deep copy, except that the backbone is the same object.
        """
        model = copy.deepcopy(self, {id(self.backbone): self.backbone})
        freeze_module(model, device, dtype)
        for name in DENSE_MODULE_NAMES:
            if (module := getattr(self, name)) is not None:
                setattr(model, name, freeze_module(copy.deepcopy(module), device, torch.float32))
        return model
