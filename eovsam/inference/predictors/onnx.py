"""The predictor of an exported graph, which runs the network on ONNX Runtime."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.frozen import FrozenParts, get_frozen_parts
from eovsam.checkpoint.stored_model import StoredModel
from eovsam.data.io.images import ImageLike, read_image
from eovsam.errors import InputError, WeightsError, require
from eovsam.inference.onnx_format import (
    METADATA_KEY,
    ONNX_FORMAT_VERSION,
    BankInputs,
    OnnxMetadata,
    count_probe_inputs,
    create_session,
    flatten_vocabulary,
    unflatten_prediction,
)
from eovsam.inference.predictors.base import LoadedImage, Predictor
from eovsam.inference.predictors.one_pass import OnePassDecoder, OnePassPredictor
from eovsam.inference.predictors.one_pass_prediction import OnePassPrediction
from eovsam.inference.resizing import PADDING_VALUE, ImageGeometry, resize_image
from eovsam.inference.runner import OnePassRunner
from eovsam.modeling import EOVSAM, find_backbone
from eovsam.modeling.eovsam import PreparedText
from eovsam.modeling.spec import Protocol
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features, Prediction


def _open_graph(path: Path) -> tuple[Any, OnnxMetadata]:
    """Return the session and the metadata, or raise WeightsError."""
    require("onnxruntime")
    try:
        session = create_session(path)
    except Exception as error:  # ONNX Runtime's exception classes have no common base
        raise WeightsError(f"Cannot load {path} in ONNX Runtime: {error}") from error
    header = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))
    if header.get("format") != ONNX_FORMAT_VERSION:
        raise WeightsError(
            f"{path} has export format {header.get('format')}, expected {ONNX_FORMAT_VERSION}. "
            "Export it again with `eovsam export`."
        )
    return session, OnnxMetadata.model_validate(header)


def _build_weightless_model(metadata: OnnxMetadata) -> EOVSAM:
    """Build the network on the meta device, for its methods that use no trained parameter."""
    architecture = metadata.spec.architecture
    with torch.device("meta"):
        model = EOVSAM(architecture, find_backbone(architecture.backbone)()).eval()
    model.postprocessing = metadata.postprocessing
    if model.dense_head is not None:
        model.dense_head.mean_object_embedding = torch.nn.Buffer(
            torch.tensor(metadata.mean_object_embedding)
        )
    return model


class OnnxRunner(OnePassRunner):
    """Runs the network as an ONNX graph, one image at a time.

    Args:
        stored: The model, without weights.
        session: The graph's `onnxruntime.InferenceSession`.

    Attributes:
        input_shape: The graph's (height, width), or None if it accepts any.
    """

    def __init__(self, stored: StoredModel, session: Any) -> None:
        super().__init__(stored.model, stored.frozen, torch.device("cpu"), torch.float32)
        self.session = session
        height, width = session.get_inputs()[0].shape[2:]
        self.input_shape = (height, width) if isinstance(height, int) else None

    def prepare_text(self, vocabulary: EncodedVocabulary) -> PreparedText:
        return PreparedText(vocabulary, None, None, None)  # the graph projects the text

    def extract_features(self, pixels: Tensor) -> Features:
        """Run the whole graph with a placeholder class, since it has no separate backbone."""
        flags = torch.zeros(1, dtype=torch.bool)
        embeddings = torch.ones(1, self.model.backbone.siglip_width)
        tokens = torch.ones(1, self.model.arch.width)
        vocabulary = EncodedVocabulary(flags.long(), flags, flags, embeddings, tokens, tokens)
        features = self.run_network(pixels, self.prepare_text(vocabulary)).features
        assert features
        return features

    def run_network(
        self, pixels: Tensor, text: PreparedText, features: Features | None = None
    ) -> Prediction:
        """Run the graph on `pixels` [1, 3, H, W]. It recomputes `features`."""
        if self.input_shape:
            padding = (
                0,
                self.input_shape[1] - pixels.shape[3],
                0,
                self.input_shape[0] - pixels.shape[2],
            )
            pixels = F.pad(pixels, padding, value=PADDING_VALUE)
        inputs = flatten_vocabulary(text.vocabulary) | {"pixels": pixels}
        inputs |= BankInputs.build_disabled(count_probe_inputs(self.model)).flatten()
        feeds = {entry.name: inputs[entry.name].numpy() for entry in self.session.get_inputs()}
        names = [entry.name for entry in self.session.get_outputs()]
        tensors = map(torch.from_numpy, self.session.run(names, feeds))
        prediction = unflatten_prediction(dict(zip(names, tensors, strict=True)), pixels)
        has_table = text.vocabulary.class_table is not None
        return prediction if has_table else prediction._replace(candidates=())


class OnnxPredictor(OnePassPredictor):
    """Runs a graph from `eovsam export`, in fp32 on the CPU.

    Text encoding and post-processing are those of `OnePassPredictor`, so results are the same.

    Args:
        path: The .onnx file.
        frozen: Paths that override the sources of the text encoders and of SAM 2.1's decoder.
        device: None or "cpu".
        size: See `Predictor`. A graph with a fixed shape accepts only its exported size.
        precision: "auto" or "fp32".
        protocol: See `Predictor`.

    Raises:
        InputError: If `device` or `precision` is unsupported.
        WeightsError: If the file is unreadable, or is not an export of this format.
    """

    runner: OnnxRunner

    def __init__(
        self,
        path: Path,
        frozen: Mapping[str, str],
        *,
        device: str | torch.device | None = None,
        size: int | None = None,
        precision: str = "auto",
        protocol: Protocol = "default",
    ) -> None:
        if str(device or "cpu") != "cpu" or precision not in ("auto", "fp32"):
            raise InputError(
                f"An ONNX model runs with device='cpu' and precision='fp32', got device={device!r} "
                f"and precision={precision!r}."
            )
        self._session, self._metadata = _open_graph(path)
        spec = self._metadata.spec
        sources = {name: os.fspath(source) for name, source in frozen.items()}
        frozen_parts = FrozenParts(get_frozen_parts(spec.architecture), sources, spec, path.parent)
        model = _build_weightless_model(self._metadata)
        stored = StoredModel(model, spec.training_classes, frozen_parts)
        super().__init__(stored, device="cpu", size=size, precision="fp32", protocol=protocol)

    def _build_runner(self) -> OnnxRunner:
        return OnnxRunner(self.stored, self._session)

    def get_fingerprint(self) -> str:
        return self._metadata.fingerprint

    def get_bank_fingerprint(self) -> str:
        return self._metadata.bank_fingerprint

    def save_pretrained(self, path: str | os.PathLike[str]) -> Path:
        raise InputError(f"Cannot save to {path}: an ONNX model has no PyTorch weights.")

    def _resolve_bank_model(self, bank: ConceptBank) -> Self:
        return Predictor._resolve_bank_model(self, bank)

    def load_image(self, image: ImageLike) -> LoadedImage:
        """Load an image. For a graph with a fixed shape, resize it to fit within that shape."""
        if self.runner.input_shape is None:
            return super().load_image(image)
        if self.size != (exported_size := self.stored.architecture.size):
            raise InputError(
                f"size must be {exported_size} for this ONNX graph, got {self.size}. Export it "
                f"with --size {self.size}, or with --aspect any."
            )
        original, (height, width) = read_image(image), self.runner.input_shape
        scale = min(height / original.height, width / original.width)
        resized = resize_image(original, min(self.size, int(scale * max(original.size))))
        return LoadedImage(original, resized, model_token=self.model_token)

    def get_geometry(self, image: LoadedImage) -> ImageGeometry:
        geometry, shape = super().get_geometry(image), self.runner.input_shape
        if shape is None:
            return geometry
        rows, columns = image.resized.shape[:2]
        return replace(geometry, coverage=(rows / shape[0], columns / shape[1]))

    def predict_batch(
        self, images: Sequence[LoadedImage], decoder: OnePassDecoder
    ) -> list[OnePassPrediction]:
        return [self.predict(image, decoder) for image in images]
