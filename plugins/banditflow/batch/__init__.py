"""Decisions for a whole table of contexts, without HTTP."""
