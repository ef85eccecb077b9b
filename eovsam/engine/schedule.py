"""The learning rate schedule, and its scaling with the number of processes."""

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from fvcore.common.param_scheduler import (
    CosineParamScheduler,
    LinearParamScheduler,
    MultiStepParamScheduler,
    ParamScheduler,
    PolynomialDecayParamScheduler,
)

from eovsam.engine.config import select_option
from eovsam.engine.output_directory import read_run_reference_world_size
from eovsam.errors import InputError


class MultiplicativeWarmupScheduler(ParamScheduler):
    """Multiplies a decay schedule by a linear warmup, as the official EOVSAM code does.

    detectron2's `WarmupParamScheduler` instead replaces the decay during the warmup, and needs a
    run that is longer than its warmup.

    Args:
        decay: The schedule without warmup.
        warmup_factor: The warmup's multiplier at the first step.
        warmup_length: The duration of the warmup, as a fraction of the run. It may exceed 1.
    """

    def __init__(self, decay: ParamScheduler, warmup_factor: float, warmup_length: float) -> None:
        self.decay = decay
        self.warmup = LinearParamScheduler(warmup_factor, 1.0)
        self.warmup_length = warmup_length

    def __call__(self, where: float) -> float:
        where = min(where, 1.0)
        warmup_progress = where / self.warmup_length if where < self.warmup_length else 1
        return self.decay(where) * self.warmup(warmup_progress)


def build_lr_multiplier(solver_cfg: CfgNode) -> ParamScheduler:
    """Build the schedule that SOLVER.LR_SCHEDULER_NAME names, with its warmup.

    Args:
        solver_cfg: The SOLVER node of the config.

    Returns:
        A function from the completed fraction of the run to the multiplier of SOLVER.BASE_LR.

    Raises:
        InputError: If SOLVER.LR_SCHEDULER_NAME is unknown.
    """
    step_count = max(solver_cfg.MAX_ITER, 1)
    milestones = sorted(step for step in solver_cfg.STEPS if step < step_count)
    multipliers = [solver_cfg.GAMMA**count for count in range(len(milestones) + 1)]
    decays = {
        "WarmupMultiStepLR": MultiStepParamScheduler(multipliers, step_count, milestones),
        "WarmupPolyLR": PolynomialDecayParamScheduler(1.0, solver_cfg.POLY_LR_POWER),
        "WarmupCosineLR": CosineParamScheduler(1.0, 0.0),
    }
    decay = select_option(decays, "SOLVER.LR_SCHEDULER_NAME", solver_cfg.LR_SCHEDULER_NAME)
    warmup_length = solver_cfg.WARMUP_ITERS / step_count
    return MultiplicativeWarmupScheduler(decay, solver_cfg.WARMUP_FACTOR, warmup_length)


def scale_schedule(cfg: CfgNode, world_size: int) -> CfgNode:
    """Apply detectron2's linear scaling rule, if SOLVER.REFERENCE_WORLD_SIZE is set.

    A run in OUTPUT_DIR keeps the scale that it started with, since its step count refers to that
    batch size. It therefore resumes with the same gradients on another number of processes.

    Args:
        cfg: The config.
        world_size: The number of processes.

    Returns:
        `cfg`, or a copy with the batch size, the learning rate and the step counts scaled.

    Raises:
        InputError: If the batch size is not a multiple of SOLVER.REFERENCE_WORLD_SIZE, or the run
            in OUTPUT_DIR started with scaling and `cfg` has none, or the reverse.
    """
    reference_size, run_size = cfg.SOLVER.REFERENCE_WORLD_SIZE, read_run_reference_world_size(cfg)
    if run_size is not None and bool(run_size) != bool(reference_size):
        raise InputError(
            f"SOLVER.REFERENCE_WORLD_SIZE is {reference_size}, but the run in {cfg.OUTPUT_DIR} "
            f"started {'with' if run_size else 'without'} scaling. Resume with its config.yaml, or "
            "choose another OUTPUT_DIR."
        )
    if reference_size and cfg.SOLVER.IMS_PER_BATCH % reference_size:
        raise InputError(
            "SOLVER.IMS_PER_BATCH must be a multiple of SOLVER.REFERENCE_WORLD_SIZE "
            f"({reference_size}), got {cfg.SOLVER.IMS_PER_BATCH}."
        )
    return DefaultTrainer.auto_scale_workers(cfg, run_size or world_size)
