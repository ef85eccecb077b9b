"""Rendering the attention and similarity heatmaps of the selected object."""

import base64
from contextlib import suppress

from numpy.typing import NDArray
from PIL import Image

from eovsam.errors import InputError
from eovsam.inference.attention_maps import compute_attention_maps, compute_similarity_map
from eovsam.inference.predictors.one_pass import to_one_pass
from eovsam.server.annotation.class_list import ProjectClasses, convert_to_vocabulary
from eovsam.server.annotation.image_repository import downscale_image, encode_jpeg
from eovsam.server.annotation.schemas import FrozenModel, NamedMask, ProjectClass
from eovsam.server.annotation.suggestions import (
    MATCH_IOU_THRESHOLD,
    ObjectSuggester,
    compute_rle_overlaps,
)
from eovsam.server.image_sources import ImageFileVersion
from eovsam.structures.class_names import build_name_key
from eovsam.visualization.heatmap import HEATMAP_COLORS, draw_heatmap

MAX_HEATMAP_SIDE_PIXELS = 768


class HeatmapResponse(FrozenModel):
    """One heatmap, drawn over the image.

    Attributes:
        data_url: The JPEG, as a data URL.
        min_value: The value at the low end of the colormap.
        max_value: The value at the high end of the colormap.
    """

    data_url: str
    min_value: float
    max_value: float


class AttentionResponse(FrozenModel):
    """The heatmaps of one object.

    Attributes:
        colormap: CSS colors, from low to high values.
        attention: The query's attention weights, relative to their mean. None if no query
            predicts the object, as for one that the user added.
        similarity: Each patch's cosine similarity to the class's text embedding.
    """

    colormap: tuple[str, ...] = HEATMAP_COLORS
    attention: HeatmapResponse | None
    similarity: HeatmapResponse


def _render_heatmap(image: Image.Image, values: NDArray) -> HeatmapResponse:
    base64_jpeg = base64.b64encode(encode_jpeg(draw_heatmap(image, values))).decode()
    return HeatmapResponse(
        data_url=f"data:image/jpeg;base64,{base64_jpeg}",
        min_value=float(values.min()),
        max_value=float(values.max()),
    )


def render_attention_maps(
    suggester: ObjectSuggester,
    image_file: ImageFileVersion,
    classes: ProjectClasses,
    threshold: float,
    target: NamedMask,
) -> AttentionResponse:
    """Render an object's similarity map, and the attention of the query that predicts it, if any.

    Args:
        suggester: Provides the predictions.
        image_file: The image.
        classes: The project's classes.
        threshold: Minimum score of a prediction.
        target: The selected object. Its class need not be listed.

    Returns:
        The heatmaps.

    Raises:
        InputError: If the model has no attention maps.
    """
    executor = suggester.executor
    if (predictor := to_one_pass(executor.segmenter.predictor)) is None:
        raise InputError("This model has no attention maps.")
    image = executor.encode_image(image_file)
    preview = downscale_image(image.original, MAX_HEATMAP_SIDE_PIXELS)
    vocabulary, _ = suggester.partition_classes(classes)
    attention = None
    if vocabulary:
        predictions = suggester.predict_objects(image_file, vocabulary, threshold)
        ious = compute_rle_overlaps([target.mask], [item.mask for item, _ in predictions])[0]
        if ious.max(initial=0) > MATCH_IOU_THRESHOLD:
            decoder, segment = (
                executor.prepare_classes(vocabulary),
                predictions[ious.argmax()].segment,
            )
            with suppress(InputError):  # the segment does not come from one query
                maps = executor.run_on_model_thread(
                    compute_attention_maps, predictor, image, decoder, segment, preview.size
                )
                attention = _render_heatmap(preview, maps.attention)

    class_keys = [build_name_key(name) for name in vocabulary.labels] if vocabulary else []
    if not vocabulary or build_name_key(target.name) not in class_keys:
        vocabulary = convert_to_vocabulary(
            [ProjectClass(name=target.name, synonyms=(target.name,))]
        )
        class_keys = [build_name_key(target.name)]
    similarity = executor.run_on_model_thread(
        compute_similarity_map,
        predictor,
        image,
        executor.prepare_classes(vocabulary),
        class_keys.index(build_name_key(target.name)),
        preview.size,
    )
    return AttentionResponse(attention=attention, similarity=_render_heatmap(preview, similarity))
