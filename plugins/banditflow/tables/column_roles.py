"""Work out what each column is for, and pick the cells of each field and feature from a chunk."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import pyarrow as pa

from banditflow.errors import DataError
from banditflow.storage.arrays import JSON, Values, to_values
from banditflow.tables import repeated_keys
from banditflow.tables.names import ColumnPath, find, matching, name_key, value_at, without_path
from banditflow.tables.raw_chunks import CellFormat, RawChunk

MAX_UNUSED = 100
ColumnCells = tuple[Values, CellFormat]
_JSON_VALUES, _TEXT = CellFormat("jsonl"), CellFormat("csv")


class ColumnRoles(NamedTuple):
    """What each column of one header is for."""

    fields: dict[str, ColumnPath]
    features: dict[str, ColumnPath] | None  # by the feature's name; None if one column holds them all
    inner_fields: list[ColumnPath]  # the fields that lie inside a column, and so are no part of its features
    negate_reward: bool  # its column holds a cost
    others: list[tuple[str, str]]  # the name_key and the name of each column that is not a field


class ColumnMatcher:
    """The names that a user gave for fields and features, and how they match a header."""

    def __init__(
        self,
        source: object,
        fields: Mapping[str, str],
        wanted: Collection[str],
        features: Sequence[str],
        slate_is_feature: Callable[[], bool],
    ) -> None:
        """`fields` has a column's name for every field, wanted or not, or "" for none."""
        self._source, self._fields, self._wanted, self._features = source, fields, wanted, features
        self._slate_is_feature = slate_is_feature
        self.unused: dict[str, None] = {}  # an ordered set
        self.roles = lru_cache(maxsize=1000)(self._roles)

    def _roles(self, header: tuple[str, ...]) -> ColumnRoles:
        matched = {
            field: path for field, name in self._fields.items() if name and (path := find(name, header))
        }
        if "slate" in matched and self._slate_is_feature():
            del matched["slate"]
        alias = find("excludedActions", header) if self._fields.get("exclude") == "exclude" else None
        if alias and matched.setdefault("exclude", alias) != alias:
            raise DataError(
                f"{self._source} has {matched['exclude'][0]} and {alias[0]}, which mean the same. Keep one."
            )
        negated = [
            field
            for field, path in matched.items()
            if _leading_minuses(self._fields[field]) > _leading_minuses(path[0])
        ]
        if wrong := next((field for field in negated if field != "reward"), None):
            raise DataError(
                f"{self._source} has no column {self._fields[wrong]}. "
                f"Only a reward can be negated, not {wrong}."
            )
        fields = {field: path for field, path in matched.items() if field in self._wanted}
        features = None
        if "observation" in self._wanted and ("observation" not in matched or self._features):
            fields.pop("observation", None)
            features = self._feature_paths(header, taken=matched.values())
        if len(self.unused) < MAX_UNUSED:
            used = {path[0] for path in (*fields.values(), *(features or {}).values())}
            self.unused |= {column: None for column in header if column not in used}
        skipped = {*fields.values(), find("received_at", header)}
        others = sorted((name_key(column), column) for column in header if (column,) not in skipped)
        inner_fields = [path for path in matched.values() if len(path) > 1]
        return ColumnRoles(fields, features, inner_fields, negate_reward=bool(negated), others=others)

    def _feature_paths(self, header: tuple[str, ...], taken: Collection[ColumnPath]) -> dict[str, ColumnPath]:
        features: dict[str, ColumnPath] = {}
        for name in self._features or ["*"]:
            if "*" in name and (columns := matching(name, header)):
                features |= {column: (column,) for column in columns if (column,) not in taken}
            elif path := find(name.removesuffix(".*"), header):
                features[name.removesuffix(".*")] = path
        return features


class MatchedChunk:
    """A chunk, and what its columns are for. Each JSON line has its own roles, since its keys may differ."""

    def __init__(self, raw: RawChunk, matcher: ColumnMatcher) -> None:
        self.raw = raw
        self.row_roles = [matcher.roles(tuple(header)) for header in raw.objects or [raw.columns]]
        self.distinct_roles = list({id(roles): roles for roles in self.row_roles}.values())

    def field(self, name: str) -> ColumnCells:
        """Return a field's cells."""
        values, cell_format = self._cells(lambda roles: roles.fields.get(name))
        path = self.row_roles[0].fields.get(name, ())
        if name == "timestamp" and name_key(".".join(path)) in map(name_key, self.raw.in_utc):
            values = pa.array(values).cast(pa.timestamp("us", "UTC"))
        return values, cell_format

    def feature(self, name: str) -> ColumnCells:
        """Return a feature's cells, without the fields that lie inside them."""
        values, cell_format = self._cells(lambda roles: (roles.features or {}).get(name))
        roles = self.row_roles[0]
        if (path := (roles.features or {}).get(name)) and _inside(path, roles):
            return [_without_fields(value, path, roles) for value in to_values(values)], cell_format
        return values, cell_format

    def json_observations(self, read: Callable[[str, CellFormat, str], Any]) -> ColumnCells:
        """Return each JSON line's features as one object. `read` gives a folder's value its type."""
        observations, partition_columns = self.field("observation")[0], self.raw.partition_columns
        for row, (cells, roles) in enumerate(zip(self.raw.objects or (), self.row_roles, strict=True)):
            if roles.features is None:
                continue
            features = {}
            for name, path in roles.features.items():
                value = cells[path[0]] if len(path) == 1 else value_at(cells, path)
                if path[0] in partition_columns and isinstance(value, str):
                    value = read(name, _TEXT, value)
                features[name] = _without_fields(value, path, roles) if roles.inner_fields else value
            if earlier := repeated_keys.earlier_pairs(cells):
                names = {path[0]: name for name, path in roles.features.items() if len(path) == 1}
                hidden = [(names[key], value) for key, value in earlier if key in names]
                features = repeated_keys.from_pairs([*hidden, *features.items()])
            observations[row] = features
        return observations, _JSON_VALUES

    def _cells(self, pick: Callable[[ColumnRoles], ColumnPath | None]) -> ColumnCells:
        raw = self.raw
        if raw.objects is not None:
            return [
                path and (value_at(cells, path) if len(path) > 1 else cells[path[0]])
                for cells, path in zip(raw.objects, map(pick, self.row_roles), strict=True)
            ], _JSON_VALUES
        if not (path := pick(self.row_roles[0])):
            return [None] * len(raw), _JSON_VALUES
        column, *keys = path
        values, cell_format = (
            raw.columns[column],
            _TEXT if column in raw.partition_columns else raw.cell_format,
        )
        if values.type == JSON:
            values, cell_format = list(map(_from_json, values.storage.to_pylist())), _JSON_VALUES
        if keys:
            values = [value_at(value, keys) for value in to_values(values)]
            cell_format = cell_format if cell_format.format == "parquet" else _JSON_VALUES
        return values, cell_format


def _inside(path: ColumnPath, roles: ColumnRoles) -> list[ColumnPath]:
    """Return the keys of the fields that lie inside a feature."""
    start = tuple(map(name_key, path))
    inside = (field for field in roles.inner_fields if tuple(map(name_key, field[: len(path)])) == start)
    return [field[len(path) :] for field in inside if len(field) > len(path)]


def _without_fields(value: Any, path: ColumnPath, roles: ColumnRoles) -> Any:
    return reduce(without_path, _inside(path, roles), value)


def _from_json(text: str | None) -> Any:
    """Return the value in a Parquet column of JSON, or its text if it is not valid."""
    try:
        return text and repeated_keys.parse(text.encode())[0]
    except ValueError:
        return text


def _leading_minuses(name: str) -> int:
    return len(name) - len(name.lstrip("-"))
