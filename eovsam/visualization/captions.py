"""The text of an overlay: a caption on each object, and the legend."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from eovsam.structures.segments import Box, Segment
from eovsam.visualization.colors import Color
from eovsam.visualization.font_fallback import FontRun, load_font, split_font_runs

ASCENT_FRACTION = 0.85  # of the line height, above the baseline
MAX_CAPTION_LENGTH = 32  # characters of a class name
MAX_SWATCH_COUNT = 4  # per legend row
MAX_LEGEND_FRACTION = 0.45  # of the image width, and of its height
BACKGROUND_COLOR = 24, 24, 24


class OverlayEntry(NamedTuple):
    """An area drawn in one color: a thing, or the pixels of a class outside its things.

    Attributes:
        class_index: Index into the result's class names.
        name: The class name.
        color: The fill color.
        segment: The corresponding segment, if there is one.
    """

    class_index: int
    name: str
    color: Color
    segment: Segment | None = None

    @property
    def is_thing(self) -> bool:
        """Whether the entry is a thing segment."""
        return self.segment is not None and self.segment.is_thing


class _TextLine:
    """A class name and an ASCII suffix, laid out with font fallback."""

    def __init__(self, name: str, class_index: int, suffix: str, font_size: int) -> None:
        if len(name) > MAX_CAPTION_LENGTH:
            name = name[: MAX_CAPTION_LENGTH - 3] + "..."
        runs = [*split_font_runs(name, class_index), FontRun(suffix, None)]
        self.runs = [(text, load_font(font_path, font_size)) for text, font_path in runs]
        self.width = sum(font.getlength(text) for text, font in self.runs)
        self.font_size = font_size

    def draw_text(self, canvas: ImageDraw.ImageDraw, left: float, top: float) -> None:
        baseline = top + ASCENT_FRACTION * self.font_size
        for text, font in self.runs:
            canvas.text((left, baseline), text, "white", font, anchor="ls")
            left += font.getlength(text)


def _has_overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


class CaptionRenderer:
    """Draws text on an image, skipping any caption that would overlap earlier text.

    Args:
        image: The RGB image to draw on, in place. Its size determines the font size.
    """

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.canvas = ImageDraw.Draw(image, "RGBA")
        self.font_size = max(max(image.size) // 50, 11)
        self.padding = self.font_size // 5
        self.occupied_boxes: list[Box] = []

    def draw_caption(
        self, entry: OverlayEntry, suffix: str, positions: Iterable[tuple[float, float]]
    ) -> None:
        """Draw an entry's name at the first position where it overlaps no earlier text.

        Args:
            entry: The entry to caption.
            suffix: ASCII text to append to the name.
            positions: Candidate (x, y) centers in pixels, in order of preference.
        """
        line = _TextLine(entry.name, entry.class_index, suffix, self.font_size)
        width, height = line.width + 4 * self.padding, self.font_size + 2 * self.padding
        for x, y in positions:
            left = max(min(x - width / 2, self.image.width - width), 0)
            top = max(min(y - height / 2, self.image.height - height), 0)
            box = left, top, left + width, top + height
            if not any(_has_overlap(box, other) for other in self.occupied_boxes):
                self.occupied_boxes.append(box)
                border_width = max(self.padding // 2, 1)
                self.canvas.rectangle(box, (*BACKGROUND_COLOR, 220), entry.color, border_width)
                line.draw_text(self.canvas, left + 2 * self.padding, top + self.padding)
                return

    def draw_legend(self, entries: Sequence[OverlayEntry]) -> None:
        """Draw one row per class, with its colors and its thing count.

        The legend is always at the top left, so that it does not move in a video. Rows beyond
        `MAX_LEGEND_FRACTION` of the height are summarized, and a wider legend is not drawn.

        Args:
            entries: The visible entries, things first.
        """
        by_class: dict[int, list[OverlayEntry]] = defaultdict(list)
        for entry in entries:
            by_class[entry.class_index].append(entry)
        classes = sorted(by_class, key=lambda index: (not by_class[index][0].is_thing, index))
        font_size, margin = self.font_size, 2 * self.padding
        row_height = font_size + 2 * self.padding
        max_rows = int(MAX_LEGEND_FRACTION * self.image.height) // row_height
        listed_classes = classes if len(classes) <= max_rows else classes[: max(max_rows - 1, 0)]
        if not listed_classes:
            return
        rows: list[tuple[list[Color], _TextLine]] = []
        for index in listed_classes:
            thing_count = sum(entry.is_thing for entry in by_class[index])
            colors = [entry.color for entry in by_class[index][:MAX_SWATCH_COUNT]]
            suffix = f" ({thing_count})" if thing_count else ""
            rows.append((colors, _TextLine(by_class[index][0].name, index, suffix, font_size)))
        if omitted_count := len(classes) - len(listed_classes):
            rows.append(([], _TextLine(f"{omitted_count} more", 0, "", font_size)))
        swatches_width = font_size * (1 + (max(len(colors) for colors, _ in rows) - 1) / 2)
        text_left = 2 * margin + swatches_width
        legend_width = text_left + max(line.width for _, line in rows) + margin
        if legend_width > MAX_LEGEND_FRACTION * self.image.width:
            return
        box = 0, 0, legend_width, len(rows) * row_height + margin
        self.occupied_boxes.append(box)
        self.canvas.rectangle(box, (*BACKGROUND_COLOR, 200))
        for row_index, (colors, line) in enumerate(rows):
            top = margin + row_index * row_height
            for swatch_index, color in enumerate(colors):
                width = swatches_width / len(colors)
                left = margin + swatch_index * width
                self.canvas.rectangle((left, top, left + width, top + font_size - 1), color)
            line.draw_text(self.canvas, text_left, top)
