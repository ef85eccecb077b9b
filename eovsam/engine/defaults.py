"""The argument parser of tools/train_net.py, and the setup that each process runs first."""

import argparse
import logging
import sys
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import setup_logger

from eovsam.engine.calibrate import resolve_bank_path
from eovsam.engine.catalog import load_test_sets
from eovsam.engine.config import find_unused_keys
from eovsam.engine.config_checks import check_inference_settings
from eovsam.engine.launch import resolve_training_device
from eovsam.engine.output_directory import check_output_directory_unused, find_run_checkpoint
from eovsam.errors import InputError

logger = logging.getLogger(__name__)


class _IntermixedArgumentParser(argparse.ArgumentParser):
    """Also accepts flags after the KEY VALUE pairs."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self.parse_intermixed_args(args, namespace)


def default_argument_parser() -> argparse.ArgumentParser:
    """Build the parser of tools/train_net.py.

    Returns:
        A parser with detectron2's flags, --dry-run, --calibrate and --bank.
    """
    parser = _IntermixedArgumentParser(description="Train, evaluate or calibrate a model.")
    add = parser.add_argument
    add("--config-file", "--config", required=True, help="a path, or a name in configs/")
    add("--resume", action="store_true", help="continue from OUTPUT_DIR's last checkpoint")
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS on DATASETS.TEST")
    add("--dry-run", action="store_true", help="run a few steps, and estimate the run's cost")
    add("--calibrate", action="store_true", help="build a concept bank")
    add("--bank", help="the concept bank that --eval-only reads, or that --calibrate writes")
    add("--num-gpus", type=int, default=1, help="processes on each machine, on GPUs or the CPU")
    add("--num-machines", type=int, default=1, help="the total number of machines")
    add("--machine-rank", type=int, default=0, help="the rank of this machine, from 0")
    add("--dist-url", default="auto", help="for several machines: tcp://FIRST_MACHINE:PORT")
    add("opts", nargs="*", metavar="KEY VALUE", help="config overrides, such as SEED 1")
    return parser


def _check_arguments(cfg: CfgNode, args: argparse.Namespace) -> None:
    """Reject an invalid command before any model is loaded or any file is written."""
    check_inference_settings(cfg)
    if args.calibrate:
        if args.dry_run:
            raise InputError("--dry-run applies to training and --eval-only, not to --calibrate.")
        if not cfg.MODEL.WEIGHTS:
            raise InputError(
                "--calibrate requires MODEL.WEIGHTS, which is empty. Set it to lite, eovsam, sam3 "
                "or a checkpoint."
            )
        resolve_bank_path(cfg, args.bank)
    elif args.eval_only:
        if not cfg.MODEL.WEIGHTS:
            raise InputError(
                "--eval-only requires MODEL.WEIGHTS, which is empty. Set it to lite, eovsam or a "
                "checkpoint, or add --resume to evaluate the last checkpoint in OUTPUT_DIR."
            )
        if not load_test_sets(cfg):
            raise InputError(
                "--eval-only requires a test set on disk, got "
                f"DATASETS.TEST={list(cfg.DATASETS.TEST)}. Set it, or the paths under DATASETS.OWN."
            )
    elif args.bank:
        raise InputError(f"--bank {args.bank} requires --eval-only or --calibrate.")
    elif not args.resume:
        check_output_directory_unused(cfg)


def default_setup(cfg: CfgNode, args: argparse.Namespace) -> None:
    """Validate the command and set up logging. Unlike detectron2's, this writes no config.yaml.

    Args:
        cfg: The config. With --eval-only and --resume, MODEL.WEIGHTS is set to the last checkpoint.
        args: The result of `default_argument_parser().parse_args()`.

    Raises:
        InputError: If the flags conflict with each other, with `cfg`, or with OUTPUT_DIR's content.
    """
    if args.eval_only and args.resume and (checkpoint_path := find_run_checkpoint(cfg)):
        cfg.MODEL["WEIGHTS"] = str(checkpoint_path)
    _check_arguments(cfg, args)
    PathManager.set_logging(False)  # disables iopath's telemetry
    for name in ("eovsam", "detectron2"):
        setup_logger(cfg.OUTPUT_DIR, comm.get_rank(), name=name, color=sys.stdout.isatty())
    # detectron2's training loop logs a traceback for every exception, even for an InputError.
    logging.getLogger("detectron2.engine.train_loop").setLevel(logging.CRITICAL)
    world_size, device = comm.get_world_size(), resolve_training_device(cfg.MODEL.DEVICE)
    logger.info("%d process(es) on %s, writing to %s", world_size, device.type, cfg.OUTPUT_DIR)
    if world_size > 1 and cfg.MODEL.DEVICE == "auto" and device.type == "cpu":
        logger.warning("PyTorch detects no GPU, so all processes run on the CPU.")
    if unused_keys := find_unused_keys(cfg):
        logger.warning(
            "eovsam's model, loaders and trainer do not read %s.", ", ".join(unused_keys)
        )
