"""Rendering of results: overlays, legends, heatmaps, cutouts and blurring."""
