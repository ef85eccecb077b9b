"""Predictors, which run a model on images: one-pass EOVSAM and vanilla SAM 3."""
