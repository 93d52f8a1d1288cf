"""Moved to logs.index."""

from banditflow.logs.index import period_of

__all__ = ["period_of"]
