"""Muon with fp32 orthogonalization, for devices that only emulate bf16."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon

# From this ratio of its sides on, a matrix takes fewer operations in `_iterate_on_gram_matrices`.
MIN_GRAM_ASPECT_RATIO = 2


def _iterate_on_gram_matrices(x: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Run the iteration on wide `x` [B, rows, cols], with only two products that involve `cols`.

    Each step multiplies `x` by a polynomial P of its Gram matrix, which then becomes P G P.
    """
    a, b, c = group["ns_coefficients"]
    gram, product = x @ x.mT, None
    for step in range(group["ns_steps"]):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        product = polynomial if product is None else polynomial @ product
        if step + 1 < group["ns_steps"]:
            gram = polynomial @ gram @ polynomial
    return x if product is None else product @ x


def _orthogonalize_matrices(matrices: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Run `group`'s Newton-Schulz iteration on `matrices` [B, rows, cols], in their dtype."""
    a, b, c = group["ns_coefficients"]
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    # The Frobenius norm bounds the spectral norm, which must be at most 1.
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=group["eps"])
    if x.shape[2] >= MIN_GRAM_ASPECT_RATIO * x.shape[1]:
        x = _iterate_on_gram_matrices(x, group)
    else:
        for _ in range(group["ns_steps"]):
            gram = x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x


def _get_learning_rate_factor(adjust_lr_fn: str | None, rows: int, cols: int) -> float:
    """Return the shape-dependent factor that `torch.optim.Muon` documents for `adjust_lr_fn`."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, cols))
    if adjust_lr_fn == "spectral_unclamped":
        return math.sqrt(rows / cols)
    return math.sqrt(max(1, rows / cols))


class Float32Muon(Muon):
    """`torch.optim.Muon` with the Newton-Schulz iteration in fp32, batched over equal shapes.

    The base class always iterates in bf16, which is many times slower than fp32 where bf16 is
    emulated. The arguments and the state (`momentum_buffer`) are those of the base class.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_shape[parameter.shape].append(parameter)
            learning_rate = float(group["lr"])
            for shape, parameters in parameters_by_shape.items():
                directions = [self._update_momentum(parameter, group) for parameter in parameters]
                updates = _orthogonalize_matrices(torch.stack(directions).float(), group)
                step_size = learning_rate * _get_learning_rate_factor(group["adjust_lr_fn"], *shape)
                for parameter, update in zip(parameters, updates, strict=True):
                    parameter.mul_(1 - learning_rate * group["weight_decay"])
                    parameter.add_(update, alpha=-step_size)
        return loss

    def _update_momentum(self, parameter: Tensor, group: Mapping[str, Any]) -> Tensor:
        """Update the momentum buffer of `parameter`, and return the matrix to orthogonalize."""
        gradient, state = parameter.grad, self.state[parameter]
        assert gradient is not None
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        buffer = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        return gradient.lerp(buffer, group["momentum"]) if group["nesterov"] else buffer
