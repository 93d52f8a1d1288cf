"""Reading users' tables: CSV, Parquet and JSON lines, as people save them."""
