"""Encoding class names as an `EncodedVocabulary`. Text models load only on a cache miss."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.checkpoint.concept_bank.header import Concept
from eovsam.checkpoint.frozen import FrozenParts
from eovsam.checkpoint.hub import resolve_source
from eovsam.checkpoint.stored_model import StoredModel
from eovsam.checkpoint.tensor_files import read_safetensors
from eovsam.errors import WeightsError
from eovsam.modeling.backbones.siglip_dino import SIGLIP_BASE_REPOSITORY
from eovsam.modeling.optimization import freeze_module, pack_linears
from eovsam.modeling.spec import Protocol
from eovsam.runtime.precision import use_autocast
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.vocabulary import Category
from eovsam.text.class_tables import ClassTableBuilder
from eovsam.text.class_taxonomy import infer_is_thing
from eovsam.text.embedding_cache import EmbeddingCache
from eovsam.text.siglip_encoder import (
    PROMPT_TEMPLATES,
    SiglipTextTower,
    SiglipTokenizer,
    average_template_embeddings,
    build_prompts,
)
from eovsam.utils.cancellation import raise_if_cancelled
from eovsam.utils.progress import console, track_progress
from eovsam.utils.state_dict import skip_parameter_init

BUNDLED_EMBEDDINGS_PATH = Path(__file__).parents[1] / "weights" / "lite_text.safetensors"
# Every SigLIP 2 model uses Gemma's tokenizer.
SIGLIP_TOKENIZER_URI = f"{SIGLIP_BASE_REPOSITORY}/tokenizer.model"
SAM3_NAMES_PER_BATCH = 128
SIGLIP_PROMPTS_PER_BATCH = 32
ClassSynonyms = Sequence[Sequence[str]]  # each class's names
EncodeFunction = Callable[[Sequence[str]], Sequence[Tensor]]  # names -> one CPU tensor per name


@cache
def _load_bundled_embeddings(encoder_id: str) -> dict[str, Tensor]:
    """Return the package's precomputed embeddings by name, if `encoder_id` produced them."""
    tensors, metadata = read_safetensors(BUNDLED_EMBEDDINGS_PATH)
    if metadata["encoder"] != encoder_id:
        return {}
    return dict(
        zip(json.loads(metadata["names"]), F.normalize(tensors["rows"].float()), strict=True)
    )


def compute_is_seen(
    classes: ClassSynonyms, training_classes: Sequence[Category], protocol: Protocol
) -> list[bool]:
    """Flag the classes that were seen in training, which selects their ensemble weight.

    Args:
        classes: Each class's synonyms.
        training_classes: The model's training classes.
        protocol: `release` compares names case-sensitively; `default` ignores case.

    Returns:
        For each class, whether it shares a name with a training class.
    """
    normalize_case = str if protocol == "release" else str.lower
    seen_names = {normalize_case(name) for category in training_classes for name in category.names}
    return [any(normalize_case(name) in seen_names for name in names) for names in classes]


def _encode_with_cache(
    names: Sequence[str],
    embedding_cache: EmbeddingCache,
    load_encoder: Callable[[], EncodeFunction],
    batch_size: int,
) -> dict[str, Tensor]:
    """Return the embeddings by name, calling `load_encoder` only if some are not cached."""
    embeddings = embedding_cache.read_embeddings(list(dict.fromkeys(names)))
    missing_names = sorted(set(names) - embeddings.keys(), key=lambda name: (len(name), name))
    if missing_names:
        console.print(f"Encoding {len(missing_names)} new name(s), which will be cached.")
        encode_names = load_encoder()
        batches = [
            missing_names[start : start + batch_size]
            for start in range(0, len(missing_names), batch_size)
        ]
        for batch in track_progress(batches, "Encoding", transient=True):
            raise_if_cancelled()
            batch_embeddings = dict(zip(batch, encode_names(batch), strict=True))
            embedding_cache.write_embeddings(batch_embeddings)
            embeddings |= batch_embeddings
    return embeddings


class Sam3TokenEncoder:
    """Encodes names as SAM 3 prompt tokens, through the on-disk cache.

    Args:
        frozen: Frozen weights that include the `sam3_text` part.
        device: The device that the text model runs on.
    """

    def __init__(self, frozen: FrozenParts, device: torch.device) -> None:
        self.frozen, self.device = frozen, device
        self._preloaded_model: EncodeFunction | None = None

    def get_cache(self) -> EmbeddingCache:
        """Return the token cache.

        Returns:
            The cache for these `sam3_text` weights.
        """
        return EmbeddingCache(f"sam3-{self.frozen.get_fingerprint('sam3_text')}")

    def load_model(self) -> EncodeFunction:
        """Load SAM 3's text model in float32.

        Returns:
            The frozen `Sam3TextEncoder`, which bypasses the cache.

        Raises:
            WeightsError: If its weights cannot be loaded.
        """
        from eovsam.text.sam3_encoder import Sam3TextEncoder

        with skip_parameter_init():
            encoder = Sam3TextEncoder()
        self.frozen.load_into(encoder, "sam3_text")
        return freeze_module(encoder, self.device, torch.float32)

    def preload_model(self) -> None:
        """Load the text model and keep it in memory, instead of loading it at each cache miss."""
        self._preloaded_model = self.load_model()

    @torch.no_grad()
    def __call__(self, names: Sequence[str]) -> list[Tensor]:
        """Encode names.

        Args:
            names: The names, whose case is kept.

        Returns:
            Each name's prompt tokens, [tokens, 256] on the CPU.
        """
        tokens = _encode_with_cache(
            names,
            self.get_cache(),
            lambda: self._preloaded_model or self.load_model(),
            SAM3_NAMES_PER_BATCH,
        )
        return [tokens[name] for name in names]


def pool_sam3_tokens(tokens: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute the SAM 3 fields of an `EncodedVocabulary`.

    Args:
        tokens: Each name's prompt tokens, [tokens, 256].

    Returns:
        Each name's L2-normalized mean token, [names, 256], and all tokens, [total tokens, 256].
    """
    mean_tokens = torch.stack([name_tokens.mean(0) for name_tokens in tokens])
    return F.normalize(mean_tokens), torch.cat(tokens)


class TextEncoder:
    """Encodes class names with a model's frozen text encoders: SigLIP 2, and SAM 3 if it has it.

    Args:
        stored: The model.
        device: The device of the text models and of the encoded vocabularies.
        dtype: The dtype that the SigLIP text tower runs in.
    """

    def __init__(self, stored: StoredModel, device: torch.device, dtype: torch.dtype) -> None:
        self.stored, self.device, self.dtype = stored, device, dtype
        self.sam3_token_encoder = Sam3TokenEncoder(stored.frozen, device)
        self._preloaded_siglip: EncodeFunction | None = None
        if stored.frozen.sources.get("siglip", "").startswith(SIGLIP_BASE_REPOSITORY):
            # Download the tokenizer with the weights, so that new names can be encoded offline.
            with suppress(WeightsError):
                resolve_source(SIGLIP_TOKENIZER_URI)

    def preload_models(self) -> None:
        """Load the text models and keep them in memory, instead of loading them at each miss."""
        self._preloaded_siglip = self._preloaded_siglip or self.load_siglip()
        if self.stored.architecture.sam3_parts:
            self.sam3_token_encoder.preload_model()

    @property
    def siglip_id(self) -> str:
        """A cache key for the SigLIP text weights and prompt templates."""
        weights_fingerprint = self.stored.frozen.get_fingerprint("siglip_text")
        return f"siglip-{weights_fingerprint}-{self.stored.architecture.templates}"

    def get_siglip_cache(self) -> EmbeddingCache:
        """Return the SigLIP embedding cache.

        Returns:
            The cache for `siglip_id` and this dtype.
        """
        return EmbeddingCache(f"{self.siglip_id}-{str(self.dtype).removeprefix('torch.')}")

    def load_siglip(self) -> EncodeFunction:
        """Load the SigLIP text tower and its tokenizer.

        Returns:
            A function from names to their unit-length embeddings, which bypasses the cache.

        Raises:
            WeightsError: If the weights or the tokenizer cannot be loaded.
        """
        template_set, frozen = self.stored.architecture.templates, self.stored.frozen
        backbone = self.stored.model.backbone
        with skip_parameter_init():
            tower = SiglipTextTower(backbone.text_tower.config, backbone.siglip_width)
        frozen.load_into(tower, "siglip_text")
        pack_linears(freeze_module(tower, self.device, self.dtype))
        source = Path(frozen.get_source("siglip_text"))
        weights_directory = source if source.is_dir() else source.parent
        tokenizer = SiglipTokenizer(resolve_source(SIGLIP_TOKENIZER_URI, weights_directory))

        def encode_names(names: Sequence[str]) -> Sequence[Tensor]:
            prompts = [prompt for name in names for prompt in build_prompts(name, template_set)]
            with use_autocast(self.device, self.dtype):
                embeddings = tower(tokenizer(prompts).to(self.device))
            return (
                average_template_embeddings(embeddings.unflatten(0, (len(names), -1)))
                .cpu()
                .unbind()
            )

        return encode_names

    @torch.no_grad()
    def encode_siglip(self, names: Sequence[str]) -> Tensor:
        """Encode names with SigLIP, using the bundled embeddings and the cache where possible.

        Args:
            names: The names, in any case.

        Returns:
            [names, SigLIP width] unit-length float32 embeddings on the CPU.
        """
        names = [name.lower() for name in names]
        bundled_embeddings = _load_bundled_embeddings(self.siglip_id)
        embeddings = bundled_embeddings | _encode_with_cache(
            [name for name in names if name not in bundled_embeddings],
            self.get_siglip_cache(),
            lambda: self._preloaded_siglip or self.load_siglip(),
            SIGLIP_PROMPTS_PER_BATCH // len(PROMPT_TEMPLATES[self.stored.architecture.templates]),
        )
        return torch.stack([embeddings[name] for name in names])

    @cached_property
    def class_table_builder(self) -> ClassTableBuilder:
        """Builds the dense head's tables, for the model's training classes as of the first use."""
        return ClassTableBuilder(self.encode_siglip, self.stored.training_classes)

    def encode_concepts(self, names: Sequence[str]) -> list[Concept]:
        """Encode each name as token sequences, the form that calibration fuses.

        Args:
            names: The names.

        Returns:
            For each name, `siglip` [1, SigLIP width] and, if the model has SAM 3's parts, `sam3`
            [tokens, 256].
        """
        by_encoder = {"siglip": list(self.encode_siglip(names)[:, None])}
        if self.stored.architecture.sam3_parts:
            by_encoder["sam3"] = self.sam3_token_encoder(names)
        return [
            dict(zip(by_encoder, embeddings, strict=True))
            for embeddings in zip(*by_encoder.values(), strict=True)
        ]

    def _build_vocabulary(
        self,
        concepts: Sequence[Concept],
        classes: ClassSynonyms,
        is_thing: Sequence[bool | None],
        protocol: Protocol,
    ) -> EncodedVocabulary:
        training_classes = self.stored.training_classes
        tokens = [concept["sam3"] for concept in concepts if "sam3" in concept]
        return EncodedVocabulary(
            torch.repeat_interleave(torch.tensor([len(names) for names in classes])),
            torch.tensor(compute_is_seen(classes, training_classes, protocol)),
            torch.tensor(infer_is_thing(classes, is_thing, training_classes)),
            F.normalize(torch.cat([concept["siglip"] for concept in concepts])),
            *(pool_sam3_tokens(tokens) if tokens else ()),
        ).to(self.device)

    def convert_concepts_to_vocabulary(
        self,
        concepts: Sequence[Concept],
        names: Sequence[str],
        is_thing: Sequence[bool | None] = (),
    ) -> EncodedVocabulary:
        """Build a vocabulary from existing embeddings, without running a text model.

        Args:
            concepts: One concept per class.
            names: One name per class, used only to infer `is_seen` and `is_thing`.
            is_thing: Each class's explicit flag, or None to infer it. If empty, all are inferred.

        Returns:
            The vocabulary on `device`.
        """
        return self._build_vocabulary(
            concepts, [[name] for name in names], is_thing or [None] * len(names), "default"
        )

    def __call__(
        self,
        classes: ClassSynonyms,
        is_thing: Sequence[bool | None],
        protocol: Protocol = "default",
    ) -> EncodedVocabulary:
        """Encode a class list.

        Args:
            classes: Each class's synonyms.
            is_thing: Each class's explicit flag, or None to infer it.
            protocol: See `compute_is_seen`.

        Returns:
            The vocabulary on `device`, with one embedding per synonym.
        """
        concepts = self.encode_concepts([name for names in classes for name in names])
        return self._build_vocabulary(concepts, classes, is_thing, protocol)
