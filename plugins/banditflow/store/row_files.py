"""Moved to store/rows.py."""

from banditflow.store.rows import (
    MALFORMED_FILE,
    ROWS_FILE,
    SET_ASIDE_FILE,
    UNLOADED_ROWS,
    holds_rows,
    opened,
    row_files,
)

__all__ = [
    "MALFORMED_FILE",
    "ROWS_FILE",
    "SET_ASIDE_FILE",
    "UNLOADED_ROWS",
    "holds_rows",
    "opened",
    "row_files",
]
