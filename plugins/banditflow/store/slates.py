"""Moved to store/rows.py."""

from banditflow.store.rows import Places, item_of

__all__ = ["Places", "item_of"]
