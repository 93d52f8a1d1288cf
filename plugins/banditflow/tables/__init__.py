"""Read users' tables: catalogues, batches, logs, imports and lists of ids. See docs/tables.md.

`mapping.MappedTable` is the way in. It takes a table through four stages:

1. `folders` finds the table's files.
2. `files` reads each file as `RawChunk`s, with `delimited` for CSV and `parquet` for Parquet.
3. `column_roles` picks the cells of each field and feature from a raw chunk.
4. `readers` gives those cells their types, by the rules in `cells` and `dates`. The result is a `Chunk`.

`items` and `small` read whole tables with it.
"""
