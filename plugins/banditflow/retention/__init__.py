"""Deleting old data (prune.py) and the data of single units (erase.py)."""
