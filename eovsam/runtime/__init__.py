"""Device-specific kernels and contexts. All calls to private PyTorch APIs belong here."""
