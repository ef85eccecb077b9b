"""The object scorer: it scores each candidate alone, then again given those that it overlaps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.dense_head.network import build_gelu_mlp

HIDDEN_WIDTH = 64
RELATION_FEATURE_COUNT = 9
INITIAL_LOGIT = -2.0


class ScorerInputs(NamedTuple):
    """What the scorer reads of N candidates.

    Attributes:
        features: [N, F], which describe each candidate and its class.
        competitor_features: [N, F'], which describe the other classes of the list.
        intersections: [N, N], in mask cells. The diagonal has the areas.
        is_used: [N], 0 for an unused slot and otherwise 1.
        is_same_class: [N, N], 1 for two different candidates of one class.
        is_competitor: [N, N], 1 for candidates of two classes that exclude each other.
    """

    features: Tensor
    competitor_features: Tensor
    intersections: Tensor
    is_used: Tensor
    is_same_class: Tensor
    is_competitor: Tensor

    def compute_overlaps(self) -> tuple[Tensor, Tensor]:
        """Return the IoUs [N, N], and the fraction [N, N] of each row's mask in each column's."""
        areas = self.intersections.amax(1, keepdim=True).clamp(min=1)
        return self.intersections / (
            areas + areas.T - self.intersections
        ), self.intersections / areas


def _compute_relation_features(inputs: ScorerInputs, scores: Tensor) -> Tensor:
    """Summarize the `scores` [N] of each candidate's duplicates, containers and members."""
    ious, containment = inputs.compute_overlaps()
    leads = (scores - scores[:, None]).relu()
    features = [scores]
    for relation in (inputs.is_same_class, inputs.is_competitor):
        features += [
            (relation * ious * scores).amax(1),
            (relation * containment * scores).amax(1),
            (relation * containment * leads).amax(1),
            (relation * (containment.T - ious) * scores).sum(1).log1p(),
        ]
    return 4 * torch.stack(features, 1)


class ObjectScorer(nn.Module):
    """Maps candidates to the logits of their scores.

    The second pass can tell a group from its members, and a fragment from the object beside it.

    Args:
        feature_count: F + F' of `ScorerInputs`.
    """

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(feature_count, HIDDEN_WIDTH)
        self.first_pass = nn.Linear(HIDDEN_WIDTH, 1)
        self.second_pass = build_gelu_mlp(HIDDEN_WIDTH + RELATION_FEATURE_COUNT, HIDDEN_WIDTH, 1)

    def forward(self, inputs: ScorerInputs) -> Tensor:
        """Score the candidates.

        Args:
            inputs: The N candidates.

        Returns:
            [2, N], the logits of the first and the second pass.
        """
        hidden = F.gelu(self.embed(torch.cat((inputs.features, inputs.competitor_features), 1)))
        first = self.first_pass(hidden)[:, 0] + INITIAL_LOGIT
        relations = _compute_relation_features(inputs, first.detach().sigmoid() * inputs.is_used)
        residuals = self.second_pass(torch.cat((hidden, relations), 1))[:, 0]
        return torch.stack((first, first + residuals))
