"""Benchmark of vanilla SAM 3 against a per-class loop over the transformers implementation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from eovsam.inference.predictors.sam3 import Sam3Predictor
from eovsam.inference.predictors.sam3_detector import build_empty_model
from eovsam.structures.vocabulary import load_builtin_vocabulary
from tools.benchmarks import synthetic_weights
from tools.benchmarks.measure import BenchmarkRow, get_timestamp_ms

CLASS_COUNT = 150  # with one name each


def _iterate_reference_maps(
    model: Any, vision_output: Any, prompts: list[Tensor], shape: tuple[int, int]
) -> Iterator[Tensor]:
    """Yield one score map per prompt, padded to 32 tokens, with a dummy box as geometry token."""
    for tokens in prompts:
        text: Any = F.pad(tokens, (0, 0, 0, 32 - len(tokens)))[None].to(model.device)
        output = model(
            vision_embeds=vision_output,
            text_embeds=BaseModelOutputWithPooling(pooler_output=text),
            attention_mask=(torch.arange(32, device=model.device) < len(tokens))[None],
            input_boxes=text.new_zeros(1, 1, 4),
            input_boxes_labels=torch.full((1, 1), -10, device=model.device),
        )
        scores = output.pred_logits[0, :, None, None].float().sigmoid()
        probabilities = (
            (scores * output.pred_masks[0].float().sigmoid())
            .amax(0)
            .maximum(output.semantic_seg.float().sigmoid())
        )
        yield F.interpolate(
            probabilities * output.presence_logits.float().sigmoid(), shape, mode="bilinear"
        )[0, 0]


@torch.no_grad()
def benchmark_sam3(
    image: Image.Image, device: torch.device, temporary_directory: Path
) -> BenchmarkRow:
    """Time semantic segmentation with both implementations, in the default precision.

    A CPU times 4 names and extrapolates to `CLASS_COUNT`.

    Args:
        image: The input image.
        device: The device to run on.
        temporary_directory: Where the synthetic checkpoint is written.

    Returns:
        A row with both latencies and the fraction of equal labels.
    """
    manifest = [
        row for row in synthetic_weights.read_manifest("sam3") if row["key"].startswith("detector.")
    ]
    torch.save(
        synthetic_weights.build_state_dict(
            manifest,
            lambda row: (
                synthetic_weights.generate_constant_tensor
                if "language" in row["key"]
                else synthetic_weights.generate_seeded_tensor
            )(row),
        ),
        temporary_directory / "sam3.pt",
    )
    predictor = Sam3Predictor(str(temporary_directory / "sam3.pt"), device=device)
    names = [names[0] for names in load_builtin_vocabulary("ade20k_150").synonyms][
        : CLASS_COUNT if device.type == "cuda" else 4
    ]
    predictor.token_encoder.get_cache().write_embeddings(
        {name: torch.randn(4, 256) for name in names}
    )
    decoder, loaded_image, reference_model = (
        predictor.prepare(names, exhaustive=True),
        predictor.load_image(image),
        build_empty_model(),
    )
    predictor.frozen.load_into(reference_model, "sam3_image")
    geometry_encoder = reference_model.to(device).eval().geometry_encoder
    # RoI pooling of the dummy box fails under CPU autocast.
    geometry_encoder._encode_boxes = torch.autocast(device.type, enabled=False)(
        geometry_encoder._encode_boxes
    )
    geometry_encoder.vision_layer_norm.register_forward_hook(
        lambda _module, _inputs, output: output.float()
    )
    pixels = loaded_image.resized.to(device).permute(2, 0, 1)[None] / 127.5 - 1

    for _ in range(2 if device.type == "cuda" else 1):  # the first iteration warms up a GPU
        timestamps = [get_timestamp_ms(device)]
        prediction = predictor.predict(loaded_image, decoder)
        timestamps.append(get_timestamp_ms(device))
        labels = prediction.decode(["semantic"]).labels
        timestamps.append(get_timestamp_ms(device))
        with predictor.use_precision():
            vision_output = reference_model.vision_encoder(pixels)
            vision_output.fpn_hidden_states += (None,)  # the model drops its last FPN level
            vision_output.fpn_position_encoding += (None,)
            timestamps.append(get_timestamp_ms(device))
            class_scores = torch.stack(
                list(
                    _iterate_reference_maps(
                        reference_model, vision_output, decoder.head.prompt_tokens, image.size[::-1]
                    )
                )
            )
        expected = class_scores.argmax(0).cpu().numpy()
        timestamps.append(get_timestamp_ms(device))
    backbone_ms, prompt_loop_ms = torch.tensor(timestamps, dtype=torch.float64).diff().view(2, 2).T
    latency_ms, baseline_ms = (
        (backbone_ms + prompt_loop_ms * CLASS_COUNT / len(names)).round().tolist()
    )
    agreement = round(float(np.mean(labels == expected)), 4)
    return {
        "model": "sam3",
        "classes": CLASS_COUNT,
        "names_timed": len(names),
        "ms": latency_ms,
        "baseline_ms": baseline_ms,
        "agreement_with_baseline": agreement,
    }
