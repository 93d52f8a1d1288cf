"""Read a table's cells as the values of fields and features."""

import re
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from enum import IntEnum
from functools import cache, partial
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from banditflow.config.features import FeatureConfig
from banditflow.schema import FIELDS, MAX_DEPTH
from banditflow.storage.arrays import JSON, Values, as_json, only_where, to_values
from banditflow.tables import cells, vectorized
from banditflow.tables.dates import LOCAL_DATE, TimeReader
from banditflow.tables.names import name_key
from banditflow.tables.raw_chunks import CellFormat
from banditflow.tables.repeated_keys import expand, expand_by_action
from banditflow.tables.vectorized import ReadColumn, read_column
from banditflow.values import EXACT_FLOATS, MAX_NESTING, SCALARS, are_scalars, as_plain, too_deep

_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+", re.ASCII)
_ROUNDED_ID = re.compile(r"\d[.,]\d+[eE]\+\d\d|\d{17,}[.,]0", re.ASCII)
# Such as the SKU 12E3 or the flight 9E-3579. Programs write numbers like 1.2E4, 1E-05 or 1e+16.
_CODE = re.compile(r"\d+([eE]\d+|(?P<signed>E[-+]\d{3,}))", re.ASCII)
_ALWAYS_NULL = frozenset({"\\N", "NULL"})  # an action or an item may be named NA
_TYPES = {"name": pa.string(), "integer": pa.string(), "number": pa.float64(), "flag": pa.bool_()}


class ReaderVersion(IntEnum):
    """The rules by which releases have read tables. Each version adds rules to the one before.

    A batch is named by a digest of what was read. The older rules stay so that repeating a stored batch finds
    it, and does not decide, and send, everything a second time.
    """

    FIRST = 0
    NESTED_VALUES = 1  # JSON in cells is parsed, repeated keys are expanded, and `exclude` is a field
    RESERVED_NAMES = 2  # a column `slate` or `catalogue_version` is no feature
    # The id 1001.0 is 1001, NULL is no id, 12E3 is text, a long integer keeps its digits, a backslash may
    # escape a quote, and a column `slate` that holds no slates is a feature again.
    CLEAN_IDS = 3
    ISO_DATES = 4  # dates under `features.times` become ISO 8601, and 9E-3579 is text
    CURRENT = ISO_DATES


class RereadableTable(Protocol):
    """Further passes over a table, for cells whose meaning depends on the others."""

    def cells_of(self, name: str, *, is_field: bool) -> Iterator[Values]:
        """Yield all the cells of a field or a feature."""

    def first_cells(self) -> Iterator[Any]:
        """Yield the cells of the first rows."""


class ColumnReader:
    """Reads the columns of one table."""

    def __init__(
        self,
        table: RereadableTable,
        *,
        zone: str | None,
        feature_config: FeatureConfig,
        respell_dates: bool,
        needed: Collection[str],
        with_slots: bool,
        version: ReaderVersion,
    ) -> None:
        self._table, self._zone, self._needed, self._version = table, zone, needed, version
        self._with_slots, self._respell_dates = with_slots, respell_dates
        self._id_features = set(map(name_key, feature_config.ids))
        self._time_features = set(map(name_key, feature_config.times))
        self.changed_by: set[ReaderVersion] = set()  # the versions whose new rules bear on this table
        self._times = cache(self._new_times)
        self._numbers = cache(lambda separator: cells.NumberReader(separator, table.first_cells, table))
        self._ids_were_integers = cache(self._scan_for_integers)

    def applies(self, version: ReaderVersion) -> bool:
        """Return whether to apply a rule that came with this version, and note that the table needs it."""
        self.changed_by.add(version)
        return self._version >= version

    def field(self, name: str, values: Values, cell_format: CellFormat) -> ReadColumn:
        """Return a field's column: a name, a number or a flag in its type, and anything else as JSON."""
        kind = self._kind(name)
        read = self._field_reader(name, kind, cell_format)
        is_name = _TYPES.get(kind) == pa.string()

        def read_filled(value: Any) -> Any:
            is_marker = not is_name and isinstance(value, str) and value.lower() in cells.MISSING
            return None if is_marker or is_empty(value) else read(value)

        read_vectorized: dict[str, Callable[[pa.Array], pa.Array | None]] = {
            "name": vectorized.names,
            "number": partial(vectorized.numbers, separator=cell_format.separator),
            "time": partial(vectorized.times, zone=self._zone),
        }
        array, errors = read_column(values, read_filled, read_vectorized.get(kind, lambda _: None))
        return ReadColumn(array.cast(_TYPES[kind]) if kind in _TYPES else as_json(array), errors)

    def features(self, name: str, values: Values, cell_format: CellFormat) -> ReadColumn:
        """Return a feature's column."""
        array, errors = self._features(name, values, cell_format)
        holds_times = self._respell_dates or name_key(name) in self._time_features
        may_respell = holds_times and cell_format.format == "csv"
        if may_respell and _has_local_dates(values) and self.applies(ReaderVersion.ISO_DATES):
            dates = to_values(array) if array.type == JSON else array
            array = read_column(dates, self._times(name, False).respelled).array
        return ReadColumn(array, errors)

    def _features(self, name: str, values: Values, cell_format: CellFormat) -> ReadColumn:
        read = partial(self.feature, name, cell_format)
        if isinstance(values, list):
            return read_column(values, read)
        if values.type == pa.float64():
            return ReadColumn(only_where(pc.is_finite(values), values), {})
        if values.type == pa.bool_():
            return ReadColumn(values, {})
        if pa.types.is_integer(values.type) and values.type != pa.uint64():
            return ReadColumn(values.cast(pa.int64()), {})
        if cell_format.format != "csv":
            return read_column(values, read, vectorized.typed_features)
        if name_key(name) in self._id_features:
            return read_column(values, read)
        return read_column(values, read, partial(vectorized.text_features, separator=cell_format.separator))

    def feature(self, name: str, cell_format: CellFormat, value: Any) -> Any:
        """Return one cell as the feature that an application would send."""
        if isinstance(value, str):
            if cell_format.format == "jsonl":  # it can hold nested values itself, so its text stays text
                return value
            if (parsed := cells.parsed(value)) is not None and self.applies(ReaderVersion.NESTED_VALUES):
                return self._nested(parsed, cell_format)
            return self._text_feature(name, value, cell_format) if cell_format.format == "csv" else value
        if type(value) in SCALARS:
            return value
        is_long = isinstance(value, Decimal) and abs(value) >= EXACT_FLOATS
        if is_long and self.applies(ReaderVersion.CLEAN_IDS):
            return int(value)
        return as_plain(value) if isinstance(value, Decimal | bytes) else self._nested(value, cell_format)

    def _nested(self, value: Any, cell_format: CellFormat, expanded: Callable[[Any], Any] = expand) -> Any:
        """Return nested features as JSON would hold them, so that a model sees what is logged."""
        is_parquet = cell_format.format == "parquet"  # whose maps may have keys of any type
        if type(value) is dict and not is_parquet and are_scalars(value.values()):
            return value
        if type(value) is list and are_scalars(value):
            return value
        converted = as_plain(expanded(value)) if is_parquet else expanded(value)
        if isinstance(converted, list | dict) and too_deep(converted, MAX_NESTING):
            raise ValueError(f"is nested over {MAX_DEPTH} deep")
        return converted if converted == value or self.applies(ReaderVersion.NESTED_VALUES) else value

    def _kind(self, field: str) -> str:
        if field == "exclude":
            return "excluded"
        if field == "baseline_action" and self._with_slots:
            return "name_or_names"
        return FIELDS[field].kind if field in FIELDS else "name"

    def _field_reader(self, field: str, kind: str, cell_format: CellFormat) -> Callable[[Any], Any]:
        number = self._numbers(cell_format.separator)
        by_kind: dict[str, Callable[[Any], Any]] = {
            "time": lambda value: self._times(field, True).timestamp(value, cell_format.separator),
            "names": lambda value: list(map(cells.name, cells.nested(value))),
            "number": number,
            "numbers": lambda value: list(map(number, cells.nested(value))),
            "features": lambda value: self._nested(cells.nested(value), cell_format),
            "per_action": lambda value: self._nested(cells.nested(value), cell_format, expand_by_action),
            "flag": cells.flag,
            # Any value passes as a slate here. A join ignores an invalid one, and an import refuses it.
            "slate": lambda value: self._nested(cells.parsed(value) or value, cell_format, lambda same: same),
            "excluded": _excluded,
            "name_or_names": _name_or_names,
        }
        return by_kind.get(kind, partial(self._name, field, cell_format))

    def _name(self, field: str, cell_format: CellFormat, value: Any) -> Any:
        text = cells.name(value)
        if not isinstance(value, str):
            return text
        if cell_format.format == "csv" and text in cells.MISSING_NAMES:
            may_be_an_arm = field in ("action", "id") and field in self._needed and text not in _ALWAYS_NULL
            return None if not may_be_an_arm and self.applies(ReaderVersion.CLEAN_IDS) else text
        if _ROUNDED_ID.fullmatch(text) and self.applies(ReaderVersion.CLEAN_IDS):
            raise ValueError("has been rounded to a float (export the column as text)")
        return self._without_decimals(text, field, is_field=True)

    def _without_decimals(self, text: str, name: str, *, is_field: bool) -> Any:
        """Return 1001 for the id 1001.0, which is how pandas writes a column of integers that has a gap."""
        whole = _WHOLE_FLOAT.fullmatch(text)
        if whole and self._ids_were_integers(name, is_field) and self.applies(ReaderVersion.CLEAN_IDS):
            return whole[1]
        return text

    def _scan_for_integers(self, name: str, is_field: bool) -> bool:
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

    def _text_feature(self, name: str, text: str, cell_format: CellFormat) -> Any:
        is_id = name_key(name) in self._id_features and text not in cells.MISSING_NAMES
        if is_id and text.lower() not in ("true", "false") and self.applies(ReaderVersion.CLEAN_IDS):
            return self._without_decimals(text, name, is_field=False)
        value = self._numbers(cell_format.separator).feature(text)
        if type(value) is not float:
            return value
        if code := _CODE.fullmatch(text):
            since = ReaderVersion.ISO_DATES if code["signed"] else ReaderVersion.CLEAN_IDS
            return text if self.applies(since) else value
        is_long = abs(value) >= EXACT_FLOATS and re.fullmatch(r"-?[0-9]{16,99}", text)
        return int(text) if is_long and self.applies(ReaderVersion.CLEAN_IDS) else value

    def _new_times(self, name: str, is_field: bool) -> TimeReader:
        def column() -> Iterator[Any]:
            for values in self._table.cells_of(name, is_field=is_field):
                yield from to_values(values)

        return TimeReader(column, self._table, self._zone)


def is_empty(value: Any) -> bool:
    """Return whether a cell holds nothing."""
    return bool(value is None or value == "" or value != value)  # only NaN differs from itself


def _has_local_dates(texts: Values) -> bool:
    return not isinstance(texts, list) and pc.match_substring_regex(texts, LOCAL_DATE).true_count > 0


def _excluded(value: Any) -> list[str]:
    if not isinstance(listed := cells.parsed(value), list):
        raise ValueError('is not a JSON array of actions like ["coupon"] (a feature needs another name)')
    return list(map(cells.name, listed))


def _name_or_names(value: Any) -> str | list[str]:
    listed = cells.parsed(value)
    return list(map(cells.name, listed)) if isinstance(listed, list) else cells.name(value)
