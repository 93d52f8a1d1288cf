"""Read DSJSON, the joined log of Azure Personalizer and Vowpal Wabbit, as the fields of log lines."""

from collections.abc import Iterator, Sequence
from typing import Any

from banditflow.errors import ConfigError
from banditflow.importers.vw.features import VwContextReader
from banditflow.tables.cells import number, read_as
from banditflow.tables.chunks import Fault, MappedRow
from banditflow.tables.dates import TimeReader
from banditflow.tables.files import TableFile
from banditflow.tables.raw_chunks import Row

LABEL, ORIGINAL_LABEL = "_label_cost", "_original_label_cost"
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
        if (cost := cost.removeprefix("-")) not in (LABEL, ORIGINAL_LABEL):
            raise ConfigError(
                f"{file} is DSJSON, so its reward is {LABEL} or {ORIGINAL_LABEL}, not {cost!r}."
            )
        self.file, self._cost, self._contexts = file, cost, VwContextReader(actions)
        self._times = TimeReader(column=lambda: (), source=file, zone=zone)
        self._relabelled = self._sampled = 0

    def __iter__(self) -> Iterator[MappedRow]:
        for row in self.file.rows():
            try:
                yield MappedRow(row, self._fields(row), None)
            except ValueError as error:
                yield MappedRow(row, {}, Fault(*error.args))

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the file was read."""
        yield from self._contexts.notes()
        if self._relabelled and self._cost == LABEL:
            yield (
                f"In {self._relabelled:,} events, apprentice mode replaced the reward with an imitation "
                f"score. For the real rewards, import again with --column reward={ORIGINAL_LABEL}."
            )
        if self._sampled:
            yield (
                f"{self._sampled:,} events have pdrop, so the log holds only a sample of their kind. "
                "They train unweighted, and are not evidence."
            )

    def _fields(self, row: Row) -> dict[str, Any]:
        event = row.cells
        context = event["c"] if isinstance(event.get("c"), dict) else {}
        raw_actions = context.get("_multi")
        if not (isinstance(raw_actions, list) and all(isinstance(action, dict) for action in raw_actions)):
            raise ValueError(row.fault or "c._multi is not a list of actions")
        if any("_slot_id" in action for action in raw_actions):
            raise self.file.error_at(
                row.line,
                "each slot has actions of its own (_slot_id), and one reward "
                "covers them all. banditflow imports multi-slot logs whose slots share their actions.",
            )
        is_slate = "_slots" in context or "_outcomes" in event
        slots = _slots(event, len(raw_actions)) if is_slate else [_single_slot(event, len(raw_actions))]
        names, features = self._contexts.actions(raw_actions)
        eligible = sorted({action for _, probabilities in slots for action in probabilities})
        sampled = bool(event.get("pdrop"))
        self._sampled += sampled
        self._relabelled += any(
            slot.get(ORIGINAL_LABEL, slot.get(LABEL)) != slot.get(LABEL) for slot, _ in slots
        )
        places = [self._place(slot, probabilities, names) for slot, probabilities in slots]
        _, first_probabilities = slots[0]
        fields = {
            "observation": self._contexts.features(
                {key: context[key] for key in context if key != "_slots"} if is_slate else context
            ),
            "actions": [names[action] for action in eligible],
            "action_features": [features[action] for action in eligible] if any(features) else None,
            **places[0],
            "action_probs": [read_as("p", number, first_probabilities.get(action, 0)) for action in eligible],
            "shown": not event.get("_skipLearn"),
            "sampled": sampled,
        }
        if len(places) > 1:
            fields["slate"] = places
        if event.get("EventId"):
            fields["event_id"] = str(event["EventId"])
        if event.get("Timestamp"):
            fields["timestamp"] = read_as("Timestamp", self._times.timestamp, event["Timestamp"])
        return fields

    def _place(
        self, outcome: dict[str, Any], probabilities: dict[int, Any], names: Sequence[str]
    ) -> dict[str, Any]:
        chosen, probability = next(iter(probabilities.items()))
        probability = outcome.get("_label_probability", probability)
        return {
            "action": names[chosen],
            "action_prob": read_as("_label_probability", number, probability),
            "reward": 0 - read_as(self._cost, number, outcome.get(self._cost, outcome.get(LABEL))),
        }


def _single_slot(event: dict[str, Any], action_count: int) -> _Slot:
    probabilities = _ranking(event, "a", "p", range(1, action_count + 1))
    chosen = next(iter(probabilities))
    if event.get("_label_Action", chosen + 1) != chosen + 1 or event.get("_labelIndex") not in (None, chosen):
        raise ValueError("_label_Action, _labelIndex and a[0] disagree")
    return event, probabilities


def _slots(event: dict[str, Any], action_count: int) -> list[_Slot]:
    outcomes = event.get("_outcomes")
    if not (
        isinstance(outcomes, list) and outcomes and all(isinstance(outcome, dict) for outcome in outcomes)
    ):
        raise ValueError("_outcomes is not a list with an entry for each slot")
    return [(outcome, _ranking(outcome, "_a", "_p", range(action_count))) for outcome in outcomes]


def _ranking(
    outcome: dict[str, Any], ids_key: str, probabilities_key: str, valid_ids: range
) -> dict[int, Any]:
    ranked, probabilities = outcome.get(ids_key), outcome.get(probabilities_key)
    if not (
        isinstance(ranked, list)
        and all(type(action) is int and action in valid_ids for action in ranked)
        and len(set(ranked)) == len(ranked) > 0
    ):
        raise ValueError(f"{ids_key} does not list actions counted from {valid_ids.start}")
    if not isinstance(probabilities, list) or len(probabilities) != len(ranked):
        raise ValueError(f"{probabilities_key} does not have one probability for each of {ids_key}")
    return {
        action - valid_ids.start: probability
        for action, probability in zip(ranked, probabilities, strict=True)
    }
