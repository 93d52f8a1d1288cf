"""Observations and actions as numbers."""
