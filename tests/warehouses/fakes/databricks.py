"""The Thrift service of a Databricks SQL warehouse, on DuckDB."""

import re
import uuid
from contextlib import contextmanager

import pyarrow as pa
from databricks.sql.thrift_api.TCLIService import TCLIService, ttypes
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.transport.TTransport import TMemoryBuffer

from tests.warehouses.fakes.common import SQL_ERRORS, Engine, serving

OK = ttypes.TStatus(ttypes.TStatusCode.SUCCESS_STATUS)
PAGE_ROWS = 7000


@contextmanager
def databricks(folder, monkeypatch):
    """Give Airflow's connection, and the statements that arrive."""
    service = Databricks()

    def answer(request, body):
        reply = TMemoryBuffer()
        TCLIService.Processor(service).process(TBinaryProtocol(TMemoryBuffer(body)), TBinaryProtocol(reply))
        return 200, reply.getvalue()

    with serving(answer) as port:
        extra = {"http_path": "/sql", "_connection_uri": f"http://127.0.0.1:{port}/sql", "_port": port}
        login = {"host": "127.0.0.1", "password": "token", "extra": extra | {"enable_telemetry": False}}
        yield {"conn_type": "databricks", **login}, service.engine.statements


class Databricks:
    def __init__(self):
        self.engine, self.sessions, self.unread = Engine("databricks"), set(), {}

    def OpenSession(self, request):
        handle = ttypes.TSessionHandle(_new_id())
        self.sessions.add(handle.sessionId.guid)
        version = ttypes.TProtocolVersion.SPARK_CLI_SERVICE_PROTOCOL_V7
        return ttypes.TOpenSessionResp(status=OK, serverProtocolVersion=version, sessionHandle=handle)

    def CloseSession(self, request):
        self.sessions.discard(request.sessionHandle.sessionId.guid)
        return ttypes.TCloseSessionResp(OK)

    def ExecuteStatement(self, request):
        assert request.sessionHandle.sessionId.guid in self.sessions
        # Spark fills in variables before it parses, and then drops a backslash that escapes nothing.
        sql = re.sub(r"\$\{[^}]*\}", "", request.statement).replace(r"$\{", "${")
        handle = ttypes.TOperationHandle(_new_id(), ttypes.TOperationType.EXECUTE_STATEMENT, True)
        try:
            self.unread[handle.operationId.guid] = self.engine.run(self.engine.parse(sql)), 0
        except SQL_ERRORS as error:
            status = ttypes.TStatus(ttypes.TStatusCode.ERROR_STATUS, errorMessage=str(error))
            return ttypes.TExecuteStatementResp(status)
        return ttypes.TExecuteStatementResp(OK, handle)

    def GetOperationStatus(self, request):
        return ttypes.TGetOperationStatusResp(OK, ttypes.TOperationState.FINISHED_STATE)

    def GetResultSetMetadata(self, request):
        table, _ = self.unread[request.operationHandle.operationId.guid]
        # The driver takes the types from Arrow's schema.
        kind = ttypes.TTypeDesc([ttypes.TTypeEntry(ttypes.TPrimitiveTypeEntry(ttypes.TTypeId.STRING_TYPE))])
        columns = [ttypes.TColumnDesc(name, kind, number) for number, name in enumerate(table.column_names)]
        return ttypes.TGetResultSetMetadataResp(
            status=OK,
            schema=ttypes.TTableSchema(columns),
            resultFormat=ttypes.TSparkRowSetType.ARROW_BASED_SET,
            arrowSchema=table.schema.serialize().to_pybytes(),
        )

    def FetchResults(self, request):
        guid = request.operationHandle.operationId.guid
        table, start = self.unread[guid]
        self.unread[guid] = table, start + PAGE_ROWS
        batches = table.slice(start, PAGE_ROWS).to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        page = [ttypes.TSparkArrowBatch(batch.serialize().to_pybytes(), len(batch)) for batch in batches]
        return ttypes.TFetchResultsResp(
            status=OK,
            hasMoreRows=start + PAGE_ROWS < len(table),
            results=ttypes.TRowSet(startRowOffset=start, rows=[], arrowBatches=page),
            resultSetMetadata=self.GetResultSetMetadata(request),
        )

    def CloseOperation(self, request):
        return ttypes.TCloseOperationResp(OK)


def _new_id():
    return ttypes.THandleIdentifier(uuid.uuid4().bytes, b"secret")
