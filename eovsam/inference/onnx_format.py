"""The inputs, outputs and metadata of an exported ONNX graph, and its ONNX Runtime session."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from eovsam.inference.background_classes import BackgroundWeights
from eovsam.inference.concept_bank.linear_probe import list_detail_scales
from eovsam.modeling.eovsam import EOVSAM
from eovsam.modeling.spec import ModelSpec, PostprocessingSettings
from eovsam.structures.candidates import Candidates
from eovsam.structures.class_table import FLAGS, RELATIONS, ClassTable, NounTable
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features, MaskFactors, Prediction

ONNX_FORMAT_VERSION = 1
METADATA_KEY = "eovsam"
VOCABULARY_INPUTS = ("class_of_name", "is_seen", "siglip_embeddings")
NETWORK_OUTPUTS = ("sam_logits", "siglip_logits", "query_mask_logits", "query_boxes")


class OnnxMetadata(BaseModel):
    """What `Segmenter` needs besides the graph. It is stored as JSON under `METADATA_KEY`.

    Attributes:
        format: `ONNX_FORMAT_VERSION`, which changes with the graph's inputs and outputs.
        spec: The architecture, with the exported size, and the training classes and frozen models.
        postprocessing: The constants in the graph.
        fingerprint: Of the trained weights.
        bank_fingerprint: Of the trained weights that concept banks depend on.
        mean_object_embedding: The dense head's buffer; empty without a dense head.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = ONNX_FORMAT_VERSION
    spec: ModelSpec
    postprocessing: PostprocessingSettings
    fingerprint: str
    bank_fingerprint: str
    mean_object_embedding: tuple[float, ...] = ()


class BankInputs(NamedTuple):
    """The graph's inputs for a concept bank whose K classes cover the image.

    Attributes:
        is_enabled: [1] bool. If true, the graph outputs the bank's classes instead of objects.
        weights: [K, probe inputs], the bank's linear probe.
        blend_weights: [K], the probe's weight in each class's score.
    """

    is_enabled: Tensor
    weights: Tensor
    blend_weights: Tensor

    @staticmethod
    def build_disabled(input_count: int) -> BankInputs:
        """Return inputs for no bank, given the result of `count_probe_inputs`."""
        return BankInputs(torch.tensor([False]), torch.zeros(1, input_count), torch.zeros(1))

    def flatten(self) -> dict[str, Tensor]:
        """Return the graph inputs by name."""
        return _add_prefix("bank", self)

    @staticmethod
    def unflatten(inputs: dict[str, Tensor]) -> BankInputs:
        """Invert `flatten`."""
        return _select_fields("bank", BankInputs, inputs)


def count_probe_inputs(model: EOVSAM) -> int:
    """Return the number of channels of `model`'s `DenseProbeFeatures`, plus 1 for the bias."""
    first_width, *detail_widths = model.backbone.sam_layout or [model.backbone.sam_width]
    scales = list_detail_scales(len(detail_widths))
    detail_width = sum(x // scale**2 for x, scale in zip(detail_widths, scales, strict=True))
    return first_width + model.backbone.siglip_width + model.arch.mask_width + detail_width + 1


def create_session(path: Path) -> Any:
    """Load a graph into ONNX Runtime on the CPU, with its telemetry turned off.

    Args:
        path: The .onnx file.

    Returns:
        The `onnxruntime.InferenceSession`.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when ONNX Runtime initializes
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for a runtime that the caller has initialized
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only: it warns of each constant that it cannot fold
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _add_prefix(prefix: str, fields: Any) -> dict[str, Tensor]:
    """Return the fields of a named tuple, with `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": tensor for name, tensor in fields._asdict().items()}


def _select_fields(prefix: str, tuple_class: Any, tensors: dict[str, Tensor]) -> Any:
    """Invert `_add_prefix`. Return None if `tensors` has no such fields."""
    names = [f"{prefix}.{name}" for name in tuple_class._fields]
    return tuple_class(*(tensors[name] for name in names)) if names[0] in tensors else None


def _build_placeholder_tables(width: int) -> tuple[ClassTable, NounTable]:
    """Return tables of one class and one noun, for a graph whose candidates are not used."""
    one, embeddings = torch.ones(1, 1), torch.ones(1, width)
    relations, flags = torch.ones(1, len(RELATIONS), 1), torch.ones(1, len(FLAGS))
    return (
        ClassTable(embeddings, torch.zeros(1, 1, dtype=torch.long), relations, one, flags),
        NounTable(embeddings, torch.ones(1), one, one),
    )


def flatten_vocabulary(vocabulary: EncodedVocabulary) -> dict[str, Tensor]:
    """Flatten a vocabulary into every input that a graph may have, other than `pixels`.

    Args:
        vocabulary: The classes, on the CPU.

    Returns:
        The inputs by name. Those of post-processing have neutral values: no background, and every
        class a thing whose candidates are the queries.
    """
    names = *VOCABULARY_INPUTS, "sam_embeddings", "prompt_tokens"
    inputs = {name: x for name in names if (x := getattr(vocabulary, name)) is not None}
    class_table, noun_table = vocabulary.class_table, vocabulary.noun_table
    if class_table is None or noun_table is None:
        class_table, noun_table = _build_placeholder_tables(vocabulary.siglip_embeddings.shape[1])
    class_count = len(vocabulary)
    return {
        **inputs,
        **_add_prefix("class_table", class_table),
        **_add_prefix("noun_table", noun_table),
        **BackgroundWeights.build_identity(class_count)._asdict(),
        "uses_queries": torch.ones(class_count, dtype=torch.bool),
        "class_is_thing": torch.ones(class_count, dtype=torch.bool),
        "index": torch.arange(class_count),
        "threshold": torch.ones(1),
    }


def unflatten_vocabulary(inputs: dict[str, Tensor]) -> EncodedVocabulary:
    """Invert `flatten_vocabulary`, except for `is_thing`, which inference does not read."""
    return EncodedVocabulary(
        **{name: inputs[name] for name in VOCABULARY_INPUTS},
        is_thing=inputs["is_seen"],
        sam_embeddings=inputs.get("sam_embeddings"),
        prompt_tokens=inputs.get("prompt_tokens"),
        class_table=_select_fields("class_table", ClassTable, inputs),
        noun_table=_select_fields("noun_table", NounTable, inputs),
    )


def flatten_prediction(prediction: Prediction) -> dict[str, Tensor]:
    """Flatten the network's output for one image into named graph outputs, without the pixels."""
    assert prediction.aggregation_weights is not None
    outputs = {
        **dict(zip(NETWORK_OUTPUTS, prediction[:4], strict=True)),
        **_add_prefix("mask_factors", prediction.mask_factors),
        **_add_prefix("features", prediction.features),
        "aggregation_weights": prediction.aggregation_weights,
    }
    if prediction.corrected_embeddings is not None:
        outputs["corrected_embeddings"] = prediction.corrected_embeddings
    if prediction.candidates:
        outputs |= _add_prefix("candidates", prediction.candidates[0])
    return outputs


def unflatten_prediction(outputs: dict[str, Tensor], pixels: Tensor) -> Prediction:
    """Invert `flatten_prediction`, given the graph's input `pixels`."""
    sam_logits, siglip_logits, mask_logits, boxes = (outputs[name] for name in NETWORK_OUTPUTS)
    candidates = _select_fields("candidates", Candidates, outputs)
    return Prediction(
        sam_logits,
        siglip_logits,
        mask_logits,
        boxes,
        _select_fields("mask_factors", MaskFactors, outputs),
        outputs["aggregation_weights"],
        _select_fields("features", Features, outputs),
        outputs.get("corrected_embeddings"),
        pixels,
        (candidates,) if candidates else (),
    )
