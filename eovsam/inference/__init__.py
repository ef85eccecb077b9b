"""Inference: predictors, class heads, result decoders and post-processing."""
