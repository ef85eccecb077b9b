"""CSV export of counts and areas."""

import csv

from eovsam.export.tables import escape_cell
from tests.export.overlapping_result import (
    OVERLAPPING_RESULT,
    build_overlapping_result,
)


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [",".join(row) for row in csv.reader(file)]


def test_tables_contain_counts_and_areas(result_saver):
    output_directory = result_saver(
        "csv", build_overlapping_result("=1+1", "chemise à pois", "sky")
    )
    assert read_table(output_directory / "counts.csv") == [
        "image,class_index,name,objects,area,share",
        "a.png,0,'=1+1,1,400,0.166667",
        "a.png,1,chemise à pois,1,200,0.083333",
        "a.png,2,sky,0,732,0.305",
    ]
    assert (
        read_table(output_directory / "objects.csv")[1]
        == "a.png,0,'=1+1,3,thing,0.9,400,600,10,5,30,35"
    )


def test_tables_have_row_for_image_without_objects(result_saver):
    assert read_table(result_saver("csv", OVERLAPPING_RESULT.filter([])) / "counts.csv")[1:] == [
        "a.png,,,0,0,0"
    ]


def test_escape_cell_prefixes_only_non_text_values():
    for name in ("=A1", " +x", "-x", "@x", "\tx", "007", "1-2", "1e5", "50%", "TRUE"):
        assert escape_cell(name) == f"'{name}"
    for name in ("dog", "001.jpg", "2024/01/a.png", "t-shirt", "7up", "true north"):
        assert escape_cell(name) == name
