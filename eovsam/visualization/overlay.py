"""Segmentation overlays: colored masks, outlines, boxes and captions over an image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from eovsam.structures.segments import Segment
from eovsam.visualization.captions import BACKGROUND_COLOR, CaptionRenderer, OverlayEntry
from eovsam.visualization.colors import get_class_color, get_object_color

MASK_OPACITY = 0.5
CHUNK_ROW_COUNT = 512  # image rows blended at once, to bound memory use
ANCHOR_MAP_SIZE = 160  # captions are positioned on a map subsampled to about this many pixels
MIN_CAPTION_AREA_FRACTION = 0.003  # of the image; a class's largest component is always captioned
MAX_CAPTIONS_PER_CLASS = 8  # for stuff


class _CaptionAnchor(NamedTuple):
    """The innermost pixel of a connected component."""

    area: int
    entry_index: int
    x: int
    y: int


def find_edges(id_map: NDArray, thickness: int) -> NDArray[np.bool_]:
    """Find the boundaries between different ids.

    Args:
        id_map: [H, W] integers.
        thickness: Line width in pixels.

    Returns:
        [H, W] bool, true where the id differs from the one `thickness` pixels above or left.
    """
    edges = np.zeros(id_map.shape, bool)
    edges[thickness:] = id_map[thickness:] != id_map[:-thickness]
    edges[:, thickness:] |= id_map[:, thickness:] != id_map[:, :-thickness]
    return edges


def build_entry_map(
    class_names: Sequence[str],
    labels: NDArray[np.int32],
    segment_map: NDArray[np.int32],
    segments: Sequence[Segment],
) -> tuple[NDArray, list[OverlayEntry]]:
    """Assign each labeled pixel to the overlay entry of its thing, or else of its class.

    Args:
        class_names: The name of each class index.
        labels: [H, W] class indices; -1 is unlabeled. They take precedence where they differ from
            the segment's class, which can happen with `exhaustive=True`.
        segment_map: [H, W] segment ids.
        segments: The segments of `segment_map`.

    Returns:
        [H, W] one-based entry indices with 0 for unlabeled pixels, and the entries: one per class,
        then one per thing.
    """
    stuff_segments = {segment.class_index: segment for segment in segments if not segment.is_thing}
    entries = [
        OverlayEntry(index, name, get_class_color(index), stuff_segments.get(index))
        for index, name in enumerate(class_names)
    ]
    entry_map = labels.astype(np.min_scalar_type(len(class_names) + len(segments)))
    entry_map += 1  # the unsigned cast turned -1 into the maximum value, which now wraps to 0
    for thing in (segment for segment in segments if segment.is_thing):
        index = thing.class_index
        entries.append(OverlayEntry(index, class_names[index], get_object_color(thing.id), thing))
        left, top, right, bottom = map(int, thing.box)
        window = np.s_[top:bottom, left:right]
        mask = (segment_map[window] == thing.id) & (labels[window] == index)
        entry_map[window][mask] = len(entries)
    return entry_map, entries


def _blend_masks(
    image: Image.Image, entry_map: NDArray, entries: Sequence[OverlayEntry], thickness: int
) -> tuple[Image.Image, list[OverlayEntry]]:
    """Return a copy of `image` with colored masks and outlines, and the entries with pixels."""
    # RGBA lookup table: transparent for index 0, one color per entry, then white for edges.
    alpha = round(255 * MASK_OPACITY)
    colors = [(0, 0, 0, 0), *((*entry.color, alpha) for entry in entries), (255, 255, 255, 220)]
    packed_colors = np.array(colors, np.uint8).view(np.uint32)[:, 0]
    edges = find_edges(entry_map, thickness)
    is_visible = np.zeros(len(entries) + 1, bool)
    overlay = image.copy()
    for top in range(0, image.height, CHUNK_ROW_COUNT):
        rows = np.s_[top : top + CHUNK_ROW_COUNT]
        is_visible[entry_map[rows]] = True
        packed_pixels = packed_colors.take(entry_map[rows])
        packed_pixels[edges[rows]] = packed_colors[-1]
        layer = Image.fromarray(packed_pixels[..., None].view(np.uint8))
        # Blend over grayscale: over its complementary color, a mask would not match the legend.
        gray = image.crop((0, top, image.width, top + layer.height)).convert("L").convert("RGB")
        overlay.paste(gray, (0, top), Image.fromarray(entry_map[rows] > 0))
        overlay.paste(layer, (0, top), layer)
    return overlay, [entries[index] for index in np.flatnonzero(is_visible[1:]).tolist()]


def _find_anchors(entry_map: NDArray, entries: Sequence[OverlayEntry]) -> Iterator[_CaptionAnchor]:
    """Yield anchors for each entry's largest component, and for other large stuff components."""
    stride = max(max(entry_map.shape) // ANCHOR_MAP_SIZE, 1)
    subsampled_map = entry_map[::stride, ::stride]
    min_area = MIN_CAPTION_AREA_FRACTION * subsampled_map.size
    for entry_index, window in enumerate(ndimage.find_objects(subsampled_map)):
        if window is None:
            continue
        mask = np.pad(subsampled_map[window] == entry_index + 1, 1)
        components = ndimage.label(mask)[0]
        border_distances = ndimage.distance_transform_cdt(mask)
        areas = np.bincount(components.ravel())[1:]
        max_count = 1 if entries[entry_index].is_thing else MAX_CAPTIONS_PER_CLASS
        largest, *others = np.argsort(-areas)[:max_count]
        for component in (largest, *(other for other in others if areas[other] > min_area)):
            distances = border_distances * (components == component + 1)
            innermost = np.argwhere(distances == distances.max())
            y, x = innermost[len(innermost) // 2] - 1 + (window[0].start, window[1].start)
            area = int(areas[component])
            yield _CaptionAnchor(area, entry_index, int(x) * stride, int(y) * stride)


def _draw_boxes(overlay: Image.Image, entries: Sequence[OverlayEntry], thickness: int) -> None:
    """Draw each thing's unoccluded box, with a dark inner line for contrast on any background."""
    canvas = ImageDraw.Draw(overlay)
    for entry in entries:
        if entry.segment and entry.is_thing:
            left, top, right, bottom = entry.segment.whole_box
            corners = left, top, right - 1, bottom - 1
            canvas.rectangle(corners, outline=BACKGROUND_COLOR, width=2 * thickness + 1)
            canvas.rectangle(corners, outline=entry.color, width=2 * thickness)


def draw_overlay(
    image: Image.Image,
    entry_map: NDArray,
    entries: Sequence[OverlayEntry],
    boxes: bool,
    scores: bool,
    legend: bool,
    ids: bool,
) -> Image.Image:
    """Draw masks, outlines and captions over an image.

    Args:
        image: An RGB image with its EXIF orientation applied.
        entry_map: [H, W] entry indices from `build_entry_map`.
        entries: The entries from `build_entry_map`.
        boxes: Draw the bounding box of each thing.
        scores: Append the score to each caption.
        legend: Draw the legend.
        ids: Append the segment id to the caption of each thing.

    Returns:
        A new RGB image.
    """
    thickness = min(max(max(image.size) // 600, 1), 4)
    overlay, visible_entries = _blend_masks(image, entry_map, entries, thickness)
    if boxes:
        _draw_boxes(overlay, visible_entries, thickness)
    renderer = CaptionRenderer(overlay)
    if legend:
        renderer.draw_legend(sorted(visible_entries, key=lambda entry: not entry.is_thing))
    anchors = sorted(
        _find_anchors(entry_map, entries),
        key=lambda anchor: (not entries[anchor.entry_index].is_thing, -anchor.area),
    )
    for _, entry_index, x, y in anchors:
        entry, suffix = entries[entry_index], ""
        positions: list[tuple[float, float]] = [(x, y)]
        if segment := entry.segment:
            suffix += f" #{segment.id}" if ids and entry.is_thing else ""
            suffix += f" {segment.score:.2f}" if scores else ""
        if segment and entry.is_thing:
            _, top, _, bottom = segment.box
            outside_positions: list[tuple[float, float]] = [
                (x, top - renderer.font_size),
                (x, bottom + renderer.font_size),
            ]
            is_small = segment.area < (4 * renderer.font_size) ** 2  # a caption would cover it
            positions = outside_positions if is_small else positions + outside_positions
        renderer.draw_caption(entry, suffix, positions)
    return overlay
