"""--dry-run: a few steps and one evaluation batch, with a report of the full run's cost."""

import logging
import math
import resource
import socket
import statistics
import sys
import time
from collections import Counter
from contextlib import closing
from datetime import timedelta
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from eovsam.engine.catalog import load_test_sets
from eovsam.engine.evaluation_loop import evaluate_on_test_sets
from eovsam.engine.mapper import ModelInput
from eovsam.engine.meta_arch import EOVSAMMetaArch
from eovsam.engine.model_size import measure_model_size
from eovsam.engine.sample_images import draw_sample_sheet
from eovsam.engine.trainer import EOVSAMTrainer
from eovsam.errors import EovsamError, InputError
from eovsam.inference.predictors.one_pass import to_one_pass
from eovsam.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)
WARMUP_STEP_COUNT = 2  # kernel selection and DDP's bucket assignment slow these
TIMED_STEP_COUNT = 3
SAMPLE_COUNT = 8  # on the sheet
type ReportRows = dict[str, str]


def _get_output_directory(cfg: CfgNode) -> Path:
    return Path(cfg.OUTPUT_DIR) / "dry_run"


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _read_clock(device: torch.device) -> float:
    """Return the time in seconds, after the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _measure_loader(trainer: EOVSAMTrainer) -> tuple[list[list[ModelInput]], float]:
    """Return batches for the steps, and the slowest rank's seconds per batch without a model."""
    # The workers deliver their batches at about the same time, so whole rounds of them are timed.
    worker_count = max(trainer.cfg.DATALOADER.NUM_WORKERS, 1)
    step_count = WARMUP_STEP_COUNT + TIMED_STEP_COUNT
    timed_count = worker_count * max(math.ceil(step_count / worker_count), 2)
    batches: list[list[Any]] = []
    with closing(trainer.open_batch_stream()) as stream:
        batches += islice(stream, worker_count)  # includes the workers' startup
        start_time = time.perf_counter()
        for batch in islice(stream, timed_count):
            if len(batches) < step_count:
                batches.append(batch)
        seconds = (time.perf_counter() - start_time) / timed_count
    errors = [str(item) for batch in batches for item in batch if isinstance(item, InputError)]
    for rank_errors in comm.all_gather(errors):
        if rank_errors:
            raise InputError(rank_errors[0])
    return batches[:step_count], max(comm.all_gather(seconds))


def _measure_steps(trainer: EOVSAMTrainer, batches: list[list[ModelInput]]) -> tuple[float, float]:
    """Train on each batch, and return the median seconds per step and the last total loss."""
    durations, device = [], trainer.model.device
    for batch in batches:
        start_time = _read_clock(device)
        report = trainer.train_step(batch)
        durations.append(_read_clock(device) - start_time)
        if not math.isfinite(total_loss := sum(report.losses.values())):
            raise EovsamError(
                f"The loss of step {len(durations)} is {total_loss}. Set a lower SOLVER.BASE_LR, "
                "or MODEL.PRECISION fp32."
            )
    return statistics.median(durations[WARMUP_STEP_COUNT:]), total_loss


def _measure_evaluation(
    cfg: CfgNode, model: EOVSAMMetaArch, trainer_class: type[EOVSAMTrainer]
) -> float:
    """Evaluate one batch of each test set on each rank, and estimate the seconds for all."""
    first_batches, batch_counts = {}, {}
    test_sets = load_test_sets(cfg)
    for name in test_sets:
        loader = trainer_class.build_test_loader(cfg, name)
        first_batches[name], batch_counts[name] = list(islice(loader, 1)), len(loader)
    dry_run_cfg = cfg.clone()
    dry_run_cfg["OUTPUT_DIR"] = str(_get_output_directory(cfg))
    evaluate_on_test_sets(
        dry_run_cfg, model, lambda _, name: first_batches[name], trainer_class.build_evaluator
    )

    seconds, default_size = 0.0, model.size
    for name, dataset in test_sets.items():
        tasks = [task for task in dataset.tasks if task in model.predictor.tasks]
        for size, batch in product(cfg.TEST.SIZES or [default_size], first_batches[name]):
            model.size = size
            model.predict_results(batch[0], tasks)  # prepares the classes
            start_time = _read_clock(model.device)
            for model_input in batch:
                model.predict_results(model_input, tasks)
            seconds += (_read_clock(model.device) - start_time) * batch_counts[name]
    model.size = default_size
    return max(comm.all_gather(seconds))


def _describe_devices(model: EOVSAMMetaArch) -> ReportRows:
    device = model.device
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name = f"{properties.name} ({properties.total_memory / 1e9:.0f} GB)"
        peak_bytes = torch.cuda.max_memory_reserved(device)
    else:
        name, bytes_per_unit = device.type, 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    counts = Counter(comm.all_gather(f"{name} on {socket.gethostname()}"))
    return {
        "Devices": ", ".join(f"{count} x {text}" for text, count in counts.items()),
        "Precision": model.precision,
        "Peak memory": f"{max(comm.all_gather(peak_bytes)) / 1e9:.1f} GB per process",
    }


def _describe_model(model: EOVSAMMetaArch, example: ModelInput) -> ReportRows:
    height, width = example["image"].shape[1:]
    classes = model.stored_model.training_classes
    predictor = to_one_pass(model.predictor)
    assert predictor  # vanilla SAM 3 cannot be trained
    vocabulary = predictor.text_encoder(
        [category.names for category in classes], [category.is_thing for category in classes]
    )
    size = measure_model_size(model.model, vocabulary, height, width)
    return {
        "Parameters": (
            f"{size.trained_parameters / 1e6:.1f} M trained, "
            f"{size.frozen_parameters / 1e6:.1f} M frozen"
        ),
        "Forward pass": (
            f"{size.backbone_flops / 1e9:,.1f} GFLOPs in the backbone and "
            f"{size.head_flops / 1e9:,.1f} in the rest, for a {width}x{height} image"
        ),
    }


def _count_evaluations(start_step: int, step_count: int, period: int) -> int:
    """Count the evaluations of a run: after every `period` steps, and after the last step."""
    if period <= 0 or start_step >= step_count:
        return 1
    return 1 + (step_count - 1) // period - start_step // period


def _log_report(rows: ReportRows) -> None:
    lines = (f"  {title + ':':<19}{text}" for title, text in rows.items())
    logger.info("The dry run passed, and saved no checkpoint.\n%s", "\n".join(lines))


def dry_run_evaluation(
    cfg: CfgNode, model: EOVSAMMetaArch, trainer_class: type[EOVSAMTrainer]
) -> ReportRows:
    """Evaluate one batch of each test set, and log the cost of a full evaluation.

    Every rank must call this.

    Args:
        cfg: The config. Files are written to OUTPUT_DIR/dry_run.
        model: The model to evaluate.
        trainer_class: Builds the loaders and the evaluators.

    Returns:
        The text of each line of the report, by title.
    """
    seconds = _measure_evaluation(cfg, model, trainer_class)
    rows = _describe_devices(model) | {"Expected duration": _format_duration(seconds)}
    _log_report(rows)
    return rows


def dry_run_training(trainer: EOVSAMTrainer) -> ReportRows:
    """Run a few steps and one evaluation batch, and log the cost of the full run.

    Every rank must call this. It writes a sheet of samples to OUTPUT_DIR/dry_run.

    Args:
        trainer: A trainer after `resume_or_load`. Its weights change, so it must not train later.

    Returns:
        The text of each line of the report, by title.

    Raises:
        EovsamError: If an image is unreadable, or a loss is not finite.
    """
    cfg, model = trainer.cfg, trainer.model
    batches, loader_seconds = _measure_loader(trainer)
    examples = [example for batch in batches for example in batch]
    sheet_path = _get_output_directory(cfg) / "samples.png"
    if comm.is_main_process():
        with write_atomically(sheet_path) as temporary_path:
            draw_sample_sheet(model, examples[:SAMPLE_COUNT]).save(temporary_path, "PNG")
    model_seconds, total_loss = _measure_steps(trainer, batches)
    evaluation_seconds = _measure_evaluation(cfg, model, type(trainer))

    batch_size, step_count = cfg.SOLVER.IMS_PER_BATCH, max(trainer.max_iter - trainer.start_iter, 0)
    step_seconds = loader_seconds + model_seconds
    if cfg.DATALOADER.NUM_WORKERS:  # loading overlaps with the step
        step_seconds = max(loader_seconds, model_seconds)
    evaluation_count = _count_evaluations(
        trainer.start_iter, trainer.max_iter, cfg.TEST.EVAL_PERIOD
    )
    rows = _describe_devices(model)
    if comm.is_main_process():
        rows |= _describe_model(model, examples[0])
    rows |= {
        "Schedule": f"{step_count:,} steps of {batch_size} images, BASE_LR {cfg.SOLVER.BASE_LR:g}",
        "Loss": f"{total_loss:.4g} at step {trainer.start_iter + len(batches)}",
        "Loader": f"{batch_size / loader_seconds:,.1f} images/s",
        "Model": f"{batch_size / model_seconds:,.1f} images/s",
        "Expected duration": (
            f"{_format_duration(step_count * step_seconds)} of training, and {evaluation_count} x "
            f"{_format_duration(evaluation_seconds)} of evaluation"
        ),
        "Samples": str(sheet_path),
    }
    if loader_seconds > model_seconds:
        rows["Loader"] += ", which limits the run. Raise DATALOADER.NUM_WORKERS"
    if cfg.FEATURE_CACHE.ENABLED:
        rows["Model"] += ". Steps get faster as the feature cache fills"
    _log_report(rows)
    return rows
