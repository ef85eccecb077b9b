"""Font selection for class names in overlays."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image

from eovsam.structures.result import Result
from eovsam.visualization import font_fallback


@pytest.fixture(autouse=True)
def system_fonts(tmp_path, monkeypatch):
    """An empty directory that replaces the installed fonts."""
    find_fonts = font_manager.findSystemFonts
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: find_fonts([tmp_path]))
    caches = font_fallback._list_system_fonts, font_fallback._find_font
    for cached in caches:
        cached.cache_clear()
    yield tmp_path
    for cached in caches:
        cached.cache_clear()


def write_single_glyph_font(path, character):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "triangle": pen.glyph()}
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord(character): "triangle"})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangle", "styleName": "Regular"})
    builder.save(path)


def draw_name(name):
    labels = np.ones((40, 200), np.int32)
    return Result(("other", name), labels, image=Image.new("RGB", (200, 40))).draw().tobytes()


def get_run_texts(name):
    return [run.text for run in font_fallback.split_font_runs(name, 7)]


def test_european_scripts_use_bundled_font():
    characters = "éüłşếжяλω"
    # Missing glyphs would all be drawn as the same box.
    assert len({draw_name(character) for character in characters}) == len(characters)
    assert draw_name("cafe\u0301") == draw_name("café")


def test_system_font_is_selected_by_glyph_coverage(system_fonts):
    (system_fonts / "a corrupt font.ttf").write_text("no font")
    write_single_glyph_font(system_fonts / "b.ttf", "犬")
    write_single_glyph_font(system_fonts / "c.ttf", "猫")
    assert font_fallback.split_font_runs("猫", 0) == [("猫", system_fonts / "c.ttf")]
    assert get_run_texts("é 猫犬") == ["é ", "猫", "犬"]
    assert draw_name("猫") != draw_name("鳥")


def test_missing_glyphs_fall_back_to_class_index():
    assert get_run_texts("猫") == ["class 7"]
    assert get_run_texts("猫 café") == ["class 7: café"]
    assert draw_name("猫") == draw_name("犬")


def test_right_to_left_text_without_raqm_falls_back_to_class_index(monkeypatch):
    monkeypatch.setattr(font_fallback.features, "check_feature", lambda name: False)
    assert get_run_texts("كلب") == ["class 7"]


def test_control_characters_are_not_drawn():
    assert draw_name("a\tb\n\0c\u200b") == draw_name("a b c")
