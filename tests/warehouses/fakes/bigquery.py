"""BigQuery's REST API for query jobs and load jobs, on DuckDB."""

import gzip
import json
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
import sqlglot
from sqlglot import exp

from tests.warehouses.fakes.common import SQL_ERRORS, Engine, serving


@contextmanager
def bigquery(folder, monkeypatch):
    """Give Airflow's connection, and the statements that arrive."""
    service = BigQuery(folder)
    with serving(service.answer) as port:
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        extra = {"is_anonymous": True, "project": "memory"}  # as DuckDB names its database
        yield {"conn_type": "google_cloud_platform", "extra": extra}, service.engine.statements


class BigQuery:
    def __init__(self, folder):
        self.folder, self.engine, self.jobs, self.results = folder, Engine("bigquery"), {}, {}

    def answer(self, request, body):
        address = urlsplit(request.path)
        *_, kind, name = address.path.split("/")
        if request.command == "PUT":
            return 200, self._finish(self.jobs[name], lambda job: self._load(job["load"], body))
        if request.command == "GET":
            return 200, self.jobs[name] if kind == "jobs" else self._page(name, parse_qs(address.query))
        job = json.loads(body)
        name = job["jobReference"]["jobId"]
        self.jobs[name] = job
        if "resumable" in address.query:
            return 200, {}, ("Location", f"http://{request.headers['Host']}/upload/{name}")
        return 200, self._finish(job, lambda job: self._query(name, job["query"]))

    def _finish(self, job, work):
        job["status"] = {"state": "DONE"}
        try:
            work(job["configuration"])
        except SQL_ERRORS as error:
            job["status"]["errorResult"] = {"reason": "invalidQuery", "message": str(error)}
        return job

    def _query(self, name, query):
        if query.get("useLegacySql", True):
            raise sqlglot.errors.ParseError("This is not legacy SQL.")
        statement = self.engine.parse(query["query"])
        if any(table.name and not table.db for table in statement.find_all(exp.Table)):
            raise sqlglot.errors.ParseError("A table must be qualified with a dataset.")
        for kind in statement.find_all(exp.DataType):
            if kind.is_type("decimal") and not kind.expressions:
                kind.replace(exp.DataType.build("decimal(38, 9)"))
        self.results[name] = self.engine.run(statement)
        query["destinationTable"] = {"projectId": "memory", "datasetId": "_results", "tableId": name}

    def _load(self, load, content):
        assert load["sourceFormat"] == "NEWLINE_DELIMITED_JSON" and load["writeDisposition"] == "WRITE_APPEND"
        lines = pa.Table.from_pylist(list(map(json.loads, gzip.decompress(content).splitlines())))
        self.engine.statements.append("LOAD")
        table = ".".join(f'"{load["destinationTable"][key]}"' for key in ("datasetId", "tableId"))
        self.engine.duckdb.register("lines", lines)
        self.engine.duckdb.execute(f"INSERT INTO {table} BY NAME FROM lines")

    def _page(self, name, query):
        table, start = self.results[name], int(query.get("pageToken", query.get("startIndex", [0]))[0])
        end = start + int(query.get("maxResults", [7000])[0])
        rows = [
            {"f": [{"v": _text(value)} for value in row.values()]} for row in table[start:end].to_pylist()
        ]
        return {
            "jobReference": self.jobs[name]["jobReference"],
            "jobComplete": True,
            "schema": {"fields": [{"name": field.name, "type": _type(field.type)} for field in table.schema]},
            "totalRows": str(len(table)),
            "rows": rows,
            **({"pageToken": str(end)} if end < len(table) else {}),
        }


def _type(kind):
    if pa.types.is_timestamp(kind):
        return "TIMESTAMP" if kind.tz else "DATETIME"
    types = {"INTEGER": pa.types.is_integer, "FLOAT": pa.types.is_floating, "NUMERIC": pa.types.is_decimal}
    return next((name for name, fits in types.items() if fits(kind)), "STRING")


def _text(value):
    if hasattr(value, "tzinfo"):
        return str(round(value.timestamp() * 1e6)) if value.tzinfo else value.isoformat()
    return None if value is None else str(value)
