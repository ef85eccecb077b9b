"""Synthetic versions of the published checkpoints: the real keys and shapes, with seeded values.

They take the same time and memory as the real weights. The conformance goldens were computed
with them.
"""

import csv
import gzip
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.text.encoder import TextEncoder
from eovsam.utils.concurrency import map_with_prefetch

MANIFEST_DIRECTORY = Path(__file__).parent / "manifests"
GOLDEN_IMAGES = sorted(Path(__file__).parents[2].glob("tests/conformance/goldens/image_*.npz"))
# Describes one tensor. The columns are key, shape and dtype; seed, init, mean and std, which
# determine its values; use, the code path that reads it; and origin, the model that it comes from.
ManifestRow = dict[str, str]


def read_manifest(name: str) -> list[ManifestRow]:
    """Read the list of tensors in a published checkpoint.

    Args:
        name: "eovsam", "sam3" or "radio".

    Returns:
        One row per tensor.
    """
    with gzip.open(MANIFEST_DIRECTORY / f"{name}.tsv.gz", "rt") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def _parse_shape(row: ManifestRow) -> list[int]:
    return [int(size) for size in row["shape"].split("x") if size]


def _compute_seed(row: ManifestRow) -> int:
    return int.from_bytes(hashlib.sha256(row["seed"].encode()).digest()[:8], "little")


def generate_seeded_tensor(row: ManifestRow) -> Tensor:
    """Generate the values with which the goldens were computed.

    Args:
        row: The tensor's manifest row.

    Returns:
        A tensor of the row's shape, not yet cast to the row's dtype.
    """
    means = [float(value) for value in row["mean"].split(",")]
    if row["init"] == "const":
        return torch.tensor(means, dtype=torch.float64).view(_parse_shape(row))
    generator = np.random.default_rng(_compute_seed(row))
    samples = generator.standard_normal(_parse_shape(row), np.float32)
    if row["init"] == "centered":
        samples_by_output = samples.reshape(len(samples), -1)
        samples_by_output -= samples_by_output.mean(1, np.float64, keepdims=True).astype(np.float32)
    tensor = torch.from_numpy(samples).mul_(float(row["std"])).add_(means[0])
    return tensor.half() if row["init"] == "half" else tensor


def generate_constant_tensor(row: ManifestRow) -> Tensor:
    """Generate a tensor that `torch.save` stores as a single element.

    Args:
        row: The tensor's manifest row.

    Returns:
        One seeded value, expanded to the row's shape.
    """
    value = torch.tensor(_compute_seed(row) % 1024 / 1024).to(getattr(torch, row["dtype"]))
    return value.expand(_parse_shape(row))


def build_state_dict(
    rows: Sequence[ManifestRow],
    generate_tensor: Callable[[ManifestRow], Tensor] = generate_seeded_tensor,
) -> dict[str, Tensor]:
    """Generate a tensor for each manifest row.

    Args:
        rows: The tensors to generate.
        generate_tensor: Generates one row's values.

    Returns:
        The state dict. Rows with the same seed alias one tensor, as they do in the real file.
    """
    rows_by_seed = {row["seed"]: row for row in rows}
    tensors = map_with_prefetch(
        lambda row: generate_tensor(row).to(getattr(torch, row["dtype"])), rows_by_seed.values()
    )
    tensors_by_seed = dict(zip(rows_by_seed, tensors, strict=True))
    return {row["key"]: tensors_by_seed[row["seed"]] for row in rows}


def write_eovsam(path: Path) -> dict[str, Tensor]:
    """Write a 2.9 GB eovsam.pth whose image branch has the goldens' weights.

    Args:
        path: The output file.

    Returns:
        The saved state dict. Tensors outside the image branch are constant.
    """

    def generate_tensor(row: ManifestRow) -> Tensor:
        is_image_branch = row["use"] == "image"
        return generate_seeded_tensor(row) if is_image_branch else generate_constant_tensor(row)

    tensors = build_state_dict(read_manifest("eovsam"), generate_tensor)
    torch.save({"model": tensors}, path)
    return tensors


def cache_random_embeddings(encoder: TextEncoder, names: Sequence[str]) -> None:
    """Fill the text caches with random embeddings, so that no text model needs to run.

    Args:
        encoder: The encoder whose caches are written.
        names: Class names. Each gets as many prompt tokens as SAM 3's tokenizer gives it.
    """
    from open_clip.tokenizer import SimpleTokenizer

    generator = torch.Generator().manual_seed(0)
    token_counts = SimpleTokenizer(context_length=32)(list(names)).count_nonzero(1).tolist()

    def sample_unit_vectors(count: int, width: int) -> Tensor:
        return F.normalize(torch.randn(count, width, generator=generator))

    encoder.get_siglip_cache().write_embeddings(
        {name.lower(): sample_unit_vectors(1, 1536)[0] for name in names}
    )
    encoder.sam3_token_encoder.get_cache().write_embeddings(
        {
            name: sample_unit_vectors(count, 256)
            for name, count in zip(names, token_counts, strict=True)
        }
    )


def build_golden_vocabulary(golden: Mapping[str, NDArray]) -> EncodedVocabulary:
    """Build the vocabulary with which an image golden was computed.

    Args:
        golden: The arrays of a file in `GOLDEN_IMAGES`.

    Returns:
        The encoded vocabulary, in fp32 on the CPU.
    """
    name_counts, is_seen, is_thing = (
        torch.from_numpy(golden[key]) for key in ("names_per_class", "is_seen", "is_thing")
    )
    siglip_text, sam_text, sam_tokens = (
        torch.from_numpy(golden[key]).float() for key in ("siglip_text", "sam_text", "sam_tokens")
    )
    class_indices = torch.repeat_interleave(name_counts.long())
    return EncodedVocabulary(class_indices, is_seen, is_thing, siglip_text, sam_text, sam_tokens)
