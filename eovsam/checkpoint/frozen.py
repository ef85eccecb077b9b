"""Lazy loading of the pretrained, frozen weights that a model is built on."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import nn

from eovsam.checkpoint.hub import convert_cache_path_to_uri, resolve_source
from eovsam.checkpoint.local_copies import read_local_path, record_local_path
from eovsam.checkpoint.official_importer import OFFICIAL_FILE_NAME, OFFICIAL_URI, split_into_parts
from eovsam.checkpoint.sam3 import convert_sam3_image, select_sam3_image
from eovsam.checkpoint.tensor_files import read_tensors
from eovsam.errors import WeightsError
from eovsam.modeling.backbones import BACKBONES, Backbone, FrozenWeights, find_backbone
from eovsam.modeling.sam2_decoder import Sam2Decoder, convert_sam2_decoder
from eovsam.modeling.spec import Architecture, ModelSpec
from eovsam.utils.state_dict import (
    StateDict,
    assign_state_dict,
    compute_fingerprint,
    skip_parameter_init,
)

SAM3_URI = "hf://facebook/sam3/sam3.pt"


def _select_official_part(part: str, tensors: StateDict) -> StateDict:
    return split_into_parts(tensors).get(part, {})


SAM3_PARTS = {
    # The neck and the geometry encoder.
    "sam3_fixed": FrozenWeights("sam3", SAM3_URI, partial(_select_official_part, "sam3_fixed")),
    "sam3_text": FrozenWeights("sam3", SAM3_URI, partial(_select_official_part, "sam3_text")),
}
VANILLA_SAM3_PARTS = {
    "sam3_image": FrozenWeights("sam3", SAM3_URI, select_sam3_image, convert_sam3_image),
    "sam3_text": SAM3_PARTS["sam3_text"],
}


def _get_backbone_parts(backbone_class: type[Backbone]) -> dict[str, FrozenWeights]:
    return {**backbone_class.parts, "siglip_text": backbone_class.text_tower.weights}


def get_frozen_parts(architecture: Architecture) -> dict[str, FrozenWeights]:
    """List the frozen parts that an architecture needs.

    Args:
        architecture: The model's architecture.

    Returns:
        The description of each part's weights, by part name.
    """
    parts = _get_backbone_parts(find_backbone(architecture.backbone))
    return parts | SAM3_PARTS if architecture.sam3_parts else parts


def list_frozen_model_names() -> list[str]:
    """List the frozen model names that `--frozen` and MODEL.FROZEN accept.

    Returns:
        The sorted names, for all registered backbones.
    """
    backbone_parts = [
        weights
        for backbone_class in BACKBONES.values()
        for weights in _get_backbone_parts(backbone_class).values()
    ]
    return sorted({weights.model for weights in (*backbone_parts, *SAM3_PARTS.values())})


def _is_hub_uri(source: str) -> bool:
    return source.startswith("hf://")


def _get_file_name(path: str) -> str:
    return PureWindowsPath(path).name  # splits at both path separators


def _infer_hub_uri(source: str) -> str | None:
    """Return the hub URI of `source`, or None if its path does not identify one."""
    if _is_hub_uri(source):
        return source
    is_official_file = _get_file_name(source) == OFFICIAL_FILE_NAME
    return convert_cache_path_to_uri(source) or (OFFICIAL_URI if is_official_file else None)


class FrozenParts:
    """Locates, verifies and loads frozen weights on demand.

    A frozen model, such as `siglip`, is one file or directory. It holds one or more parts, such as
    `siglip_vision` and `siglip_text`, each of which has a fingerprint and loads into one module.

    Args:
        parts: The description of each part's weights, by part name.
        sources: Paths or hub URIs that override the defaults, by frozen model name.
        spec: The spec of the weights file being loaded. Parts must match its fingerprints.
        search_directory: The directory of that weights file, which is searched for local copies.

    Attributes:
        sources: The path or hub URI that each frozen model is read from.
        fingerprints: By part name: those in `spec`, plus those of the parts read so far.

    Raises:
        WeightsError: If `sources` has an unknown frozen model name.
    """

    def __init__(
        self,
        parts: Mapping[str, FrozenWeights],
        sources: Mapping[str, str],
        spec: ModelSpec | None = None,
        search_directory: Path | None = None,
    ) -> None:
        valid_names = list_frozen_model_names()
        if unknown_names := sources.keys() - valid_names:
            raise WeightsError(
                f"Unknown frozen model {min(unknown_names)!r}: choose from "
                f"{', '.join(valid_names)}."
            )
        self.parts = parts
        self.fingerprints = dict(spec.fingerprints) if spec else {}
        self.sources: dict[str, str] = {}
        self._hub_uris: dict[str, str] = {}  # where other machines can download each model
        self._local_names = dict(spec.local_names) if spec else {}
        self._search_directory = search_directory
        default_sources = {weights.model: weights.source for weights in parts.values()}
        for model_name, default_source in default_sources.items():
            spec_source = spec.frozen.get(model_name, default_source) if spec else default_source
            self._hub_uris[model_name] = _infer_hub_uri(spec_source) or default_source
            if not _is_hub_uri(spec_source):  # format 1 stores paths
                self._local_names[model_name] = _get_file_name(spec_source)
            source = sources.get(model_name) or self._find_local_copy(model_name, spec_source)
            self.sources[model_name] = source or self._hub_uris[model_name]

    def _list_parts(self, model_name: str) -> list[str]:
        return [part for part, weights in self.parts.items() if weights.model == model_name]

    def _find_local_copy(self, model_name: str, spec_source: str) -> str | None:
        """Return the path of the local copy that training used, if this machine has it."""
        if model_name not in self._local_names:
            return None
        expected_fingerprints = {
            part: self.fingerprints[part]
            for part in self._list_parts(model_name)
            if part in self.fingerprints
        }
        candidate_paths = [
            None if _is_hub_uri(spec_source) else Path(spec_source),
            *map(read_local_path, expected_fingerprints.values()),
        ]
        # A file name does not identify weights, so a match by name needs a fingerprint to verify.
        if self._search_directory and expected_fingerprints:
            candidate_paths.append(self._search_directory / self._local_names[model_name])
        for path in filter(None, candidate_paths):
            with suppress(WeightsError, OSError):
                tensors = read_tensors(path)
                if all(
                    compute_fingerprint(self.parts[part].select(tensors)) == expected
                    for part, expected in expected_fingerprints.items()
                ):
                    return str(path.absolute())
        return None

    def export_spec_fields(self) -> dict[str, Any]:
        """Describe the frozen models for a weights file, and record local paths in the cache.

        Returns:
            The `frozen`, `fingerprints` and `local_names` fields of `ModelSpec`, without paths.

        Raises:
            WeightsError: If a local copy must be read for its fingerprint, and cannot be.
        """
        hub_uris, local_names = dict(self._hub_uris), {}
        for model_name, source in self.sources.items():
            hub_uris[model_name] = _infer_hub_uri(source) or hub_uris[model_name]
            if not _is_hub_uri(source):
                path = Path(source).expanduser().absolute()
                local_names[model_name] = path.name
                for part in self._list_parts(model_name):
                    record_local_path(self.get_fingerprint(part), path)
        return {
            "frozen": {name: uri for name, uri in hub_uris.items() if _is_hub_uri(uri)},
            "fingerprints": self.fingerprints,
            "local_names": local_names,
        }

    def _format_source_hint(self, part: str) -> str:
        """Return advice that covers every missing local copy, so that one retry is enough."""
        missing_models = [
            name for name in self._local_names if _is_hub_uri(self.sources.get(name, ""))
        ]
        model_names = dict.fromkeys((self.parts[part].model, *missing_models))
        flags = " ".join(f"--frozen {name}=PATH" for name in model_names)
        config_keys = " ".join(f"MODEL.FROZEN.{name.upper()} PATH" for name in model_names)
        hint = f"Pass the correct file with {flags} or {config_keys}."
        if missing_models:
            copies = ", ".join(
                f"{name} from {self._local_names[name]!r}" for name in missing_models
            )
            return f"The model was saved with {copies}, not found on this machine. {hint}"
        return hint

    def get_source(self, part: str) -> str:
        """Return the source of the frozen model that holds a part.

        Args:
            part: The part name.

        Returns:
            A path or hub URI.
        """
        return self.sources[self.parts[part].model]

    def read_source_tensors(self, part: str) -> StateDict:
        """Memory-map the entire source of a part, downloading it if necessary.

        Args:
            part: The part name.

        Returns:
            All tensors of the source, including those of other parts.

        Raises:
            WeightsError: If the source is unavailable or corrupted.
        """
        source = self.get_source(part)
        try:
            path = resolve_source(source, self._search_directory)
        except WeightsError as error:
            raise WeightsError(f"{error} {self._format_source_hint(part)}") from error
        if not _is_hub_uri(source) or path.parent == self._search_directory:
            source = str(path.absolute())
        else:  # pin the commit that the branch name resolved to
            source = convert_cache_path_to_uri(str(path)) or source
        self.sources[self.parts[part].model] = source
        return read_tensors(path)

    def _match_fingerprint(self, part: str, tensors: StateDict) -> bool:
        """Return whether `tensors` match the part's fingerprint, recording it if there is none."""
        actual = compute_fingerprint(tensors)
        return self.fingerprints.setdefault(part, actual) == actual

    def read_part_tensors(self, part: str) -> StateDict:
        """Memory-map one part and verify its fingerprint.

        Args:
            part: The part name.

        Returns:
            The part's tensors, with their publisher's keys.

        Raises:
            WeightsError: If the source is unavailable, lacks the part, or has different weights.
        """
        tensors = self.parts[part].select(self.read_source_tensors(part))
        source = self.get_source(part)
        if not tensors:
            raise WeightsError(f"{source} has no {part} weights. {self._format_source_hint(part)}")
        if not self._match_fingerprint(part, tensors):
            raise WeightsError(
                f"The model was trained with other {part} weights than those in {source}, or that "
                f"file is corrupted. {self._format_source_hint(part)}"
            )
        return tensors

    def get_fingerprint(self, part: str) -> str:
        """Return a part's fingerprint, reading the part only if none is recorded.

        Args:
            part: The part name.

        Returns:
            A hexadecimal digest.

        Raises:
            WeightsError: If the part must be read, and cannot be.
        """
        if part not in self.fingerprints:
            self.read_part_tensors(part)
        return self.fingerprints[part]

    def load_into(self, module: nn.Module, part: str) -> None:
        """Assign a part's memory-mapped tensors to a module, without copying them.

        Args:
            module: The module, which may be on the meta device.
            part: The part name.

        Raises:
            WeightsError: If the part cannot be read, or its keys or shapes do not match `module`.
        """
        tensors, source = self.read_part_tensors(part), self.get_source(part)
        try:
            state_dict = self.parts[part].convert(tensors)
        except (KeyError, RuntimeError, IndexError) as error:
            raise WeightsError(
                f"{source} has a missing or mismatched {part} tensor ({error}). "
                "Check that it is the correct file, or download it again."
            ) from error
        assign_state_dict(module, state_dict, source)

    def load_sam2_decoder(self) -> Sam2Decoder | None:
        """Build SAM 2.1's mask decoder with its pretrained weights.

        Returns:
            The decoder on the CPU, or None if the backbone does not include SAM 2.1's encoder.
        """
        if "sam2" not in self.parts:
            return None
        with skip_parameter_init():
            decoder = Sam2Decoder()
        tensors = convert_sam2_decoder(self.read_source_tensors("sam2"))
        assign_state_dict(decoder, tensors, self.get_source("sam2"))
        return decoder

    def load_backbone(self, name: str) -> Backbone:
        """Build a backbone with its pretrained weights.

        Args:
            name: The registered backbone name.

        Returns:
            The frozen backbone in eval mode, memory-mapped on the CPU in its files' dtypes.

        Raises:
            WeightsError: If a part cannot be loaded, or the weights differ from those in training.
        """
        backbone = find_backbone(name)()
        for part in backbone.parts:
            self.load_into(backbone.get_submodule(part), part)
        # A custom backbone may load weights in its constructor instead of declaring parts.
        part_prefixes = tuple(f"{part}." for part in backbone.parts)
        undeclared_tensors = {
            key: tensor
            for key, tensor in backbone.state_dict().items()
            if not key.startswith(part_prefixes)
        }
        if undeclared_tensors and not self._match_fingerprint("backbone", undeclared_tensors):
            raise WeightsError(
                f"The weights that backbone {name!r} initializes itself, such as "
                f"{min(undeclared_tensors)}, differ from those that the model was trained with. "
                "A backbone must load the same weights every time."
            )
        return backbone.eval().requires_grad_(False)
