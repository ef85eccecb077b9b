"""Optimizer construction, and conversion of optimizer state to and from named tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from eovsam.errors import WeightsError
from eovsam.runtime.precision import has_native_bf16
from eovsam.training.muon import Float32Muon

# A matrix with a smaller dimension is an input or output layer, for which Muon is unsuitable.
MIN_MUON_DIMENSION = 16


class JointOptimizer(Optimizer):
    """Presents several optimizers as the single one that trainers and LR schedulers expect.

    Args:
        *optimizers: Optimizers of disjoint sets of parameters.
    """

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = optimizers
        super().__init__([group for child in optimizers for group in child.param_groups], {})
        for child in optimizers:
            child.state = self.state

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Step each optimizer.

        Args:
            closure: Ignored.
        """
        # `load_state_dict` replaces `param_groups` and `state`, so both are rebound on each step.
        groups = iter(self.param_groups)
        for child in self.optimizers:
            child.param_groups = [next(groups) for _ in child.param_groups]
            child.state = self.state
            child.step()


def build_optimizer(
    model: nn.Module, learning_rate: float, weight_decay: float, use_muon: bool = False
) -> Optimizer:
    """Build the optimizer for a model's trainable parameters.

    Args:
        model: The model, on its training device.
        learning_rate: The base learning rate.
        weight_decay: Applied to all parameters except those of norms and embeddings.
        use_muon: Optimize the hidden weight matrices with Muon. On a device without native bf16,
            this uses `Float32Muon`.

    Returns:
        AdamW, or with `use_muon` a `JointOptimizer` of AdamW and Muon.
    """
    decay_parameters, no_decay_parameters, muon_parameters = [], [], []
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            if isinstance(module, nn.LayerNorm | nn.GroupNorm | nn.Embedding):
                no_decay_parameters.append(parameter)
            elif use_muon and parameter.ndim == 2 and min(parameter.shape) >= MIN_MUON_DIMENSION:
                muon_parameters.append(parameter)
            else:
                decay_parameters.append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": decay_parameters},
        {"params": no_decay_parameters, "weight_decay": 0.0},
    ]
    adamw = AdamW(groups, learning_rate, weight_decay=weight_decay, fused=True)
    if not use_muon:
        return adamw
    is_bf16_native = all(has_native_bf16(parameter.device) for parameter in muon_parameters)
    muon_class = Muon if is_bf16_native else Float32Muon
    muon = muon_class(muon_parameters, learning_rate, weight_decay, adjust_lr_fn="match_rms_adamw")
    return JointOptimizer(adamw, muon)


def _iter_named_parameters(
    optimizer: Optimizer, parameter_names: Mapping[Tensor, str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield each trainable parameter with a name such as `AdamW/decoder.norm.weight`."""
    for child in optimizer.optimizers if isinstance(optimizer, JointOptimizer) else [optimizer]:
        # Both Muon classes use one name, so that a checkpoint resumes on any device.
        algorithm = "Muon" if isinstance(child, Float32Muon) else type(child).__name__
        for group in child.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    yield f"{algorithm}/{parameter_names[parameter]}", parameter


def get_optimizer_state(
    optimizer: Optimizer, parameter_names: Mapping[Tensor, str]
) -> dict[str, Tensor]:
    """Flatten an optimizer's per-parameter state for a checkpoint.

    Args:
        optimizer: The optimizer.
        parameter_names: The name of each trainable parameter.

    Returns:
        The state tensors, not copied, under keys such as `AdamW/decoder.norm.weight/exp_avg`.
    """
    return {
        f"{name}/{state_name}": tensor
        for name, parameter in _iter_named_parameters(optimizer, parameter_names)
        for state_name, tensor in optimizer.state[parameter].items()
    }


def load_optimizer_state(
    optimizer: Optimizer, parameter_names: Mapping[Tensor, str], state: Mapping[str, Tensor]
) -> None:
    """Copy a checkpoint's state into an optimizer.

    Args:
        optimizer: Modified in place.
        parameter_names: The name of each trainable parameter.
        state: A result of `get_optimizer_state`.

    Raises:
        WeightsError: If `state` covers a parameter that `optimizer` does not train, or trains with
            a different algorithm.
    """
    parameters = dict(_iter_named_parameters(optimizer, parameter_names))
    for key, tensor in state.items():
        name, _, state_name = key.rpartition("/")
        if name not in parameters:
            raise WeightsError(
                f"The checkpoint has optimizer state for {name}, but this config does not train "
                "that parameter with that optimizer. Resume with the original run's "
                "SOLVER.OPTIMIZER and MODEL.PROTOCOL."
            )
        parameter = parameters[name]
        optimizer.state[parameter][state_name] = tensor.to(parameter.device, copy=True)
