"""Read Vowpal Wabbit's labelled examples, in its text or JSON format, as the fields of log lines."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from banditflow.errors import DataError
from banditflow.importers.vw.features import VwContextReader
from banditflow.tables import cells
from banditflow.tables.files import Row, TableFile
from banditflow.tables.mapping import Fault, Mapped

NO_LABEL = "the example has no Vowpal Wabbit label of the form action:cost:probability"


class _Label(NamedTuple):
    action: str
    cost: float
    probability: float | None
    eligible: Sequence[str] = ()


def is_vw_json(line: dict[str, Any]) -> bool:
    """Return whether a parsed line is an example in Vowpal Wabbit's JSON format."""
    return "_multi" in line or "_label" in line or "_label_Action" in line


class VwDecisionReader:
    """Reads examples in Vowpal Wabbit's JSON form. Iterate over it for their rows."""

    def __init__(self, file: TableFile, examples: Iterable[Row], actions: Sequence[str]) -> None:
        self.file, self._examples = file, examples
        self._contexts = VwContextReader(actions, is_json=file.format == "jsonl")
        self._tagged = 0

    def __iter__(self) -> Iterator[Mapped]:
        for row in self._examples:
            if "_slots" in row.cells:
                raise DataError(
                    f"{self.file}, line {row.line}: this is a multi-slot log of Vowpal Wabbit. "
                    "banditflow chooses one action at a time, and cannot import it."
                )
            try:
                if row.fault:
                    raise ValueError(row.fault)
                # In one cell, so that the features' names count too where a row is named by its content.
                yield Mapped(Row(row.line, {"example": row.cells}), self._fields(row), None)
            except ValueError as error:
                yield Mapped(row, {}, Fault(*error.args))
            except LookupError as error:
                raise DataError(f"{self.file}, line {row.line}: {error}") from None

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the file was read."""
        yield "Read as a log of Vowpal Wabbit: each reward is minus the cost."
        yield from self._contexts.notes()
        if self._tagged:
            yield f"{self._tagged:,} examples have a tag. It need not be unique, so it is no event_id."

    def unused(self) -> list[str]:
        """Return no columns, since the format's fields are fixed."""
        return []

    def _fields(self, row: Row) -> dict[str, Any]:
        example = row.cells
        label, fields = self._with_actions(example) if "_multi" in example else self._alone(example)
        self._tagged += example.get("_tag") not in (None, "shared")
        fields |= {"observation": self._contexts.features(example), "reward": 0 - label.cost}
        return fields if label.probability is None else fields | {"action_prob": label.probability}

    def _alone(self, example: dict[str, Any]) -> tuple[_Label, dict[str, Any]]:
        if not (label := _label_of(example)):
            raise ValueError(NO_LABEL)
        fields: dict[str, Any] = {"action": self._contexts.numbered(label.action)}
        if len(label.eligible) > 1:
            fields["actions"] = list(map(self._contexts.numbered, label.eligible))
        return label, fields

    def _with_actions(self, example: dict[str, Any]) -> tuple[_Label, dict[str, Any]]:
        """The action that carries the label was chosen, whatever number the label gives it."""
        actions = example["_multi"]
        if not (isinstance(actions, list) and all(isinstance(action, dict) for action in actions)):
            raise ValueError("_multi is not a list of actions")
        labels = {place: label for place, action in enumerate(actions) if (label := _label_of(action))}
        if not labels and (label := _label_of(example)):
            place = example.get("_labelIndex", int(label.action) - 1 if label.action.isdecimal() else None)
            if type(place) is not int or not 0 <= place < len(actions):
                raise ValueError("_labelIndex is not an action's place, counted from 0", place)
            labels = {place: label}
        if len(labels) != 1:
            raise ValueError(
                "several actions have a label (is an empty line missing?)" if labels else NO_LABEL
            )
        [(place, label)] = labels.items()
        names, described = self._contexts.actions(actions)
        features = described if any(described) else None
        return label, {"actions": names, "action": names[place], "action_features": features}


def _label_of(example: dict[str, Any]) -> _Label | None:
    label = example.get("_label")
    if isinstance(label, str):
        return _from_text(label)
    if not isinstance(label, dict):
        label = {key[len("_label_") :]: value for key, value in example.items() if key.startswith("_label_")}
    parts = {key.lower(): value for key, value in label.items()}
    if "cost" not in parts:
        return None
    chance = parts.get("probability")
    return _Label(
        _named(parts.get("action")),
        _number(parts["cost"], "cost"),
        None if chance is None else _number(chance, "probability"),
    )


def _from_text(text: str) -> _Label | None:
    """Numbers beside the label are the other eligible actions."""
    words = [word.split(":") for word in text.split()]
    if not (labels := [parts for parts in words if len(parts) > 1]):
        return None
    if len(labels) > 1 or len(labels[0]) > 3 or not all(parts[1:] or parts[0].isdecimal() for parts in words):
        raise ValueError("the label is not one action:cost:probability (a tag starts with ')", text)
    action, cost, *chance = labels[0]
    return _Label(
        action,
        _number(cost, "cost"),
        _number(chance[0], "probability") if chance else None,
        [parts[0] for parts in words],
    )


def _named(action: Any) -> str:
    try:
        return "" if action is None else cells.name(action)
    except ValueError as error:
        raise ValueError(f"the label's action {error}", action) from None


def _number(value: Any, part: str) -> float:
    try:
        return cells.number(cells.as_number(value, ",") if isinstance(value, str) else value)
    except ValueError as error:
        raise ValueError(f"the label's {part} {error}", value) from None
