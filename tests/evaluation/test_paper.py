"""Tests of the comparison with the paper's scores."""

from eovsam.evaluation.paper import format_comparison_table


def test_comparison_table_lists_evaluated_and_missing_benchmarks():
    report = {"dataset": "openvocab_pascal20_sem_seg_val", "size": 768, "images": 9, "mIoU": 12.34}
    rows = format_comparison_table({"any": report}).replace(" ", "").splitlines()
    assert "|PAS-20|mIoU|768|9|12.3|96.8|-|" in rows
    assert "|A-847|mIoU|1152|notondisk|-|16.6|16.6|" in rows
    assert "|A-150|mIoU|1152|notondisk|-|39.0|39.2|" in rows
    assert "|ADE20K|PQ|1152|notondisk|-|30.9|31.2|" in rows
