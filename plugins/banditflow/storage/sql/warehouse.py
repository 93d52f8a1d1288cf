"""Queries and tables of any database that has a hook of Airflow's common SQL provider."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.errors import BanditflowError, ConfigError, DataError
from banditflow.storage.duckdb_engine import database, one_thread
from banditflow.storage.sql.results import RawRows, write_parquet
from banditflow.storage.sql.text import QueryText
from banditflow.storage.sql.vendors import database_of
from banditflow.times import utc

_COMPARISON_MEMORY_MB = 500  # for finding the rows that a table lacks
log = logging.getLogger(__name__)


class Warehouse:
    """A database, reached through the hook of an Airflow connection."""

    # Whether a driver's error becomes a DataError. A task lets it through instead, so that Airflow retries.
    wraps_errors = False

    def __init__(self, connection: str, hook: Any) -> None:
        self.connection, self.hook = connection, hook
        self._database = database_of(hook)

    def parameters(self, sql: str) -> set[str]:
        """Return the names of a query's `:name` parameters."""
        return QueryText(sql, self._database.dialect).parameters()

    def dump(
        self, sql: str, parameters: Mapping[str, datetime], target: Path, max_rows: int | None = None
    ) -> int:
        """Write a query's rows as Parquet, and count them. `:name` in the query stands for that time."""
        literals = {name: self._database.time_literal(utc(moment)) for name, moment in parameters.items()}
        text = QueryText(sql, self._database.dialect)
        if text.is_script and not self._database.runs_scripts:
            raise ConfigError(f"The query on {self.connection} has several statements. Write one SELECT.")
        statement = text.with_literals(literals)
        log.info("Querying %s: %s", self.connection, statement)
        with self._query_errors(), self._database.select(statement) as (names, chunks):
            if not names:
                raise DataError(f"The query on {self.connection} gives no table. Write a SELECT.")
            if len(set(names)) < len(names):
                raise DataError(
                    f"The query on {self.connection} has two columns of one name: {names}. Rename one."
                )
            return write_parquet(names, self._limited(chunks, max_rows), target)

    def load(self, table: str, rows: pa.RecordBatchReader, key: Sequence[str]) -> int:
        """Add the rows of a batch that the table lacks, and return their number. It is created if need be.

        The columns of `key` tell rows apart. The first one names the batch, and has one value.
        """
        with TemporaryDirectory(prefix="banditflow-") as folder:
            file, stored = Path(folder, "rows.parquet"), Path(folder, "stored.parquet")
            batch_id = None
            with pq.ParquetWriter(file, rows.schema) as writer:
                for batch in filter(len, rows):
                    writer.write_batch(batch)
                    batch_id = batch[key[0]][0].as_py()
            if batch_id is None:
                return 0
            select_keys = self._database.select_keys(table, key, batch_id)
            try:
                stored_count = self._dump_keys(select_keys, key, stored)
            except Exception:  # noqa: BLE001 - each driver has its own exceptions
                # Assume that the table is missing; any other fault recurs below. Selecting first lets a
                # role without the right to create tables use an existing one.
                self._database.create(table, rows.schema, key)
                stored_count = self._dump_keys(select_keys, key, stored)
            if stored_count:
                file = _without(file, stored, key)
            if added := pq.read_metadata(file).num_rows:
                self._database.insert(table, file)
                if (count := self._database.count_rows(table, key, batch_id) - stored_count) < added:
                    raise DataError(
                        f"{table} on {self.connection} has only {count:,} of the {added:,} rows that were "
                        "just written to it. Check its triggers and row filters, and then clear the task."
                    )
            return int(added)

    @contextmanager
    def _query_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, BanditflowError) or not self.wraps_errors:
                raise
            raise DataError(f"The query on {self.connection} failed: {error}") from error

    def _dump_keys(self, sql: str, key: Sequence[str], target: Path) -> int:
        with self._database.select(sql) as (_, chunks):
            # As text, since a table that was made by hand may keep ids as numbers or UUIDs.
            texts = ([[str(value) for value in row] for row in rows] for rows in chunks)
            return write_parquet(key, texts, target)

    def _limited(self, chunks: Iterator[RawRows], max_rows: int | None) -> Iterator[RawRows]:
        count = 0
        for rows in chunks:
            count += len(rows)
            if max_rows and count > max_rows:
                raise DataError(
                    f"The query on {self.connection} gives over {max_rows:,} rows. Ask for fewer."
                )
            yield rows


def _without(file: Path, stored: Path, key: Sequence[str]) -> Path:
    """Write the rows of `file` whose keys are not in `stored`, and return the new file."""
    missing = file.with_name("missing.parquet")
    same_key = " AND ".join(f'wanted."{name}"::VARCHAR = stored."{name}"' for name in key)
    select = f"FROM read_parquet($1) AS wanted ANTI JOIN read_parquet($2) AS stored ON {same_key}"
    with database(_COMPARISON_MEMORY_MB) as engine, one_thread(engine):
        engine.execute(f"COPY ({select}) TO $3 (FORMAT parquet)", [str(file), str(stored), str(missing)])
    return missing
