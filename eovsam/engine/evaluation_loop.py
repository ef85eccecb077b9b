"""Evaluation on a config's test sets, at each size and with each pair of ensemble weights."""

import itertools
import json
import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators, inference_on_dataset
from detectron2.utils import comm

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.data.dataset import Dataset
from eovsam.engine.catalog import load_test_sets, select_evaluation_indices
from eovsam.engine.config import to_lowercase_dict
from eovsam.engine.evaluator import SegmentationEvaluator
from eovsam.engine.loader import PrefetchLoader
from eovsam.engine.mapper import ModelInput
from eovsam.engine.meta_arch import EOVSAMMetaArch
from eovsam.engine.output_directory import BackedUpFile
from eovsam.errors import InputError
from eovsam.evaluation.html_report import PAGE_NAME, ImageFigure, render_figures, render_page
from eovsam.evaluation.paper import format_comparison_table
from eovsam.evaluation.tables import format_per_class_table, format_summary_table
from eovsam.inference.prediction import EnsembleWeightPair
from eovsam.inference.predictors.one_pass import to_one_pass
from eovsam.structures.result import Result
from eovsam.text.encoder import compute_is_seen

logger = logging.getLogger(__name__)
type TaskMetrics = dict[str, Any]  # {task: {metric: value}}, as detectron2's evaluators return
type Report = dict[str, Any]  # one entry of results.json


class _SweepEvaluator(DatasetEvaluator):
    """Passes the `Result` for each pair of ensemble weights to the evaluator at the same index.

    Each batch is scored on `executor` while the model runs on the next one. An error in scoring is
    raised by the next call of `process` or `evaluate`.
    """

    def __init__(self, evaluators: Sequence[SegmentationEvaluator], executor: Executor) -> None:
        self.evaluators, self._executor = evaluators, executor
        self._pending_batch: Future[None] | None = None

    def reset(self) -> None:
        for evaluator in self.evaluators:
            evaluator.reset()

    def _wait_for_scoring(self) -> None:
        if self._pending_batch:
            self._pending_batch.result()

    def process(self, inputs: Sequence[ModelInput], outputs: Sequence[list[Result]]) -> None:
        self._wait_for_scoring()
        self._pending_batch = self._executor.submit(self._score_batch, inputs, outputs)

    def _score_batch(self, inputs: Sequence[ModelInput], outputs: Sequence[list[Result]]) -> None:
        for model_input, results in zip(inputs, outputs, strict=True):
            for evaluator, result in zip(self.evaluators, results, strict=True):
                evaluator.process_result(model_input, result)

    def evaluate(self) -> dict[int, Any]:
        self._wait_for_scoring()
        return dict(enumerate(evaluator.evaluate() for evaluator in self.evaluators))


def _find_segmentation_evaluators(evaluator: Any) -> list[SegmentationEvaluator]:
    """List the `SegmentationEvaluator`s in whatever `build_evaluator` returned."""
    if isinstance(evaluator, DatasetEvaluators):
        evaluator = evaluator._evaluators
    if isinstance(evaluator, list):
        return [item for child in evaluator for item in _find_segmentation_evaluators(child)]
    return [evaluator] if isinstance(evaluator, SegmentationEvaluator) else []


def _configure_evaluator(cfg: CfgNode, model: EOVSAMMetaArch, key: str, evaluator: Any) -> None:
    """Pass the seen classes and TEST.SAVE_PREDICTIONS to the evaluator of the entry `key`."""
    children = _find_segmentation_evaluators(evaluator)
    if cfg.TEST.SAVE_PREDICTIONS:
        if not children:
            raise InputError(
                "TEST.SAVE_PREDICTIONS requires a SegmentationEvaluator, but `build_evaluator` "
                f"returned none for {key}."
            )
        children[0].prediction_directory = Path(cfg.OUTPUT_DIR, "inference", quote(key, safe="@,"))
    if predictor := to_one_pass(model.predictor):  # vanilla SAM 3 has no training classes
        for child in children:
            child.is_seen = compute_is_seen(
                child.dataset.vocabulary.synonyms,
                predictor.stored.training_classes,
                predictor.protocol,
            )


def _evaluate_dataset(
    model: EOVSAMMetaArch,
    loader: Collection[list[ModelInput]],
    evaluators: Sequence[Any],
    tasks: Sequence[str],
    weight_sweep: Sequence[EnsembleWeightPair | None],
) -> list[tuple[TaskMetrics, Report]]:
    """Run the model over `loader` once, with one evaluator for each item of `weight_sweep`.

    The default model and evaluator exchange `Result`s, which is faster. A custom model or
    evaluator uses detectron2's output dicts, which do not support a sweep.
    """
    has_default_inference = (
        type(model).forward is EOVSAMMetaArch.forward
        and type(model).inference is EOVSAMMetaArch.inference
    )
    if has_default_inference and type(evaluators[0]) is SegmentationEvaluator:
        with ThreadPoolExecutor(1) as executor:
            sweep_metrics = inference_on_dataset(
                lambda batch: [model.predict_results(item, tasks, weight_sweep) for item in batch],
                PrefetchLoader(loader, lambda batch: list(map(model.preprocess_input, batch))),
                _SweepEvaluator(evaluators, executor),
            )
        return [(sweep_metrics[i], evaluator.report) for i, evaluator in enumerate(evaluators)]

    if len(weight_sweep) > 1 or weight_sweep[0] != model.predictor.ensemble_weights:
        raise InputError(
            f"TEST.ENSEMBLE_WEIGHTS={list(weight_sweep)} requires SegmentationEvaluator, and a "
            "model that overrides neither `forward` nor `inference`."
        )
    evaluator = evaluators[0]
    metrics = inference_on_dataset(model, loader, evaluator)
    report = json.loads(json.dumps(metrics, default=float))
    for child in _find_segmentation_evaluators(evaluator):
        report |= child.report
    return [(metrics, report)]


def _report_excluded_images(cfg: CfgNode, name: str, dataset: Dataset) -> Report:
    """Log how many images are excluded from evaluation, and return the results.json fields."""
    excluded_count = len(dataset.records) - len(select_evaluation_indices(cfg, name))
    if not excluded_count:
        return {}
    reason = "lite was trained on them"
    if cfg.DATASETS.LEAVE_OUT not in ("", "lite"):
        reason = "DATASETS.LEAVE_OUT lists them"
    logger.info("%d images of %s are excluded: %s.", excluded_count, name, reason)
    return {"images_left_out": excluded_count, "left_out_because": reason}


def evaluate_on_test_sets(
    cfg: CfgNode,
    model: EOVSAMMetaArch,
    build_loader: Callable[[CfgNode, str], Any],
    build_evaluator: Callable[[CfgNode, str], Any],
) -> dict[str, TaskMetrics]:
    """Evaluate a model, log the metric tables, and write results.json and index.html.

    Args:
        cfg: The config. Each combination of a test set, a TEST.SIZES item and a
            TEST.ENSEMBLE_WEIGHTS item gets one entry.
        model: The model to evaluate.
        build_loader: Builds the loader from `cfg` and a dataset name.
        build_evaluator: Builds an evaluator from `cfg` and a dataset name.

    Returns:
        The metrics on the main process, and an empty dict elsewhere. A key is the dataset name,
        followed by "@size" and "@seen,unseen" where those settings have several values.

    Raises:
        InputError: If the model supports none of a dataset's tasks, a bank's classes differ from
            a dataset's, or TEST.ENSEMBLE_WEIGHTS is used with a custom model or evaluator.
    """
    datasets = load_test_sets(cfg)
    results_file = BackedUpFile(Path(cfg.OUTPUT_DIR, "results.json"))
    page_file = BackedUpFile(Path(cfg.OUTPUT_DIR, PAGE_NAME))
    if not datasets:
        return {}
    bank = model.classes if isinstance(model.classes, ConceptBank) else None
    if bank:
        for name, dataset in datasets.items():
            bank.check_classes(dataset.vocabulary, name)
    default_size = model.size or model.predictor.size
    sizes = cfg.TEST.SIZES or [default_size]
    weight_sweep: list[Any] = [tuple(pair) for pair in cfg.TEST.ENSEMBLE_WEIGHTS]
    weight_sweep = weight_sweep or [model.predictor.ensemble_weights]

    metrics_by_key, reports = {}, {}
    figures: dict[str, list[ImageFigure]] = {}
    entry_count = len(datasets) * len(sizes) * len(weight_sweep)
    for (name, dataset), size in itertools.product(datasets.items(), sizes):
        model.size = size
        tasks = [task for task in dataset.tasks if task in model.predictor.tasks]
        if not tasks:
            raise InputError(
                f"Dataset {name} has only {dataset.tasks[0]} labels, but the model's tasks are "
                f"{', '.join(model.predictor.tasks)}."
            )
        keys = [name if len(sizes) == 1 else f"{name}@{size}"]
        if len(weight_sweep) > 1:
            keys = [f"{keys[0]}@{seen},{unseen}" for seen, unseen in weight_sweep]
        evaluators = [build_evaluator(cfg, name) for _ in weight_sweep]
        for key, evaluator in zip(keys, evaluators, strict=True):
            _configure_evaluator(cfg, model, key, evaluator)
        loader = build_loader(cfg, name)
        evaluations = _evaluate_dataset(model, loader, evaluators, tasks, weight_sweep)
        if not comm.is_main_process():
            continue
        for key, weights, (metrics, report) in zip(keys, weight_sweep, evaluations, strict=True):
            settings = {
                "dataset": name,
                "bank": bank is not None,
                "weights_fingerprint": model.predictor.get_fingerprint(),
                "protocol": model.predictor.protocol,
                "size": size,
                "ensemble_weights": weights,
                "postprocessing": to_lowercase_dict(cfg.MODEL.POSTPROCESSING),
            }
            metrics_by_key[key] = metrics
            reports[key] = settings | _report_excluded_images(cfg, name, dataset) | report
        if len(sizes) == len(weight_sweep) == 1 and "per_class" in reports[name]:
            logger.info("%s by class:\n%s", name, format_per_class_table(reports[name]))
        results_file.write_content(json.dumps(reports, indent=1).encode())
        for key, evaluator in zip(keys, evaluators, strict=True):
            for child in _find_segmentation_evaluators(evaluator):
                figures[key] = render_figures(child.worst_images, child.dataset, entry_count)
        page_file.write_content(render_page(reports, figures))
    model.size = default_size

    if reports:
        logger.info("Scores, also in %s:\n%s", results_file.path, format_summary_table(reports))
        logger.info("The report is %s.", page_file.path)
        if cfg.TEST.COMPARE_WITH_PAPER:
            logger.info("Comparison with the paper:\n%s", format_comparison_table(reports))
    return metrics_by_key
