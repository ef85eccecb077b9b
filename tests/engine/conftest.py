"""Fixtures of the engine tests."""

import pytest

from tests.engine.helpers import reset_loggers


@pytest.fixture(autouse=True)
def isolated_loggers():
    yield
    reset_loggers()
