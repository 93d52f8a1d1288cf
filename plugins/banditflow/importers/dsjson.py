"""DSJSON, the joined log of Azure Personalizer and Vowpal Wabbit, read as the fields of log lines."""

from collections.abc import Iterator, Sequence
from typing import Any

from banditflow.errors import ConfigError, DataError
from banditflow.importers.vw.features import VwContextReader
from banditflow.tables import cells
from banditflow.tables.files import Row, TableFile
from banditflow.tables.mapping import Fault, Mapped

LABEL, ORIGINAL = "_label_cost", "_original_label_cost"
_Slot = tuple[
    dict[str, Any], dict[int, Any]
]  # its outcome, and probabilities by action, the chosen one first


def is_dsjson(first: dict[str, Any]) -> bool:
    if isinstance(first.get("c"), dict) and "_multi" in first["c"]:
        return True
    return LABEL in first and "_multi" not in first and ("c" in first or "_label_Action" not in first)


class DsjsonReader:
    def __init__(self, file: TableFile, cost: str, actions: Sequence[str], zone: str) -> None:
        if (cost := cost.removeprefix("-")) not in (LABEL, ORIGINAL):
            raise ConfigError(f"{file} is DSJSON, so its reward is {LABEL} or {ORIGINAL}, not {cost!r}.")
        self.file, self._cost, self._contexts = file, cost, VwContextReader(actions)
        self._times = cells.Times(tuple, file, zone)
        self._relabelled = self._sampled = 0

    def __iter__(self) -> Iterator[Mapped]:
        for row in self.file.rows():
            try:
                yield Mapped(row, self._fields(row), None)
            except ValueError as error:
                yield Mapped(row, {}, Fault(str(error)))

    def notes(self) -> Iterator[str]:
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

    def unused(self) -> list[str]:
        return []

    def _fields(self, row: Row) -> dict[str, Any]:
        event = row.cells
        context = event.get("c") if isinstance(event.get("c"), dict) else {}
        assert context is not None
        described = context.get("_multi")
        if not (isinstance(described, list) and all(isinstance(each, dict) for each in described)):
            raise ValueError(row.fault or "c._multi is not a list of actions")
        if any("_slot_id" in each for each in described):
            raise DataError(
                f"{self.file}, line {row.line}: each slot has actions of its own (_slot_id), and one reward "
                "covers them all. banditflow imports multi-slot logs whose slots share their actions."
            )
        is_slate = "_slots" in context or "_outcomes" in event
        slots = _slots(event, len(described)) if is_slate else [_single(event, len(described))]
        names, features = self._contexts.actions(described)
        eligible, sampled = (
            sorted({each for _, chances in slots for each in chances}),
            bool(event.get("pdrop")),
        )
        self._sampled += sampled
        self._relabelled += any(own.get(ORIGINAL, own.get(LABEL)) != own.get(LABEL) for own, _ in slots)
        places = [self._place(own, chances, names) for own, chances in slots]
        fields = {
            "observation": self._contexts.features(
                {key: context[key] for key in context if key != "_slots"} if is_slate else context
            ),
            "actions": [names[each] for each in eligible],
            "action_features": [features[each] for each in eligible] if any(features) else None,
            **places[0],
            "action_probs": [_number(slots[0][1].get(each, 0), "p") for each in eligible],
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
    if not (isinstance(outcomes, list) and outcomes and all(isinstance(each, dict) for each in outcomes)):
        raise ValueError("_outcomes is not a list with an entry for each slot")
    return [(each, _ranking(each, "_a", "_p", range(actions))) for each in outcomes]


def _ranking(outcome: dict[str, Any], ids: str, weights: str, known: range) -> dict[int, Any]:
    ranked, chances = outcome.get(ids), outcome.get(weights)
    if not (
        isinstance(ranked, list)
        and all(type(each) is int and each in known for each in ranked)
        and len(set(ranked)) == len(ranked) > 0
    ):
        raise ValueError(f"{ids} does not list actions counted from {known.start}")
    if not isinstance(chances, list) or len(chances) != len(ranked):
        raise ValueError(f"{weights} does not have one probability for each of {ids}")
    return {each - known.start: chance for each, chance in zip(ranked, chances, strict=True)}


def _number(value: Any, key: str) -> float:
    try:
        return cells.number(value)
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None
