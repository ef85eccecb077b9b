"""Segmentation metrics (mIoU, PQ and mask AP), error analysis, and reports."""
