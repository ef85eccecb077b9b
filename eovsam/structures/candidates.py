"""Scored masks, which are the input and the output of open-set post-processing."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_CANDIDATES = 512


class Candidates(NamedTuple):
    """Scored and classified masks, which may overlap.

    Attributes:
        mask_logits: [N, h, w].
        classes: [N] network class indices. A background candidate competes for pixels, but does
            not become an object.
        scores: [N] from 0 to 1, comparable across classes.
        queries: [N], the index of the query that each mask comes from, or -1.
    """

    mask_logits: Tensor
    classes: Tensor
    scores: Tensor
    queries: Tensor

    def select_rows(self, indices: Tensor | list[int]) -> Candidates:
        """Index all fields along the first axis.

        Args:
            indices: Integer indices, or an [N] bool mask.

        Returns:
            The selected candidates.
        """
        return Candidates(*(column[indices] for column in self))

    def remove_unused_slots(self) -> Candidates:
        """Return the candidates whose score is not 0. This synchronizes with the device."""
        return self.select_rows(self.scores.nonzero()[:, 0])

    def to_cpu(self) -> Candidates:
        """Return the candidates in host memory."""
        return Candidates(*(column.cpu() for column in self))

    def select_top_scoring(self, threshold: float) -> Candidates:
        """Select the best candidates, up to `MAX_CANDIDATES`.

        Args:
            threshold: The minimum score.

        Returns:
            The selected candidates, by descending score.
        """
        scores, order = self.scores.sort(descending=True, stable=True)
        return self.select_rows(order[scores >= threshold][:MAX_CANDIDATES])


def concatenate_candidates(groups: Iterable[Candidates]) -> Candidates:
    """Concatenate groups of candidates.

    Args:
        groups: One or more groups with the same mask resolution.

    Returns:
        All candidates, in order.
    """
    return Candidates(*map(torch.cat, zip(*groups, strict=True)))
