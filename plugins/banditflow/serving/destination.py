"""Moved to store/machine.py."""

from banditflow.store.machine import accept_store

__all__ = ["accept_store"]
