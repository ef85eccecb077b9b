"""Weighted multinomial logistic regression, which fits every linear probe."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from eovsam.inference.concept_bank.linear_probe import UNSUPPORTED_CLASS_BIAS
from eovsam.runtime.packed_linear import matmul_transposed

LBFGS_ITERATIONS = 20


def fit_logistic_regression(
    features: Tensor, targets: Tensor, l2_penalties: Sequence[float]
) -> list[Tensor]:
    """Fit a softmax classifier with L-BFGS for each penalty, warm-starting from the previous fit.

    Args:
        features: [P, C] float32 on the CPU.
        targets: [P, classes] non-negative weight of each point as each class. A class whose total
            weight is 0 gets the bias `UNSUPPORTED_CLASS_BIAS`.
        l2_penalties: The L2 coefficients. The bias is not penalized.

    Returns:
        For each penalty, [classes, C + 1] weights with the bias last.
    """
    mean = features.mean(0)
    centered, targets = (features - mean).contiguous(), targets / targets.sum()
    fixed_bias = UNSUPPORTED_CLASS_BIAS * (targets.sum(0) == 0)
    centered_transposed, point_weights = centered.T.contiguous(), targets.sum(1, keepdim=True)
    weights, bias = torch.zeros(len(fixed_bias), len(mean)), torch.zeros(len(fixed_bias))

    def compute_loss_and_gradients(l2_penalty: float) -> Tensor:
        logits = matmul_transposed(centered, weights, LBFGS_ITERATIONS) + (bias + fixed_bias)
        log_probabilities = logits.log_softmax(1)
        logit_gradients = log_probabilities.exp() * point_weights - targets
        weight_gradients = matmul_transposed(
            centered_transposed, logit_gradients.T, LBFGS_ITERATIONS
        )
        weights.grad = weight_gradients.T.contiguous() + l2_penalty * weights
        bias.grad = logit_gradients.sum(0)
        return l2_penalty / 2 * weights.square().sum() - (targets * log_probabilities).sum()

    fitted_weights = []
    for l2_penalty in l2_penalties:
        optimizer = torch.optim.LBFGS(
            [weights, bias], max_iter=LBFGS_ITERATIONS, line_search_fn="strong_wolfe"
        )
        optimizer.step(partial(compute_loss_and_gradients, l2_penalty))
        uncentered_bias = bias + fixed_bias - weights @ mean
        fitted_weights.append(torch.cat((weights, uncentered_bias[:, None]), 1))
    return fitted_weights
