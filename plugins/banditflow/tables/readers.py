"""Read a table's cells as the values of fields and features."""

import re
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from enum import IntEnum
from functools import cache, partial
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from banditflow.schema import FIELDS, MAX_DEPTH
from banditflow.tables import cells, plain_cells, repeated_keys
from banditflow.tables.arrays import ReadColumn, Values, as_json, only_where, read_column, to_values
from banditflow.tables.blocks import Spelling
from banditflow.tables.names import name_key
from banditflow.values import MAX_NESTING, SCALARS, as_plain, too_deep

_EXACT_FLOATS = 2**53
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+", re.ASCII)
_ROUNDED_ID = re.compile(r"\d[.,]\d+[eE]\+\d\d|\d{17,}[.,]0", re.ASCII)
_CODE = re.compile(r"\d+[eE]\d+", re.ASCII)  # such as the SKU 12E3. Programs write 1.2E4 or 1e+16.
_SURE_MARKERS = frozenset({"\\N", "NULL"})  # an action or an item may be named NA
_TYPES = {"name": pa.string(), "whole": pa.string(), "number": pa.float64(), "flag": pa.bool_()}


class Reading(IntEnum):
    """The ways in which tables have been read. A stored batch is known by what was read from its table."""

    LITERAL = 0  # JSON in cells is text, and nested values are as the file has them
    IDS_AS_WRITTEN = 1  # 1001.0 and NULL are ids, and every feature that can be a float is one
    CURRENT = 2


class Evidence(Protocol):
    """Further passes over a table, for cells whose meaning depends on the others."""

    def cells_of(self, name: str, *, is_field: bool) -> Iterator[Values]:
        """Yield all the cells of a field or a feature."""

    def first_cells(self) -> Iterator[Any]:
        """Yield the cells of the first rows."""


class Readers:
    """Reads the columns of one table."""

    def __init__(
        self,
        table: Evidence,
        *,
        zone: str | None,
        ids: Collection[str],
        needed: Collection[str],
        with_slots: bool,
        reading: Reading,
    ) -> None:
        self._table, self._zone, self._needed, self.reading = table, zone, needed, reading
        self._ids, self._with_slots = set(map(name_key, ids)), with_slots
        self.differs_from: set[Reading] = set()  # the readings that would have given another value
        self.times = cache(self._times)
        self._numbers = cache(lambda separator: cells.Numbers(separator, table.first_cells, table))
        self._holds_floats = cache(self._scan_for_floats)

    def field(self, name: str, values: Values, spelling: Spelling) -> ReadColumn:
        """Return a field's column: a name, a number or a flag in its type, and anything else as JSON."""
        kind = self._kind(name)
        read = self._field_reader(name, kind, spelling)
        is_name = _TYPES.get(kind) == pa.string()

        def read_filled(value: Any) -> Any:
            is_marker = not is_name and isinstance(value, str) and value.lower() in cells.MISSING
            return None if is_marker or is_empty(value) else read(value)

        read_plain: dict[str, Callable[[pa.Array], pa.Array | None]] = {
            "name": plain_cells.names,
            "number": partial(plain_cells.numbers, separator=spelling.separator),
            "time": partial(plain_cells.times, zone=self._zone),
        }
        array, errors = read_column(values, read_filled, read_plain.get(kind, lambda _: None))
        return ReadColumn(array.cast(_TYPES[kind]) if kind in _TYPES else as_json(array), errors)

    def features(self, name: str, values: Values, spelling: Spelling) -> ReadColumn:
        """Return a feature's column."""
        read = partial(self.feature, name, spelling)
        if isinstance(values, list):
            return read_column(values, read)
        if values.type == pa.float64():
            return ReadColumn(only_where(pc.is_finite(values), values), {})
        if values.type == pa.bool_():
            return ReadColumn(values, {})
        if pa.types.is_integer(values.type) and values.type != pa.uint64():
            return ReadColumn(values.cast(pa.int64()), {})
        if spelling.format != "csv":
            return read_column(values, read, plain_cells.typed_features)
        if self._is_id(name):
            return read_column(values, read)
        return read_column(values, read, partial(plain_cells.text_features, separator=spelling.separator))

    def feature(self, name: str, spelling: Spelling, value: Any) -> Any:
        """Return one cell as the feature that an application would send."""
        if isinstance(value, str):
            if spelling.format == "jsonl":  # it can hold nested values itself, so its text stays text
                return value
            if self.reading > Reading.LITERAL and (parsed := cells.from_json_text(value)) is not None:
                self.differs_from.add(Reading.LITERAL)
                return self.spread(parsed, spelling)
            return self._text_feature(name, value, spelling) if spelling.format == "csv" else value
        if type(value) in SCALARS:
            return value
        if isinstance(value, Decimal) and abs(value) >= _EXACT_FLOATS:
            return self._changed(float(value), int(value))
        return as_plain(value) if isinstance(value, Decimal | bytes) else self.spread(value, spelling)

    def spread(
        self, value: Any, spelling: Spelling, spread: Callable[[Any], Any] = repeated_keys.spread
    ) -> Any:
        """Return nested features as JSON would hold them, so that a model sees what is logged."""
        if self.reading == Reading.LITERAL or _is_flat(value, spelling):
            return value
        converted = as_plain(spread(value)) if spelling.format == "parquet" else spread(value)
        if isinstance(converted, list | dict) and too_deep(converted, MAX_NESTING):
            raise ValueError(f"is nested over {MAX_DEPTH} deep")
        if converted != value:
            self.differs_from.add(Reading.LITERAL)
        return converted

    def _kind(self, field: str) -> str:
        if field == "exclude":
            return "excluded"
        if field == "baseline_action" and self._with_slots:
            return "name_or_names"
        return FIELDS[field].kind if field in FIELDS else "name"

    def _field_reader(self, field: str, kind: str, spelling: Spelling) -> Callable[[Any], Any]:
        number = self._numbers(spelling.separator)
        by_kind: dict[str, Callable[[Any], Any]] = {
            "time": lambda value: self.times(field, True)(value, spelling.separator),
            "names": lambda value: list(map(cells.name, cells.nested(value))),
            "number": number,
            "numbers": lambda value: list(map(number, cells.nested(value))),
            "features": lambda value: self.spread(cells.nested(value), spelling),
            "described": lambda value: self.spread(
                cells.nested(value), spelling, repeated_keys.spread_by_action
            ),
            "flag": cells.flag,
            # Any value passes as a slate here. A join ignores what is none, and an import refuses it.
            "slate": lambda value: self.spread(_parsed(value) or value, spelling, lambda same: same),
            "excluded": _excluded,
            "name_or_names": _name_or_names,
        }
        return by_kind.get(kind, partial(self._name, field, spelling))

    def _name(self, field: str, spelling: Spelling, value: Any) -> Any:
        text = cells.name(value)
        if not isinstance(value, str) or self.reading < Reading.CURRENT:
            return text
        if spelling.format == "csv" and text in cells.MISSING_NAMES:
            may_be_an_arm = field in ("action", "id") and field in self._needed and text not in _SURE_MARKERS
            return text if may_be_an_arm else self._changed(text, None)
        if _ROUNDED_ID.fullmatch(text):
            raise ValueError("has been rounded to a float (export the column as text)")
        return self._without_decimals(text, field, is_field=True)

    def _without_decimals(self, text: str, name: str, *, is_field: bool) -> Any:
        """Return 1001 for the id 1001.0, which is how pandas writes a column of integers that has a gap."""
        whole = _WHOLE_FLOAT.fullmatch(text)
        return self._changed(text, whole[1]) if whole and self._holds_floats(name, is_field) else text

    def _scan_for_floats(self, name: str, is_field: bool) -> bool:
        """Return whether a column's ids were integers. An action may be named 1.0, so it needs more proof."""
        has_gap = has_text = False
        for values in self._table.cells_of(name, is_field=is_field):
            if isinstance(values, list) or values.type != pa.string():
                values = pa.array(["" if value is None else str(value) for value in to_values(values)])
            if pc.match_substring_regex(values, r"^-?\d+[.,]0*[1-9]\d*$").true_count:
                return False
            gaps = pc.is_in(values.fill_null(""), pa.array(cells.MISSING_NAMES)).true_count
            floats = pc.match_substring_regex(values, f"^{_WHOLE_FLOAT.pattern}$").true_count
            has_gap, has_text = has_gap or gaps > 0, has_text or gaps + floats < len(values)
        if name.endswith("action"):
            return has_gap and not has_text
        return not (name == "id" and has_text)

    def _text_feature(self, name: str, text: str, spelling: Spelling) -> Any:
        is_id = self._is_id(name)
        if is_id and text not in cells.MISSING_NAMES and text.lower() not in ("true", "false"):
            self.differs_from.add(Reading.IDS_AS_WRITTEN)
            return self._without_decimals(text, name, is_field=False)
        value = self._numbers(spelling.separator).feature(text)
        if type(value) is float and _CODE.fullmatch(text):
            return self._changed(value, text)
        if type(value) is float and abs(value) >= _EXACT_FLOATS and re.fullmatch(r"-?[0-9]{16,99}", text):
            return self._changed(value, int(text))
        return value

    def _is_id(self, feature: str) -> bool:
        return self.reading == Reading.CURRENT and name_key(feature) in self._ids

    def _changed(self, earlier: Any, current: Any) -> Any:
        """Return the value of this reading, where earlier ones gave another."""
        self.differs_from.add(Reading.IDS_AS_WRITTEN)
        return current if self.reading == Reading.CURRENT else earlier

    def _times(self, name: str, is_field: bool) -> cells.Times:
        def column() -> Iterator[Any]:
            for values in self._table.cells_of(name, is_field=is_field):
                yield from to_values(values)

        return cells.Times(column, self._table, self._zone)


def is_empty(value: Any) -> bool:
    """Return whether a cell holds nothing."""
    return bool(value is None or value == "" or value != value)  # only NaN differs from itself


def _is_flat(value: Any, spelling: Spelling) -> bool:
    """Return whether this is an array or an object of plain values, which needs no change."""
    if type(value) is dict and spelling.format != "parquet":  # a map's keys may be of any type
        return SCALARS.issuperset(map(type, value.values()))
    return type(value) is list and SCALARS.issuperset(map(type, value))


def _parsed(value: Any) -> Any:
    return cells.from_json_text(value) if isinstance(value, str) else value


def _excluded(value: Any) -> list[str]:
    if not isinstance(listed := _parsed(value), list):
        raise ValueError('is not a JSON array of actions like ["coupon"] (a feature needs another name)')
    return list(map(cells.name, listed))


def _name_or_names(value: Any) -> str | list[str]:
    return list(map(cells.name, listed)) if isinstance(listed := _parsed(value), list) else cells.name(value)
