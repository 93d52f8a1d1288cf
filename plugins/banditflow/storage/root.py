"""Moved to storage/location.py."""

from banditflow.storage.location import Root

__all__ = ["Root"]
