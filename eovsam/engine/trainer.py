"""The trainer: `DefaultTrainer` with exact resuming, gradient accumulation and step skipping."""

import logging
import math
import re
import signal
import time
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.modeling import build_model
from detectron2.solver import LRMultiplier
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from eovsam.data.dataset import Dataset
from eovsam.engine import loader
from eovsam.engine.catalog import (
    check_datasets,
    get_dataset_names,
    load_test_sets,
    load_training_sets,
)
from eovsam.engine.checkpointer import Checkpointer
from eovsam.engine.config import parse_architecture, select_option
from eovsam.engine.config_checks import (
    check_batch_size,
    check_inference_settings,
    check_training_settings,
)
from eovsam.engine.evaluation_loop import evaluate_on_test_sets
from eovsam.engine.evaluator import SegmentationEvaluator
from eovsam.engine.mapper import DatasetMapper, to_training_example
from eovsam.engine.meta_arch import EOVSAMMetaArch
from eovsam.engine.output_directory import (
    check_output_directory_unused,
    find_run_checkpoint,
    save_config,
)
from eovsam.engine.sample_images import log_test_predictions, log_training_batch
from eovsam.engine.schedule import build_lr_multiplier, scale_schedule
from eovsam.engine.training_setup import parse_always_named
from eovsam.engine.writers import LazyPeriodicWriter, WandbWriter
from eovsam.errors import EovsamError, InputError, require
from eovsam.runtime.experimental import is_experimental_cuda_enabled
from eovsam.training.feature_prefetch import FeaturePrefetcher
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from eovsam.utils.atomic_files import remove_temporary_files

logger = logging.getLogger(__name__)
USES_MUON_BY_OPTIMIZER = {"ADAMW": False, "MUON": True}


class EOVSAMTrainer(DefaultTrainer):
    """A `DefaultTrainer` that resumes exactly, accumulates gradients and skips non-finite steps.

    Customize it by overriding its `build_*` methods and `test`, as with `DefaultTrainer`.

    Args:
        cfg: The config. If OUTPUT_DIR has a checkpoint, it is loaded instead of MODEL.WEIGHTS.

    Raises:
        InputError: If a setting or a dataset is invalid.
        WeightsError: If the weights cannot be loaded, or are vanilla SAM 3.
    """

    def __init__(self, cfg: CfgNode) -> None:
        TrainerBase.__init__(self)  # `DefaultTrainer.__init__` needs CUDA for AMP and for DDP
        self.check_config(cfg, comm.get_world_size())
        self.cfg = cfg = scale_schedule(cfg, comm.get_world_size())
        solver_cfg = cfg.SOLVER
        self._last_checkpoint = find_run_checkpoint(cfg)
        self._training_sets, self._test_sets = self.load_training_sets(cfg), load_test_sets(cfg)
        parse_always_named(cfg, next(iter(self._training_sets.values())).vocabulary)
        if cfg.DATASETS.CHECK and not self._last_checkpoint:
            check_datasets(self._training_sets | self._test_sets)

        seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        torch.manual_seed(seed)
        model_cfg = cfg.clone()
        if self._last_checkpoint:  # it stores its architecture, so the initial weights are unused
            model_cfg.MODEL["WEIGHTS"] = str(self._last_checkpoint)
        model = self.build_model(model_cfg)
        model.is_resumed = bool(self._last_checkpoint)
        clipping_cfg = solver_cfg.CLIP_GRADIENTS
        self._trainer = TrainStep(  # `DefaultTrainer` reads `model` and `optimizer` from it
            model,
            self.build_optimizer(cfg, model),
            max_targets=model.stored_model.architecture.queries,
            images_per_pass=solver_cfg.IMS_PER_PASS,
            max_gradient_norm=clipping_cfg.CLIP_VALUE if clipping_cfg.ENABLED else torch.inf,
            scale_losses=model.training_module.dtype == torch.float16,
        )
        self.data_loader = self.build_train_loader(cfg)
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        self.checkpointer = Checkpointer(model, self._trainer, Path(cfg.OUTPUT_DIR), seed)
        self.start_iter, self.max_iter = 0, solver_cfg.MAX_ITER
        self._last_eval_results: dict[str, Any] = {}
        self._is_resumed = self._has_received_sigterm = False
        self._consecutive_skipped_steps = 0
        self.register_hooks(self.build_hooks())

    @property
    def train_step(self) -> TrainStep:
        """The callable that trains on this rank's shard of one batch."""
        return self._trainer

    @classmethod
    def check_config(cls, cfg: CfgNode, world_size: int) -> None:
        """Check the training settings, without reading a dataset or weights.

        Args:
            cfg: The config.
            world_size: The number of processes on all machines.

        Raises:
            InputError: If a setting is invalid.
            EovsamError: If WANDB.PROJECT is set and wandb is not installed.
        """
        check_inference_settings(cfg)
        check_training_settings(cfg, None if cfg.MODEL.WEIGHTS else parse_architecture(cfg))
        check_batch_size(scale_schedule(cfg, world_size), world_size)
        DatasetMapper(cfg, is_train=True)  # validates INPUT
        # A subclass that overrides these builders may accept other names.
        if cls.build_optimizer.__code__ is EOVSAMTrainer.build_optimizer.__code__:
            select_option(USES_MUON_BY_OPTIMIZER, "SOLVER.OPTIMIZER", cfg.SOLVER.OPTIMIZER.upper())
        if cls.build_lr_scheduler.__code__ is EOVSAMTrainer.build_lr_scheduler.__code__:
            build_lr_multiplier(cfg.SOLVER)
        if cfg.WANDB.PROJECT:
            require("wandb")

    @classmethod
    def load_training_sets(cls, cfg: CfgNode) -> dict[str, Dataset]:
        """Return the training sets of `cfg` by name, which DATASETS.CHECK validates."""
        return load_training_sets(cfg)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> EOVSAMMetaArch:
        """Build MODEL.META_ARCHITECTURE.

        Args:
            cfg: The config.

        Returns:
            The model, with MODEL.WEIGHTS loaded.

        Raises:
            InputError: If the meta-architecture is not `EOVSAM` or a subclass of it.
        """
        model = build_model(cfg)
        if not isinstance(model, EOVSAMMetaArch):
            raise InputError(
                "MODEL.META_ARCHITECTURE must be EOVSAM or a subclass of it, "
                f"got {cfg.MODEL.META_ARCHITECTURE!r}."
            )
        model.load_extra_weights()
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> Optimizer:
        """Build SOLVER.OPTIMIZER.

        Args:
            cfg: The config.
            model: The model whose trainable parameters are optimized.

        Returns:
            The optimizer.

        Raises:
            InputError: If SOLVER.OPTIMIZER is neither ADAMW nor MUON.
        """
        name = cfg.SOLVER.OPTIMIZER.upper()
        use_muon = select_option(USES_MUON_BY_OPTIMIZER, "SOLVER.OPTIMIZER", name)
        return build_optimizer(model, cfg.SOLVER.BASE_LR, cfg.SOLVER.WEIGHT_DECAY, use_muon)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Optimizer) -> LRScheduler:
        """Build SOLVER.LR_SCHEDULER_NAME, with a multiplicative warmup.

        Args:
            cfg: The config.
            optimizer: The optimizer whose learning rate is scheduled.

        Returns:
            The scheduler.
        """
        return LRMultiplier(optimizer, build_lr_multiplier(cfg.SOLVER), max(cfg.SOLVER.MAX_ITER, 1))

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        """Build the training loader. An override may return any iterable of batches.

        Args:
            cfg: The config.

        Returns:
            A `TrainLoader`. Only that type continues the data order exactly when resuming.
        """
        return loader.build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        """Build the loader of a test set.

        Args:
            cfg: The config.
            dataset_name: The test set.

        Returns:
            A sized iterable of this rank's batches.
        """
        return loader.build_test_loader(cfg, dataset_name)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Any:
        """Build the evaluator of a test set.

        Args:
            cfg: The config.
            dataset_name: The test set.

        Returns:
            A `SegmentationEvaluator`. An override may return any `DatasetEvaluator`, or a list.
        """
        return SegmentationEvaluator(dataset_name)

    @classmethod
    def test(
        cls,
        cfg: CfgNode,
        model: EOVSAMMetaArch,
        evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
    ) -> dict[str, Any]:
        """Evaluate a model on the test sets, and write OUTPUT_DIR/results.json.

        Args:
            cfg: The config.
            model: The model to evaluate.
            evaluators: One evaluator for each test set, or None to call `build_evaluator`.

        Returns:
            {dataset: {task: {metric: value}}}, or only the inner dict if there is one entry.

        Raises:
            InputError: If `evaluators` is combined with several TEST.ENSEMBLE_WEIGHTS.
        """
        evaluator_by_name = {}
        if evaluators is not None:
            if isinstance(evaluators, DatasetEvaluator):
                evaluators = [evaluators]
            evaluator_by_name = dict(zip(get_dataset_names(cfg, "TEST"), evaluators, strict=True))
            if (pair_count := len(cfg.TEST.ENSEMBLE_WEIGHTS)) > 1:
                raise InputError(
                    f"TEST.ENSEMBLE_WEIGHTS has {pair_count} pairs, and each needs a separate "
                    "evaluator. Override `build_evaluator` instead of passing `evaluators`."
                )

        def get_evaluator(cfg: CfgNode, name: str) -> DatasetEvaluator:
            if name in evaluator_by_name:
                return evaluator_by_name[name]
            return cls.build_evaluator(cfg, name)

        results = evaluate_on_test_sets(cfg, model, cls.build_test_loader, get_evaluator)
        return next(iter(results.values())) if len(results) == 1 else results

    def build_hooks(self) -> list[HookBase]:
        """Build the hooks for timing, the learning rate, checkpoints, evaluation and logging.

        Returns:
            The hooks, in calling order.
        """
        trainer_hooks = [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            hooks.CallbackHook(after_step=lambda trainer: trainer.save_and_evaluate()),
        ]
        if comm.is_main_process():
            trainer_hooks.append(LazyPeriodicWriter(self._build_all_writers))
        return trainer_hooks

    def _build_all_writers(self) -> list[EventWriter]:
        writers = self.build_writers()
        if self.cfg.WANDB.PROJECT:
            writers.insert(0, WandbWriter(self.cfg, self._is_resumed))
        return writers

    def resume_or_load(self, resume: bool = True) -> None:
        """Restore the training state. The model has loaded its weights in its constructor.

        Args:
            resume: Whether to continue from the last checkpoint in OUTPUT_DIR, if there is one.

        Raises:
            InputError: If `resume` is false and OUTPUT_DIR contains a checkpoint.
            WeightsError: If the checkpoint has no training state.
        """
        if not (resume and self._last_checkpoint):
            check_output_directory_unused(self.cfg)
            return
        self.checkpointer.resume(self._last_checkpoint)
        self.start_iter, self._is_resumed = self.checkpointer.completed_steps, True
        with warnings.catch_warnings(action="ignore"):  # PyTorch expects an optimizer step first
            for _ in range(self.start_iter):
                self.scheduler.step()

    def train(self) -> dict[str, Any]:
        """Train until SOLVER.MAX_ITER.

        Returns:
            The results of the last evaluation, as `test` returns them.

        Raises:
            InputError: If OUTPUT_DIR contains a checkpoint that was not resumed.
            EovsamError: After SIGTERM, an unreadable image, or too many non-finite steps.
        """
        output_directory = Path(self.cfg.OUTPUT_DIR)
        if not self._is_resumed:
            check_output_directory_unused(self.cfg)
        if comm.is_main_process():
            remove_temporary_files(output_directory)
            save_config(self.cfg, self._is_resumed)
        if self.start_iter >= self.max_iter:
            logger.info("All %d steps are done.", self.max_iter)
            if not (output_directory / "model_final.safetensors").exists():
                self.checkpointer.save("model_final")  # the run stopped just before this save
            return self.test(self.cfg, self.model)
        self._batches = self.open_batch_stream()
        self._prefetcher = self._build_prefetcher()
        previous_handler = signal.signal(signal.SIGTERM, self._handle_sigterm)
        try:
            TrainerBase.train(self, self.start_iter, self.max_iter)
        finally:
            self._trainer.before_last_backward = None
            self._batches.close()
            signal.signal(signal.SIGTERM, previous_handler)
        return self._last_eval_results

    def open_batch_stream(self) -> Generator[list[Any]]:
        """Return the batches of training examples, from `start_iter` if the loader supports it."""
        if not isinstance(self.data_loader, loader.TrainLoader):
            return (list(map(to_training_example, batch)) for batch in self.data_loader)
        self.data_loader.seed = self.checkpointer.seed
        self.data_loader.start_step = self.start_iter
        return self.data_loader.stream_batches()

    def _build_prefetcher(self) -> FeaturePrefetcher | None:
        """Prefetch backbone features, unless they are cached or a subclass may alter the images."""
        model, model_class = self.model, type(self.model)
        if (
            not is_experimental_cuda_enabled(model.device)
            or not isinstance(self.data_loader, loader.TrainLoader)
            or type(self).run_step is not EOVSAMTrainer.run_step
            or model_class.forward is not EOVSAMMetaArch.forward
            or model_class.compute_losses is not EOVSAMMetaArch.compute_losses
            or model.training_module.cache
        ):
            return None
        seed_key = self.checkpointer.seed, loader.BACKBONE_STREAM_ID, comm.get_rank()
        prefetcher = FeaturePrefetcher(
            self._batches,
            model.training_module,
            self._trainer.images_per_pass,
            model.get_rgb_image,
            lambda index: loader.seed_generators(*seed_key, self.start_iter + index),
        )
        self._trainer.before_last_backward = prefetcher.prefetch_batch
        return prefetcher

    def _handle_sigterm(self, *_: object) -> None:
        self._has_received_sigterm = True

    def run_step(self) -> None:
        """Run one optimizer step, and log its losses.

        Raises:
            EovsamError: After SIGTERM, an unreadable image, or too many non-finite steps.
        """
        start_time = time.perf_counter()
        batch = next(self._prefetcher or self._batches)
        load_seconds = time.perf_counter() - start_time
        self.storage.put_scalar(
            "data_time", self._prefetcher.load_seconds if self._prefetcher else load_seconds
        )
        self._stop_if_interrupted(batch)
        # With a seed for each step, a resumed run repeats an uninterrupted run's dropout masks
        # and sample points.
        loader.seed_generators(
            self.checkpointer.seed, loader.TRAIN_STEP_STREAM_ID, self.iter, comm.get_rank()
        )
        losses, gradient_norm = self._trainer(batch)
        self.checkpointer.completed_steps += 1
        if self._is_due(self.cfg.VIS_PERIOD) and comm.is_main_process():
            log_training_batch(self.model, batch)
        if not math.isfinite(gradient_norm):
            return self._record_skipped_step()
        self._consecutive_skipped_steps = 0
        last_layer_losses = {
            name: loss for name, loss in losses.items() if not re.search(r"_\d+$", name)
        }
        self.storage.put_scalars(
            total_loss=sum(losses.values()), grad_norm=gradient_norm, **last_layer_losses
        )
        if earlier_layer_names := losses.keys() - last_layer_losses.keys():
            self.storage.put_scalar(
                "loss_aux", math.fsum(map(losses.__getitem__, earlier_layer_names))
            )

    def _stop_if_interrupted(self, batch: list[Any]) -> None:
        """Save and stop all ranks at this step, if any got SIGTERM or an unreadable image."""
        local_reasons = [str(item) for item in batch if isinstance(item, InputError)]
        if self._has_received_sigterm:
            local_reasons.append("SIGTERM was received.")
        reasons = [
            reason for rank_reasons in comm.all_gather(local_reasons) for reason in rank_reasons
        ]
        if reasons:
            self.checkpointer.save_progress()
            # If a rank exited now, the launcher would kill the main process during its save.
            comm.synchronize()
            raise EovsamError(
                f"{reasons[0]} Stopped after {self.iter} steps. Add --resume to continue."
            )

    def _record_skipped_step(self) -> None:
        self._consecutive_skipped_steps += 1
        logger.warning("Step %d was skipped: its gradients are not finite.", self.iter)
        if self._consecutive_skipped_steps >= self.cfg.SOLVER.MAX_SKIPPED_STEPS:
            raise EovsamError(
                f"{self._consecutive_skipped_steps} consecutive steps had non-finite gradients "
                f"(SOLVER.MAX_SKIPPED_STEPS={self.cfg.SOLVER.MAX_SKIPPED_STEPS}). Resume with a "
                "lower SOLVER.BASE_LR, or with MODEL.PRECISION fp32."
            )

    def _is_due(self, period: int) -> bool:
        return period > 0 and (self.iter + 1) % period == 0

    def save_and_evaluate(self) -> None:
        """Save a checkpoint and evaluate, if either is due after the current step."""
        is_last_step = self.iter + 1 == self.max_iter
        is_evaluation_due = self._is_due(self.cfg.TEST.EVAL_PERIOD)
        # Evaluation is slow, so a checkpoint always precedes it.
        if is_evaluation_due or self._is_due(self.cfg.SOLVER.CHECKPOINT_PERIOD):
            self.checkpointer.save_progress()
        if is_last_step:
            self.checkpointer.save("model_final")
        if is_last_step or is_evaluation_due:
            self._last_eval_results = self.test(self.cfg, self.model)
            metrics = flatten_results_dict(self._last_eval_results or {})
            self.storage.put_scalars(**metrics, smoothing_hint=False)
            if comm.is_main_process():
                log_test_predictions(self.model, self._test_sets)
