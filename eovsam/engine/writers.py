"""The hook that writes the logs of a run, and the writer for Weights & Biases."""

import uuid
from collections.abc import Callable
from pathlib import Path

import torch
import yaml
from detectron2.config import CfgNode
from detectron2.engine.hooks import PeriodicWriter
from detectron2.utils.events import EventWriter, get_event_storage
from torchvision.transforms.functional import to_pil_image

from eovsam.errors import EovsamError
from eovsam.utils.atomic_files import write_atomically

SMOOTHING_WINDOW_STEPS = 20  # as in detectron2's writers
WANDB_RUN_ID_FILE_NAME = "wandb_run_id"


class WandbWriter(EventWriter):
    """Sends the scalars and images that TensorBoard gets to Weights & Biases.

    It must precede detectron2's TensorBoard writer, which removes the images from the storage.

    Args:
        cfg: The config, with WANDB.PROJECT. wandb reads its other settings from the environment.
        is_resumed: Whether to continue the W&B run whose id is stored in OUTPUT_DIR.

    Raises:
        EovsamError: If wandb cannot start the run, for example without a login.
    """

    def __init__(self, cfg: CfgNode, is_resumed: bool) -> None:
        import wandb

        id_path = Path(cfg.OUTPUT_DIR) / WANDB_RUN_ID_FILE_NAME
        if not (is_resumed and id_path.exists()):
            with write_atomically(id_path) as temporary_path:
                temporary_path.write_text(uuid.uuid4().hex)
        try:
            self._run = wandb.init(
                project=cfg.WANDB.PROJECT,
                id=id_path.read_text().strip(),
                name=id_path.parent.resolve().name,
                dir=cfg.OUTPUT_DIR,
                config=yaml.safe_load(cfg.dump()),
                resume="allow",
            )
        except wandb.Error as error:
            raise EovsamError(
                f"Cannot log to WANDB.PROJECT {cfg.WANDB.PROJECT!r}: {error} Run `wandb login`, or "
                "set WANDB_MODE=offline."
            ) from error
        # wandb drops rows whose own step decreases, as it would after resuming from a checkpoint.
        self._run.define_metric("*", step_metric="iteration")
        self._last_written_iteration = -1

    def write(self) -> None:
        """Log the values that are newer than the previous call's, one row for each iteration."""
        import wandb

        storage = get_event_storage()
        rows: dict[int, dict[str, object]] = {}
        scalars = storage.latest_with_smoothing_hint(SMOOTHING_WINDOW_STEPS)
        for name, (value, iteration) in scalars.items():
            if iteration > self._last_written_iteration:
                rows.setdefault(iteration, {})[name] = value
        self._last_written_iteration = max(rows, default=self._last_written_iteration)
        for name, pixels, iteration in storage._vis_data:
            # `put_image` takes [C, H, W], either uint8 or float in [0, 1].
            image = to_pil_image(torch.as_tensor(pixels))
            rows.setdefault(iteration, {})[name] = wandb.Image(image)
        for iteration, row in sorted(rows.items()):
            self._run.log(row | {"iteration": iteration})

    def close(self) -> None:
        """Flush and finish the W&B run."""
        self._run.finish()


class LazyPeriodicWriter(PeriodicWriter):
    """A `PeriodicWriter` that builds its writers when training starts, so a dry run opens none.

    Args:
        build_writers: Returns the writers.
    """

    def __init__(self, build_writers: Callable[[], list[EventWriter]]) -> None:
        super().__init__([])
        self._build_writers = build_writers

    def before_train(self) -> None:
        """Build the writers."""
        self._writers = self._build_writers()
