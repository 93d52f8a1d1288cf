"""Queries that really run. Only the table and the UNLOAD around the SELECT are acted out."""

import io
import re
import threading
import uuid

import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.backends.aws.fakes.server import AwsError

_UNLOAD = re.compile(r"UNLOAD \((.*)\) TO '((?:[^']|'')*)' WITH \(format = 'PARQUET'(.*)\)", re.DOTALL)


def _whole(file):
    yield "", file


def _by_part(file):
    table = pq.read_table(io.BytesIO(file))
    assert table.column_names[-1] == "part", "HIVE_COLUMN_ORDER_MISMATCH: partition keys must come last"
    for part in table["part"].unique().to_pylist():
        pq.write_table(table.filter(pc.field("part") == part).drop_columns("part"), packed := io.BytesIO())
        yield f"part={part}/", packed.getvalue()


class Athena:
    def __init__(self, aws, engine):
        self._aws, self.engine, self._tokens, self._threads = aws, engine, {}, []
        self.queries, self.scanned, self.failures = {}, [], []
        self.workgroups = {"primary": {}}
        self.overlooks = lambda address: False
        self.proceed = threading.Event()  # clear it, and queries stay queued
        self.proceed.set()

    def close(self):
        for query in list(self.queries):
            self.stop_query_execution(query)
        for thread in self._threads:
            thread.join()

    @property
    def joins(self):
        """The queries that join, and not those that find the times in new files."""
        return [query for query in self.queries.values() if "partitioned_by" in query["Query"]]

    def get_work_group(self, WorkGroup):
        if WorkGroup not in self.workgroups:
            raise AwsError("InvalidRequestException", f"WorkGroup {WorkGroup} is not found.")
        settings = {"EngineVersion": {"EffectiveEngineVersion": "Athena engine version 3"}}
        settings |= self.workgroups[WorkGroup]
        return {"WorkGroup": {"Name": WorkGroup, "State": "ENABLED", "Configuration": settings}}

    def start_query_execution(self, QueryString, ClientRequestToken, WorkGroup, ResultConfiguration):
        settings = self.get_work_group(WorkGroup)["WorkGroup"]["Configuration"]
        if settings.get("ManagedQueryResultsConfiguration", {}).get("Enabled"):
            raise AwsError("InvalidRequestException", "Managed query results take no ResultConfiguration")
        if settings.get("EnforceWorkGroupConfiguration"):
            ResultConfiguration |= settings.get("ResultConfiguration", {})
        query_id = self._tokens.setdefault(ClientRequestToken, str(uuid.uuid4()))
        if query_id not in self.queries:
            listing = f"{ResultConfiguration['OutputLocation']}{query_id}-manifest.csv"
            self.queries[query_id] = query = {
                "Query": QueryString,
                "Status": {"State": "QUEUED"},
                "Statistics": {"DataManifestLocation": listing},
            }
            self._threads.append(threading.Thread(target=self._run, args=[query]))
            self._threads[-1].start()
        if self.queries[query_id]["Query"] != QueryString:
            raise AwsError("InvalidRequestException", "Idempotent parameters do not match")
        return {"QueryExecutionId": query_id}

    def get_query_execution(self, QueryExecutionId):
        if QueryExecutionId not in self.queries:
            raise AwsError("InvalidRequestException", f"QueryExecution {QueryExecutionId} was not found")
        return {"QueryExecution": self.queries[QueryExecutionId]}

    def stop_query_execution(self, QueryExecutionId):
        query = self.get_query_execution(QueryExecutionId)["QueryExecution"]
        if query["Status"]["State"] in ("QUEUED", "RUNNING"):
            query["Status"] = {"State": "CANCELLED", "StateChangeReason": "Query cancelled by user"}

    def _run(self, query):
        while query["Status"]["State"] == "QUEUED" and not self.proceed.wait(0.05):
            pass
        if query["Status"]["State"] != "QUEUED":
            return
        query["Status"] = {"State": "RUNNING"}
        try:
            self._unload(query)
            query["Status"] = {"State": "SUCCEEDED"}
        except Exception as error:  # noqa: BLE001 - whatever the engine says is the query's reason
            retryable = isinstance(error, ConnectionError)
            query["Status"] = {
                "State": "FAILED",
                "StateChangeReason": str(error),
                "AthenaError": {"ErrorCategory": 1 if retryable else 2, "Retryable": retryable},
            }

    def _unload(self, query):
        select, target, options = _UNLOAD.fullmatch(query["Query"]).groups()
        target = target.replace("''", "'")
        if self._aws.under(target):
            raise ValueError(f"HIVE_PATH_ALREADY_EXISTS: {target}")
        self._aws.write(f"{target}left-by-a-lost-worker", b"PAR1")
        if self.failures:
            raise self.failures.pop(0)
        match = re.search(r'FROM ("(\w+)"\."(\w+)") WHERE job = \'([\w-]+)\'', select)
        table = self._aws.client("glue").get_table(DatabaseName=match[2], Name=match[3])["Table"]
        parts = self.engine(
            select.replace(match[1], "log_lines"), match[4], list(self._files(table, match[4]))
        )
        placed = {"": _whole, ", partitioned_by = ARRAY['part']": _by_part}[options]
        addresses = []
        for folder, part in (pair for file in parts for pair in placed(file)):
            addresses.append(address := f"{target}{folder}{uuid.uuid4()}")
            self._aws.write(address, part)
        self._aws.write(
            query["Statistics"]["DataManifestLocation"], "".join(f"{address}\n" for address in addresses)
        )

    def _files(self, table, job):
        """Each file of the job's projected partitions, as (place, address, content)."""
        assert table["StorageDescriptor"]["InputFormat"].endswith("SymlinkTextInputFormat")
        settings = table["Parameters"]
        for place in settings["projection.place.values"].split(","):
            folder = settings["storage.location.template"].replace("${job}", job).replace("${place}", place)
            for listing in self._aws.under(folder):
                for address in self._aws.read(listing).decode().splitlines():
                    if not address.rpartition("/")[2].startswith(("_", ".")) and not self.overlooks(address):
                        self.scanned.append(address)
                        yield place, address, self._aws.read(address)
