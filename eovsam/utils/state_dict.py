"""State dict operations: key selection, renaming, fingerprinting and strict loading."""

import hashlib
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from eovsam.errors import WeightsError

StateDict = dict[str, Tensor]
RenameRules = Sequence[tuple[str, str]]  # (regular expression, replacement) pairs
MAX_LISTED_KEYS = 4  # per category in an error message


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> StateDict:
    """Select the tensors of one submodule.

    Args:
        tensors: A state dict.
        prefix: Key prefix, including any trailing dot.

    Returns:
        The entries whose key starts with `prefix`, with the prefix removed.
    """
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def rename_key(key: str, rules: RenameRules) -> str:
    """Apply every rename rule to one key, in order.

    Args:
        key: A state dict key.
        rules: Pattern and replacement pairs for `re.sub`.

    Returns:
        The renamed key.
    """
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def rename_keys(tensors: Mapping[str, Tensor], rules: RenameRules) -> StateDict:
    """Apply `rename_key` to every key.

    Args:
        tensors: A state dict.
        rules: Pattern and replacement pairs for `re.sub`.

    Returns:
        A new state dict that references the same tensors.
    """
    return {rename_key(key, rules): tensor for key, tensor in tensors.items()}


def compute_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Compute a hash that identifies a set of weights without reading all values.

    The hash covers each tensor's key, shape and last 256 values, cast to fp16 so that fp16 and
    fp32 copies match. Weights files store it, so the algorithm must never change.

    Args:
        tensors: A state dict on the CPU.

    Returns:
        16 hexadecimal digits.
    """
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key}{tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1)[-256:].to(torch.float16).contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def _format_keys(keys: Iterable[str]) -> str:
    sorted_keys = sorted(keys)
    omitted_count = len(sorted_keys) - MAX_LISTED_KEYS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(sorted_keys[:MAX_LISTED_KEYS]) + suffix


def check_shapes(
    tensors: Mapping[str, Tensor], expected: Mapping[str, Sequence[int]], source: str
) -> None:
    """Check that a state dict has exactly the expected keys and shapes.

    Args:
        tensors: The state dict to check.
        expected: The expected shape of each key.
        source: Name of the file or model that `tensors` came from, for the error message.

    Raises:
        WeightsError: A key is missing or unexpected, or a shape differs.
    """
    mismatches = {
        "missing": expected.keys() - tensors.keys(),
        "unexpected": tensors.keys() - expected.keys(),
        "mismatched": {
            f"{key} has shape {list(tensor.shape)}, expected {list(expected[key])}"
            for key, tensor in tensors.items()
            if key in expected and tuple(tensor.shape) != tuple(expected[key])
        },
    }
    details = "; ".join(
        f"{category} tensors: {_format_keys(keys)}" for category, keys in mismatches.items() if keys
    )
    if details:
        raise WeightsError(
            f"{source} does not match the model ({details}). "
            "Check that it is the right file, or download it again."
        )


def get_state_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Get the shapes of a module's parameters and persistent buffers.

    Args:
        module: A module on any device, including the meta device.

    Returns:
        The shape of each state dict key.
    """
    return {key: tensor.shape for key, tensor in module.state_dict().items()}


class _SkipInitMode(TorchFunctionMode):
    """Turns the functions of `torch.nn.init` into no-ops."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


@contextmanager
def skip_parameter_init() -> Generator[None]:
    """Construct modules on the meta device without initializing them, for `assign_state_dict`.

    The meta device alone would suffice, but random initialization on it imports SymPy, which is
    slow.
    """
    with torch.device("meta"), _SkipInitMode():
        yield


def assign_state_dict(module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Load a state dict strictly, by reference rather than by copying.

    Args:
        module: Usually constructed under `skip_parameter_init`.
        tensors: The tensors that become the module's parameters and buffers.
        source: Name of the file or model that `tensors` came from, for the error message.

    Raises:
        WeightsError: The keys or shapes of `tensors` differ from the module's.
    """
    check_shapes(tensors, get_state_shapes(module), source)
    module.load_state_dict(tensors, assign=True)
