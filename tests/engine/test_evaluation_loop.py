"""Tests of the overlap of scoring with inference, with mock evaluators."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest

from eovsam.engine.evaluation_loop import _SweepEvaluator
from eovsam.errors import InputError


def test_process_returns_before_scoring_and_evaluate_waits_for_it():
    has_returned, scored_results = Event(), []

    def process_result(model_input, result):
        assert has_returned.wait(timeout=60)
        scored_results.append(result)

    evaluator = SimpleNamespace(process_result=process_result, evaluate=scored_results.copy)
    with ThreadPoolExecutor(1) as executor:
        sweep = _SweepEvaluator([evaluator], executor)
        sweep.process([{}], [["first"]])
        has_returned.set()
        sweep.process([{}], [["second"]])
        assert sweep.evaluate() == {0: ["first", "second"]}


def test_scoring_error_in_last_batch_is_raised_by_evaluate():
    def process_result(model_input, result):
        raise InputError("unreadable labels")

    with ThreadPoolExecutor(1) as executor:
        sweep = _SweepEvaluator([SimpleNamespace(process_result=process_result)], executor)
        sweep.process([{}], [["result"]])
        with pytest.raises(InputError, match="unreadable labels"):
            sweep.evaluate()
