"""Read users' tables: catalogues, batches, logs, imports and lists of ids. See docs/tables.md.

`mapping.MappedTable` is the way in. It takes a table through four stages:

1. `folders` finds the table's files.
2. `files` reads each file as blocks of raw cells, with `delimited` for CSV and `parquet` for Parquet.
3. `plan` picks the cells of each field and feature from a block.
4. `readers` gives those cells their types, by the rules in `cells`. The result is a `chunks.Chunk`.
"""
