"""Observations and action features as numbers."""
