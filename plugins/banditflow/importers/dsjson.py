"""DSJSON, the joined log of Azure Personalizer and Vowpal Wabbit, read as the fields of log lines."""

from collections.abc import Iterator, Sequence
from typing import Any

from banditflow.errors import ConfigError, DataError
from banditflow.importers.vw_features import Contexts
from banditflow.tables import cells
from banditflow.tables.files import Row, TableFile
from banditflow.tables.mapping import Fault, Mapped

LABEL, ORIGINAL = "_label_cost", "_original_label_cost"


def is_dsjson(first: dict[str, Any]) -> bool:
    if isinstance(first.get("c"), dict) and "_multi" in first["c"]:
        return True
    return LABEL in first and "_multi" not in first and ("c" in first or "_label_Action" not in first)


class Events:
    def __init__(self, file: TableFile, cost: str, actions: Sequence[str]) -> None:
        if (cost := cost.removeprefix("-")) not in (LABEL, ORIGINAL):
            raise ConfigError(f"{file} is DSJSON, so its reward is {LABEL} or {ORIGINAL}, not {cost!r}.")
        self.file, self._cost, self._contexts = file, cost, Contexts(actions)
        self._times = cells.Times(tuple, file)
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
        if "_slots" in context or "_outcomes" in event or "_ba" in event:
            raise DataError(
                f"{self.file}, line {row.line}: this is a multi-slot log. "
                "banditflow chooses one action at a time, and cannot import it."
            )
        described, ranked, chances = context.get("_multi"), event.get("a"), event.get("p")
        if not (isinstance(described, list) and all(isinstance(each, dict) for each in described)):
            raise ValueError(row.fault or "c._multi is not a list of actions")
        if not (
            isinstance(ranked, list)
            and all(type(each) is int and 1 <= each <= len(described) for each in ranked)
            and len(set(ranked)) == len(ranked) > 0
        ):
            raise ValueError("a does not list actions counted from 1")
        if not isinstance(chances, list) or len(chances) != len(ranked):
            raise ValueError("p does not have one probability for each of a")
        if event.get("_label_Action", ranked[0]) != ranked[0] or event.get("_labelIndex") not in (
            None,
            ranked[0] - 1,
        ):
            raise ValueError("_label_Action, _labelIndex and a[0] disagree")
        names, features = self._contexts.actions(described)
        chance_of = dict(zip(ranked, chances, strict=True))
        eligible, sampled = sorted(ranked), bool(event.get("pdrop"))
        self._sampled += sampled
        self._relabelled += event.get(ORIGINAL, event.get(LABEL)) != event.get(LABEL)
        fields = {
            "observation": self._contexts.features(context),
            "actions": [names[each - 1] for each in eligible],
            "action_features": [features[each - 1] for each in eligible] if any(features) else None,
            "action": names[ranked[0] - 1],
            "action_prob": _number(event.get("_label_probability", chances[0]), "_label_probability"),
            "action_probs": [_number(chance_of[each], "p") for each in eligible],
            "reward": 0 - _number(event.get(self._cost, event.get(LABEL)), self._cost),
            "shown": not event.get("_skipLearn"),
            "sampled": sampled,
        }
        if event.get("EventId"):
            fields["event_id"] = str(event["EventId"])
        if event.get("Timestamp"):
            try:
                fields["timestamp"] = self._times(event["Timestamp"], ",")
            except ValueError as error:
                raise ValueError(f"Timestamp {error}") from None
        return fields


def _number(value: Any, key: str) -> float:
    try:
        return cells.number(value)
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None
