"""Helpers that run tools/train_net.py with a tiny network on the real frozen models."""

import json
import logging
import os
import signal
import socket
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
from detectron2.utils.logger import setup_logger

from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides
from eovsam.engine.main import main
from tests.engine.forked_scripts import ForkedScript

REPOSITORY_ROOT = Path(__file__).parents[2]
TRAIN_NET_SCRIPT = str(REPOSITORY_ROOT / "tools" / "train_net.py")
TINY_OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "MODEL.PRECISION": "fp32",
    "MODEL.NETWORK.WIDTH": 48,
    "MODEL.NETWORK.MASK_WIDTH": 16,
    "MODEL.NETWORK.FEED_FORWARD_WIDTH": 32,
    "MODEL.NETWORK.QUERIES": 9,
    "MODEL.NETWORK.SIZE": 64,
    "INPUT.IMAGE_SIZE": 32,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.CHECKPOINT_PERIOD": 2,
}
# For tests that need no real backbone.
MEAN_COLOR_OVERRIDES = "MODEL.NETWORK.BACKBONE", "mean-color", "MODEL.NETWORK.DECODER_LAYERS", 2
# Each pytest process starts at another port, and never repeats one.
_CANDIDATE_PORTS = iter(range(10_000 + os.getpid() % 200 * 100, 32_768))


def flatten_overrides(overrides):
    """Convert {key: value} to alternating keys and values."""
    return list(chain.from_iterable(overrides.items()))


def build_arguments(dataset_directory, output_directory, *extra_arguments):
    """Build the command line of a tiny run on the synthetic shapes."""
    arguments = (
        *("--config", "eovsam_lite.yaml"),
        *flatten_overrides(TINY_OVERRIDES),
        *get_shapes_overrides(dataset_directory),
        *("OUTPUT_DIR", output_directory),
        *extra_arguments,
    )
    return list(map(str, arguments))


def reset_loggers():
    """Remove the handlers that each run adds, which would outlive pytest's captured output."""
    setup_logger.cache_clear()
    for name in ("eovsam", "detectron2"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True


def run_train_net(*arguments):
    """Run train_net.py in this process."""
    try:
        main(list(map(str, arguments)))
    finally:
        reset_loggers()


def start_train_net(*arguments, **options):
    """Start train_net.py in a new process group. `options` are those of `ForkedScript`."""
    return ForkedScript([TRAIN_NET_SCRIPT, *arguments], **options)


def find_free_port():
    """Return an unused port below the ephemeral range, which other sockets cannot be assigned."""
    for port in _CANDIDATE_PORTS:
        with suppress(OSError), socket.create_server(("", port)):
            return port
    raise AssertionError("Every candidate port is in use.")


def wait_for_all(scripts, expected_status=0):
    """Check the exit status of `ForkedScript`s that depend on each other, and return their logs."""
    try:
        for script in scripts:
            if script.wait()[0] != expected_status:
                break
    finally:
        for script in scripts:
            script.send_signal(signal.SIGABRT)  # prints the stacks of any that are still running
    results = [script.wait() for script in scripts]
    assert all(status == expected_status for status, _ in results), "\n".join(
        f"Script {index} has exit status {status}, expected {expected_status}:\n{log}"
        for index, (status, log) in enumerate(results)
    )
    return [log for _, log in results]


def wait_for_exit(script, expected_status=0):
    """Check the exit status of a `ForkedScript`, and return its log."""
    return wait_for_all([script], expected_status)[0]


def use_offline_wandb(monkeypatch, directory):
    """Keep wandb from contacting any server, and from writing outside `directory`."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(directory / "wandb_home"))


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())


def assert_final_checkpoints_equal(actual_directory, expected_directory):
    actual = read_checkpoint(actual_directory / "model_final.safetensors")
    expected = read_checkpoint(expected_directory / "model_final.safetensors")
    torch.testing.assert_close(actual.model, expected.model, rtol=0, atol=0)
    assert actual.trainer == expected.trainer
