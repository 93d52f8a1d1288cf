"""A user's list of units."""

from banditflow.tables.mapping import read_ids

__all__ = ["read_ids"]
