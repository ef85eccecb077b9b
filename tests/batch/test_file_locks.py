"""Concurrent workers on one output directory."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from eovsam.batch.file_locks import WorkerLocks
from eovsam.batch.inputs import plan_inputs
from eovsam.batch.job import BatchJob
from eovsam.batch.lazy_model import LazyModel, SegmentOptions
from eovsam.inference.pipeline import Pipeline
from eovsam.structures.vocabulary import to_vocabulary

ARGUMENTS = "images", "--classes", "cat", "--output", "out"
WIDTHS = range(10, 90)
LOCK_HOLDER_SCRIPT = """
import sys
from pathlib import Path
from eovsam.batch.file_locks import WorkerLocks
from eovsam.batch.inputs import plan_inputs

locks = WorkerLocks(Path("out"))
locks.try_acquire_input(plan_inputs([Path("images")], Path("out"))[0])
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def input_images(mocked_command):
    Path("images/cat.png").unlink()
    for width in WIDTHS:
        Image.new("RGB", (width, 9)).save(f"images/{width}.png")


def count_exported_images():
    return len(json.loads(Path("out/coco_instances/annotations.json").read_bytes())["images"])


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_workers_process_each_image_once(
    mocked_command, input_images, lite, monkeypatch, overwrite
):
    if overwrite:
        mocked_command(*ARGUMENTS)
    run_batch, processed_widths, workers = Pipeline.run_batch, [], set()
    barrier = threading.Barrier(2, timeout=60)

    def record_batch(pipeline, images):
        if pipeline not in workers:
            workers.add(pipeline)
            barrier.wait()
        processed_widths.extend(image.original.width for image in images)
        return run_batch(pipeline, images)

    def run_job(_):
        job = BatchJob(
            LazyModel(SegmentOptions(to_vocabulary("cat")), predictor=lite.predictor),
            overwrite=overwrite,
        )
        inputs = [Path("images")]
        return job.run(plan_inputs(inputs, Path("out")), inputs, ["coco_instances"])

    lite.prepare("cat")
    monkeypatch.setattr(Pipeline, "run_batch", record_batch)
    monkeypatch.setattr("eovsam.utils.progress.console.quiet", True)
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(run_job, range(2)))
    assert sorted(processed_widths) == list(WIDTHS)
    for outcome in outcomes:
        assert 0 < outcome.status_counts["segmented"] < len(WIDTHS)
        assert (outcome.failed_count, outcome.class_counts.images[0]) == (0, len(WIDTHS))
    assert count_exported_images() == len(WIDTHS)
    assert [path.name for path in Path("out/.eovsam-workers").iterdir()] == ["turn"]


def test_killed_worker_input_is_processed_by_another(mocked_command, input_images, monkeypatch):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    wait_for_input = WorkerLocks.wait_for_input
    with subprocess.Popen(
        [sys.executable, "-c", LOCK_HOLDER_SCRIPT], env=environment, **pipes
    ) as holder:

        def kill_and_wait(locks, file):
            assert len(list(Path("out/labels").glob("*.png"))) == len(WIDTHS) - 1
            holder.kill()
            wait_for_input(locks, file)

        monkeypatch.setattr(WorkerLocks, "wait_for_input", kill_and_wait)
        holder.stdout.readline()
        assert f"{len(WIDTHS)} segmented" in mocked_command(
            *ARGUMENTS, "--format", "coco_instances"
        )
    assert holder.returncode != 0
    assert count_exported_images() == len(WIDTHS)


def test_concurrent_job_with_other_settings_is_rejected(mocked_command):
    with WorkerLocks(Path("out")) as locks:
        locks.register_worker("other")
        assert "other settings is writing" in mocked_command(*ARGUMENTS, exit_code=2)
    mocked_command(*ARGUMENTS)


def test_interrupted_overwrite_resumes(mocked_command, input_images, monkeypatch):
    mocked_command(*ARGUMENTS)
    run_batch = Pipeline.run_batch

    def interrupt_last_image(pipeline, images):
        if images[0].original.width == WIDTHS[-1]:
            raise KeyboardInterrupt
        return run_batch(pipeline, images)

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "run_batch", interrupt_last_image)
        mocked_command(*ARGUMENTS, "--overwrite", exit_code=130)
    assert " done before" in mocked_command(*ARGUMENTS, "--overwrite")


def test_second_device_subprocess_processes_inputs(mocked_command, monkeypatch):
    Image.new("RGB", (9, 9)).save("images/other.png")
    acquire_input, deadline = WorkerLocks.try_acquire_input, time.monotonic() + 300

    def acquire_after_subprocess(locks, file):
        while not Path("out/overlays/other.jpg").exists():
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return acquire_input(locks, file)

    assert "Unknown device" in mocked_command(*ARGUMENTS, "--device", "cpu,gpu", exit_code=2)
    monkeypatch.setattr(WorkerLocks, "try_acquire_input", acquire_after_subprocess)
    assert "2 done by other workers" in mocked_command(*ARGUMENTS, "--device", "cpu,cpu")
    assert Image.open("out/labels/cat.png").getpixel((225, 150)) == 0
