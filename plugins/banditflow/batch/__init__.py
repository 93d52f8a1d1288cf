"""Decisions for a whole table of contexts, without HTTP. `decide.py` lists the steps."""
