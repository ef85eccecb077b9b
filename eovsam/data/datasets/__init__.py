"""Readers for annotation formats, and the registry of benchmark datasets."""
