"""Training of the dense head on frozen queries."""
