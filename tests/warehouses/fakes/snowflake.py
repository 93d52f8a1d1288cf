"""Snowflake's sessions, queries, PUT and COPY INTO, on DuckDB. Letter case counts in quoted names."""

import calendar
import json
import re
import uuid
from contextlib import contextmanager

import pyarrow as pa
from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from tests.warehouses.fakes.common import SQL_ERRORS, Engine, serving

_QUOTED = " (quoted)"  # after a name with small letters, since DuckDB ignores case
_PUT = re.compile(r"PUT 'file://(?P<file>[^']+)' @~/(?P<stage>[\w/]+) AUTO_COMPRESS = FALSE")
_COPY = re.compile(
    r"COPY INTO (?P<target>.+) FROM \(SELECT (?P<values>.+) FROM @~/(?P<stage>[\w/]+)\) "
    r"FILE_FORMAT = \(TYPE = PARQUET USE_LOGICAL_TYPE = TRUE\) ON_ERROR = ABORT_STATEMENT PURGE = TRUE"
)


@contextmanager
def snowflake(folder, monkeypatch):
    """Give Airflow's connection, and the statements that arrive."""
    from snowflake.connector.connection import DEFAULT_CONFIGURATION

    # Or else the driver would ask the clouds' metadata addresses where it runs.
    monkeypatch.setenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")
    monkeypatch.setitem(DEFAULT_CONFIGURATION, "protocol", ("http", str))  # which the hook cannot set
    service = Snowflake(folder)
    with serving(service.answer) as port:
        extra = {"account": "test", "host": "127.0.0.1", "port": port}
        connection = {"conn_type": "snowflake", "login": "test", "password": "secret", "extra": extra}
        yield connection, service.engine.statements


class Snowflake:
    def __init__(self, folder):
        self.folder, self.engine = folder, Engine("snowflake")

    def answer(self, request, body):
        data = {"token": "session", "masterToken": "master", "sessionId": 1, "parameters": []}
        if "query-request" in request.path:
            try:
                data = {"queryId": str(uuid.uuid4())} | self._query(json.loads(body)["sqlText"])
            except SQL_ERRORS as error:
                return 200, {"success": False, "code": "002003", "message": str(error), "data": {}}
        return 200, {"success": True, "data": data}

    def _query(self, sql):
        if sql.lower() in ("commit", "rollback") or sql.startswith("ALTER SESSION"):
            return _result(pa.table({"status": ["done"]}))
        if put := _PUT.fullmatch(sql):
            (self.folder / put["stage"]).mkdir(parents=True)
            stage = {"locationType": "LOCAL_FS", "location": str(self.folder / put["stage"]), "creds": {}}
            upload = {"command": "UPLOAD", "autoCompress": False, "sourceCompression": "auto_detect"}
            return upload | {"src_locations": [put["file"]], "stageInfo": stage}
        statement = self.engine.parse(sql)
        if copy := _COPY.fullmatch(sql):
            columns, files = copy["values"].replace("$1:", ""), self.folder / copy["stage"] / "*.parquet"
            self.engine.duckdb.execute(
                f"CREATE OR REPLACE TEMP VIEW staged AS SELECT {columns} FROM '{files}'"
            )
            statement = exp.maybe_parse(
                f"INSERT INTO {copy['target']} SELECT * FROM staged", dialect="snowflake"
            )
        for name in normalize_identifiers(statement, "snowflake").find_all(exp.Identifier):
            if name.name != name.name.upper():
                name.set("this", name.name + _QUOTED)
        return _result(self.engine.run(statement))


def _result(table):
    rowtype = [
        {"name": field.name.removesuffix(_QUOTED), "length": None, "precision": 38, "nullable": True}
        | _type(field.type)
        for field in table.schema
    ]
    rows = [list(map(_text, row.values())) for row in table.to_pylist()]
    return {"rowtype": rowtype, "rowset": rows, "total": len(rows), "queryResultFormat": "json"}


def _type(kind):
    if pa.types.is_timestamp(kind):
        return {"type": "timestamp_ntz", "scale": 0}
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return {"type": "fixed", "scale": getattr(kind, "scale", 0)}
    return {"type": "real" if pa.types.is_floating(kind) else "text", "scale": None}


def _text(value):
    if hasattr(value, "utctimetuple"):
        return str(calendar.timegm(value.utctimetuple()))
    return None if value is None else str(value)
