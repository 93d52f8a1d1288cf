"""Read and write a database through Python's DB-API and standard SQL. `vendors.py` has the exceptions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from sqlglot import exp

from banditflow.errors import ConfigError
from banditflow.storage.batching import batched_by_size
from banditflow.storage.sql.results import RawRows

CHUNK_ROWS = 10_000


class Result(NamedTuple):
    """A query's column names, and its rows in chunks, none of which is empty."""

    names: list[str]
    chunks: Iterator[RawRows]


class Database:
    """Any database with a hook. Values are bound, since its rules for escaping text are not known."""

    dialect: ClassVar[str] = ""  # sqlglot's name
    text_type: ClassVar[str] = "varchar(1000)"
    time_type: ClassVar[str] = "timestamp"
    has_primary_keys: ClassVar[bool] = True
    has_upper_case_names: ClassVar[bool] = False  # where they were written without quotes
    runs_scripts: ClassVar[bool] = False  # several statements, of which the last gives the rows
    values_at_once: ClassVar[int] = 999  # in one statement; the lowest limit of any database

    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def time_literal(self, moment: datetime) -> str:
        """Return the SQL for a time in UTC, to stand in for `:start` or `:end`."""
        return f"TIMESTAMP '{moment:%Y-%m-%d %H:%M:%S}'"

    @contextmanager
    def select(self, sql: str) -> Iterator[Result]:
        """Run a query. No parameters are passed, so that no driver takes a `%` or a `?` for one."""
        with closing(self._connect()) as connection, self._streaming_cursor(connection) as cursor:
            chunks = self._fetch(cursor, sql)
            first = next(chunks, None)  # some drivers describe the columns only after a fetch
            names = [self._column_name(column[0]) for column in cursor.description or ()]
            yield Result(names, map(_as_sequences, chain([first] if first else [], chunks)))

    def select_keys(self, table: str, key: Sequence[str], batch: str) -> str:
        """Return the query for the keys of a batch's rows. The key's first column names the batch."""
        columns = [exp.column(self._identifier(name)) for name in key]
        return self._sql(exp.select(*columns).from_(self._table(table)).where(columns[0].eq(batch)))

    def count_rows(self, table: str, key: Sequence[str], batch: str) -> int:
        """Return the number of a batch's rows."""
        is_in_batch = exp.column(self._identifier(key[0])).eq(batch)
        sql = self._sql(exp.select("COUNT(*)").from_(self._table(table)).where(is_in_batch))
        with self.select(sql) as (_, chunks):
            [[[count]]] = chunks
        return int(count)

    def create(self, table: str, schema: pa.Schema, key: Sequence[str]) -> None:
        """Create the table unless it exists."""
        with self._transaction() as cursor:
            self._execute(cursor, self._create_table(table, schema, key))

    def insert(self, table: str, file: Path) -> None:
        """Add the rows of a Parquet file."""
        placeholder, names = self.hook.placeholder, pq.read_schema(file).names
        if placeholder == "%s" and "%" in table:  # drivers differ in whether they read %% as %
            raise ConfigError(
                f"The table's name {table!r} has a %, which its driver cannot write. Rename it."
            )
        head, one_row = self._insert_into(table, names), f"({', '.join([placeholder] * len(names))})"
        with self._transaction() as cursor:
            for batch in pq.ParquetFile(file).iter_batches(self.values_at_once // len(names)):
                values = chain.from_iterable(zip(*map(self._bound_values, batch.columns), strict=True))
                self._execute(cursor, head + ", ".join([one_row] * len(batch)), tuple(values))

    def _connect(self) -> Any:
        return self.hook.get_conn()

    def _streaming_cursor(self, connection: Any) -> AbstractContextManager[Any]:
        return closing(connection.cursor())

    def _fetch(self, cursor: Any, sql: str) -> Iterator[RawRows]:
        cursor.execute(sql)
        while rows := cursor.fetchmany(CHUNK_ROWS):
            yield rows

    def _execute(self, cursor: Any, *statement: Any) -> None:
        cursor.execute(*statement)
        if cursor.description:  # Trino cancels a statement whose result is not read to the end
            cursor.fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        with closing(self._connect()) as connection, closing(connection.cursor()) as cursor:
            yield cursor
            connection.commit()

    def _bound_values(self, column: pa.Array) -> list[Any]:
        return list(column.to_pylist())

    def _column_name(self, name: str) -> str:
        return name.lower() if self.has_upper_case_names and name.isupper() else name

    def _sql(self, expression: exp.Expr) -> str:
        return expression.sql(self.dialect)

    def _time(self, moment: datetime, kind: str) -> str:
        """Return the literal of a time in UTC. A type with zones needs the offset."""
        text = f"{moment:%Y-%m-%d %H:%M:%S}{'+00:00' if kind == 'timestamptz' else ''}"
        return self._sql(exp.cast(exp.Literal.string(text), kind))

    def _identifier(self, name: str) -> exp.Identifier:
        """Return a quoted name, which may be a reserved word, that finds a table made without quotes."""
        is_plain = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", name)
        return exp.Identifier(
            this=name.upper() if self.has_upper_case_names and is_plain else name, quoted=True
        )

    def _table(self, table: str) -> exp.Table:
        names = map(self._identifier, reversed(table.split(".")))
        return exp.Table(**dict(zip(("this", "db", "catalog"), names, strict=False)))

    def _with_columns(self, table: str, names: Sequence[str]) -> str:
        columns = ", ".join(self._sql(self._identifier(name)) for name in names)
        return f"{self._sql(self._table(table))} ({columns})"

    def _insert_into(self, table: str, names: Sequence[str]) -> str:
        return f"INSERT INTO {self._with_columns(table, names)} VALUES "

    def _create_table(self, table: str, schema: pa.Schema, key: Sequence[str]) -> str:
        columns: list[exp.Expression] = [self._column(field, is_key=field.name in key) for field in schema]
        if self.has_primary_keys:
            columns.append(exp.PrimaryKey(expressions=self._key_columns(key)))
        definition = exp.Schema(this=self._table(table), expressions=columns)
        return self._sql(exp.Create(this=definition, kind="TABLE", exists=True))

    def _key_columns(self, key: Sequence[str]) -> list[exp.Expression]:
        return [self._identifier(name) for name in key]

    def _column(self, field: pa.Field, *, is_key: bool) -> exp.ColumnDef:
        kinds = {pa.string(): self.text_type, pa.int32(): "int", pa.float64(): "double"}
        kind = self.time_type if pa.types.is_timestamp(field.type) else kinds[field.type]
        return exp.ColumnDef(this=self._identifier(field.name), kind=exp.DataType.build(kind))


class LiteralDatabase(Database):
    """A database whose dialect sqlglot writes, so that values can be literals in statements of any size."""

    text_type = "text"
    has_primary_keys = False  # warehouses refuse them, or do not enforce them
    statement_bytes: ClassVar[int] = 4_000_000

    def time_literal(self, moment: datetime) -> str:
        return self._time(moment, "timestamptz")

    def insert(self, table: str, file: Path) -> None:
        head = self._insert_into(table, pq.read_schema(file).names)
        max_bytes = self.statement_bytes - len(head.encode())
        with self._transaction() as cursor:
            for rows in batched_by_size(self._literal_rows(file), size_in_statement, max_bytes):
                cursor.execute(head + ",".join(rows))

    def _literal_rows(self, file: Path) -> Iterator[str]:
        for batch in pq.ParquetFile(file).iter_batches(CHUNK_ROWS):
            columns = []
            for column in batch.columns:
                values = column.to_pylist()
                literals = {value: self._literal(value) for value in set(values)}
                columns.append([literals[value] for value in values])
            yield from (f"({','.join(row)})" for row in zip(*columns, strict=True))

    def _literal(self, value: object) -> str:
        if isinstance(value, datetime):
            return self._time(value, self.time_type)
        if isinstance(value, float):
            return f"{value:.17E}"  # without an exponent it would be a decimal, and be rounded
        return self._sql(exp.convert(value))


def size_in_statement(row: str) -> int:
    """Return the bytes that a row takes in a list, with its comma."""
    return len(row.encode()) + 1


def _as_sequences(rows: Sequence[Any]) -> RawRows:
    """Take the values of rows that are dictionaries, as with a connection's extra `cursor: dictcursor`."""
    return [tuple(row.values()) for row in rows] if isinstance(rows[0], Mapping) else rows
