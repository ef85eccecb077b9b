"""Logging to Weights & Biases, in its offline mode, compared with the TensorBoard events."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.engine.helpers import (
    MEAN_COLOR_OVERRIDES,
    build_arguments,
    run_train_net,
    use_offline_wandb,
)


@pytest.fixture
def logged_rows(tmp_path, monkeypatch):
    """Put wandb in offline mode, and return a list of each (run id, row) that it accepts."""
    use_offline_wandb(monkeypatch, tmp_path)
    import wandb

    rows, log = [], wandb.Run.log

    def record_row(run, row):
        log(run, row)
        rows.append((run.id, row))

    monkeypatch.setattr(wandb.Run, "log", record_row)
    yield rows
    wandb.teardown()


def test_wandb_gets_tensorboard_scalars_and_images_and_resumes(shapes, tmp_path, logged_rows):
    overrides = *MEAN_COLOR_OVERRIDES, "WANDB.PROJECT", "shapes", "VIS_PERIOD", 2
    for step_count in (2, 4):
        arguments = build_arguments(shapes, tmp_path, *overrides, "SOLVER.MAX_ITER", step_count)
        run_train_net("--resume", *arguments)

    assert {run_id for run_id, _ in logged_rows} == {(tmp_path / "wandb_run_id").read_text()}
    values = {(name, row["iteration"]): row[name] for _, row in logged_rows for name in row}
    events = EventAccumulator(str(tmp_path), {"images": 0, "scalars": 0}).Reload()
    for name in events.Tags()["scalars"]:
        for event in events.Scalars(name):
            assert values[name, event.step] == pytest.approx(event.value, nan_ok=True), name
    assert [event.step for event in events.Images("train/targets_and_predictions")] == [1, 3]
    image_keys = [(name, x.step) for name in events.Tags()["images"] for x in events.Images(name)]
    assert values.keys() >= set(image_keys)
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/images/train/*.png"))
