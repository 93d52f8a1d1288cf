"""Read a block of a file's rows as columns of fields and features."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.tables import repeated_keys
from banditflow.tables.blocks import Block, Row
from banditflow.tables.columns import (
    JSON,
    Values,
    as_json,
    read_column,
    to_array,
    to_json_objects,
    to_values,
)
from banditflow.tables.files import LineError, TableFile
from banditflow.tables.header import plain
from banditflow.tables.plan import ColumnNames, Path, Plan, value_at, without
from banditflow.tables.readers import Readers, Spelling, is_empty
from banditflow.values import SCALARS

_JSON_VALUES, _TEXT = Spelling("jsonl"), Spelling("csv")


class Fault(NamedTuple):
    """Why a row cannot be used, with the field and the value at fault, if there is one."""

    reason: str
    value: object = None
    field: str | None = None

    def __str__(self) -> str:
        return self.reason if self.value is None else f"{self.reason}: {repr(self.value)[:80]}"


class MappedRow(NamedTuple):
    """A table's row, and the fields that were read from it."""

    row: Row
    fields: dict[str, Any]  # without those that are empty
    fault: Fault | None


class PlannedBlock:
    """A block, and what its columns are for. Each JSON line has a plan, since its keys may differ."""

    def __init__(self, file: TableFile, block: Block, names: ColumnNames) -> None:
        self.file, self.block = file, block
        headers = [block.columns] if block.objects is None else block.objects
        self.plans = [names.plan(tuple(header)) for header in headers]
        self.distinct_plans = list({id(plan): plan for plan in self.plans}.values())

    def field(self, name: str) -> tuple[Values, Spelling]:
        """Return a field's cells."""
        return self._cells(lambda plan: plan.fields.get(name), is_time=name == "timestamp")

    def feature(self, name: str) -> tuple[Values, Spelling]:
        """Return a feature's cells, without the fields that lie inside them."""
        values, spelling = self._cells(lambda plan: (plan.features or {}).get(name))
        plan = self.plans[0]
        if (path := (plan.features or {}).get(name)) and _inside(path, plan):
            return [_without_fields(value, path, plan) for value in to_values(values)], spelling
        return values, spelling

    def spelling(self, column: str) -> Spelling:
        """Return how a column's values are written."""
        return _TEXT if column in self.file.added else Spelling(self.file.format, self.file.separator)

    def _cells(self, pick: Callable[[Plan], Path | None], is_time: bool = False) -> tuple[Values, Spelling]:
        if self.block.objects is not None:
            paths = map(pick, self.plans)
            return [
                path and (value_at(cells, path) if len(path) > 1 else cells[path[0]])
                for cells, path in zip(self.block.objects, paths, strict=True)
            ], _JSON_VALUES
        if not (path := pick(self.plans[0])):
            return [None] * len(self.block), _JSON_VALUES
        column, *keys = path
        values, spelling = self.block.columns[column], self.spelling(column)
        if values.type == JSON:
            values, spelling = list(map(_from_json, values.storage.to_pylist())), _JSON_VALUES
        if keys:
            values = [value_at(value, keys) for value in to_values(values)]
            spelling = spelling if spelling.format == "parquet" else _JSON_VALUES
        if is_time and plain(".".join(path)) in map(plain, self.file.in_utc):
            values = pa.array(values).cast(pa.timestamp("us", "UTC"))
        return values, spelling


class Chunk:
    """Rows that follow each other in one file, as columns.

    `fields` has the wanted fields that have a column. An empty cell, a null marker or a faulty cell is null.
    """

    def __init__(self, planned: PlannedBlock, readers: Readers, check_repeats: bool = True) -> None:
        self._planned, self._readers, self._check_repeats = planned, readers, check_repeats
        self.file, self.lines = planned.file, planned.block.lines
        self.faults = {row: Fault(reason) for row, reason in planned.block.faults.items()}
        self.fields: dict[str, pa.Array] = {}
        self._feature_columns: dict[str, pa.Array] | None = None
        self._assembled: pa.Array | None = None  # of JSON lines, each line's features as one object
        self._read_fields()
        if planned.block.objects is None:
            self._read_feature_columns()
        elif any(plan.features is not None for plan in planned.distinct_plans):
            self._read_feature_objects(planned.block.objects)

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def features(self) -> dict[str, pa.Array] | None:
        """The features by name, or None if a column `observation` holds them.

        A column has the type of its filled cells in this chunk, or holds JSON if they are nested or mixed.
        """
        if self._assembled is None:
            return self._feature_columns
        objects = to_values(self._assembled)
        if "observation" in self.fields or any(isinstance(features, list) for features in objects):
            return None
        names = dict.fromkeys(name for features in objects for name in features or ())
        return {name: to_array([(features or {}).get(name) for features in objects]) for name in names}

    def observations(self) -> pa.Array:
        """Return each row's observation as JSON text, or null if it has none."""
        if self._feature_columns is not None:
            return to_json_objects(self._feature_columns, len(self))
        sources = [array.storage for array in (self.fields.get("observation"), self._assembled) if array]
        return pc.coalesce(*sources) if sources else pa.nulls(len(self), pa.string())

    def columns(self) -> dict[str, pa.Array]:
        """Return the fields, with the features as the field `observation`."""
        if self._feature_columns is None and self._assembled is None:
            return dict(self.fields)
        return self.fields | {"observation": JSON.wrap_array(self.observations())}

    def rows(self) -> Iterator[MappedRow]:
        """Yield the rows one by one, which is far slower than to work on the columns."""
        columns = {name: to_values(array) for name, array in self.columns().items()}
        with self.file.naming_unreadable():
            for number, row in enumerate(self._planned.block.rows()):
                fields = {
                    name: values[number] for name, values in columns.items() if values[number] is not None
                }
                yield MappedRow(row, {} if row.fault else fields, self.faults.get(number))

    def other_cells(self) -> list[list[tuple[str, str]]] | None:
        """Return each row's filled cells that are neither a field nor its time of arrival, as sorted text."""
        planned, block = self._planned, self._planned.block
        if not any(plan.others for plan in planned.distinct_plans):
            return None
        plans = planned.plans
        if block.objects is None:
            block = Block(block.lines, {column: block.columns[column] for _, column in plans[0].others})
            plans = plans * len(block)
        with self.file.naming_unreadable():
            return [
                [(name, str(row.cells[key])) for name, key in plan.others if not is_empty(row.cells.get(key))]
                for row, plan in zip(block.rows(), plans, strict=True)
            ]

    def error_at(self, row: int, problem: str) -> LineError:
        """Return an error that names the file and the line of a row of this chunk."""
        return self.file.error_at(int(self.lines[row]), problem)

    def _read_fields(self) -> None:
        planned = self._planned
        if self._check_repeats:
            self._note_repeated_fields()
        for name in dict.fromkeys(name for plan in planned.distinct_plans for name in plan.fields):
            with self.file.naming_unreadable(name):
                self.fields[name], errors = self._readers.field(name, *planned.field(name))
            for row, (reason, value) in errors.items():
                if row not in self.faults or name == "timestamp":  # the time says which window counts the row
                    self.faults[row] = Fault(f"{name} {reason}", value, name)
        if "reward" in self.fields and any(plan.negate_reward for plan in planned.distinct_plans):
            negated = np.resize([plan.negate_reward for plan in planned.plans], len(self))
            amounts = self.fields["reward"]
            self.fields["reward"] = pc.if_else(negated, pc.subtract(0.0, amounts), amounts)  # never -0.0

    def _note_repeated_fields(self) -> None:
        for row, cells in enumerate(self._planned.block.objects or ()):
            for column in repeated_keys.repeated_keys(cells) if type(cells) is not dict else ():
                for name, path in self._planned.plans[row].fields.items():
                    if path[0] == column:
                        self.faults.setdefault(row, Fault(f"{name} is given twice", cells[column], name))

    def _read_feature_columns(self) -> None:
        if (features := self._planned.plans[0].features) is None:
            return
        self._feature_columns = {}
        for name in features:
            with self.file.naming_unreadable(name):
                self._feature_columns[name], errors = self._readers.features(
                    name, *self._planned.feature(name)
                )
            self._note_feature_errors(errors)

    def _read_feature_objects(self, objects: list[dict[str, Any]]) -> None:
        rows = list(zip(objects, self._planned.plans, strict=True))
        array, errors = read_column(rows, lambda row: self._features_of(*row))
        self._assembled = as_json(array)
        self._note_feature_errors(errors)

    def _note_feature_errors(self, errors: dict[int, tuple[str, Any]]) -> None:
        for row, (reason, _) in errors.items():
            self.faults.setdefault(row, Fault(f"a feature cannot be read: {reason}"))

    def _features_of(self, cells: dict[str, Any], plan: Plan) -> Any:
        """Return the features in one JSON line."""
        if plan.features is None:
            return None
        features = {}
        for name, path in plan.features.items():
            value = cells[path[0]] if len(path) == 1 else value_at(cells, path)
            if type(value) not in SCALARS or path[0] in self.file.added:
                value = _without_fields(value, path, plan)
                value = self._readers.feature(name, self._planned.spelling(path[0]), value)
            features[name] = value
        if type(cells) is dict or not self._check_repeats:
            return features
        names = {path[0]: name for name, path in plan.features.items() if len(path) == 1}
        earlier = [(names[key], value) for key, value in repeated_keys.earlier_pairs(cells) if key in names]
        return self._readers.spread(repeated_keys.from_pairs([*earlier, *features.items()]), _JSON_VALUES)


def _inside(path: Path, plan: Plan) -> list[Path]:
    """Return the keys of the fields that lie inside a feature."""
    start = tuple(map(plain, path))
    inside = (field for field in plan.inner_fields if tuple(map(plain, field[: len(path)])) == start)
    return [field[len(path) :] for field in inside if len(field) > len(path)]


def _without_fields(value: Any, path: Path, plan: Plan) -> Any:
    for keys in _inside(path, plan) if plan.inner_fields else ():
        value = without(value, keys)
    return value


def _from_json(text: str | None) -> Any:
    """Return the value in a Parquet column of JSON, or its text if it is not valid."""
    try:
        return text and repeated_keys.parse(text.encode())[0]
    except ValueError:
        return text
