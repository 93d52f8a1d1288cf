"""Where each database and its driver differ from the standard."""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from copy import copy
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from sqlglot import exp

from banditflow.storage.batching import batched_by_size
from banditflow.storage.duckdb_engine import database
from banditflow.storage.sql.database import CHUNK_ROWS, Database, LiteralDatabase, Result, size_in_statement
from banditflow.storage.sql.results import RawRows


class Sqlite(Database):
    """SQLite, which keeps times as text."""

    dialect, text_type = "sqlite", "text"

    def time_literal(self, moment: datetime) -> str:
        return f"'{moment:%Y-%m-%d %H:%M:%S}'"

    def _bound_values(self, column: pa.Array) -> list[Any]:
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("s")).cast(pa.string())
        return super()._bound_values(column)


class Postgres(LiteralDatabase):
    """PostgreSQL, through psycopg 2 or 3."""

    dialect, has_primary_keys = "postgres", True

    def insert(self, table: str, file: Path) -> None:
        rows, text = pq.ParquetFile(file), file.with_suffix(".csv")
        # With an offset, since a table that was made by hand may have a column with zones.
        schema = pa.schema(
            field.with_type(pa.timestamp("s", "UTC")) if pa.types.is_timestamp(field.type) else field
            for field in rows.schema_arrow
        )
        with pyarrow.csv.CSVWriter(text, schema) as writer:
            for batch in rows.iter_batches():
                writer.write_batch(batch.cast(schema))
        target = self._with_columns(table, schema.names)
        self.hook.copy_expert(f"COPY {target} FROM STDIN (FORMAT csv, HEADER, ENCODING 'UTF8')", str(text))

    def _streaming_cursor(self, connection: Any) -> AbstractContextManager[Any]:
        connection.autocommit = False
        return closing(connection.cursor("banditflow"))  # a cursor with a name stays on the server


class Redshift(LiteralDatabase):
    """Amazon Redshift. Its COPY reads only from a bucket, so rows go in large statements."""

    dialect, text_type = "redshift", "varchar(4000)"  # in bytes

    def _fetch(self, cursor: Any, sql: str) -> Iterator[RawRows]:
        cursor.connection.autocommit = False  # a cursor ends with its transaction
        cursor.execute(f"DECLARE banditflow CURSOR FOR {sql}")  # the driver would load the whole result
        while True:
            cursor.execute("FETCH FORWARD 1000 FROM banditflow")  # the most that a single node gives
            if not (rows := cursor.fetchall()):
                return
            yield rows


class MySql(Database):
    """MySQL. Servers refuse LOAD DATA LOCAL by default, so rows go in large statements."""

    dialect, text_type = "mysql", "text"
    values_at_once = 7000
    _KEY_LENGTHS = (64, 700)  # of the batch and the event; a key holds 3,072 bytes, at 4 to a character

    def _streaming_cursor(self, connection: Any) -> AbstractContextManager[Any]:
        """Return a cursor that ends with its connection. Closing it first would read all the other rows."""
        if self.hook.connection.extra_dejson.get("client") == "mysql-connector-python":
            return nullcontext(connection.cursor())
        from MySQLdb.cursors import SSCursor  # type: ignore[import-untyped, import-not-found, unused-ignore]

        return nullcontext(connection.cursor(SSCursor))

    def _column(self, field: pa.Field, *, is_key: bool) -> exp.ColumnDef:
        column = super()._column(field, is_key=is_key)
        if is_key and field.type == pa.string():  # by default, aB and Ab would be one key
            binary = exp.CollateColumnConstraint(this=exp.var("utf8mb4_bin"))
            column.set("constraints", [exp.ColumnConstraint(kind=binary)])
        return column

    def _key_columns(self, key: Sequence[str]) -> list[exp.Expression]:
        columns = super()._key_columns(key)
        for index, length in enumerate(self._KEY_LENGTHS):
            columns[index] = exp.ColumnPrefix(this=columns[index], expression=exp.Literal.number(length))
        return columns


class SqlServer(Database):
    """Microsoft SQL Server, whose keys hold 900 bytes, and whose statements hold 1,000 rows."""

    dialect, text_type, has_primary_keys = "tsql", "nvarchar(2000)", False
    runs_scripts, values_at_once = True, 2000

    def time_literal(self, moment: datetime) -> str:
        return self._time(moment, "timestamptz")


class Odbc(Database):
    """Any database behind ODBC or JDBC, whose drivers translate one form of a time into their dialect."""

    def time_literal(self, moment: datetime) -> str:
        return f"{{ts '{moment:%Y-%m-%d %H:%M:%S}'}}"


class Trino(LiteralDatabase):
    """Trino, which by default takes statements of a million characters."""

    dialect, statement_bytes = "trino", 900_000

    def insert(self, table: str, file: Path) -> None:
        """Send each group of rows as one JSON text. Trino takes many times as long to plan VALUES."""
        source = pq.ParquetFile(file)
        schema = source.schema_arrow
        kinds = {pa.int32(): "INTEGER", pa.float64(): "DOUBLE"}
        fields = ", ".join(f"{field.name} {kinds.get(field.type, 'VARCHAR')}" for field in schema)
        values = ", ".join(
            f"CAST({field.name} AS TIMESTAMP)" if pa.types.is_timestamp(field.type) else field.name
            for field in schema
        )
        head = f"INSERT INTO {self._with_columns(table, schema.names)} SELECT {values} FROM UNNEST("
        tail = f" AS ARRAY(ROW({fields})))) AS decided ({', '.join(schema.names)})"
        rows = (
            json.dumps(list(row.values()), default=str, separators=(",", ":")).replace("'", "''")
            for batch in source.iter_batches(CHUNK_ROWS)
            for row in batch.to_pylist()
        )
        with self._transaction() as cursor:
            for group in batched_by_size(rows, size_in_statement, self.statement_bytes):
                self._execute(cursor, f"{head}CAST(json_parse('[{','.join(group)}]'){tail}")

    def _fetch(self, cursor: Any, sql: str) -> Iterator[RawRows]:
        for rows in super()._fetch(cursor, sql):
            has_fields = any("row(" in column[1] for column in cursor.description)
            yield [_with_field_names(row) for row in rows] if has_fields else rows


def _with_field_names(value: Any) -> Any:
    """Turn Trino's ROW values, which are tuples, into dictionaries."""
    if isinstance(value, dict):
        return {key: _with_field_names(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = list(map(_with_field_names, value))
    names = getattr(value, "__annotations__", {}).get("names")
    return dict(zip(names, items, strict=True)) if names and all(names) else items


class AmazonAthena(Trino):
    """Amazon Athena, whose queries are Trino's."""

    statement_bytes = 250_000

    def time_literal(self, moment: datetime) -> str:
        return Database.time_literal(self, moment)  # its sessions are in UTC

    def create(self, table: str, schema: pa.Schema, key: Sequence[str]) -> None:
        """Do nothing, since a table needs a location that only its user can choose."""


class Databricks(LiteralDatabase):
    """Databricks SQL. Its COPY INTO reads only from a volume or a bucket, so rows go in large statements."""

    dialect, time_type = "databricks", "timestamptz"

    def _connect(self) -> Any:
        return copy(self.hook).get_conn()  # a hook would hand out its first connection again, though closed

    def _literal(self, value: object) -> str:
        return super()._literal(value).replace("${", r"$\{")  # Spark fills in ${name}, even inside quotes


class Snowflake(LiteralDatabase):
    """Snowflake."""

    dialect, time_type, has_upper_case_names = "snowflake", "timestampntz", True

    def time_literal(self, moment: datetime) -> str:
        """Return text, which takes the column's type. Against a typed time, TIMESTAMP_NTZ would be local."""
        return f"'{moment.isoformat(' ', 'seconds')}'"

    def insert(self, table: str, file: Path) -> None:
        stage, names = f"@~/banditflow/{uuid.uuid4().hex}/", pq.read_schema(file).names
        # Not MATCH_BY_COLUMN_NAME, which would drop a column that the table lacks.
        values = ", ".join(f'$1:"{name}"' for name in names)
        with self._transaction() as cursor:
            cursor.execute(f"PUT {self._literal(f'file://{file}')} {stage} AUTO_COMPRESS = FALSE")
            cursor.execute(
                f"COPY INTO {self._with_columns(table, names)} FROM (SELECT {values} FROM {stage}) "
                "FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE) "
                "ON_ERROR = ABORT_STATEMENT PURGE = TRUE"
            )


class BigQuery(LiteralDatabase):
    """Google BigQuery, through the hook's client. The hook's cursor gives NUMERIC and arrays as text."""

    dialect, time_type, runs_scripts = "bigquery", "timestamptz", True

    def time_literal(self, moment: datetime) -> str:
        """Return text, which compares with both TIMESTAMP and DATETIME. Neither does with the other."""
        return f"'{moment:%Y-%m-%d %H:%M:%S}'"

    @contextmanager
    def select(self, sql: str) -> Iterator[Result]:
        with closing(self._client()) as client:
            rows = self._query(client, sql).result(page_size=CHUNK_ROWS)
            chunks = ([tuple(row) for row in page] for page in rows.pages)
            yield Result([field.name for field in rows.schema], filter(None, chunks))

    def create(self, table: str, schema: pa.Schema, key: Sequence[str]) -> None:
        with closing(self._client()) as client:
            self._query(client, self._create_table(table, schema, key)).result()

    def insert(self, table: str, file: Path) -> None:
        bigquery = import_module("google.cloud.bigquery")
        # JSON takes on the table's types and modes, whereas those of a Parquet file must match.
        lines = file.with_suffix(".jsonl.gz")
        with database() as engine:
            engine.execute("COPY (FROM read_parquet($1)) TO $2 (FORMAT json)", [str(file), str(lines)])
        settings = bigquery.LoadJobConfig(
            source_format="NEWLINE_DELIMITED_JSON",
            create_disposition="CREATE_NEVER",
            write_disposition="WRITE_APPEND",
            labels=self.hook.labels,
        )
        with closing(self._client()) as client, lines.open("rb") as content:
            client.load_table_from_file(content, table, job_config=settings).result()

    def _client(self) -> Any:
        return self.hook.get_client(self.hook.project_id, self.hook.location)

    def _query(self, client: Any, sql: str) -> Any:
        bigquery = import_module("google.cloud.bigquery")
        configured = self.hook.api_resource_configs
        query = {"priority": self.hook.priority} | configured.get("query", {}) | {"useLegacySql": False}
        settings = {"labels": self.hook.labels} | configured | {"query": query}
        return client.query(sql, bigquery.QueryJobConfig.from_api_repr(settings))


_BY_CONNECTION_TYPE: dict[str, type[Database]] = {
    "athena": AmazonAthena,
    "databricks": Databricks,
    "gcpbigquery": BigQuery,
    "jdbc": Odbc,
    "mssql": SqlServer,
    "mysql": MySql,
    "odbc": Odbc,
    "postgres": Postgres,
    "redshift": Redshift,
    "snowflake": Snowflake,
    "sqlite": Sqlite,
    "trino": Trino,
}


def database_of(hook: Any) -> Database:
    """Return the database that a hook reaches."""
    kind = _BY_CONNECTION_TYPE.get(hook.conn_type, Database)
    if kind is Postgres:  # Redshift speaks its protocol, but has no COPY FROM STDIN
        extra, host = hook.connection.extra_dejson, hook.connection.host or ""
        if extra.get("redshift") or extra.get("redshift-serverless") or ".redshift" in host:
            kind = Redshift
    return kind(hook)
