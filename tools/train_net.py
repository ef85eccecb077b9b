"""Train, evaluate or calibrate: python tools/train_net.py --config eovsam_lite.yaml [KEY VALUE ...]

Copy this file to register your own datasets, backbones, losses and config keys, or to change how
the trainer builds its parts. `eovsam train`, `evaluate` and `calibrate` run it unchanged.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence

from detectron2.config import CfgNode, get_cfg
from detectron2.evaluation import DatasetEvaluator

from eovsam import ConceptBank
from eovsam.engine import (
    DatasetMapper,
    DenseHeadTrainer,
    EOVSAMTrainer,
    SegmentationEvaluator,
    add_eovsam_config,
    build_train_loader,
    calibrate,
    default_argument_parser,
    default_setup,
    dry_run_evaluation,
    dry_run_training,
    launch,
    merge_config,
    plan_processes,
)
from eovsam.errors import EovsamError


class Trainer(EOVSAMTrainer):
    """The trainer to customize. These two overrides are examples that equal the defaults."""

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        return SegmentationEvaluator(dataset_name)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable:
        return build_train_loader(cfg, mapper=DatasetMapper(cfg, is_train=True))


def build_config(args: argparse.Namespace) -> CfgNode:
    """Build the config from the defaults, the config file and the command-line overrides.

    Args:
        args: The parsed command line.

    Returns:
        The frozen config.

    Raises:
        InputError: If the file, a key or a value is invalid.
    """
    cfg = get_cfg()
    add_eovsam_config(cfg)
    merge_config(cfg, args.config_file, args.opts)
    cfg.freeze()
    return cfg


def run_process(cfg: CfgNode, args: argparse.Namespace) -> dict:
    """Train, evaluate or calibrate. `launch` calls this in every process.

    Args:
        cfg: The config.
        args: The parsed command line.

    Returns:
        The results of the last evaluation or the report of a dry run, on the main process.
    """
    default_setup(cfg, args)

    if args.eval_only or args.calibrate:
        model = Trainer.build_model(cfg)
        if args.calibrate:
            model.classes = calibrate(cfg, model.predictor, args.bank)
        elif args.bank:
            model.classes = ConceptBank.load(args.bank)
        if args.dry_run:
            return dry_run_evaluation(cfg, model, Trainer)
        return Trainer.test(cfg, model)

    trainer = DenseHeadTrainer(cfg) if cfg.DENSE_TRAINING.DATASETS else Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    return dry_run_training(trainer) if args.dry_run else trainer.train()


def main(arguments: Sequence[str] | None = None) -> None:
    """Parse the command line and launch the processes.

    Args:
        arguments: The command-line arguments, or None for `sys.argv[1:]`.

    Raises:
        SystemExit: With an error message, after invalid input or an I/O error.
    """
    args = default_argument_parser().parse_args(arguments)
    try:
        cfg = build_config(args)
        launch_flags = args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
        if not (args.eval_only or args.calibrate):  # before waiting for the other machines
            Trainer.check_config(cfg, plan_processes(*launch_flags).world_size)
        launch(run_process, *launch_flags, args=(cfg, args), device=cfg.MODEL.DEVICE)
    except (EovsamError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
