"""Average the weights of several checkpoints of one run, as was done for the shipped `lite`."""

import argparse
import sys
from pathlib import Path

from eovsam.checkpoint.safetensors_format import Checkpoint, read_checkpoint, save_checkpoint
from eovsam.utils.state_dict import StateDict


def average_tensors(states: list[StateDict]) -> StateDict:
    """Return the mean of each float tensor. Others, such as counters, come from the first state."""
    first, *others = states
    return {
        key: sum((other[key] for other in others), tensor) / len(states)
        if tensor.is_floating_point()
        else tensor
        for key, tensor in first.items()
    }


def main() -> None:
    """Write the elementwise mean of the checkpoints' weights, without training state."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="a new .safetensors file")
    arguments = parser.parse_args()
    if arguments.output.exists():
        sys.exit(f"Error: --output {arguments.output} already exists.")
    checkpoints = list(map(read_checkpoint, arguments.checkpoints))
    first = checkpoints[0]
    for path, checkpoint in zip(arguments.checkpoints, checkpoints, strict=True):
        if checkpoint.spec != first.spec or checkpoint.extra.keys() != first.extra.keys():
            sys.exit(f"Error: {path} and {arguments.checkpoints[0]} have different model specs.")
    model = average_tensors([checkpoint.model for checkpoint in checkpoints])
    extra = average_tensors([checkpoint.extra for checkpoint in checkpoints])
    save_checkpoint(Checkpoint(first.spec, model, extra=extra), arguments.output)


if __name__ == "__main__":
    main()
