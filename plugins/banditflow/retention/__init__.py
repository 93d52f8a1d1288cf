"""Deleting old data (prune.py), the data of single units (erase.py), or all of it (delete_*.py)."""
