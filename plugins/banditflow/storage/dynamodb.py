"""Send requests to one DynamoDB table."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from banditflow.storage.session import Session, as_config_error

WRITES_AT_ONCE = 10  # the size of botocore's pool of connections
Request = dict[str, Any]


class DynamoClient:
    """A client for one table. `setting` is the key that names the table in the experiment's file."""

    def __init__(self, session: Session, table: str, setting: str) -> None:
        self._session, self.table, self._setting = session, table, setting

    def __str__(self) -> str:
        return f"the DynamoDB table {self.table}"

    @contextmanager
    def boto3(self) -> Iterator[Any]:
        """Yield boto3's client. A missing table or a wrong key raises ConfigError."""
        with as_config_error(
            f"{self._setting} is {self.table!r}", "ResourceNotFoundException", "ValidationException"
        ):
            yield self._session.client("dynamodb")

    def pages(self, operation: str, **request: Any) -> Iterator[dict[str, Any]]:
        """Yield the pages of a query or a scan, each when it is needed."""
        with self.boto3() as client:
            yield from client.get_paginator(operation).paginate(TableName=self.table, **request)

    def write(self, operation: str, request: Request) -> bool:
        """Send one write, and return whether its condition held."""
        with self.boto3() as client, suppress(client.exceptions.ConditionalCheckFailedException):
            getattr(client, operation)(TableName=self.table, **request)
            return True
        return False

    def write_all(self, operation: str, requests: Iterable[Request]) -> None:
        """Send the writes in parallel, since BatchWriteItem takes no conditions."""
        with ThreadPoolExecutor(WRITES_AT_ONCE) as threads:
            list(threads.map(lambda request: self.write(operation, request), requests))
