"""The join job, in DuckDB. It starts in spec.py."""
