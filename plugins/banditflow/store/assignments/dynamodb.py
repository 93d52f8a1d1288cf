"""Assignments as items of a DynamoDB table, which several experiments may share."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from banditflow.storage.batching import batched_by_size
from banditflow.storage.session import Session, as_config_error
from banditflow.store.assignments.table import PAGE_ROWS, Assignment, Insertion

INDEX = "unlogged"  # a sparse index, with the key `log_after`
MAX_ITEM_LINE_BYTES = 350_000  # an item holds 400 KB
KEYS_AT_ONCE = 100  # the limit of BatchGetItem
WRITES_AT_ONCE = 10  # the size of botocore's pool of connections
_TYPES = {"decided_at": "N", "log_after": "N", "log_line": "B"}  # the other fields are text
_Request = dict[str, Any]


class DynamoTable:
    """An AssignmentTable with the partition key `unit`."""

    def __init__(self, experiment: str, table: str, session: Session) -> None:
        self._experiment, self._table, self._session = experiment, table, session

    def __str__(self) -> str:
        return f"the DynamoDB table {self._table}"

    def look_up(self, units: Sequence[str]) -> list[Assignment]:
        items: list[_Request] = []
        for keys in batched_by_size(({"unit": {"S": unit}} for unit in units), lambda _: 1, KEYS_AT_ONCE):
            unread = {self._table: {"Keys": keys, "ConsistentRead": True}}
            while unread:  # an answer may leave keys out, but never all of them
                answer = self._call("batch_get_item", RequestItems=unread)
                items += answer["Responses"].get(self._table, [])
                unread = answer.get("UnprocessedKeys", {})
        return list(map(_assignment, items))

    def insert(self, insertions: Sequence[Insertion]) -> None:
        requests = (
            {"Item": _item(assignment)} | _condition("attribute_not_exists(#version) OR ", replaces)
            for assignment, replaces in insertions
        )
        self._write_all("put_item", requests)

    def mark_logged(self, versions: Sequence[tuple[str, str]]) -> None:
        requests = (_if_version(*version) for version in versions)
        removal = {"UpdateExpression": "REMOVE log_line, log_after"}
        self._write_all("update_item", (request | removal for request in requests))

    def delete(self, versions: Sequence[tuple[str, str]]) -> None:
        self._write_all("delete_item", (_if_version(*version) for version in versions))

    def unlogged(self, now: float) -> list[Assignment]:
        request: _Request = {
            "TableName": self._table,
            "IndexName": INDEX,
            "Limit": PAGE_ROWS,
            "FilterExpression": "log_after <= :now",
            "ExpressionAttributeValues": {":now": {"N": repr(now)}},
        }
        while True:
            answer = self._call("scan", **request)
            # The index lags behind the table, and has other experiments' units too.
            units = [item["unit"]["S"] for item in answer["Items"]]
            current = self.look_up([unit for unit in units if unit.startswith(f"{self._experiment}/")])
            due = [row for row in current if row.log_after is not None and row.log_after <= now]
            if due or "LastEvaluatedKey" not in answer:
                return due
            request["ExclusiveStartKey"] = answer["LastEvaluatedKey"]

    def page(self, after: str) -> tuple[list[Assignment], str]:
        answer = self._call(
            "scan",
            TableName=self._table,
            ConsistentRead=True,
            FilterExpression="begins_with(#unit, :experiment)",
            ExpressionAttributeNames={"#unit": "unit"},
            ExpressionAttributeValues={":experiment": {"S": f"{self._experiment}/"}},
            **({"ExclusiveStartKey": {"unit": {"S": after}}} if after else {}),
        )
        end = answer["LastEvaluatedKey"]["unit"]["S"] if "LastEvaluatedKey" in answer else ""
        return list(map(_assignment, answer["Items"])), end

    def close(self) -> None:
        """Do nothing, since the client is the session's."""

    def _write_all(self, operation: str, requests: Iterable[_Request]) -> None:
        """Send the writes in parallel. BatchWriteItem takes no conditions."""
        refused = self._session.client("dynamodb").exceptions.ConditionalCheckFailedException

        def write(request: _Request) -> None:
            with suppress(refused):
                self._call(operation, TableName=self._table, **request)

        with ThreadPoolExecutor(WRITES_AT_ONCE) as threads:
            list(threads.map(write, requests))

    def _call(self, operation: str, **request: Any) -> Any:
        setting = f"sticky.dynamodb is {self._table!r}"
        with as_config_error(setting, "ResourceNotFoundException", "ValidationException"):
            return getattr(self._session.client("dynamodb"), operation)(**request)


def _item(assignment: Assignment) -> _Request:
    return {
        field: {_TYPES.get(field, "S"): repr(value) if _TYPES.get(field) == "N" else value}
        for field, value in assignment._asdict().items()
        if value is not None
    }


def _assignment(item: _Request) -> Assignment:
    fields: _Request = {}
    for field in Assignment._fields:
        value = item.get(field, {}).get(_TYPES.get(field, "S"))
        fields[field] = float(value) if value and _TYPES.get(field) == "N" else value
    return Assignment(**fields)


def _condition(alternative: str, version: str) -> _Request:
    return {
        "ConditionExpression": f"{alternative}#version = :version",
        "ExpressionAttributeNames": {"#version": "version"},
        "ExpressionAttributeValues": {":version": {"S": version}},
    }


def _if_version(unit: str, version: str) -> _Request:
    return {"Key": {"unit": {"S": unit}}} | _condition("", version)
