"""Runs scripts in processes forked from a server that has already imported PyTorch and eovsam.

A new interpreter spends seconds on those imports. Importing this module also registers the backbone
"mean-color", which has no weights to load.
"""

import faulthandler
import gc
import logging
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import threading
from contextlib import suppress
from functools import partial

import torch
import torch.distributed.run
import torch.multiprocessing
import torch.utils.tensorboard
from detectron2.utils import comm

import eovsam.cli.main
import eovsam.engine.main  # noqa: F401
from eovsam.modeling import find_backbone, register_backbone
from tests.tiny_model import MeanColorBackbone

PROCESS_TIMEOUT_SECONDS = 300


@register_backbone("mean-color")
class RegisteredMeanColorBackbone(MeanColorBackbone):
    text_tower = find_backbone("siglip2-dinov2").text_tower
    can_jitter_positions = True

    def forward(self, pixels, jitter_positions=False):
        return super().forward(pixels)


def spawn_from_fork_server(monkeypatch):
    """Make `torch.multiprocessing.spawn` in the test's process use the preloaded fork server."""
    multiprocessing.set_forkserver_preload([__name__])
    spawn = partial(torch.multiprocessing.start_processes, start_method="forkserver")
    monkeypatch.setattr(torch.multiprocessing, "spawn", spawn)


def _pause_at_log_message(text, control_pipe):
    """Block rank 0 at its first log message that contains `text`, until the test resumes it."""
    create_record = logging.getLogRecordFactory()

    def create_record_and_pause(*args, **kwargs):
        record = create_record(*args, **kwargs)
        if text in record.getMessage() and comm.is_main_process():
            logging.setLogRecordFactory(create_record)
            control_pipe.send(None)
            control_pipe.recv()
        return record

    logging.setLogRecordFactory(create_record_and_pause)


def _run_script(argv, environment, pipes, network_namespace, max_file_bytes, pause_text):
    os.setsid()
    gc.freeze()
    output_pipe, control_pipe = pipes
    for descriptor in (1, 2):
        os.dup2(output_pipe.fileno(), descriptor)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.clear()
    # torchrun must not fork: its TCPStore thread may hold a lock, on which the child then blocks.
    os.environ.update(environment, PET_RUN_PATH="1", PET_START_METHOD="forkserver")
    multiprocessing.set_forkserver_preload([__name__])
    if network_namespace:
        with open(f"/run/netns/{network_namespace}") as file:
            os.setns(file, os.CLONE_NEWNET)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    if pause_text:
        _pause_at_log_message(pause_text, control_pipe)
    torch.set_num_threads(1)
    torch.multiprocessing.spawn = partial(
        torch.multiprocessing.start_processes, start_method="fork"
    )
    if argv[:2] == ["-m", "torch.distributed.run"]:
        torch.distributed.run.main(argv[2:])  # as `__main__`, its functions cannot be pickled
    elif argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__")
    else:
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")


class ForkedScript:
    """Runs `python *argv` in a new process group. The ranks that it spawns are also forked.

    After `PROCESS_TIMEOUT_SECONDS`, every process of the group prints its stacks and aborts.
    """

    def __init__(
        self, argv, environment=None, network_namespace=None, max_file_bytes=None, pause_text=None
    ):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        output_reader, output_writer = context.Pipe(duplex=False)
        self._control_pipe, child_control_pipe = context.Pipe()
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {})
        self._process = context.Process(
            target=_run_script,
            args=(list(map(str, argv)), environment, (output_writer, child_control_pipe)),
            kwargs={
                "network_namespace": network_namespace,
                "max_file_bytes": max_file_bytes,
                "pause_text": pause_text,
            },
        )
        with output_writer, child_control_pipe:
            self._process.start()
        # A process that blocks on a full pipe would also block the other ranks.
        self._log = ""
        self._log_thread = threading.Thread(target=self._read_log, args=[output_reader])
        self._timer = threading.Timer(PROCESS_TIMEOUT_SECONDS, self.send_signal, [signal.SIGABRT])
        for thread in (self._log_thread, self._timer):
            thread.daemon = True
            thread.start()

    def _read_log(self, pipe):
        with pipe, open(pipe.fileno(), errors="replace", closefd=False) as file:
            self._log = file.read()

    def send_signal(self, signal_number):
        """Send a signal to the process group, unless all of its processes have exited."""
        if self._log_thread.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal_number)

    def wait_for_pause(self):
        """Wait until rank 0 blocks at `pause_text`."""
        try:
            self._control_pipe.recv()
        except EOFError:
            status, log = self.wait()
            raise AssertionError(f"Exit status {status} before `pause_text`:\n{log}") from None

    def resume(self):
        self._control_pipe.send(None)

    def wait(self):
        """Wait for every process of the group, and return the exit status and the output."""
        self._log_thread.join()
        self._process.join()
        self._timer.cancel()
        return self._process.exitcode, self._log
