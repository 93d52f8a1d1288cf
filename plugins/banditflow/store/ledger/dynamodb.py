"""The ledger's journal as items of a DynamoDB table, which several experiments may share."""

import gzip
from collections.abc import Iterator
from typing import Any

from banditflow.errors import ConfigError, DataError
from banditflow.storage.dynamodb import DynamoClient
from banditflow.storage.location import Location
from banditflow.storage.session import Session
from banditflow.store.ledger.journal import FileJournal, Journal

TABLE_FILE = "dynamodb-table"  # tells readers of the store where its ledger is
KEYS = {"experiment": ("HASH", "S"), "number": ("RANGE", "N")}
MAX_ENTRY_BYTES = 399_000  # an item holds 400 KB, with its keys


class DynamoJournal:
    """A Journal with one item for each entry."""

    def __init__(self, session: Session, table: str, experiment: str, folder: Location) -> None:
        self._client = DynamoClient(session, table, "aws.dynamodb.table")
        self._table, self._experiment, self._folder = table, experiment, folder

    def __str__(self) -> str:
        return str(self._client)

    def write(self, number: int, entry: bytes) -> bool:
        # Text can be read in the console, so only an entry that would not fit is packed.
        packed = gzip.compress(entry) if len(entry) > MAX_ENTRY_BYTES else None
        if packed and len(packed) > MAX_ENTRY_BYTES:
            raise DataError(f"Ledger entry {number} is too large for DynamoDB: {len(packed):,} bytes packed.")
        if number == 1:
            (self._folder / TABLE_FILE).create(self._table.encode())
        item = self._key(number) | {"entry": {"B": packed} if packed else {"S": entry.decode()}}
        request = {"Item": item, "ConditionExpression": "attribute_not_exists(experiment)"}
        return self._client.write("put_item", request)

    def read(self, first: int) -> Iterator[bytes]:
        for number, item in enumerate(self._items(first), first):
            if int(item["number"]["N"]) != number:
                raise DataError(f"Ledger entry {number} is missing from {self._table}. Restore it.")
            entry = item["entry"]
            yield gzip.decompress(entry["B"]) if "B" in entry else entry["S"].encode()

    def has_entry_after(self, number: int) -> bool:
        return next(self.read(number + 1), None) is not None

    def is_of_this_store(self) -> bool:
        """Return whether the store names this table. If not, its entries may be another store's."""
        return (self._folder / TABLE_FILE).read() == self._table.encode()

    def numbers(self) -> list[int]:
        """Return the numbers of all entries, whatever the gaps between them."""
        return [int(item["number"]["N"]) for item in self._items(1)]

    def delete(self, numbers: list[int]) -> None:
        """Delete these entries, as when the store is deleted."""
        self._client.write_all("delete_item", ({"Key": self._key(number)} for number in numbers))

    def _key(self, number: int) -> dict[str, Any]:
        return {"experiment": {"S": self._experiment}, "number": {"N": str(number)}}

    def _items(self, first: int) -> Iterator[dict[str, Any]]:
        for page in self._client.pages(
            "query",
            KeyConditionExpression="experiment = :experiment AND #number >= :first",
            ExpressionAttributeNames={"#number": "number"},
            ExpressionAttributeValues={":experiment": {"S": self._experiment}, ":first": {"N": str(first)}},
            ConsistentRead=True,
            Limit=200,
        ):
            yield from page["Items"]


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
