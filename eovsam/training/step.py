"""One optimizer step, with gradient accumulation, DDP, loss scaling and gradient clipping."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from eovsam.structures.targets import GlobalBatchCounts
from eovsam.training.module import Example


class StepReport(NamedTuple):
    """The metrics of one training step.

    Attributes:
        losses: The losses of the global batch, by name.
        gradient_norm: The norm before clipping. If it is not finite, every rank skipped the step.
    """

    losses: dict[str, float]
    gradient_norm: float


def _sum_over_ranks(values: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def compute_global_batch_size(
    examples: Sequence[Example], max_targets: int, device: torch.device
) -> GlobalBatchCounts:
    """Count the images and targets of all ranks. Every rank must call this.

    Args:
        examples: This rank's shard of the global batch.
        max_targets: The limit on targets per image, which is the number of queries.
        device: The device for the all-reduce.

    Returns:
        The size of the global batch.
    """
    target_count = sum(min(len(example["targets"]), max_targets) for example in examples)
    counts = [len(examples), target_count]
    if dist.is_initialized():
        counts = _sum_over_ranks(torch.tensor(counts, device=device)).tolist()
    return GlobalBatchCounts(*counts)


def split_micro_batches(examples: Sequence[Example], max_size: int) -> Iterator[list[Example]]:
    """Yield micro-batches of equal image shape, because padding would change the outputs."""
    for shape in dict.fromkeys(example["image"].shape for example in examples):
        group = [example for example in examples if example["image"].shape == shape]
        yield from (group[i : i + max_size] for i in range(0, len(group), max_size))


class TrainStep:
    """Callable that trains on one global batch. It uses DDP if a process group is initialized.

    Args:
        model: Maps a list of examples to a dict of losses, each a mean over the examples.
        optimizer: The optimizer of the model's parameters.
        max_targets: The limit on targets per image, which is the number of queries.
        images_per_pass: The maximum size of a micro-batch.
        max_gradient_norm: The global norm to which gradients are clipped.
        scale_losses: Use dynamic loss scaling, which fp16 requires.

    Attributes:
        before_last_backward: If set, it is called after each step's last forward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_targets: int,
        images_per_pass: int = 4,
        max_gradient_norm: float = 0.1,
        scale_losses: bool = False,
    ) -> None:
        self.model = model.train()
        self.optimizer = optimizer
        self.max_targets = max_targets
        self.images_per_pass = images_per_pass
        self.max_gradient_norm = max_gradient_norm
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.scaler = torch.GradScaler(self.device.type, enabled=scale_losses)
        self.ddp_model = DistributedDataParallel(model) if dist.is_initialized() else None
        self.before_last_backward: Callable[[], None] | None = None

    def compute_gradients(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Set each parameter's `grad` to the global batch's gradient, times the loss scale.

        Args:
            examples: This rank's shard of the global batch.

        Returns:
            The scalar losses of the global batch by name, detached and still on the device.
        """
        if not self.model.training:  # `train()` visits every module, during which a GPU is idle
            self.model.train()
        for parameter in self.parameters:
            parameter.grad = None
        batch = compute_global_batch_size(examples, self.max_targets, self.device)
        world_size = dist.get_world_size() if self.ddp_model else 1
        micro_batches = list(split_micro_batches(examples, self.images_per_pass))
        micro_batch_losses = []
        for micro_batch in micro_batches:
            is_last = micro_batch is micro_batches[-1]
            with self.ddp_model.no_sync() if self.ddp_model and not is_last else nullcontext():
                inputs = [{**example, "batch_size": batch} for example in micro_batch]
                losses = (self.ddp_model or self.model)(inputs)
                batch_fraction = len(micro_batch) / batch.image_count
                weighted = torch.stack(list(losses.values())) * batch_fraction
                if is_last and self.before_last_backward:
                    self.before_last_backward()
                # DDP averages the gradients over ranks; `world_size` turns that into a sum.
                self.scaler.scale(weighted.sum() * world_size).backward()
            micro_batch_losses.append(weighted.detach())
        total_losses = _sum_over_ranks(torch.stack(micro_batch_losses).sum(0))
        return dict(zip(losses, total_losses, strict=True))

    def __call__(self, examples: Sequence[Example]) -> StepReport:
        """Compute and clip the gradients, and update the parameters if the gradients are finite.

        Args:
            examples: This rank's shard of the global batch.

        Returns:
            The step's losses and gradient norm.
        """
        losses = self.compute_gradients(examples)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.max_gradient_norm, foreach=True)
        # Skipping a step requires the norm on the host, so the losses share its transfer.
        gradient_norm, *loss_values = torch.stack([norm, *losses.values()]).tolist()
        if math.isfinite(gradient_norm):
            self.scaler.step(self.optimizer)
        self.scaler.update()
        return StepReport(dict(zip(losses, loss_values, strict=True)), gradient_norm)
