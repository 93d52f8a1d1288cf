"""Moved to config.logs."""

from banditflow.config.logs import Dialect

__all__ = ["Dialect"]
