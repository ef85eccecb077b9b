"""The training criterion: Hungarian matching, mask sampling and the loss registry."""
