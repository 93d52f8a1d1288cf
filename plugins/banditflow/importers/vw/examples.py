"""Read Vowpal Wabbit's labelled examples as the fields of log lines. Its text format goes by way of JSON."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from banditflow.importers.vw.features import VwContextReader
from banditflow.schema import MAX_ACTIONS
from banditflow.tables import cells
from banditflow.tables.cells import as_number, read_as
from banditflow.tables.chunks import Fault, MappedRow
from banditflow.tables.files import TableFile
from banditflow.tables.names import name_key
from banditflow.tables.raw_chunks import Row
from banditflow.tables.repeated_keys import from_pairs

NO_LABEL = "the example has no Vowpal Wabbit label of the form action:cost:probability"
SAMPLED_LINES = 2000
_SHARED = re.compile(r"\s*shared(\s|\||$)")
_LABEL = re.compile(r"[^\s:|']+:[-+]?[\d.]+([eE][-+]?\d+)?(:[^\s|]*)?")
_OTHER_TASK = re.compile(r"\s*(ccb|slates|ca)\s")
_SUPERVISED = re.compile(r"\s*-?[\d.]+ [^|]*\|")
_SPACED_BAR = re.compile(r" \||\|\S* +[^\s|]")
_Block = list[tuple[int, str]]  # lines, with their numbers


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

    def __iter__(self) -> Iterator[MappedRow]:
        for row in self._examples:
            if "_slots" in row.cells:
                raise self.file.error_at(
                    row.line,
                    "this is a multi-slot log of Vowpal Wabbit. "
                    "banditflow chooses one action at a time, and cannot import it.",
                )
            try:
                if row.fault:
                    raise ValueError(row.fault)
                # Put the example in one cell, so that an id hashed from the cells covers the features' names.
                yield MappedRow(Row(row.line, {"example": row.cells}), self._fields(row), None)
            except ValueError as error:
                yield MappedRow(row, {}, Fault(*error.args))
            except LookupError as error:
                raise self.file.error_at(row.line, str(error)) from None

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the file was read."""
        yield "Read as a log of Vowpal Wabbit: each reward is minus the cost."
        yield from self._contexts.notes()
        if self._tagged:
            yield f"{self._tagged:,} examples have a tag. It need not be unique, so it is no event_id."

    def _fields(self, row: Row) -> dict[str, Any]:
        example = row.cells
        label, fields = (
            self._read_multiline(example) if "_multi" in example else self._read_single_line(example)
        )
        self._tagged += example.get("_tag") not in (None, "shared")
        fields |= {"observation": self._contexts.features(example), "reward": 0 - label.cost}
        return fields if label.probability is None else fields | {"action_prob": label.probability}

    def _read_single_line(self, example: dict[str, Any]) -> tuple[_Label, dict[str, Any]]:
        if not (label := _label_of(example)):
            raise ValueError(NO_LABEL)
        fields: dict[str, Any] = {"action": self._contexts.numbered(label.action)}
        if len(label.eligible) > 1:
            fields["actions"] = list(map(self._contexts.numbered, label.eligible))
        return label, fields

    def _read_multiline(self, example: dict[str, Any]) -> tuple[_Label, dict[str, Any]]:
        """Read an example that lists its actions. The one that carries the label was chosen."""
        actions = example["_multi"]
        if not (isinstance(actions, list) and all(isinstance(action, dict) for action in actions)):
            raise ValueError("_multi is not a list of actions")
        labels = {index: label for index, action in enumerate(actions) if (label := _label_of(action))}
        if not labels and (label := _label_of(example)):
            index = example.get("_labelIndex", int(label.action) - 1 if label.action.isdecimal() else None)
            if type(index) is not int or not 0 <= index < len(actions):
                raise ValueError("_labelIndex is not an action's place, counted from 0", index)
            labels = {index: label}
        if len(labels) != 1:
            raise ValueError(
                "several actions have a label (is an empty line missing?)" if labels else NO_LABEL
            )
        [(index, label)] = labels.items()
        names, action_features = self._contexts.actions(actions)
        features = action_features if any(action_features) else None
        return label, {"actions": names, "action": names[index], "action_features": features}


def _label_of(example: dict[str, Any]) -> _Label | None:
    label = example.get("_label")
    if isinstance(label, str):
        return _parse_label(label)
    if not isinstance(label, dict):
        label = {key[len("_label_") :]: value for key, value in example.items() if key.startswith("_label_")}
    parts = {key.lower(): value for key, value in label.items()}
    if "cost" not in parts:
        return None
    action, probability = parts.get("action"), parts.get("probability")
    return _Label(
        "" if action is None else read_as("the label's action", cells.name, action),
        _number(parts["cost"], "cost"),
        None if probability is None else _number(probability, "probability"),
    )


def _parse_label(text: str) -> _Label | None:
    """Parse action:cost:probability. Numbers beside the label are the other eligible actions."""
    words = [word.split(":") for word in text.split()]
    if not (labels := [parts for parts in words if len(parts) > 1]):
        return None
    if len(labels) > 1 or len(labels[0]) > 3 or not all(parts[1:] or parts[0].isdecimal() for parts in words):
        raise ValueError("the label is not one action:cost:probability (a tag starts with ')", text)
    action, cost, *probability = labels[0]
    return _Label(
        action,
        _number(cost, "cost"),
        _number(probability[0], "probability") if probability else None,
        [parts[0] for parts in words],
    )


def _number(value: Any, part: str) -> float:
    number = as_number(value, ",") if isinstance(value, str) else None
    return read_as(f"the label's {part}", cells.number, value if number is None else number)


def is_vw_text(file: TableFile, columns: Collection[str]) -> bool:
    """Return whether a text file is in this format. A header with one of `columns` makes it a table."""
    top = [line for line in islice(file.lines(), SAMPLED_LINES) if line.strip()]
    if not top or re.search(r"\.vw(\.gz)?$", file.location.name.lower()):
        return bool(top)
    column_names = set(map(name_key, columns))
    if any(
        column_names.intersection(map(name_key, re.split(r"[|,;\t]", line)))
        for line in top
        if not _looks_like_vw(line)
    ):
        return False
    return any(map(_looks_like_vw, top)) and any(map(_SPACED_BAR.search, top))


class VwTextReader:
    """Yields each decision as Vowpal Wabbit's JSON format would hold it."""

    def __init__(self, file: TableFile) -> None:
        self._file = file

    def __iter__(self) -> Iterator[Row]:
        top = _blocks(islice(self._file.lines(), SAMPLED_LINES))
        if _is_multiline(list(top)):
            for block in _blocks(self._file.lines()):
                yield self._row(block, multiline=True)
            return
        self._file.blank = 0
        for number, line in enumerate(self._file.lines(), 1):
            if line.strip():
                yield self._row([(number, line)], multiline=False)
            else:
                self._file.blank += 1

    def _row(self, block: _Block, *, multiline: bool) -> Row:
        first, lines = block[0][0], [line for _, line in block]
        if other := _OTHER_TASK.match(lines[0]):
            raise self._file.error_at(
                first,
                f"this is Vowpal Wabbit's {other[1]} format. "
                "banditflow chooses one action at a time from a list, and cannot import it.",
            )
        if not multiline:
            return Row(first, _example(lines[0]))
        if bad_line := next(
            (number for number, line in block if "|" not in line and not _may_lack_features(line)), None
        ):
            return Row(bad_line, {}, "a line has no |, so it is no action in Vowpal Wabbit's format")
        shared = _example(lines.pop(0)) if _SHARED.match(lines[0]) else {}
        shared.pop("_label", None)
        shared["_multi"] = list(map(_example, lines))
        return Row(first, shared)


def _looks_like_vw(line: str) -> bool:
    if "|" not in line:
        return False
    return bool(_SHARED.match(line) or _OTHER_TASK.match(line) or _SUPERVISED.match(line) or _has_label(line))


def _may_lack_features(line: str) -> bool:
    return bool(_SHARED.match(line)) or _has_label(line)


def _has_label(line: str) -> bool:
    words = line.partition("|")[0].split()
    return any(map(_LABEL.fullmatch, words)) and not any("," in word for word in words)


def _blocks(lines: Iterable[str]) -> Iterator[_Block]:
    """Yield each decision's lines. A block with too many actions keeps only enough of them to be refused."""
    block: _Block = []
    for number, line in enumerate(lines, 1):
        only_shared = len(block) == 1 and _SHARED.match(block[0][1])  # its actions are still to come
        if block and (_SHARED.match(line) or not (line.strip() or only_shared)):
            yield block
            block = []
        if line.strip() and len(block) < MAX_ACTIONS + 2:
            block.append((number, line))
    if block:
        yield block


def _is_multiline(blocks: list[_Block]) -> bool:
    if any(_SHARED.match(block[0][1]) for block in blocks):
        return True
    labels = [(len(block), sum(_has_label(line) for _, line in block)) for block in blocks]
    labelled = [lines > 1 and label_count == 1 for lines, label_count in labels if label_count]
    return 2 * sum(labelled) > len(labelled)  # most labelled blocks have several lines and one label


def _example(line: str) -> dict[str, Any]:
    head, *namespaces = line.strip().split("|")
    words, pairs = head.split(), []
    # A tag starts with a quote, or touches the bar.
    if words and (
        words[-1].startswith("'")
        or (namespaces and head == head.rstrip() and not _LABEL.fullmatch(words[-1]))
    ):
        pairs.append(("_tag", words.pop().removeprefix("'")))
    if words:
        pairs.append(("_label", " ".join(words)))
    by_namespace: dict[str, list[tuple[str, Any]]] = {}
    for text in namespaces:
        words = text.split()
        name, _, weight = (words.pop(0) if text[:1].strip() else "").partition(":")
        scale = as_number(weight, ",")
        by_namespace.setdefault(name, []).extend(_features(words, 1 if scale is None else scale))
    nested = [
        (name, from_pairs(_sum_repeats(features)))
        for name, features in by_namespace.items()
        if name and features
    ]
    return from_pairs([*pairs, *_sum_repeats(by_namespace.get("", [])), *nested])


def _features(words: list[str], scale: float) -> Iterator[tuple[str, Any]]:
    anonymous_names = map(str, count())
    for word in words:
        name, colon, value = word.partition(":")
        if not colon:
            name, equals, category = word.partition("=")
            yield (name, category) if equals and name else (word, scale)
        elif (number := as_number(value, ",")) is not None:
            yield name or next(anonymous_names), number * scale
        else:
            yield name or next(anonymous_names), None if value.lower() == "nan" else value


def _sum_repeats(features: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Add up the values of a numeric feature that comes more than once."""
    numbers: dict[str, float] = {}
    for name, value in features:
        if isinstance(value, int | float):
            numbers[name] = numbers.get(name, 0) + value
    return [*numbers.items(), *(pair for pair in features if not isinstance(pair[1], int | float))]
