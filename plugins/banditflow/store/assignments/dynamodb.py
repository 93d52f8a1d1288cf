"""Assignments as items of a DynamoDB table, which several experiments may share."""

from collections.abc import Sequence

from banditflow.storage.batching import batched
from banditflow.storage.dynamodb import DynamoClient, Request
from banditflow.storage.session import Session
from banditflow.store.assignments.table import PAGE_ROWS, Assignment, Insertion

INDEX = "unlogged"  # a sparse index, with the key `log_after`
MAX_ITEM_LINE_BYTES = 350_000  # an item holds 400 KB
KEYS_AT_ONCE = 100  # the limit of BatchGetItem
_TYPES = {"decided_at": "N", "log_after": "N", "log_line": "B"}  # the other fields are text


class DynamoTable:
    """An AssignmentTable with the partition key `unit`."""

    def __init__(self, experiment: str, table: str, session: Session) -> None:
        self._experiment, self._client = experiment, DynamoClient(session, table, "sticky.dynamodb")

    def __str__(self) -> str:
        return str(self._client)

    def look_up(self, units: Sequence[str]) -> list[Assignment]:
        items: list[Request] = []
        with self._client.boto3() as client:
            for keys in batched(({"unit": {"S": unit}} for unit in units), KEYS_AT_ONCE):
                unread = {self._client.table: {"Keys": keys, "ConsistentRead": True}}
                while unread:  # an answer may leave keys out, but never all of them
                    answer = client.batch_get_item(RequestItems=unread)
                    items += answer["Responses"].get(self._client.table, [])
                    unread = answer.get("UnprocessedKeys", {})
        return list(map(_assignment, items))

    def insert(self, insertions: Sequence[Insertion]) -> None:
        requests = (
            {"Item": _item(assignment)} | _condition("attribute_not_exists(#version) OR ", replaces)
            for assignment, replaces in insertions
        )
        self._client.write_all("put_item", requests)

    def mark_logged(self, versions: Sequence[tuple[str, str]]) -> None:
        requests = (_if_version(*version) for version in versions)
        removal = {"UpdateExpression": "REMOVE log_line, log_after"}
        self._client.write_all("update_item", (request | removal for request in requests))

    def delete(self, versions: Sequence[tuple[str, str]]) -> None:
        self._client.write_all("delete_item", (_if_version(*version) for version in versions))

    def unlogged(self, now: float) -> list[Assignment]:
        for answer in self._client.pages(
            "scan",
            IndexName=INDEX,
            Limit=PAGE_ROWS,
            FilterExpression="log_after <= :now",
            ExpressionAttributeValues={":now": {"N": repr(now)}},
        ):
            # The index lags behind the table, and has other experiments' units too.
            units = [item["unit"]["S"] for item in answer["Items"]]
            current = self.look_up([unit for unit in units if unit.startswith(f"{self._experiment}/")])
            if due := [row for row in current if row.log_after is not None and row.log_after <= now]:
                return due
        return []

    def page(self, after: str) -> tuple[list[Assignment], str]:
        pages = self._client.pages(
            "scan",
            ConsistentRead=True,
            FilterExpression="begins_with(#unit, :experiment)",
            ExpressionAttributeNames={"#unit": "unit"},
            ExpressionAttributeValues={":experiment": {"S": f"{self._experiment}/"}},
            **({"ExclusiveStartKey": {"unit": {"S": after}}} if after else {}),
        )
        answer = next(pages)
        end = answer["LastEvaluatedKey"]["unit"]["S"] if "LastEvaluatedKey" in answer else ""
        return list(map(_assignment, answer["Items"])), end

    def close(self) -> None:
        """Do nothing, since the client is the session's."""


def _item(assignment: Assignment) -> Request:
    return {
        field: {_TYPES.get(field, "S"): repr(value) if _TYPES.get(field) == "N" else value}
        for field, value in assignment._asdict().items()
        if value is not None
    }


def _assignment(item: Request) -> Assignment:
    fields: Request = {}
    for field in Assignment._fields:
        value = item.get(field, {}).get(_TYPES.get(field, "S"))
        fields[field] = float(value) if value and _TYPES.get(field) == "N" else value
    return Assignment(**fields)


def _condition(alternative: str, version: str) -> Request:
    return {
        "ConditionExpression": f"{alternative}#version = :version",
        "ExpressionAttributeNames": {"#version": "version"},
        "ExpressionAttributeValues": {":version": {"S": version}},
    }


def _if_version(unit: str, version: str) -> Request:
    return {"Key": {"unit": {"S": unit}}} | _condition("", version)
