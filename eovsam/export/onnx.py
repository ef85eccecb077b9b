"""Export of a model as an ONNX graph from an image and a vocabulary to final objects."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.export import Dim

from eovsam.errors import EovsamError, InputError
from eovsam.export.onnx_banks import build_bank_inputs, compute_bank_masks
from eovsam.inference.background_classes import BackgroundWeights
from eovsam.inference.concept_bank.linear_probe import DenseProbeFeatures
from eovsam.inference.heads.concept_bank import OpenSetBankHead, PrototypeBankHead
from eovsam.inference.heads.dense import DenseObjectHead, combine_candidates
from eovsam.inference.onnx_format import (
    METADATA_KEY,
    BankInputs,
    OnnxMetadata,
    create_session,
    flatten_prediction,
    flatten_vocabulary,
    unflatten_vocabulary,
)
from eovsam.inference.postprocessing.static_selection import select_objects_statically
from eovsam.inference.predictors.one_pass import OnePassDecoder, OnePassPredictor
from eovsam.inference.resizing import to_network_input
from eovsam.inference.runner import build_inference_model
from eovsam.structures.predictions import Queries

MAX_ERROR = 0.01  # of normalized per-pixel scores, and of normalized boxes
# The first list is traced, so each of its axes is longer than 1. The others have one class, and
# more than the dense head scores. `lite` ships their embeddings.
SAMPLE_CLASS_LISTS = ("dog, sofa|couch, waterfall, beak", "sky", "ade20k_150")
SAMPLE_SHAPES = (272, 336), (224, 96), (80, 128)  # (height, width), one for each class list
# The axes of each input that depend on the classes or the lexicon, if not only the first.
DYNAMIC_AXES = {
    "class_table.name_indices": (0, 1),
    "class_table.relations": (0, 2),
    "class_table.part_groups": (0, 1),
    "noun_table.group_members": (0, 1),
    "noun_table.group_parents": (0, 1),
    "threshold": (),
    "bank.is_enabled": (),
}


class _OnnxExportModule(nn.Module):
    """The fp32 network and the tensor-only post-processor, with named tensors as arguments."""

    def __init__(self, predictor: OnePassPredictor) -> None:
        super().__init__()
        predictor.stored.prepare_backbone(predictor.device, "fp32", packed=False)
        self.model = build_inference_model(predictor.stored, predictor.device, torch.float32)
        self.ensemble_weights = predictor.ensemble_weights

    def forward(self, pixels: Tensor, text: dict[str, Tensor]) -> dict[str, Tensor]:
        """Map `pixels` [1, 3, H, W] and the result of `_get_text_inputs` to the graph's outputs."""
        vocabulary = unflatten_vocabulary(text)
        prediction = self.model(pixels, vocabulary)
        queries = self.model.classify_queries(prediction, vocabulary.is_seen, self.ensemble_weights)
        background = BackgroundWeights(*(text[name] for name in BackgroundWeights._fields))
        probabilities = background.pool_probabilities(queries.probabilities)
        queries = Queries(probabilities, queries.mask_logits, queries.boxes)
        objects = select_objects_statically(
            combine_candidates(prediction.candidates, queries, text["uses_queries"]),
            text["class_is_thing"],
            text["threshold"],
            self.model.postprocessing,
        )
        resized = F.interpolate(objects.mask_logits[None], pixels.shape[2:], mode="bilinear")
        bank = BankInputs.unflatten(text)
        probe_features = DenseProbeFeatures.from_prediction(self.model.backbone, prediction)
        bank_masks, bank_scores = compute_bank_masks(queries, probe_features, bank, pixels)
        all_scores = torch.cat((objects.scores * ~bank.is_enabled, bank_scores))
        all_classes = torch.cat((objects.classes, torch.arange(bank_scores.shape[0])))
        scores, order = all_scores.sort(descending=True)
        used_slots = order[(scores > 0).nonzero()[:, 0]]
        return {
            "masks": torch.cat((resized[0] > 0, bank_masks))[used_slots],
            "scores": all_scores[used_slots],
            "classes": text["index"][all_classes[used_slots]],
            "probabilities": probabilities,
            "mask_logits": queries.mask_logits,
            "boxes": queries.boxes,
        } | flatten_prediction(prediction)


def _get_text_inputs(predictor: OnePassPredictor, decoder: OnePassDecoder) -> dict[str, Tensor]:
    """Return the graph's inputs other than `pixels`, by name."""
    head, categories, model = decoder.head, decoder.categories, predictor.model
    if isinstance(head, PrototypeBankHead):
        raise InputError(
            "A bank from `learn` needs SAM 2.1's mask decoder, which is not in the graph. Run it "
            'with Segmenter.from_pretrained("model.onnx").'
        )
    if decoder.bank_predictor:
        raise InputError(
            f"The bank was built at size {decoder.bank_predictor.size}, or with other weights. "
            "Export it with that --size, and with the --model that built it."
        )
    if isinstance(head, OpenSetBankHead):
        head = head.text_head
    class_count = categories.foreground_class_count
    uses_queries = torch.ones(class_count, dtype=torch.bool)
    if isinstance(head, DenseObjectHead):
        for network_class in head.descriptions:
            name = categories.names[categories.class_indices[network_class]]
            raise InputError(
                f"The class {name!r} is a description, which the graph does not filter by. Export "
                'its noun, or run the graph with Segmenter.from_pretrained("model.onnx").'
            )
        uses_queries = ~uses_queries if head.uses_queries is None else head.uses_queries
    inputs = flatten_vocabulary(head.vocabulary) | {
        **(head.background._asdict() if head.background else {}),
        **build_bank_inputs(head).flatten(),
        "uses_queries": uses_queries,
        "class_is_thing": torch.tensor(categories.is_thing[:class_count]),
        "index": torch.tensor([*categories.class_indices[:class_count], -1]),
        "threshold": torch.tensor([predictor.default_threshold]),
    }
    unused_prefixes = () if model.dense_head else ("class_table.", "noun_table.")
    if not model.arch.prompt_attention:
        inputs.pop("prompt_tokens", None)
    return {name: x for name, x in inputs.items() if not name.startswith(unused_prefixes)}


def build_vocabulary_arrays(
    predictor: OnePassPredictor, decoder: OnePassDecoder
) -> dict[str, NDArray]:
    """Build the content of the `.npz` file for a class list.

    Args:
        predictor: The exported model.
        decoder: The class list or bank, from `predictor.prepare`.

    Returns:
        The graph's inputs other than `pixels`, and the `names` and `is_thing` that its `classes`
        output indexes.

    Raises:
        InputError: If a class is a description, or the graph cannot run a bank.
    """
    categories = decoder.categories
    inputs = {name: x.numpy() for name, x in _get_text_inputs(predictor, decoder).items()}
    return inputs | {
        "names": np.array(categories.names),
        "is_thing": np.array(categories.class_is_thing),
    }


def _generate_sample_pixels(height: int, width: int) -> Tensor:
    """Return a network input [1, 3, H, W] that shows a 4x4 grid of random colors."""
    colors = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    rows, columns = (np.arange(side) * 4 // side for side in (height, width))
    return to_network_input(torch.from_numpy(colors[rows][:, columns].copy()), torch.device("cpu"))


def _generate_sample_bank(input_count: int) -> BankInputs:
    """Return a random probe of three classes, which the first sample list has enough of."""
    weights = torch.randn(3, input_count, generator=torch.Generator().manual_seed(0))
    return BankInputs(torch.tensor([False]), weights, torch.full((3,), 0.5))


def _compute_semantic_scores(probabilities: Tensor, mask_logits: Tensor) -> Tensor:
    """Return [classes, mask pixels] scores that sum to at most 1 per pixel.

    Unlike per-query outputs, these do not depend on which of two duplicate queries scores higher.
    """
    scores = probabilities[:, :-1].T @ mask_logits.sigmoid().flatten(1)
    return scores / scores.sum(0).clamp(min=1)


def _compute_object_scores(outputs: dict[str, Tensor]) -> Tensor:
    """Return [H, W], the summed score of the objects at each pixel."""
    return torch.tensordot(outputs["scores"], outputs["masks"].float(), 1)


def _compute_error(
    session: Any, module: _OnnxExportModule, pixels: Tensor, text: dict[str, Tensor]
) -> float:
    """Compare ONNX Runtime with PyTorch, at a threshold of 0 so that every object counts."""
    text = text | {"threshold": torch.zeros(1)}
    with torch.no_grad():
        expected = module(pixels, text)
    feeds = {name: tensor.numpy() for name, tensor in (text | {"pixels": pixels}).items()}
    arrays = session.run(list(expected), feeds)
    actual = dict(zip(expected, map(torch.from_numpy, arrays), strict=True))
    actual_scores, expected_scores = (
        _compute_semantic_scores(outputs["probabilities"], outputs["mask_logits"])
        for outputs in (actual, expected)
    )
    errors = (
        actual_scores - expected_scores,
        actual["boxes"] - expected["boxes"],
        # Rounding can flip single pixels of a binary mask, so this error is a mean.
        (_compute_object_scores(actual) - _compute_object_scores(expected)).abs().mean(),
    )
    return max(error.abs().nan_to_num(1).max().item() for error in errors)


def _build_metadata(predictor: OnePassPredictor) -> OnnxMetadata:
    spec, dense_head = predictor.stored.to_checkpoint().spec, predictor.model.dense_head
    architecture = spec.architecture.model_copy(
        update={"size": predictor.size, "dense_head": dense_head is not None}
    )
    return OnnxMetadata(
        spec=spec.model_copy(update={"architecture": architecture}),
        postprocessing=predictor.postprocessing,
        fingerprint=predictor.get_fingerprint(),
        bank_fingerprint=predictor.get_bank_fingerprint(),
        mean_object_embedding=tuple(
            dense_head.mean_object_embedding.tolist() if dense_head else ()
        ),
    )


def export_onnx(predictor: OnePassPredictor, path: Path, shape: tuple[int, int] | None) -> float:
    """Write an ONNX graph for one image, and verify it against PyTorch with three class lists.

    Args:
        predictor: An fp32 model on the CPU.
        path: Output file. The weights are written next to it, with `.data` appended.
        shape: The (height, width) of the input. If None, the graph accepts any height and width
            that are multiples of 16.

    Returns:
        The largest difference between ONNX Runtime and PyTorch.

    Raises:
        EovsamError: If that difference exceeds `MAX_ERROR`.
    """
    from onnx_ir.passes.common import NameFixPass

    samples = [
        (
            _generate_sample_pixels(*(shape or sample_shape)),
            _get_text_inputs(predictor, predictor.prepare(names)),
        )
        for names, sample_shape in zip(SAMPLE_CLASS_LISTS, SAMPLE_SHAPES, strict=True)
    ]
    module, (pixels, text) = _OnnxExportModule(predictor).eval(), samples[0]
    text |= _generate_sample_bank(text["bank.weights"].shape[1]).flatten()
    with torch.no_grad():
        output_names = list(module(*samples[-1]))
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (pixels,),
            kwargs={"text": text},
            input_names=["pixels", *text],
            output_names=output_names,
            dynamic_shapes={
                "pixels": {} if shape else dict.fromkeys((2, 3), Dim.DYNAMIC),
                "text": {
                    name: dict.fromkeys(DYNAMIC_AXES.get(name, (0,)), Dim.DYNAMIC) for name in text
                },
            },
            optimize=False,  # it takes minutes, and ONNX Runtime optimizes the graph on loading
            verbose=False,
        )
    assert program is not None
    NameFixPass()(program.model)  # an input such as `index` may have the name of an inner value
    program.model.metadata_props[METADATA_KEY] = _build_metadata(predictor).model_dump_json()
    program.save(path, external_data=True)  # a single file would need ten times its size in memory

    session = create_session(path)
    max_error = max(_compute_error(session, module, *sample) for sample in samples)
    if max_error > MAX_ERROR:
        raise EovsamError(
            f"ONNX Runtime differs from PyTorch by {max_error:.2g} (the limit is {MAX_ERROR}), so "
            "the model was not saved."
        )
    return max_error
