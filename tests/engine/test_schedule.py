"""Tests of the learning rate schedules."""

import pytest

from eovsam.engine.config import load_config
from eovsam.engine.schedule import build_lr_multiplier


def compute_learning_rate(solver_cfg, step):
    return solver_cfg.BASE_LR * build_lr_multiplier(solver_cfg)(step / solver_cfg.MAX_ITER)


def test_multistep_schedule_matches_expected_rates():
    solver_cfg = load_config("eovsam_1152").SOLVER
    steps = 0, 1250, 2500, 17999, 18000, 19999
    rates = [compute_learning_rate(solver_cfg, step) for step in steps]
    assert rates == pytest.approx([1e-7, 0.5005e-4, 1e-4, 1e-4, 1e-5, 1e-6])


def test_polynomial_schedule_matches_expected_rate_at_midpoint():
    solver_cfg = load_config("eovsam_1152_release").SOLVER
    assert compute_learning_rate(solver_cfg, 22500) == pytest.approx(1e-4 * 0.5**0.9)
