"""Training in plain PyTorch: targets, optimizers, the training step and the feature cache."""
