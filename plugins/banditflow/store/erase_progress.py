"""Moved to store/erased.py."""

from banditflow.store.erased import ErasureProgress, describe_left

__all__ = ["ErasureProgress", "describe_left"]
