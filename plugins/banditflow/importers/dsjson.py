"""Read DSJSON, the joined log of Azure Personalizer and Vowpal Wabbit, as the fields of log lines."""

from collections.abc import Iterator, Sequence
from typing import Any

from banditflow.errors import ConfigError, DataError
from banditflow.importers.vw.features import VwContextReader
from banditflow.tables import cells
from banditflow.tables.files import Row, TableFile
from banditflow.tables.mapping import Fault, MappedRow

LABEL, ORIGINAL = "_label_cost", "_original_label_cost"
# A slot's outcome, and its probabilities by action, with the chosen action first.
_Slot = tuple[dict[str, Any], dict[int, Any]]


def is_dsjson(line: dict[str, Any]) -> bool:
    """Return whether a parsed line is a DSJSON event."""
    if isinstance(line.get("c"), dict) and "_multi" in line["c"]:
        return True
    return LABEL in line and "_multi" not in line and ("c" in line or "_label_Action" not in line)


class DsjsonReader:
    """Reads a DSJSON file. Iterate over it for its rows. `cost` names the key that holds the cost."""

    def __init__(self, file: TableFile, cost: str, actions: Sequence[str], zone: str) -> None:
        if (cost := cost.removeprefix("-")) not in (LABEL, ORIGINAL):
            raise ConfigError(f"{file} is DSJSON, so its reward is {LABEL} or {ORIGINAL}, not {cost!r}.")
        self.file, self._cost, self._contexts = file, cost, VwContextReader(actions)
        self._times = cells.Times(tuple, file, zone)
        self._relabelled = self._sampled = 0

    def __iter__(self) -> Iterator[MappedRow]:
        for row in self.file.rows():
            try:
                yield MappedRow(row, self._fields(row), None)
            except ValueError as error:
                yield MappedRow(row, {}, Fault(str(error)))

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the file was read."""
        yield from self._contexts.notes()
        if self._relabelled and self._cost == LABEL:
            yield (
                f"In {self._relabelled:,} events, apprentice mode replaced the reward with an imitation "
                f"score. For the real rewards, import again with --column reward={ORIGINAL}."
            )
        if self._sampled:
            yield (
                f"{self._sampled:,} events have pdrop, so the log holds only a sample of their kind. "
                "They train unweighted, and are not evidence."
            )

    def _fields(self, row: Row) -> dict[str, Any]:
        event = row.cells
        context = event["c"] if isinstance(event.get("c"), dict) else {}
        described = context.get("_multi")
        if not (isinstance(described, list) and all(isinstance(action, dict) for action in described)):
            raise ValueError(row.fault or "c._multi is not a list of actions")
        if any("_slot_id" in action for action in described):
            raise DataError(
                f"{self.file}, line {row.line}: each slot has actions of its own (_slot_id), and one reward "
                "covers them all. banditflow imports multi-slot logs whose slots share their actions."
            )
        is_slate = "_slots" in context or "_outcomes" in event
        slots = _slots(event, len(described)) if is_slate else [_single(event, len(described))]
        names, features = self._contexts.actions(described)
        eligible = sorted({action for _, chances in slots for action in chances})
        sampled = bool(event.get("pdrop"))
        self._sampled += sampled
        self._relabelled += any(slot.get(ORIGINAL, slot.get(LABEL)) != slot.get(LABEL) for slot, _ in slots)
        places = [self._place(slot, chances, names) for slot, chances in slots]
        fields = {
            "observation": self._contexts.features(
                {key: context[key] for key in context if key != "_slots"} if is_slate else context
            ),
            "actions": [names[action] for action in eligible],
            "action_features": [features[action] for action in eligible] if any(features) else None,
            **places[0],
            "action_probs": [_number(slots[0][1].get(action, 0), "p") for action in eligible],
            "shown": not event.get("_skipLearn"),
            "sampled": sampled,
        } | ({"slate": places} if places[1:] else {})
        if event.get("EventId"):
            fields["event_id"] = str(event["EventId"])
        if event.get("Timestamp"):
            try:
                fields["timestamp"] = self._times(event["Timestamp"], ",")
            except ValueError as error:
                raise ValueError(f"Timestamp {error}") from None
        return fields

    def _place(
        self, outcome: dict[str, Any], chances: dict[int, Any], names: Sequence[str]
    ) -> dict[str, Any]:
        taken, chance = next(iter(chances.items()))
        return {
            "action": names[taken],
            "action_prob": _number(outcome.get("_label_probability", chance), "_label_probability"),
            "reward": 0 - _number(outcome.get(self._cost, outcome.get(LABEL)), self._cost),
        }


def _single(event: dict[str, Any], actions: int) -> _Slot:
    chances = _ranking(event, "a", "p", range(1, actions + 1))
    taken = next(iter(chances))
    if event.get("_label_Action", taken + 1) != taken + 1 or event.get("_labelIndex") not in (None, taken):
        raise ValueError("_label_Action, _labelIndex and a[0] disagree")
    return event, chances


def _slots(event: dict[str, Any], actions: int) -> list[_Slot]:
    outcomes = event.get("_outcomes")
    if not (
        isinstance(outcomes, list) and outcomes and all(isinstance(outcome, dict) for outcome in outcomes)
    ):
        raise ValueError("_outcomes is not a list with an entry for each slot")
    return [(outcome, _ranking(outcome, "_a", "_p", range(actions))) for outcome in outcomes]


def _ranking(outcome: dict[str, Any], ids: str, weights: str, known: range) -> dict[int, Any]:
    ranked, chances = outcome.get(ids), outcome.get(weights)
    if not (
        isinstance(ranked, list)
        and all(type(action) is int and action in known for action in ranked)
        and len(set(ranked)) == len(ranked) > 0
    ):
        raise ValueError(f"{ids} does not list actions counted from {known.start}")
    if not isinstance(chances, list) or len(chances) != len(ranked):
        raise ValueError(f"{weights} does not have one probability for each of {ids}")
    return {action - known.start: chance for action, chance in zip(ranked, chances, strict=True)}


def _number(value: Any, key: str) -> float:
    try:
        return cells.number(value)
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None
