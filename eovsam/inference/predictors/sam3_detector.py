"""Vanilla SAM 3 from transformers' modules, staged so that no result is recomputed or unused."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Sam3Config, Sam3Model
from transformers.initialization import no_init_weights

from eovsam.inference.resizing import ImageGeometry, iterate_mask_bands
from eovsam.modeling.layers import get_grid_positions
from eovsam.runtime.attention_kernels import compute_attention
from eovsam.runtime.precision import use_autocast

# transformers' default for layer_norm_eps is 1e-6, but Meta's model uses 1e-5.
VIT_CONFIG: dict[str, Any] = {"image_size": 1008, "layer_norm_eps": 1e-5}
PATCH_SIZE = 14


def build_empty_model() -> Any:
    """Build SAM 3 without its text encoder and its unused neck level.

    Returns:
        A `transformers.Sam3Model` with uninitialized parameters, which occupy no memory yet.
    """
    vision_config = {"backbone_config": {"model_type": "sam3_vit_model", **VIT_CONFIG}}
    with no_init_weights():
        model = Sam3Model(Sam3Config(vision_config=vision_config))
    del model.text_encoder, model.text_projection, model.vision_encoder.neck.fpn_layers[3]
    return model


def _apply_self_attention(layer: Any, x: Tensor, positions: Tensor) -> Tensor:
    """Run a fusion layer's self-attention, the main cost of a prompt, with our faster kernel."""
    attention, normalized = layer.self_attn, layer.layer_norm1(x)
    positioned = normalized + positions
    qkv = attention.q_proj(positioned), attention.k_proj(positioned), attention.v_proj(normalized)
    head_count = attention.num_attention_heads
    return x + attention.o_proj(
        compute_attention(*(part.unflatten(-1, (head_count, -1)) for part in qkv))
    )


class Sam3ImageFeatures(NamedTuple):
    """The prompt-independent features of one image.

    Attributes:
        levels: The neck's outputs [1, width, rows, columns], at 4, 2 and 1 times the patch grid.
        positions: [1, patches, width] position embeddings.
        geometry_token: [1, 1, width]. Meta's code appends it to every prompt; transformers omits
            it.
        self_attended: [1, patches, width], after the first self-attention, which precedes any text.
    """

    levels: list[Tensor]
    positions: Tensor
    geometry_token: Tensor
    self_attended: Tensor


@dataclass
class Sam3PromptOutput:
    """The detector's output for one prompt. The pixel decoder runs only if a mask is requested.

    Attributes:
        model: The `transformers.Sam3Model`.
        features: The image features.
        prompt: [1, tokens, width], including the geometry token.
        fused_features: [1, patches, width], the fusion encoder's output.
        queries: [N, width] query embeddings.
        scores: [N] query scores, already multiplied by `presence`.
        presence: The scalar probability that the prompt occurs in the image.
        dtype: The autocast dtype.
    """

    model: Any
    features: Sam3ImageFeatures
    prompt: Tensor
    fused_features: Tensor
    queries: Tensor
    scores: Tensor
    presence: Tensor
    dtype: torch.dtype

    def _use_autocast(self) -> torch.autocast:
        return use_autocast(self.scores.device, self.dtype)

    @cached_property
    def _pixel_features(self) -> Tensor:
        head, levels = self.model.mask_decoder, self.features.levels
        with self._use_autocast():
            normalized = head.prompt_cross_attn_norm(self.fused_features)
            update = head.prompt_cross_attn(normalized, self.prompt, self.prompt)[0]
            x = self.fused_features + update
            x = x.to(levels[2].dtype).mT.unflatten(2, levels[2].shape[2:])
            return head.pixel_decoder([*levels[:2], x])

    def compute_mask_logits(self, query_indices: Tensor) -> Tensor:
        """Compute the masks of some queries, and the semantic head's mask.

        Args:
            query_indices: [K] indices into `queries`.

        Returns:
            [K + 1, h, w] float32 logits, with the semantic head's last.
        """
        head = self.model.mask_decoder
        with self._use_autocast():
            embeddings = head.mask_embedder(self.queries[query_indices])
            weight, bias = head.instance_projection.parameters()
            weight = torch.cat(
                (embeddings @ weight.flatten(1), head.semantic_projection.weight.flatten(1))
            )
            bias = torch.cat(((embeddings * bias).sum(1), head.semantic_projection.bias))
            return F.conv2d(self._pixel_features, weight[..., None, None], bias)[0].float()

    def get_mask_weights(self, query_indices: Tensor) -> Tensor:
        """Return the weight of each mask of `compute_mask_logits`.

        Args:
            query_indices: [K] indices into `queries`.

        Returns:
            [K + 1]: the query scores, then the presence score.
        """
        return torch.cat((self.scores[query_indices], self.presence[None]))

    def compute_concept_map(self, geometry: ImageGeometry, top_k: int, confidence: float) -> Tensor:
        """Compute ConceptBank's score map: the maximum of the weighted masks, resized as logits.

        Args:
            geometry: The output size.
            top_k: The maximum number of queries to use.
            confidence: Queries whose score does not exceed this are dropped.

        Returns:
            [H, W] scores from 0 to 1.
        """
        scores, query_indices = self.scores.topk(top_k)
        query_indices = query_indices[scores > confidence]
        weights = self.get_mask_weights(query_indices)
        bands = iterate_mask_bands(self.compute_mask_logits(query_indices), geometry)
        band_scores = [band.masks.mul_(weights).amax(1) for band in bands]
        return torch.cat(band_scores).view(geometry.height, -1)


class Sam3Detector:
    """SAM 3's image model, split into stages. Call its methods under autocast.

    Args:
        model: A model from `build_empty_model`, with its weights loaded.
        device: The model's device.
        dtype: The autocast dtype.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = model, device, dtype

    def run_trunk(self, image: Tensor) -> Tensor:
        """Run the ViT trunk.

        Args:
            image: [S, S, 3] uint8.

        Returns:
            [1, C, h, w] patch tokens.
        """
        pixels = image.to(self.device).permute(2, 0, 1)[None] / 127.5 - 1
        tokens = self.model.vision_encoder.backbone(pixels).last_hidden_state
        return tokens.to(self.dtype).mT.unflatten(2, (len(image) // PATCH_SIZE, -1))

    def compute_coarse_level(self, tokens: Tensor) -> Tensor:
        """Compute only the neck level at the resolution of the patch grid.

        Args:
            tokens: [1, C, h, w] from `run_trunk`.

        Returns:
            [1, width, h, w] features.
        """
        return self.model.vision_encoder.neck.fpn_layers[2](tokens)

    def compute_image_features(self, tokens: Tensor) -> Sam3ImageFeatures:
        """Run every stage after the trunk that does not depend on the prompt.

        Args:
            tokens: [1, C, h, w] from `run_trunk`, on any device.

        Returns:
            The features that all prompts share.
        """
        levels = [
            level(tokens.to(self.device)) for level in self.model.vision_encoder.neck.fpn_layers
        ]
        patches = levels[2].flatten(2).mT.float()
        _, width, rows, columns = levels[2].shape
        positions = get_grid_positions(rows, columns, width, self.device)[None]
        geometry_encoder = self.model.geometry_encoder
        token = geometry_encoder.prompt_layer_norm(
            geometry_encoder.final_proj(geometry_encoder.cls_embed.weight[None]).float()
        )
        for layer in geometry_encoder.layers:
            token = layer(token, patches, positions, None)
        self_attended = _apply_self_attention(self.model.detr_encoder.layers[0], patches, positions)
        geometry_token = geometry_encoder.output_layer_norm(token)
        return Sam3ImageFeatures(levels, positions, geometry_token, self_attended)

    def detect_batch(
        self, features: Sam3ImageFeatures, prompts: Sequence[Tensor]
    ) -> Iterator[Sam3PromptOutput]:
        """Run the fusion encoder and the detector decoder on one batch of prompts.

        Args:
            features: The features of one image.
            prompts: The text tokens of each prompt, [tokens, width]. They are padded only to the
                longest in the batch.

        Returns:
            The output of each prompt, in order.
        """
        full_prompts = [
            torch.cat((tokens.to(self.device), features.geometry_token[0])) for tokens in prompts
        ]
        text = pad_sequence(full_prompts, batch_first=True)
        is_valid = pad_sequence(
            [torch.ones_like(prompt[:, 0], dtype=torch.bool) for prompt in full_prompts],
            batch_first=True,
        )
        x, attention_mask = (
            features.self_attended.expand(len(text), -1, -1),
            is_valid[:, None, None],
        )
        for layer_index, layer in enumerate(self.model.detr_encoder.layers):
            if layer_index:
                x = _apply_self_attention(layer, x, features.positions)
            x = x + layer.cross_attn(layer.layer_norm2(x), text, text, attention_mask)[0]
            x = x + layer.mlp(layer.layer_norm3(x))
        grid_shape = torch.tensor([features.levels[2].shape[2:]], device=self.device)
        decoder_output = self.model.detr_decoder(x, text, features.positions, is_valid, grid_shape)
        queries = decoder_output.intermediate_hidden_states[-1:]
        presence = decoder_output.presence_logits[-1].float().sigmoid()
        logits = self.model.dot_product_scoring(queries, text, is_valid)[0, ..., 0]
        scores = logits.float().sigmoid() * presence
        return (
            Sam3PromptOutput(
                self.model,
                features,
                prompt[None],
                x[index : index + 1],
                queries[0, index],
                scores[index],
                presence[index, 0],
                self.dtype,
            )
            for index, prompt in enumerate(full_prompts)
        )
