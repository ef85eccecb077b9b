"""Image and video input, labeled datasets, and training augmentation."""
