"""Moved to store/machine.py."""

from banditflow.store.machine import spool_folder

__all__ = ["spool_folder"]
