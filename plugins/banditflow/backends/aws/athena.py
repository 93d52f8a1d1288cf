"""Run queries in Athena. Each is given a list of log files, and scans nothing else."""

import hashlib
import json
import re
from collections.abc import Container, Sequence
from typing import Any

from botocore.exceptions import ClientError

from banditflow.backends.aws.common import AwsService, suppress_absent
from banditflow.backends.service import JobError, Status
from banditflow.backends.transfer import scratch
from banditflow.config.aws import Athena
from banditflow.errors import ConfigError
from banditflow.jobs.join.sql import literal
from banditflow.logs.from_tables import is_table
from banditflow.schema import Role
from banditflow.storage.compression import GZIP_MAGIC
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.storage.session import as_config_error, error_code
from banditflow.store.outputs import SCRATCH_FOLDER
from banditflow.store.store import Store

MAX_QUERY_BYTES = 262_144
TABLE_PREFIX = "banditflow_lines_"
_NAMES_FILE = "names.json"
# Athena goes by a file's name: it unpacks by the ending, and passes over a name that starts with _.
_MISLEADING_NAME = re.compile(
    r"(^|/)_|\.(bz2|deflate|lz4|lzo|lzo_deflate|snappy|zst|zstd)$|[^\w/.=-]", re.ASCII
)


class AthenaQueries(AwsService):
    """Athena as a service that runs jobs. A handle is a query's id."""

    kind = "Athena query"
    api = "athena"

    def cancel(self, handle: str) -> None:
        """Stop a query, unless Athena no longer knows it."""
        with suppress_absent():
            self.client.stop_query_execution(QueryExecutionId=handle)

    def last_lines(self, handle: str) -> list[str]:
        """Return nothing, since a query has no log."""
        return []

    def link(self, handle: str) -> str:
        """Return the query's address in the AWS console."""
        return self._console(f"query-editor/history/{handle}")

    def _status(self, handle: str) -> Status:
        status = self.client.get_query_execution(QueryExecutionId=handle)["QueryExecution"]["Status"]
        if status["State"] == "SUCCEEDED":
            return Status("succeeded")
        if status["State"] not in ("FAILED", "CANCELLED"):
            return Status("running", status["State"])
        reason = status.get("StateChangeReason") or f"it ended as {status['State']}"
        return Status("failed", reason, permanent=not status.get("AthenaError", {}).get("Retryable", True))


class Unload:
    """The base of both kinds of work in Athena: a query that reads log files and writes Parquet."""

    def __init__(self, store: Store, output: str, settings: Athena) -> None:
        self._store, self._settings = store, settings
        self.service, self.output, self.timeout = AthenaQueries(store), output, settings.timeout
        self.poll = store.experiment.aws.poll

    def _start(self, name: str, query: str, target: Location, options: str = "") -> str:
        sql = f"UNLOAD (\n{query}) TO {literal(f'{target}/')} WITH (format = 'PARQUET'{options})"
        if len(sql.encode()) > MAX_QUERY_BYTES:
            raise ConfigError("actions: their names are too long for an Athena query. Use shorter ones.")
        with as_config_error(
            f"aws.athena.workgroup is {self._settings.workgroup!r}", "InvalidRequestException"
        ):
            started = self.service.client.start_query_execution(
                QueryString=sql,
                ClientRequestToken=hashlib.sha256(sql.encode()).hexdigest(),  # the text holds the job's name
                WorkGroup=self._settings.workgroup,
                ResultConfiguration={"OutputLocation": f"{scratch(self._store, name)}/query/"},
            )
        return str(started["QueryExecutionId"])

    def _query_output(
        self, name: str, handle: str, target: Location
    ) -> tuple[list[Location], dict[str, str]]:
        """Return the files that a query wrote, and each log file's name by the address that it read."""
        query = self.service.client.get_query_execution(QueryExecutionId=handle)["QueryExecution"]
        # The folder may also hold files of a worker that Athena replaced; only those listed count.
        listing = self._store.locate(query["Statistics"]["DataManifestLocation"]).read() or b""
        files = list(map(self._store.locate, listing.decode().splitlines()))
        names = (scratch(self._store, name) / _NAMES_FILE).read()
        if names is None or not set(files) <= set(target.files()):
            raise JobError(f"The files of the Athena query {handle} are not in {target}. It must run again.")
        return files, json.loads(names)

    def _write_file_lists(
        self, name: str, files: Sequence[tuple[str, Role]], not_gzip: Container[str] = ()
    ) -> None:
        """Write the lists of files that a query reads. Files in `not_gzip` are not checked for gzip."""
        folder = scratch(self._store, name)
        if (folder / _NAMES_FILE).exists():  # a query may be reading them already
            return
        locations = [self._store.locate(file) for file, _ in files]
        for (file, _), location in zip(files, locations, strict=True):
            if problem := why_unreadable(file, location):
                raise ConfigError(problem)
        maybe_gzip = [self._store.locate(file).path for file, _ in files if file not in not_gzip]
        heads = dict(zip(maybe_gzip, folder.fs.cat_ranges(maybe_gzip, 0, len(GZIP_MAGIC)), strict=True))
        by_role: dict[str, dict[str, str]] = {}
        for number, ((file, role), location) in enumerate(zip(files, locations, strict=True)):
            if isinstance(head := heads.get(location.path, b""), Exception):
                raise head
            is_gzip = head.startswith(GZIP_MAGIC)
            if is_gzip != location.name.endswith(".gz") or _MISLEADING_NAME.search(location.path):
                # Give Athena a copy whose name matches its content.
                copy = folder / "copies" / (f"{number}.gz" if is_gzip else str(number))
                folder.fs.cp_file(location.path, copy.path)
                location = copy
            by_role.setdefault(role, {})[str(location)] = file
        for partition, names in by_role.items():
            self._write_symlinks(name, partition, list(names))
        names_by_address = {address: file for names in by_role.values() for address, file in names.items()}
        (folder / _NAMES_FILE).replace(json.dumps(names_by_address).encode())

    def _write_symlinks(self, name: str, partition: str, addresses: Sequence[str]) -> None:
        links = scratch(self._store, name) / "logs" / partition / "symlink.txt"
        links.replace("".join(f"{address}\n" for address in addresses).encode())

    def _table(self) -> str:
        """Create the store's one table if need be, and return its name, which is a hash of its definition."""
        definition, database = _lines_table(str(self._store.root / SCRATCH_FOLDER)), self._settings.database
        name = f"{TABLE_PREFIX}{digest(definition)}"
        with as_config_error(f"aws.athena.database is {database!r}", "EntityNotFoundException"):
            try:
                self._store.session.client("glue").create_table(
                    DatabaseName=database, TableInput={"Name": name, **definition}
                )
            except ClientError as error:
                if error_code(error) != "AlreadyExistsException":
                    raise
        return f'"{database}"."{name}"'


def why_unreadable(name: str, location: Location) -> str | None:
    """Return why Athena cannot read a log file, or None if it can."""
    if not str(location).startswith("s3://"):
        return f"Athena cannot read {name}. Put the logs in S3, or remove aws.athena."
    return f"{location} is not JSON lines, which is all that aws.athena joins." if is_table(name) else None


def _lines_table(folder: str) -> dict[str, Any]:
    """Return the Glue table's definition. It reads text, since Athena's JSON readers lose malformed lines."""
    return {
        "TableType": "EXTERNAL_TABLE",
        "PartitionKeys": [{"Name": "job", "Type": "string"}, {"Name": "place", "Type": "string"}],
        "Parameters": {
            "EXTERNAL": "TRUE",
            "projection.enabled": "true",
            "projection.job.type": "injected",
            "projection.place.type": "enum",
            "projection.place.values": "decisions,rewards,erased",
            "storage.location.template": folder + "/${job}/logs/${place}/",
        },
        "StorageDescriptor": {
            "Columns": [{"Name": "line", "Type": "string"}],
            "Location": f"{folder}/",
            "InputFormat": "org.apache.hadoop.hive.ql.io.SymlinkTextInputFormat",
            "OutputFormat": "org.apache.hadoop.hive.ql.io.HiveIgnoreKeyTextOutputFormat",
            "SerdeInfo": {
                "SerializationLibrary": "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe",
                "Parameters": {"serialization.last.column.takes.rest": "true"},
            },
        },
    }
