"""`tools/train_net.py`: train, resume or evaluate."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import setup_logger

from eovsam.checkpoint.bank import ConceptBank
from eovsam.checkpoint.model import last_checkpoint
from eovsam.engine import build
from eovsam.engine.calibrate import calibrate
from eovsam.engine.catalog import check_datasets, test_sets, training_set
from eovsam.engine.config import load_config
from eovsam.engine.evaluate import Evaluation, evaluate
from eovsam.engine.launch import launch
from eovsam.engine.trainer import Trainer
from eovsam.errors import EovsamError, InputError
from eovsam.storage import remove_leftovers

logger = logging.getLogger(__name__)
PICTURES = 4  # per dataset and evaluation, in TensorBoard


def _start_logging(cfg: CfgNode, device: torch.device) -> None:
    PathManager.set_logging(False)  # iopath 0.1.9 prints a traceback from its own telemetry stub
    for name in ("eovsam", "detectron2"):
        setup_logger(cfg.OUTPUT_DIR, comm.get_rank(), name=name, color=sys.stdout.isatty())
    # The training loop logs a traceback for every exception, the user's own faults included.
    logging.getLogger("detectron2.engine.train_loop").setLevel(logging.CRITICAL)
    logger.info(
        "%d process(es) on %s, writing to %s", comm.get_world_size(), device.type, cfg.OUTPUT_DIR
    )


def _last_checkpoint(cfg: CfgNode) -> Path | None:
    last = last_checkpoint(Path(cfg.OUTPUT_DIR))
    if len(set(comm.all_gather(last and last.name))) > 1:
        raise InputError(
            f"The hosts see different checkpoints in {cfg.OUTPUT_DIR}. Share that folder."
        )
    return last


def run_evaluation(cfg: CfgNode, resume: bool, bank: str | None, device: torch.device) -> None:
    weights = (resume and _last_checkpoint(cfg)) or cfg.MODEL.WEIGHTS
    if not weights:
        raise InputError(
            "Say what to evaluate: MODEL.WEIGHTS lite, eovsam or a checkpoint; or --resume, for "
            "the last checkpoint in OUTPUT_DIR."
        )
    _start_logging(cfg, device)
    datasets = test_sets(cfg)
    if not datasets:
        raise InputError(
            "Nothing to evaluate on: see DATASETS.TEST, or the paths under DATASETS.OWN."
        )
    concepts = ConceptBank.load(bank) if bank else None
    predictor = build.load_segmenter(cfg, weights, device)
    if concepts and concepts.header.size and not cfg.INPUT.MAX_SIZE_TEST:
        concepts.check_model(predictor.fingerprint())
        predictor.size = concepts.header.size
    evaluate(cfg, predictor, datasets, bank=concepts)


def run_calibration(cfg: CfgNode, bank: str | None, device: torch.device) -> None:
    if not cfg.MODEL.WEIGHTS:
        raise InputError("Say what to calibrate: MODEL.WEIGHTS lite, eovsam, sam3 or a checkpoint.")
    path = Path(bank or Path(cfg.OUTPUT_DIR) / "bank.safetensors")
    if path.exists() or path.suffix == ".pt":
        raise InputError(f"{path} exists, or is not named .safetensors. Give another --bank.")
    _start_logging(cfg, device)
    tests, predictor = test_sets(cfg), build.load_segmenter(cfg, cfg.MODEL.WEIGHTS, device)
    evaluate(cfg, predictor, tests, bank=calibrate(cfg, predictor, tests, path))


def run_training(cfg: CfgNode, resume: bool, device: torch.device) -> None:
    output, last = Path(cfg.OUTPUT_DIR), _last_checkpoint(cfg)
    if last and not resume:
        raise InputError(f"{output} holds another run. Add --resume, or choose another OUTPUT_DIR.")
    _start_logging(cfg, device)
    dataset, tests = training_set(cfg), test_sets(cfg)
    if cfg.DATASETS.CHECK and not last:
        check_datasets({"the training set": dataset} | tests)

    seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
    torch.manual_seed(seed)
    with build.main_process_first():
        model = build.build_model(cfg, last or cfg.MODEL.WEIGHTS)
        size = cfg.INPUT.MAX_SIZE_TEST or model.architecture.size  # saved as it is evaluated
        model = replace(
            model,
            architecture=model.architecture.model_copy(update={"size": size}),
            training_classes=build.training_names(cfg, dataset.vocabulary),
        )
        first = build.build_segmenter(cfg, model, device)

    def evaluate_now() -> Evaluation:
        predictor = build.build_segmenter(cfg, model, device, first.backbone)
        return evaluate(cfg, predictor, tests, PICTURES)

    trainer = Trainer(
        cfg, build.build_step(cfg, first, dataset.vocabulary), model, dataset, seed, evaluate_now
    )
    if last:
        trainer.resume(last)
    if comm.is_main_process():
        remove_leftovers(output)
        (output / "config.yaml").write_text(cfg.dump())
    trainer.run()


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train, evaluate or calibrate a model.")
    parser.add_argument(
        "--config", "--config-file", required=True, help="a path, or a name in configs/"
    )
    parser.add_argument("--num-gpus", type=int, default=1, help="processes, on GPUs or on the CPU")
    parser.add_argument(
        "--resume", action="store_true", help="continue from OUTPUT_DIR's last checkpoint"
    )
    parser.add_argument(
        "--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS on DATASETS.TEST"
    )
    parser.add_argument("--calibrate", action="store_true", help="build a concept bank")
    parser.add_argument("--bank", help="a concept bank: to evaluate with, or where to save it")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY VALUE", help="such as SOLVER.MAX_ITER 100"
    )
    return parser.parse_intermixed_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    args = parse_arguments(arguments)
    try:
        cfg = load_config(args.config, args.settings)
        if args.calibrate:
            job = partial(run_calibration, cfg, args.bank)
        elif args.eval_only:
            job = partial(run_evaluation, cfg, args.resume, args.bank)
        elif args.bank:
            raise InputError("--bank goes with --eval-only or --calibrate.")
        else:
            job = partial(run_training, cfg, args.resume)
        launch(job, args.num_gpus, cfg.MODEL.DEVICE)
    except (EovsamError, OSError) as error:
        sys.exit(f"Error: {error}")
