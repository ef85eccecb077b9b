"""Tests of the benchmark's result rows, excluding their timings."""

import json

from PIL import Image
from skimage import data

from tools.benchmarks.main import IMAGE_SIZES, main


def test_main_lite_reports_default_precision_and_agreement(lite, tmp_path, monkeypatch):
    monkeypatch.setenv("EOVSAM_CACHE", str(tmp_path))  # main overwrites it; this restores it
    monkeypatch.setitem(IMAGE_SIZES, "lite", (320, 64))  # a narrow image has few tokens
    arguments = "--models lite --classes 20 --runs 1 --device cpu --json"
    main([Image.fromarray(data.chelsea())], [*arguments.split(), str(tmp_path / "rows.json")])
    rows = json.loads((tmp_path / "rows.json").read_text())
    fp32_row, default_row = rows[0], rows[-1]
    assert (fp32_row["precision"], fp32_row["agreement"]) == ("fp32", 1)
    assert (default_row["precision"], default_row["default"]) == (
        lite.predictor.precision_name,
        True,
    )
    assert 0.9 < default_row["agreement"] <= 1
    assert sum(row["default"] for row in rows) == 1
    assert default_row.keys() >= {"model", "ms", "baseline_ms", "stages_ms"}
