"""The log lines of decisions: as columns, as dictionaries and as bytes."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

from pydantic_core import to_json

from banditflow.schema import MAX_LINE_BYTES
from banditflow.serving.draws import Choices, baseline_choices
from banditflow.serving.requests import DecisionRequest, RequestError
from banditflow.serving.resolved_request import RequestColumns, ResolvedRequest
from banditflow.store.rows import sample_prob

Line = dict[str, Any]
LineColumns = dict[str, Sequence[Any]]  # by field, a value for each line
NULLABLE = frozenset({"model_id", "action", "action_prob"})  # a line leaves out any other field that is None
_NO_MENU = (None,)  # so the action is None if nothing is eligible. Such a line is not logged.


def line_columns(
    requests: RequestColumns, choices: Choices, in_holdout: list[int], timestamp: float, revision: int
) -> LineColumns:
    """Return the log lines of some choices. The rows `in_holdout` get the baseline actions instead."""
    count = len(requests.event_ids)
    holdout: list[bool | None] = [None] * count
    if in_holdout := [row for row in in_holdout if requests.resolved[row].menu]:
        choices.put(in_holdout, baseline_choices([requests.resolved[row] for row in in_holdout]))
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
        "revision": [revision] * count,
    }
    if requests.catalogue_version:
        lines["random_actions"] = [request.random_actions for request in requests.resolved]
        lines["passed_over"] = [request.passed_over or None for request in requests.resolved]
        lines["baseline_action"] = list(map(_first_baseline, requests.baseline_actions, requests.resolved))
        lines["catalogue_version"] = [requests.catalogue_version] * count
    return lines


def _first_baseline(action: int | str | None, request: ResolvedRequest) -> int | str | None:
    """Return the first baseline action that was not passed over."""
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


def encode(lines: Sequence[Line]) -> bytes:
    """Return JSON lines, or raise RequestError if one is too long to be joined."""
    encoded = [to_json(line, inf_nan_mode="null") + b"\n" for line in lines]
    content = b"".join(encoded)
    if len(content) > MAX_LINE_BYTES and max(map(len, encoded)) > MAX_LINE_BYTES:
        raise RequestError("observation and action_features are over 4 MiB as logged: send less.", 413)
    return content


def decisions_and_repeats(lines: Sequence[Line]) -> tuple[list[Line], list[Line]]:
    """Return the lines for the log of decisions, and for that of rewards. An empty slate is in neither."""
    decisions = [line for line in lines if line["action"] is not None and "repeat_of" not in line]
    return decisions, [line for line in lines if "repeat_of" in line]


def places_of(line: Line) -> list[Line]:
    """Return the `action` and `action_prob` of each place in a line. A single action has no `slate`."""
    places = [] if line["action"] is None else line.get("slate", [line])
    return [{"action": place["action"], "action_prob": place["action_prob"]} for place in places]


def slate_fields(request: DecisionRequest, line: Line) -> Line:
    """Return an answer's `slate`, if the request names `slots`; and the ids that were passed over, if any."""
    fields: Line = {"slate": places_of(line)} if request.slots else {}
    return fields | {"passed_over": line["passed_over"]} if "passed_over" in line else fields
