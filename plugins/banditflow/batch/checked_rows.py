"""Moved to batch/decide.py."""

from banditflow.batch.decide import BadRowError

__all__ = ["BadRowError"]
