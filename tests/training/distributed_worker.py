"""The worker of the two-process tests. Spawned processes import it, so it is not a test module."""

import math

import torch
import torch.distributed as dist

from eovsam.structures.predictions import Features
from tests.tiny_model import build_example, build_train_step

BATCHES = {
    "uneven": [
        build_example(0, 5),
        build_example(1, 1),
        build_example(2, 3, (64, 48)),
        build_example(3, 0),
        build_example(4, 2),
    ],
    "one_empty_rank": [build_example(5, 4), build_example(6, 0)],
    "empty": [build_example(7, 0), build_example(8, 0)],
}


def compute_losses_and_gradients(step, examples):
    """Return each parameter's gradient by name, and the losses under "losses"."""
    losses = step.compute_gradients(examples)
    gradients = {name: parameter.grad for name, parameter in step.model.named_parameters()}
    return {"losses": losses} | gradients


def save_gradients(output_directory):
    """Save this rank's gradients for each batch, and whether NaNs on rank 1 skip its step."""
    rank = dist.get_rank()
    for name, batch in BATCHES.items():
        step = build_train_step(images_per_pass=1)
        gradients = compute_losses_and_gradients(step, batch[rank::2])
        torch.save(gradients, output_directory / f"{name}{rank}.pt")
    if rank == 1:
        step.model.model.backbone.register_forward_hook(
            lambda module, inputs, features: Features(*(x * torch.nan for x in features))
        )
    initial_parameters = [parameter.clone() for parameter in step.model.parameters()]
    norm = step(BATCHES["uneven"][rank::2]).gradient_norm
    is_unchanged = all(map(torch.equal, initial_parameters, step.model.parameters(), strict=True))
    torch.save(is_unchanged and not math.isfinite(norm), output_directory / f"skipped{rank}.pt")
