"""The part of Athena's API that PyAthena calls, on a real Trino."""

import json
import uuid
from contextlib import closing, contextmanager

import trino

from tests.warehouses.fakes.common import serving

MAX_QUERY_BYTES, PAGE_ROWS = 262_144, 1000


@contextmanager
def athena(engine):
    """Take Airflow's connection to Trino. Give one of the type athena, and the statements that arrive."""
    service = Athena(engine["port"])
    with serving(service.answer) as port:
        extra = {"region_name": "us-east-1", "endpoint_url": f"http://127.0.0.1:{port}", "poll_interval": 0}
        login = {"login": "testing", "password": "testing", "schema": engine["schema"]}
        yield {"conn_type": "athena", **login, "extra": extra | {"work_group": "primary"}}, service.statements


class Athena:
    def __init__(self, port):
        self.port, self.queries, self.statements = port, {}, []

    def answer(self, request, body):
        call, action = json.loads(body), request.headers["X-Amz-Target"].rpartition(".")[2]
        if len(call.get("QueryString", "").encode()) > MAX_QUERY_BYTES:
            return 400, {"__type": "InvalidRequestException", "Message": "The query is too long."}
        return 200, getattr(self, action)(**call)

    def StartQueryExecution(self, QueryString, QueryExecutionContext, **others):
        self.statements.append(QueryString)
        name, schema = str(uuid.uuid4()), QueryExecutionContext["Database"]
        status, columns, rows = {"State": "SUCCEEDED"}, [], []
        session = {"catalog": "hive", "schema": schema, "timezone": "UTC", "legacy_primitive_types": True}
        with closing(trino.dbapi.connect("127.0.0.1", self.port, "test", **session)) as connection:
            try:
                cursor = connection.cursor().execute(QueryString)
                rows, columns = cursor.fetchall(), cursor.description or []
            except trino.exceptions.TrinoUserError as error:
                status = {"State": "FAILED", "StateChangeReason": error.message}
        self.queries[name] = QueryString, status, columns, [[column[0] for column in columns], *rows]
        return {"QueryExecutionId": name}

    def GetQueryExecution(self, QueryExecutionId):
        sql, status, _, _ = self.queries[QueryExecutionId]
        query = {"QueryExecutionId": QueryExecutionId, "Query": sql, "StatementType": "DML", "Status": status}
        return {"QueryExecution": query}

    def GetQueryResults(self, QueryExecutionId, MaxResults=PAGE_ROWS, NextToken="0"):
        assert MaxResults <= PAGE_ROWS
        _, _, columns, rows = self.queries[QueryExecutionId]
        end = int(NextToken) + MaxResults
        page = [
            {"Data": [{} if value is None else {"VarCharValue": str(value)} for value in row]}
            for row in rows[int(NextToken) : end]
        ]
        sizes = {"Precision": 0, "Scale": 0, "Nullable": "UNKNOWN"}
        described = [{"Name": column[0], "Type": column[1].partition("(")[0], **sizes} for column in columns]
        result = {"Rows": page, "ResultSetMetadata": {"ColumnInfo": described}}
        return {"ResultSet": result, **({"NextToken": str(end)} if end < len(rows) else {})}
