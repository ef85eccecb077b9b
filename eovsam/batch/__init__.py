"""The resumable, multi-process job behind `eovsam segment`."""
