"""Moved to store/duplicates.py."""

from banditflow.store.duplicates import VISIT, LearnedUnits, assigned_by_unit, draws_of

__all__ = ["VISIT", "LearnedUnits", "assigned_by_unit", "draws_of"]
