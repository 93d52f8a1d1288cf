"""The runner is in runner.py."""

from banditflow.backends.runner import Runner, end_job

__all__ = ["LocalRunner", "end_job"]
LocalRunner = Runner
