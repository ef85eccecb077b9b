"""The HTTP service behind `eovsam serve` and `eovsam app`."""
