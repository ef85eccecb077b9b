"""Weights and concept bank formats, importers for published files, and hub downloads."""
