"""Saving and resuming a training run, in eovsam's safetensors format."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from eovsam.checkpoint.safetensors_format import read_checkpoint, save_checkpoint
from eovsam.checkpoint.stored_model import LAST_CHECKPOINT_FILE_NAME
from eovsam.engine.meta_arch import EOVSAMMetaArch
from eovsam.errors import WeightsError
from eovsam.training.optimizers import get_optimizer_state, load_optimizer_state
from eovsam.training.step import TrainStep
from eovsam.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)


class Checkpointer:
    """Saves and restores the training state. detectron2's hooks can call its `save`.

    Args:
        model: The model in training.
        train_step: The owner of the optimizer and the gradient scaler.
        save_dir: The directory that checkpoints are written to.
        seed: The run's random seed. `resume` replaces it with the stored one.

    Attributes:
        completed_steps: The number of finished steps. The trainer increments it.
    """

    def __init__(
        self, model: EOVSAMMetaArch, train_step: TrainStep, save_dir: Path, seed: int
    ) -> None:
        self.model = model
        self.train_step = train_step
        self.save_dir = save_dir
        self.seed = seed
        self.completed_steps = 0
        self._saved_steps = 0

    def resume(self, path: Path) -> None:
        """Restore the optimizer, the gradient scaler, the seed and the step count.

        Args:
            path: A training checkpoint, whose weights the model has already loaded.

        Raises:
            WeightsError: If the file has no training state.
        """
        checkpoint = read_checkpoint(path) if path.suffix == ".safetensors" else None
        if checkpoint is None or checkpoint.trainer is None:
            raise WeightsError(
                f"Cannot resume from {path}: it has no EOVSAMTrainer state. Pass it as "
                "MODEL.WEIGHTS, with another OUTPUT_DIR."
            )
        self.completed_steps = self._saved_steps = checkpoint.trainer["steps"]
        self.seed = checkpoint.trainer["seed"]
        parameter_names = self.model.get_stored_parameter_names()
        load_optimizer_state(self.train_step.optimizer, parameter_names, checkpoint.optimizer)
        if checkpoint.trainer["scaler"]:
            self.train_step.scaler.load_state_dict(checkpoint.trainer["scaler"])
        logger.info("Resuming from %s, after %d steps.", path, self.completed_steps)

    def save(self, name: str, **_: Any) -> None:
        """Write a checkpoint and update `last_checkpoint`, on the main process only.

        Args:
            name: The file name, without its suffix.
            **_: Extra state from detectron2's hooks, which is ignored.
        """
        self._saved_steps = self.completed_steps
        if not comm.is_main_process():
            return
        path = self.save_dir / f"{name}.safetensors"
        parameter_names = self.model.get_stored_parameter_names()
        checkpoint = replace(
            self.model.to_checkpoint(),
            optimizer=get_optimizer_state(self.train_step.optimizer, parameter_names),
            trainer={
                "steps": self.completed_steps,
                "seed": self.seed,
                "scaler": self.train_step.scaler.state_dict(),
            },
        )
        save_checkpoint(checkpoint, path)
        with write_atomically(
            self.save_dir / LAST_CHECKPOINT_FILE_NAME, durable=True
        ) as temporary_path:
            temporary_path.write_text(path.name)
        logger.info("Saved %s", path)

    def save_progress(self) -> None:
        """Save a checkpoint named after the last finished iteration, unless it is already saved."""
        if self.completed_steps > self._saved_steps:
            self.save(f"model_{self.completed_steps - 1:07d}")
