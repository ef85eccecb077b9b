"""Building a model from a name or weights file: its spec, trained tensors and frozen parts."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from eovsam.checkpoint.frozen import SAM3_URI, FrozenParts, get_frozen_parts
from eovsam.checkpoint.hub import download_from_hub, resolve_source
from eovsam.checkpoint.official_importer import (
    OFFICIAL_FILE_NAME,
    OFFICIAL_KEY_RENAMES,
    OFFICIAL_REPO_ID,
    OFFICIAL_SEEN_WEIGHT,
    OFFICIAL_URI,
    convert_sam3_fixed,
    split_into_parts,
)
from eovsam.checkpoint.safetensors_format import (
    Checkpoint,
    convert_state_dict_to_checkpoint,
    read_checkpoint,
)
from eovsam.checkpoint.tensor_files import read_tensors
from eovsam.errors import WeightsError
from eovsam.modeling.eovsam import DENSE_MODULE_NAMES, EOVSAM, SAM3_PREFIXES
from eovsam.modeling.optimization import freeze_module, pack_linears, quantize_backbone
from eovsam.modeling.spec import Architecture, ModelSpec
from eovsam.runtime.precision import resolve_precision
from eovsam.structures.vocabulary import Category, Vocabulary, load_builtin_vocabulary
from eovsam.utils.state_dict import (
    StateDict,
    check_shapes,
    compute_fingerprint,
    get_state_shapes,
    rename_keys,
    select_by_prefix,
)

# Older weights stay in the package because a concept bank runs only with those that built it.
BUNDLED_MODEL_NAMES = ("lite", "lite-0.1")
PRETRAINED_SOURCES = {
    **{
        name: str(Path(__file__).parents[1] / "weights" / f"{name}.safetensors")
        for name in BUNDLED_MODEL_NAMES
    },
    "eovsam": OFFICIAL_URI,
}
WEIGHTS_FILE_NAMES = ("model.safetensors", OFFICIAL_FILE_NAME)  # searched for in a directory
LAST_CHECKPOINT_FILE_NAME = "last_checkpoint"
# The trainable modules that can be initialized from SAM 3.
SAM3_INITIALIZED_PREFIXES = ("encoder.", "decoder.", "mask_head.")


def _compute_bank_fingerprint(tensors: StateDict) -> str:
    keys = [key for key in tensors if key.split(".")[0] not in DENSE_MODULE_NAMES]
    return compute_fingerprint({key: tensors[key].cpu() for key in keys})


@dataclass
class StoredModel:
    """A model, with the other content of its weights file.

    Attributes:
        model: The network.
        training_classes: The classes that it was trained on.
        frozen: The loader of its frozen weights.
        extra: The tensors of modules that a custom meta-architecture adds.
    """

    model: EOVSAM
    training_classes: tuple[Category, ...]
    frozen: FrozenParts
    extra: StateDict = field(default_factory=dict)
    _backbone_settings: tuple[torch.device, str, bool] | None = None  # from `prepare_backbone`

    @property
    def architecture(self) -> Architecture:
        """The network's architecture."""
        return self.model.arch

    def compute_fingerprint(self) -> str:
        """Compute the fingerprint of the trained tensors' current values.

        Returns:
            A hexadecimal digest, which changes with any trained tensor.
        """
        return compute_fingerprint(
            {key: tensor.cpu() for key, tensor in self.model.get_trained_state().items()}
        )

    def compute_bank_fingerprint(self) -> str:
        """Compute the fingerprint that concept banks store to identify their model.

        Returns:
            A digest of the trained tensors outside the dense head, on which no bank's tensors
            depend. For a model without a dense head, it equals `compute_fingerprint()`.
        """
        return _compute_bank_fingerprint(self.model.get_trained_state())

    def get_backbone_id(self) -> str:
        """Return a cache key for the backbone's features.

        Returns:
            The backbone's name and the fingerprints of its parts.
        """
        parts, fingerprints = (*self.model.backbone.parts, "backbone"), self.frozen.fingerprints
        digests = [fingerprints[part] for part in parts if part in fingerprints]
        return " ".join((self.architecture.backbone, *digests))

    def to_checkpoint(self) -> Checkpoint:
        """Collect the content of a weights file.

        Returns:
            The spec and trained tensors, without `extra` or training state.
        """
        spec = ModelSpec(
            architecture=self.architecture,
            training_classes=self.training_classes,
            **self.frozen.export_spec_fields(),
        )
        return Checkpoint(spec, self.model.get_trained_state())

    def load_trained_state(self, tensors: StateDict, source: str) -> None:
        """Copy tensors into the model's trainable float32 parameters.

        Args:
            tensors: Exactly the trained part of the state dict.
            source: The file's name, for error messages.

        Raises:
            WeightsError: If a tensor is missing, unknown or has the wrong shape.
        """
        expected_shapes = {
            key: tensor.shape for key, tensor in self.model.get_trained_state().items()
        }
        check_shapes(tensors, expected_shapes, source)
        self.model.load_state_dict(tensors, strict=False)  # the remaining keys are frozen

    def prepare_backbone(self, device: torch.device, precision: str, packed: bool = True) -> None:
        """Move the backbone to a device and convert it to a precision, in place.

        Args:
            device: The target device.
            precision: A precision name, such as `fp32`, `bf16` or `int8`.
            packed: Whether to prepack linear layers, which is faster but prevents ONNX export.
        """
        settings, dtype = (device, precision, packed), resolve_precision(precision, device)
        if settings == self._backbone_settings:
            return
        backbone = self.model.backbone
        if self._backbone_settings:  # reload: casting, quantization and packing are irreversible
            backbone = self.frozen.load_backbone(self.architecture.backbone)
        if precision == "int8":
            quantize_backbone(backbone, dtype)
        freeze_module(backbone, device, dtype)
        self.model.backbone = (
            pack_linears(backbone) if packed and backbone.uses_builtin_blocks else backbone
        )
        self.model.backbone_dtype = dtype
        self._backbone_settings = settings


def find_bundled_model(model_fingerprint: str) -> str | None:
    """Find the model in the package that has a fingerprint.

    Args:
        model_fingerprint: A result of `StoredModel.compute_bank_fingerprint`.

    Returns:
        One of `BUNDLED_MODEL_NAMES`, or None.
    """
    for name in BUNDLED_MODEL_NAMES:
        if (
            _compute_bank_fingerprint(read_checkpoint(Path(PRETRAINED_SOURCES[name])).model)
            == model_fingerprint
        ):
            return name
    return None


def attach_bundled_dense_modules(model: EOVSAM) -> None:
    """Give a model that has the backbone of `lite` its dense head and patch queries, frozen."""
    tensors = read_checkpoint(Path(PRETRAINED_SOURCES["lite"])).model
    device = model.siglip_logit_scale.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        model.add_patch_queries()
        model.add_dense_head()
    for name in DENSE_MODULE_NAMES:
        model.get_submodule(name).eval().load_state_dict(select_by_prefix(tensors, f"{name}."))


def find_last_checkpoint(output_directory: Path) -> Path | None:
    """Find the latest checkpoint of a training run.

    Args:
        output_directory: The run's OUTPUT_DIR.

    Returns:
        The checkpoint's path, or None if the run has saved none.
    """
    marker_path = output_directory / LAST_CHECKPOINT_FILE_NAME
    if marker_path.exists():
        return output_directory / marker_path.read_text().strip()
    # A run that was killed during its first save may have a checkpoint but no marker file.
    return max(output_directory.glob("model_*.safetensors"), default=None)


def get_vanilla_sam3_source(name: str | os.PathLike[str], frozen: Mapping[str, str]) -> str | None:
    """Return the weights source if a model name refers to vanilla SAM 3.

    Args:
        name: A model name or path.
        frozen: Source overrides, by frozen model name.

    Returns:
        The path or hub URI of `sam3.pt`, or None if `name` is another model.
    """
    if name in ("sam3", "facebook/sam3"):
        return os.fspath(frozen.get("sam3") or SAM3_URI)
    return os.fspath(name) if Path(name).name == "sam3.pt" else None


def find_weights(name: str | os.PathLike[str]) -> Path:
    """Resolve a model name to its weights file, downloading it if necessary.

    Args:
        name: A pretrained model's name, a checkpoint file, a directory that holds one, a hub id or
            a hub URI.

    Returns:
        The path of the file.

    Raises:
        WeightsError: If there is no such model or the download fails.
    """
    source = PRETRAINED_SOURCES.get(name, name) if isinstance(name, str) else os.fspath(name)
    is_hub_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if is_hub_id and not Path(source).parent.exists() and not _has_weights_suffix(source):
        if source == OFFICIAL_REPO_ID:
            return resolve_source(OFFICIAL_URI)
        return download_from_hub(source, None, WEIGHTS_FILE_NAMES[0])
    if not source.startswith("hf://") and not Path(source).expanduser().exists():
        raise WeightsError(
            f"No model {source!r}: expected lite, eovsam, sam3, a checkpoint file, a directory or "
            "a hub id."
        )
    path = resolve_source(source)
    if not path.is_dir():
        return path
    candidate_paths = find_last_checkpoint(path), *map(path.joinpath, WEIGHTS_FILE_NAMES)
    for candidate_path in candidate_paths:
        if candidate_path and candidate_path.exists():
            return candidate_path
    raise WeightsError(
        f"{path} has no training checkpoint and none of {', '.join(WEIGHTS_FILE_NAMES)}."
    )


def _has_weights_suffix(name: str) -> bool:
    return name.endswith((".safetensors", ".pth", ".pt", ".tar"))


def select_trained_tensors(tensors: StateDict, source: str) -> StateDict:
    """Select the trained part of an eovsam checkpoint or of the official `eovsam.pth`.

    Args:
        tensors: All tensors of the file.
        source: The file's name, for error messages.

    Returns:
        The trained tensors, with the keys of `EOVSAM`.

    Raises:
        WeightsError: If the file is not a trained EOVSAM model or has unknown tensors.
    """
    if native_tensors := select_by_prefix(tensors, "model."):
        return native_tensors
    if not any(key.startswith(("logit_scale", "cdt.")) for key in tensors):
        raise WeightsError(
            f"{source} is not a trained EOVSAM model: it has no logit_scale. To train from sam3.pt "
            "and the C-RADIO file, pass them as MODEL.FROZEN.SAM3 and MODEL.FROZEN.RADIO."
        )
    return rename_keys(split_into_parts(tensors, source)["trained"], OFFICIAL_KEY_RENAMES)


def _import_official_checkpoint(tensors: StateDict, path: Path) -> Checkpoint:
    trained_tensors = select_trained_tensors(tensors, str(path))
    coco = load_builtin_vocabulary("coco_panoptic")
    parts = get_frozen_parts(Architecture()).values()
    spec = ModelSpec(
        architecture=Architecture(seen_weight=OFFICIAL_SEEN_WEIGHT),
        training_classes=tuple(
            Category((label,), bool(is_thing))
            for label, is_thing in zip(coco.labels, coco.is_thing, strict=True)
        ),
        frozen={weights.model: str(path) for weights in parts if weights.select(tensors)},
    )
    return Checkpoint(spec, trained_tensors)


def read_model_file(path: Path) -> Checkpoint:
    """Read a weights file in any supported format.

    Args:
        path: An eovsam safetensors file, a file that detectron2's checkpointer saved from an eovsam
            model, or the official `eovsam.pth`.

    Returns:
        The checkpoint, with memory-mapped tensors.

    Raises:
        WeightsError: If the file is corrupted or is none of these.
    """
    if path.suffix == ".safetensors":
        return read_checkpoint(path)
    tensors = read_tensors(path)
    return convert_state_dict_to_checkpoint(tensors, path) or _import_official_checkpoint(
        tensors, path
    )


def read_training_vocabulary(name: str | os.PathLike[str]) -> Vocabulary | None:
    """Read the classes that a model was trained on, without loading its frozen weights.

    Args:
        name: Any value that `find_weights` accepts.

    Returns:
        The classes, or None for vanilla SAM 3, which has none.

    Raises:
        WeightsError: If the weights file is unavailable or corrupted.
    """
    if get_vanilla_sam3_source(name, {}):
        return None
    return Vocabulary.from_categories(read_model_file(find_weights(name)).spec.training_classes)


def _build_network(architecture: Architecture, frozen: FrozenParts, dropout: float) -> EOVSAM:
    """Build the network with its frozen weights loaded and its trainable ones newly initialized."""
    sam3_state: StateDict = {}
    if architecture.sam3_parts:
        tensors, source = frozen.read_part_tensors("sam3_fixed"), frozen.get_source("sam3_fixed")
        sam3_state = convert_sam3_fixed(tensors, source)
    # Fork the RNG, so that a seed gives the same initialization with any backbone.
    with torch.random.fork_rng(devices=[]):
        backbone = frozen.load_backbone(architecture.backbone)
    model = EOVSAM(architecture, backbone, dropout=dropout)
    if architecture.sam3_parts:
        if model.geometry is None:
            sam3_state = {
                key: tensor for key, tensor in sam3_state.items() if not key.startswith("geometry.")
            }
        expected_shapes = {
            key: shape
            for key, shape in get_state_shapes(model).items()
            if key.startswith(SAM3_PREFIXES)
        }
        check_shapes(sam3_state, expected_shapes, source)
        model.load_state_dict(sam3_state, strict=False)
    return model


def load_model(
    name: str | os.PathLike[str], frozen: Mapping[str, str] | None = None, dropout: float = 0.0
) -> StoredModel:
    """Load a trained model on the CPU.

    Args:
        name: Any value that `find_weights` accepts.
        frozen: Paths or hub URIs that override those in the file, by frozen model name.
        dropout: The dropout probability for training.

    Returns:
        The model with all its weights.

    Raises:
        WeightsError: If `name` is `sam3`, or any weights are unavailable, corrupted or mismatched.
    """
    if name == "sam3":
        raise WeightsError(
            "The model 'sam3' cannot be trained. To initialize from SAM 3, leave MODEL.WEIGHTS "
            "empty."
        )
    path = find_weights(name)
    checkpoint = read_model_file(path)
    spec = checkpoint.spec
    overrides = {model_name: os.fspath(source) for model_name, source in (frozen or {}).items()}
    # The frozen models embedded in eovsam.pth take precedence over the overrides.
    embedded_sources = {
        model_name: source for model_name, source in spec.frozen.items() if source == str(path)
    }
    frozen_parts = FrozenParts(
        get_frozen_parts(spec.architecture), overrides | embedded_sources, spec, path.parent
    )
    # The random initialization is overwritten, so it must not advance the caller's RNG.
    with torch.random.fork_rng(devices=[]):
        model = _build_network(spec.architecture, frozen_parts, dropout)
    stored_model = StoredModel(model, spec.training_classes, frozen_parts, checkpoint.extra)
    stored_model.load_trained_state(checkpoint.model, str(path))
    return stored_model


def build_untrained_model(
    architecture: Architecture,
    frozen: Mapping[str, str],
    dropout: float = 0.0,
    start_from_sam3: bool = True,
) -> StoredModel:
    """Build a model for training from scratch, on the CPU.

    Args:
        architecture: The model's architecture.
        frozen: Paths or hub URIs that override the defaults, by frozen model name.
        dropout: The dropout probability for training.
        start_from_sam3: Whether to initialize the fusion encoder and both decoders from SAM 3.
            Ignored unless `architecture.sam3_parts` is set.

    Returns:
        The model, with no training classes.

    Raises:
        WeightsError: If the frozen weights are unavailable, corrupted or mismatched.
    """
    frozen_parts = FrozenParts(get_frozen_parts(architecture), frozen)
    model = _build_network(architecture, frozen_parts, dropout)
    stored_model = StoredModel(model, (), frozen_parts)
    if architecture.sam3_parts and start_from_sam3:
        source = frozen_parts.get_source("sam3_fixed")
        parts = split_into_parts(frozen_parts.read_source_tensors("sam3_fixed"), source)
        text_attention = parts.get("text_attention", {}) if architecture.text_attention else {}
        sam3_state = rename_keys(parts.get("trained", {}) | text_attention, OFFICIAL_KEY_RENAMES)
        excluded_prefixes = () if architecture.prompt_attention else ("mask_head.cross_att",)
        state_dict = {
            key: tensor
            for key, tensor in model.get_trained_state().items()
            if not key.startswith(SAM3_INITIALIZED_PREFIXES)
        }
        state_dict |= {
            key: tensor
            for key, tensor in sam3_state.items()
            if key.startswith(SAM3_INITIALIZED_PREFIXES) and not key.startswith(excluded_prefixes)
        }
        stored_model.load_trained_state(state_dict, source)
    return stored_model
