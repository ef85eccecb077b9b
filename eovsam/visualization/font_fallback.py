"""Font fallback for class names, using Matplotlib's font discovery and FreeType bindings.

Matplotlib is imported only for non-ASCII names, and system fonts are listed only for names that
the bundled font does not cover.
"""

import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import ImageFont, features

BUNDLED_FONT_PATH = Path(__file__).parent / "fonts" / "DejaVuSansCondensed.ttf"
NON_REGULAR_STYLES = re.compile("bold|black|italic|oblique|light|thin|serif|mono", re.I)
VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f]")


class FontRun(NamedTuple):
    """A substring that is drawn in one font.

    Attributes:
        text: The substring.
        font_path: The font file, or None for Pillow's default font, which covers only ASCII.
    """

    text: str
    font_path: Path | None


@cache
def _list_system_fonts() -> list[Path]:
    """Return the installed font files, regular sans-serif styles first."""
    from matplotlib.font_manager import findSystemFonts

    # The LastResort font of macOS maps every character to a placeholder box.
    paths = (path for path in map(Path, findSystemFonts()) if "LastResort" not in path.name)
    return sorted(paths, key=lambda path: (len(NON_REGULAR_STYLES.findall(path.stem)), path))


def _has_glyphs(font_path: Path, text: str) -> bool:
    """Return whether the font has an outline for each character. Color fonts may have none."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(str(font_path))
        return all(
            font.get_char_index(code) and (code == ord(" ") or font.load_char(code).width)
            for code in map(ord, text)
        )
    except OSError, RuntimeError:  # corrupt, or a bitmap font of a fixed size
        return False


def _needs_shaping(text: str) -> bool:
    """Return whether `text` has right-to-left characters or combining marks."""
    return any(
        unicodedata.bidirectional(character) in ("R", "AL")
        or unicodedata.category(character).startswith("M")
        for character in text
    )


@lru_cache(maxsize=4096)
def _find_font(text: str) -> Path | None:
    if _needs_shaping(text) and not features.check_feature("raqm"):
        return None
    if _has_glyphs(BUNDLED_FONT_PATH, text):
        return BUNDLED_FONT_PATH
    return next((path for path in _list_system_fonts() if _has_glyphs(path, text)), None)


def _split_by_font(text: str) -> list[FontRun] | None:
    """Split `text` into runs, preferring a single font. Return None if a glyph is in no font."""
    if font_path := _find_font(text):
        return [FontRun(text, font_path)]
    runs: list[FontRun] = []
    for character in text:
        if runs and (font_path := _find_font(runs[-1].text + character)):
            runs[-1] = FontRun(runs[-1].text + character, font_path)
        elif font_path := _find_font(character):
            runs.append(FontRun(character, font_path))
        else:
            return None
    return runs


def split_font_runs(name: str, class_index: int) -> list[FontRun]:
    """Split a class name into runs that one font each can draw.

    Args:
        name: The class name. Non-printable characters are dropped.
        class_index: Identifies the class if the name cannot be drawn.

    Returns:
        The runs from left to right. If a character is in no font, their text is
        `class <class_index>`, followed by the words of `name` that can be drawn.
    """
    normalized = " ".join(unicodedata.normalize("NFC", name).split())
    text = "".join(filter(str.isprintable, VARIATION_SELECTORS.sub("", normalized)))
    if text and text.isascii():
        return [FontRun(text, None)]
    if text and (runs := _split_by_font(text)):
        return runs
    drawable_words = " ".join(word for word in text.split() if _split_by_font(word))
    placeholder = f"class {class_index}"
    fallback = f"{placeholder}: {drawable_words}" if drawable_words else placeholder
    return _split_by_font(fallback) or [FontRun(placeholder, None)]


@lru_cache(maxsize=32)
def load_font(font_path: Path | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a font for drawing.

    Args:
        font_path: The font file, or None for Pillow's default font.
        size: Font size in pixels.

    Returns:
        The cached Pillow font.
    """
    if font_path is None:
        return ImageFont.load_default(size)
    return ImageFont.FreeTypeFont(font_path, size)
