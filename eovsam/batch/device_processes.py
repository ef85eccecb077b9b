"""Worker subprocesses for the additional devices of `--device a,b`."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from contextlib import closing, contextmanager

from eovsam.batch.failures import FileFailure
from eovsam.batch.file_locks import WorkerLocks
from eovsam.batch.inputs import InputFile
from eovsam.batch.lazy_model import LazyModel, SegmentOptions
from eovsam.batch.overlays import OverlayRenderer
from eovsam.batch.resume import InputDigestCache
from eovsam.batch.worker import BatchWorker
from eovsam.errors import EovsamError, InputError
from eovsam.utils.progress import console


def check_devices(devices: Sequence[str | None]) -> None:
    """Validate device names in the main process, before any subprocess starts.

    Args:
        devices: Device names. None selects the default device.

    Raises:
        InputError: A device is unknown or unavailable.
    """
    from eovsam.inference.predictors.base import resolve_device

    for device in devices:
        resolve_device(device)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run_device_worker(
    options: SegmentOptions,
    device: str | None,
    thread_count: int,
    settings_digest: str,
    renderer: OverlayRenderer,
    files: Sequence[InputFile],
) -> None:
    """Run a subprocess's worker. The main process retries and reports the files that fail here."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process terminates this one
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import torch

    torch.set_num_threads(thread_count)
    model, output_directory = LazyModel(options, device), files[0].output_directory
    try:
        if model.setup.settings_digest != settings_digest:
            raise InputError(
                f"With --precision {options.precision}, its results would differ from the first "
                "device's. Specify a precision that both support."
            )
        with WorkerLocks(output_directory) as locks:
            worker = BatchWorker(model, renderer, locks, InputDigestCache(output_directory))
            with closing(worker.process_files(files, is_subprocess=True)) as outcomes:
                for _, outcome in outcomes:
                    if isinstance(outcome, FileFailure):
                        outcome.raise_if_fatal(lambda: worker.run_self_test(output_directory))
    except (EovsamError, OSError) as error:
        console.print(f"The worker for {device} stopped. {error}", style="red")


@contextmanager
def spawn_device_workers(
    devices: Sequence[str | None],
    model: LazyModel,
    renderer: OverlayRenderer,
    files: Sequence[InputFile],
) -> Generator[None]:
    """Run one worker subprocess per device for the duration of the block.

    The subprocesses coordinate through `WorkerLocks`, like independently started workers.
    PyTorch's CPU threads are divided evenly among them and the main process.

    Args:
        devices: The devices other than the main process's.
        model: The main process's model. Each subprocess loads one with the same options.
        renderer: Draws the overlays and blurred copies.
        files: The inputs to process.
    """
    import torch

    total_thread_count = torch.get_num_threads()
    thread_count = max(total_thread_count // (len(devices) + 1), 1)
    context = multiprocessing.get_context("spawn")  # CUDA cannot be used after a fork
    processes = []
    try:
        torch.set_num_threads(thread_count)
        for device in devices:
            settings_digest = model.setup.settings_digest
            arguments = model.options, device, thread_count, settings_digest, renderer, files
            process = context.Process(target=_run_device_worker, args=arguments)
            process.start()
            processes.append(process)
        yield
    finally:
        for process in processes:
            process.terminate()
            process.join()
        torch.set_num_threads(total_thread_count)
