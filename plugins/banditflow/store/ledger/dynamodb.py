"""The ledger's journal as items of a DynamoDB table, which several experiments may share."""

import gzip
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from banditflow.errors import ConfigError, DataError
from banditflow.storage.location import Location
from banditflow.storage.session import Session, as_config_error
from banditflow.store.ledger.journal import FileJournal, Journal

TABLE_FILE = "dynamodb-table"  # tells readers of the store where its ledger is
KEYS = {"experiment": ("HASH", "S"), "number": ("RANGE", "N")}
MAX_ENTRY_BYTES = 399_000  # an item holds 400 KB, with its keys


class DynamoJournal:
    """A Journal with one item for each entry."""

    def __init__(self, session: Session, table: str, experiment: str, folder: Location) -> None:
        self._session, self._table, self._experiment, self._folder = session, table, experiment, folder

    def __str__(self) -> str:
        return f"the DynamoDB table {self._table}"

    def write(self, number: int, entry: bytes) -> bool:
        # Text can be read in the console, so only an entry that would not fit is packed.
        packed = gzip.compress(entry) if len(entry) > MAX_ENTRY_BYTES else None
        if packed and len(packed) > MAX_ENTRY_BYTES:
            raise DataError(f"Ledger entry {number} is too large for DynamoDB: {len(packed):,} bytes packed.")
        if number == 1:
            (self._folder / TABLE_FILE).create(self._table.encode())
        client = self._session.client("dynamodb")
        with self._as_config_error():
            try:
                client.put_item(
                    TableName=self._table,
                    Item={
                        "experiment": {"S": self._experiment},
                        "number": {"N": str(number)},
                        "entry": {"B": packed} if packed else {"S": entry.decode()},
                    },
                    ConditionExpression="attribute_not_exists(experiment)",
                )
            except client.exceptions.ConditionalCheckFailedException:
                return False
        return True

    def read(self, first: int) -> Iterator[bytes]:
        pages = self._session.client("dynamodb").get_paginator("query")
        with self._as_config_error():
            items = pages.paginate(
                TableName=self._table,
                KeyConditionExpression="experiment = :experiment AND #number >= :first",
                ExpressionAttributeNames={"#number": "number"},
                ExpressionAttributeValues={
                    ":experiment": {"S": self._experiment},
                    ":first": {"N": str(first)},
                },
                ConsistentRead=True,
                PaginationConfig={"PageSize": 200},
            ).search("Items")
            for number, item in enumerate(items, first):
                if int(item["number"]["N"]) != number:
                    raise DataError(f"Ledger entry {number} is missing from {self._table}. Restore it.")
                entry = item["entry"]
                yield gzip.decompress(entry["B"]) if "B" in entry else entry["S"].encode()

    def goes_past(self, number: int) -> bool:
        return next(self.read(number + 1), None) is not None

    def is_of_this_store(self) -> bool:
        """Return whether the store names this table. If not, its entries may be another store's."""
        return (self._folder / TABLE_FILE).read() == self._table.encode()

    def numbers(self) -> list[str]:
        """Return the numbers of all entries, whatever the gaps between them."""
        pages = self._session.client("dynamodb").get_paginator("query")
        with self._as_config_error():
            return list(
                pages.paginate(
                    TableName=self._table,
                    KeyConditionExpression="experiment = :experiment",
                    ExpressionAttributeValues={":experiment": {"S": self._experiment}},
                    ConsistentRead=True,
                ).search("Items[].number.N")
            )

    def delete(self, numbers: list[str]) -> None:
        """Delete these entries, as when the store is deleted."""
        client = self._session.client("dynamodb")

        def delete(number: str) -> None:
            key = {"experiment": {"S": self._experiment}, "number": {"N": number}}
            client.delete_item(TableName=self._table, Key=key)

        with self._as_config_error(), ThreadPoolExecutor(8) as threads:
            list(threads.map(delete, numbers))

    def _as_config_error(self) -> AbstractContextManager[None]:
        setting = f"aws.dynamodb.table is {self._table!r}"
        return as_config_error(setting, "ResourceNotFoundException", "ValidationException")


def require_one_ledger(folder: Location, table: str | None, journal: Journal) -> None:
    """Fail if the settings name another ledger than the store has, which would serve the wrong models."""
    recorded = (folder / TABLE_FILE).read()
    if recorded and recorded.decode() != table:
        raise ConfigError(
            f"{folder} says that the ledger is in the DynamoDB table {recorded.decode()!r}. "
            "Set aws.dynamodb.table to that, or start a new store."
        )
    # Read the file again, since a racing first writer creates it just before its entry.
    if table and not recorded and next(journal.read(1), None) and not (folder / TABLE_FILE).read():
        raise ConfigError(
            f"aws.dynamodb.table is {table!r}, where another store keeps a ledger under this experiment's "
            "name. Choose another name or table."
        )
    if table and not recorded and next(FileJournal(folder).read(1), None):
        raise ConfigError(
            f"aws.dynamodb is set, but the ledger is in {folder}. Remove aws.dynamodb, or start a new store."
        )
