"""Read a chunk of a file's rows as columns of fields and features."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.errors import DataError
from banditflow.runtime import cached_property
from banditflow.storage.arrays import JSON, objects_to_columns, to_json_objects, to_values
from banditflow.tables import repeated_keys
from banditflow.tables.column_roles import ColumnCells, MatchedChunk
from banditflow.tables.files import TableFile
from banditflow.tables.raw_chunks import Row
from banditflow.tables.readers import ColumnReader, is_empty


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


class Chunk:
    """Rows that follow each other in one file, as columns.

    `fields` has the wanted fields that have a column. An empty cell, a null marker or a faulty cell is null.
    The keys of JSON lines may differ from line to line, so their features are the field `observation`.
    """

    def __init__(self, file: TableFile, matched: MatchedChunk, reader: ColumnReader) -> None:
        self.file, self._matched, self._reader = file, matched, reader
        raw, row_roles = matched.raw, matched.distinct_roles
        self.lines = raw.lines
        self.faults = {row: Fault(reason) for row, reason in raw.faults.items()}
        self._note_repeated_fields()
        names = dict.fromkeys(name for roles in row_roles for name in roles.fields)
        cells = {name: matched.field(name) for name in names}
        if raw.objects and any(roles.features is not None for roles in row_roles):
            cells["observation"] = matched.json_observations(reader.feature)
        self.fields = {name: self._field(name, cells[name]) for name in cells}
        self._columns = None  # of the features
        if not raw.objects and row_roles[0].features is not None:
            self._columns = {name: self._feature(name) for name in row_roles[0].features}

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def features(self) -> dict[str, pa.Array] | None:
        """The features by name, or None if a column `observation` holds them.

        A column has the type of its filled cells in this chunk, or holds JSON if they are nested or mixed.
        """
        if self._columns is not None or any(roles.features is None for roles in self._matched.distinct_roles):
            return self._columns
        objects = to_values(self.fields["observation"])
        has_repeated_key = any(isinstance(features, list) for features in objects)
        return None if has_repeated_key else objects_to_columns(objects)

    def feature_columns(self, rename: Callable[[str], str]) -> dict[str, pa.Array]:
        """Return the features under new names, also if a column `observation` holds them as objects."""
        if (columns := self.features) is None:
            objects = to_values(JSON.wrap_array(self.observations()))
            for row, features in enumerate(objects):
                if features and not isinstance(features, dict):
                    raise self.error_at(row, "observation is an array. Give that column another name.")
            columns = objects_to_columns(objects)
        old_names: dict[str, str] = {}
        for name in columns:
            if (other := old_names.setdefault(rename(name), name)) != name:
                raise DataError(f"{self.file}: {other!r} and {name!r} are read as one column. Rename one.")
        return {new_name: columns[name] for new_name, name in old_names.items()}

    def observations(self) -> pa.Array:
        """Return each row's observation as JSON text, or null if it has none."""
        if self._columns is not None:
            return to_json_objects(self._columns, len(self))
        has_field = "observation" in self.fields
        return self.fields["observation"].storage if has_field else pa.nulls(len(self), pa.string())

    def columns(self) -> dict[str, pa.Array]:
        """Return the fields, with the features as the field `observation`."""
        features = {} if self._columns is None else {"observation": JSON.wrap_array(self.observations())}
        return self.fields | features

    def rows(self) -> Iterator[MappedRow]:
        """Yield the rows one by one, which is far slower than to work on the columns."""
        columns = {name: to_values(array) for name, array in self.columns().items()}
        for number, row in enumerate(self._matched.raw.rows()):
            fields = {name: values[number] for name, values in columns.items() if values[number] is not None}
            yield MappedRow(row, {} if row.fault else fields, self.faults.get(number))

    def other_cells(self) -> list[list[tuple[str, str]]] | None:
        """Return each row's filled cells that are neither a field nor its time of arrival, as sorted text."""
        raw, row_roles = self._matched.raw, self._matched.row_roles
        if not any(roles.others for roles in self._matched.distinct_roles):
            return None
        if raw.objects is None:
            raw = replace(raw, columns={column: raw.columns[column] for _, column in row_roles[0].others})
            row_roles = row_roles * len(raw)
        return [
            [(name, str(row.cells[key])) for name, key in roles.others if not is_empty(row.cells.get(key))]
            for row, roles in zip(raw.rows(), row_roles, strict=True)
        ]

    def error_at(self, row: int, problem: str) -> DataError:
        """Return an error that names the file and the line of a row of this chunk."""
        return self.file.error_at(int(self.lines[row]), problem)

    def _field(self, name: str, cells: ColumnCells) -> pa.Array:
        array, errors = self._reader.field(name, *cells)
        for row, (reason, value) in errors.items():
            if row not in self.faults or name == "timestamp":  # the time says which window counts the row
                self.faults[row] = Fault(f"{name} {reason}", value, name)
        if name == "reward" and any(roles.negate_reward for roles in self._matched.distinct_roles):
            negated = np.resize([roles.negate_reward for roles in self._matched.row_roles], len(self))
            return pc.if_else(negated, pc.subtract(0.0, array), array)  # never -0.0
        return array

    def _feature(self, name: str) -> pa.Array:
        array, errors = self._reader.features(name, *self._matched.feature(name))
        for row, (reason, _) in errors.items():
            self.faults.setdefault(row, Fault(f"the feature {name} cannot be read", reason))
        return array

    def _note_repeated_fields(self) -> None:
        for row, cells in enumerate(self._matched.raw.objects or ()):
            for column in repeated_keys.repeated_keys(cells) if type(cells) is not dict else ():
                for name, path in self._matched.row_roles[row].fields.items():
                    if path[0] == column:
                        self.faults.setdefault(row, Fault(f"{name} is given twice", cells[column], name))
