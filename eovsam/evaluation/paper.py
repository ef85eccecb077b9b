"""The scores in Tables 1 to 3 of the EOVSAM paper and in the authors' README, for comparison."""

from collections.abc import Mapping
from typing import Any

from eovsam.evaluation.tables import format_table

PAPER_IMAGE_SIZES = (512, 576, 768, 1152)
# (benchmark title, dataset name, metric) -> the score in percent at each of PAPER_IMAGE_SIZES.
PAPER_SCORES: dict[tuple[str, str, str], tuple[float | None, ...]] = {
    ("A-150", "openvocab_ade20k_sem_seg_val", "mIoU"): (37.0, 37.9, 38.4, 39.0),
    ("A-847", "openvocab_ade20k_full_sem_seg_val", "mIoU"): (15.4, 15.8, 16.2, 16.6),
    ("PC-59", "openvocab_pascal_ctx59_sem_seg_val", "mIoU"): (59.1, 59.6, 59.9, 60.9),
    ("PC-459", "openvocab_pascal_ctx459_sem_seg_val", "mIoU"): (18.8, 19.3, 19.7, 20.4),
    ("PAS-20", "openvocab_pascal20_sem_seg_val", "mIoU"): (96.1, 96.4, 96.8, 97.0),
    ("ADE20K", "openvocab_ade20k_panoptic_val", "PQ"): (27.0, 28.9, 30.0, 30.9),
    ("ADE20K", "openvocab_ade20k_panoptic_val", "SQ"): (None, None, None, 73.8),
    ("ADE20K", "openvocab_ade20k_panoptic_val", "RQ"): (None, None, None, 37.3),
}
# (benchmark title, metric) -> the score in the README of hustvl/EOVSAM at commit 621a541, which is
# at the largest size and with a seen weight of 0.8.
RELEASE_SCORES = {
    ("A-150", "mIoU"): 39.2,
    ("A-847", "mIoU"): 16.6,
    ("PC-59", "mIoU"): 60.8,
    ("PC-459", "mIoU"): 20.5,
    ("PAS-20", "mIoU"): 97.1,
    ("ADE20K", "PQ"): 31.2,
}


def format_comparison_table(reports: Mapping[str, Mapping[str, Any]]) -> str:
    """Format measured scores next to the paper's and those of the authors' release.

    Args:
        reports: The entries of results.json.

    Returns:
        A Markdown table with one row for each benchmark, metric and evaluated size. A benchmark
        that was not evaluated shows only the published scores at the largest size.
    """
    rows = []
    for (title, dataset_name, metric), scores in PAPER_SCORES.items():
        paper_score_by_size = dict(zip(PAPER_IMAGE_SIZES, scores, strict=True))
        release_score_by_size = {PAPER_IMAGE_SIZES[-1]: RELEASE_SCORES.get((title, metric))}
        dataset_reports = [
            report for report in reports.values() if report["dataset"] == dataset_name
        ]
        placeholder = {"size": PAPER_IMAGE_SIZES[-1], "images": "not on disk", metric: None}
        rows += [
            {
                "benchmark": title,
                "metric": metric,
                "size": report["size"],
                "images": report["images"],
                "ours": report[metric],
                "paper": paper_score_by_size.get(report["size"]),
                "release": release_score_by_size.get(report["size"]),
            }
            for report in dataset_reports or [placeholder]
        ]
    return format_table(rows)
