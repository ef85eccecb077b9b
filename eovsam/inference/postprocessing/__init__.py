"""Post-processing from scored masks to semantic, panoptic and instance results."""
