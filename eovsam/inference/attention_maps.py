"""The attention and similarity maps that explain a segment's class (the paper's Figure 4)."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eovsam.errors import InputError
from eovsam.inference.predictors.base import LoadedImage
from eovsam.inference.predictors.one_pass import OnePassDecoder, OnePassPredictor
from eovsam.inference.resizing import build_resize_matrix
from eovsam.structures.segments import Segment


class QueryAttentionMaps(NamedTuple):
    """Per-patch evidence for one segment's class, upsampled to pixels.

    Attributes:
        attention: [H, W], each patch's weight in the query's aggregation, scaled to a mean of 1.
        similarity: [H, W], each patch's cosine similarity to the closest name of the class.
    """

    attention: NDArray[np.float32]
    similarity: NDArray[np.float32]


def _upsample_map(
    values: Tensor, coverage: tuple[float, float], size: tuple[int, int]
) -> NDArray[np.float32]:
    """Resize [rows, columns] patch values to `size` (width, height), without the padding."""
    row_matrix = build_resize_matrix(size[1], values.shape[0], coverage[0])
    column_matrix = build_resize_matrix(size[0], values.shape[1], coverage[1])
    return (row_matrix @ values.float().cpu() @ column_matrix.T).numpy()


@torch.no_grad()
def compute_similarity_map(
    predictor: OnePassPredictor,
    image: LoadedImage,
    decoder: OnePassDecoder,
    class_index: int,
    size: tuple[int, int] | None = None,
) -> NDArray[np.float32]:
    """Compute each patch's cosine similarity to the closest name of a class.

    Args:
        predictor: The model.
        image: The image.
        decoder: Classes that were prepared from names.
        class_index: An index into the caller's class list.
        size: The (width, height) of the map. Defaults to the image's size.

    Returns:
        [H, W] similarities.
    """
    prediction = predictor.predict(image, decoder)
    assert prediction.output.features is not None
    vocabulary, patches = decoder.head.vocabulary, prediction.output.features.siglip[0]
    network_class = decoder.categories.class_indices.index(class_index)
    name_embeddings = vocabulary.siglip_embeddings[vocabulary.class_of_name == network_class]
    similarity = (F.normalize(patches.float(), dim=-1) @ name_embeddings.T).amax(-1)
    return _upsample_map(similarity, prediction.geometry.coverage, size or image.original.size)


@torch.no_grad()
def compute_attention_maps(
    predictor: OnePassPredictor,
    image: LoadedImage,
    decoder: OnePassDecoder,
    segment: Segment,
    size: tuple[int, int] | None = None,
) -> QueryAttentionMaps:
    """Compute the attention and similarity maps of one segment.

    Args:
        predictor: The model that produced `segment`.
        image: The image that `segment` belongs to.
        decoder: The classes that produced `segment`.
        segment: A segment that comes from one query.
        size: The (width, height) of the maps. Defaults to the image's size.

    Returns:
        The two maps.

    Raises:
        InputError: If `segment` comes from tiles or a bank rather than from one query.
    """
    prediction = predictor.predict(image, decoder)
    output = prediction.output
    assert output.aggregation_weights is not None and output.features is not None
    if segment.query is None or segment.query >= output.aggregation_weights.shape[1]:
        raise InputError(
            f"Attention maps require a segment from one query, got segment.query={segment.query}. "
            "This segment comes from tiles or a bank."
        )
    weights = output.aggregation_weights[0, segment.query].float()
    attention = (weights / weights.mean()).view(output.features.siglip.shape[1:3])
    return QueryAttentionMaps(
        _upsample_map(attention, prediction.geometry.coverage, size or image.original.size),
        compute_similarity_map(predictor, image, decoder, segment.class_index, size),
    )
