"""Moved to logs.locations."""

from banditflow.logs.locations import Hint

__all__ = ["Hint"]
