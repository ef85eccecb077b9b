"""detectron2 adapters. Importing this package registers the meta-architecture and the datasets."""

from eovsam.engine.detectron2_compat import setup_environment

setup_environment()

from eovsam.engine.calibrate import calibrate
from eovsam.engine.catalog import register_benchmarks
from eovsam.engine.config import add_eovsam_config, merge_config
from eovsam.engine.defaults import default_argument_parser, default_setup
from eovsam.engine.dense_trainer import DenseHeadTrainer
from eovsam.engine.dry_run import dry_run_evaluation, dry_run_training
from eovsam.engine.evaluator import SegmentationEvaluator
from eovsam.engine.launch import launch
from eovsam.engine.loader import build_test_loader, build_train_loader
from eovsam.engine.mapper import DatasetMapper
from eovsam.engine.meta_arch import EOVSAMMetaArch as EOVSAM
from eovsam.engine.process_layout import plan_processes
from eovsam.engine.trainer import EOVSAMTrainer

register_benchmarks()

__all__ = [
    "EOVSAM",
    "DatasetMapper",
    "DenseHeadTrainer",
    "EOVSAMTrainer",
    "SegmentationEvaluator",
    "add_eovsam_config",
    "build_test_loader",
    "build_train_loader",
    "calibrate",
    "default_argument_parser",
    "default_setup",
    "dry_run_evaluation",
    "dry_run_training",
    "launch",
    "merge_config",
    "plan_processes",
]
