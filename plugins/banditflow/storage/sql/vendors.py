"""Where each database and its driver differ from the standard."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from sqlglot import exp

from banditflow.storage.sql.database import CHUNK_ROWS, Database, KnownDatabase, Result
from banditflow.storage.sql.results import Rows


class Sqlite(Database):
    """SQLite, which keeps times as text."""

    dialect, text_type = "sqlite", "text"

    def instant(self, moment: datetime) -> str:
        return f"'{moment:%Y-%m-%d %H:%M:%S}'"

    def _bound_values(self, column: pa.Array) -> list[Any]:
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("s")).cast(pa.string())
        return super()._bound_values(column)


class Postgres(KnownDatabase):
    """PostgreSQL, through psycopg 2 or 3."""

    dialect, has_primary_keys = "postgres", True

    def insert(self, table: str, file: Path) -> None:
        rows, text = pq.ParquetFile(file), file.with_suffix(".csv")
        with pyarrow.csv.CSVWriter(text, rows.schema_arrow) as writer:
            for batch in rows.iter_batches():
                writer.write_batch(batch)
        target = self._with_columns(table, rows.schema_arrow.names)
        self.hook.copy_expert(f"COPY {target} FROM STDIN (FORMAT csv, HEADER, ENCODING 'UTF8')", str(text))

    def _streaming_cursor(self, connection: Any) -> Any:
        connection.autocommit = False
        return connection.cursor("banditflow")  # a cursor with a name stays on the server


class Redshift(KnownDatabase):
    """Amazon Redshift. Its COPY reads only from a bucket, so rows go in large statements."""

    dialect, text_type = "redshift", "varchar(4000)"  # in bytes

    def _fetch(self, cursor: Any, sql: str) -> Iterator[Rows]:
        cursor.execute(f"DECLARE banditflow CURSOR FOR {sql}")  # the driver would load the whole result
        while True:
            cursor.execute(f"FETCH FORWARD {CHUNK_ROWS} FROM banditflow")
            if not (rows := cursor.fetchall()):
                return
            yield rows


class MySql(Database):
    """MySQL. Servers refuse LOAD DATA LOCAL by default, so rows go in large statements."""

    dialect, text_type = "mysql", "text"
    values_at_once = 7000
    _KEY_LENGTHS = (64, 700)  # of the batch and the event; a key holds 3,072 bytes, at 4 to a character

    def _streaming_cursor(self, connection: Any) -> Any:
        if self.hook.connection.extra_dejson.get("client") == "mysql-connector-python":
            return connection.cursor()
        from MySQLdb.cursors import SSCursor  # type: ignore[import-untyped, import-not-found, unused-ignore]

        return connection.cursor(SSCursor)

    def _column(self, field: pa.Field, *, is_key: bool) -> exp.ColumnDef:
        column = super()._column(field, is_key=is_key)
        if is_key and field.type == pa.string():  # by default, aB and Ab would be one key
            binary = exp.CollateColumnConstraint(this=exp.var("utf8mb4_bin"))
            column.set("constraints", [exp.ColumnConstraint(kind=binary)])
        return column

    def _key_parts(self, key: Sequence[str]) -> list[exp.Expression]:
        parts = super()._key_parts(key)
        for index, length in enumerate(self._KEY_LENGTHS):
            parts[index] = exp.ColumnPrefix(this=parts[index], expression=exp.Literal.number(length))
        return parts


class SqlServer(Database):
    """Microsoft SQL Server, whose keys hold 900 bytes, and whose statements hold 1,000 rows."""

    dialect, text_type, has_primary_keys = "tsql", "nvarchar(2000)", False
    values_at_once = 2000

    def instant(self, moment: datetime) -> str:
        return self._sql(exp.cast(exp.Literal.string(moment.isoformat(" ", "seconds")), "timestamptz"))


class Trino(KnownDatabase):
    """Trino, which by default takes statements of a million characters."""

    dialect, statement_bytes = "trino", 900_000


class Athena(Trino):
    """Amazon Athena, whose queries are Trino's."""

    statement_bytes = 250_000

    def instant(self, moment: datetime) -> str:
        return Database.instant(self, moment)  # its sessions are in UTC

    def create(self, table: str, schema: pa.Schema, key: Sequence[str]) -> None:
        """Do nothing, since a table needs a location that only its user can choose."""


class Databricks(KnownDatabase):
    """Databricks SQL. Its COPY INTO reads only from a volume or a bucket, so rows go in large statements."""

    dialect = "databricks"

    def _connect(self) -> Any:
        return copy(self.hook).get_conn()  # a hook would hand out its first connection again, though closed

    def _literal(self, value: object) -> str:
        return super()._literal(value).replace("${", r"$\{")  # Spark fills in ${name}, even inside quotes


class Snowflake(KnownDatabase):
    """Snowflake."""

    dialect, time_type, has_upper_case_names = "snowflake", "timestampntz", True

    def instant(self, moment: datetime) -> str:
        """Return text, which takes the column's type. Against a typed time, TIMESTAMP_NTZ would be local."""
        return f"'{moment.isoformat(' ', 'seconds')}'"

    def insert(self, table: str, file: Path) -> None:
        stage = f"@~/banditflow/{uuid.uuid4().hex}/"
        with self._transaction() as cursor:
            cursor.execute(f"PUT {self._literal(f'file://{file}')} {stage} AUTO_COMPRESS = FALSE")
            cursor.execute(
                f"COPY INTO {self._sql(self._table(table))} FROM {stage} "
                "FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE) "
                "MATCH_BY_COLUMN_NAME = CASE_INSENSITIVE ON_ERROR = ABORT_STATEMENT PURGE = TRUE"
            )


class BigQuery(KnownDatabase):
    """Google BigQuery, through the hook's client. The hook's cursor gives NUMERIC and arrays as text."""

    dialect, time_type = "bigquery", "timestamptz"

    def instant(self, moment: datetime) -> str:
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
        from google.cloud import bigquery  # type: ignore[attr-defined, unused-ignore]

        # JSON takes on the table's types and modes, whereas those of a Parquet file must match.
        lines = file.with_suffix(".jsonl.gz")
        with duckdb.connect() as engine:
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
        from google.cloud import bigquery  # type: ignore[attr-defined, unused-ignore]

        configured = self.hook.api_resource_configs
        query = {"priority": self.hook.priority} | configured.get("query", {}) | {"useLegacySql": False}
        settings = {"labels": self.hook.labels} | configured | {"query": query}
        return client.query(sql, bigquery.QueryJobConfig.from_api_repr(settings))


_BY_CONNECTION_TYPE: dict[str, type[Database]] = {
    "athena": Athena,
    "databricks": Databricks,
    "gcpbigquery": BigQuery,
    "mssql": SqlServer,
    "mysql": MySql,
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
        connection = hook.connection
        if connection.extra_dejson.get("redshift") or ".redshift" in (connection.host or ""):
            kind = Redshift
    return kind(hook)
