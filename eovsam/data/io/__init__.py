"""Decoders for images, label maps and video."""
