"""The command fixtures of the batch tests."""

from tests.batch.conftest import mocked_command, segment_command

__all__ = ["mocked_command", "segment_command"]
