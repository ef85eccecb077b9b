"""Generic helpers that do not depend on the model."""
