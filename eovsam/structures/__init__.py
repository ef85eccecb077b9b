"""Data types that cross package boundaries: vocabularies, targets, predictions and results."""
