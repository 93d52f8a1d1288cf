"""Requests and their log lines as columns, which is how a server and a batch both decide."""

import uuid
from collections.abc import Iterable, Sequence
from operator import getitem
from typing import Any, NamedTuple, Self

import numpy as np

from banditflow.features.arrays import Features
from banditflow.features.selection import select_rows
from banditflow.learners.base import Contexts
from banditflow.serving.draws import Choices, rule_choices
from banditflow.serving.requests import DecisionRequest
from banditflow.serving.resolved_request import ResolvedRequest
from banditflow.store.rows import sample_prob

Line = dict[str, Any]
LineColumns = dict[str, Sequence[Any]]  # by field, a value for each line
NULLABLE = frozenset({"model_id", "action", "action_prob"})  # a line leaves out any other field that is None
_NO_MENU = (None,)  # so the action is None if nothing is eligible. Such a line is not logged.


class RequestColumns(NamedTuple):
    """Resolved requests. Every column has an entry for each request."""

    event_ids: Sequence[str]
    unit_ids: Sequence[int | str | None]
    baseline_actions: Sequence[int | str | None]  # the rule's first choice, as the request spells it
    observations: Sequence[Features]
    # Rows of a batch share an entry if they ask for the same actions, so its `observation` is never read.
    resolved: Sequence[ResolvedRequest]

    @classmethod
    def of(cls, requests: Sequence[DecisionRequest], resolved: Sequence[ResolvedRequest]) -> Self:
        """Return the columns of some requests. A request without an `event_id` gets a random one."""
        return cls(
            [str(uuid.uuid4() if request.event_id is None else request.event_id) for request in requests],
            [request.unit_id for request in requests],
            list(map(first_baseline_action, requests)),
            [request.observation for request in resolved],
            resolved,
        )

    def take(self, rows: Sequence[int]) -> "RequestColumns":
        """Return these rows, which must be in order."""
        if rows[-1] - rows[0] + 1 == len(rows):  # a slice of a table's observations stays columns
            columns: Iterable[Any] = self
            return RequestColumns(*(column[rows[0] : rows[-1] + 1] for column in columns))
        event_ids, unit_ids, baseline_actions, observations, resolved = self
        return RequestColumns(
            [event_ids[row] for row in rows],
            [unit_ids[row] for row in rows],
            [baseline_actions[row] for row in rows],
            select_rows(observations, np.array(rows, np.intp)),
            [resolved[row] for row in rows],
        )

    def contexts(self) -> Contexts:
        """Return the requests as a policy takes them."""
        return Contexts(
            self.observations,
            [request.names for request in self.resolved],
            [request.action_features for request in self.resolved],
            [request.baseline for request in self.resolved],
        )


def first_baseline_action(request: DecisionRequest) -> int | str | None:
    """Return the `baseline_action` that a request's line has."""
    rule = request.baseline_action
    return rule[0] if isinstance(rule, list) else rule


def line_columns(
    requests: RequestColumns, choices: Choices, in_holdout: list[int], timestamp: float, common: Line
) -> LineColumns:
    """Return the log lines of some choices. The rows `in_holdout` get the application's rule instead."""
    count = len(requests.event_ids)
    holdout: list[bool | None] = [None] * count
    if in_holdout := [row for row in in_holdout if requests.resolved[row].menu]:
        choices.put(in_holdout, rule_choices([requests.resolved[row] for row in in_holdout]))
        for row in in_holdout:
            holdout[row] = True
    menus = [request.menu or _NO_MENU for request in requests.resolved]
    lines: LineColumns = {
        "event_id": requests.event_ids,
        "timestamp": [timestamp] * count,
        "action": list(map(getitem, menus, choices.columns)),
        "action_prob": list(map(getitem, choices.probabilities, choices.columns)),
        "model_id": choices.model_ids,
        "action_probs": [row[: len(menu)] for row, menu in zip(choices.probabilities, menus, strict=True)],
        "slate": choices.slates,
        "observation": requests.observations,
        "actions": menus,
        "action_features": [request.request_features for request in requests.resolved],
        "baseline_action": requests.baseline_actions,
        "unit_id": requests.unit_ids,
        "holdout": holdout,
        "sample_prob": list(map(sample_prob, requests.event_ids)),
    }
    if "catalogue_version" in common:
        lines["random_actions"] = [request.random_actions for request in requests.resolved]
        lines["passed_over"] = [request.passed_over or None for request in requests.resolved]
        lines["baseline_action"] = list(map(_rule_as_served, requests.baseline_actions, requests.resolved))
    for field, value in common.items():
        lines[field] = [value] * count
    return lines


def _rule_as_served(action: int | str | None, request: ResolvedRequest) -> int | str | None:
    """Return the rule's first choice that was not passed over."""
    return action if not request.baseline or request.baseline[0] == str(action) else request.baseline[0]


def as_lines(columns: LineColumns) -> list[Line]:
    """Return every line as a dictionary."""
    return [
        {
            field: value
            for field, value in zip(columns, row, strict=True)
            if value is not None or field in NULLABLE
        }
        for row in zip(*columns.values(), strict=True)
    ]
