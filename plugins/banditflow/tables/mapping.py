"""Read a user's table, with its own column names, as the fields of log lines."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from banditflow.errors import DataError
from banditflow.schema import FIELDS
from banditflow.storage.location import Location
from banditflow.tables import cells, repeated_keys
from banditflow.tables.files import Row, TableFile
from banditflow.tables.header import MissingColumnError, plain
from banditflow.values import SCALARS, as_plain

MAX_KEYS = 100_000
SAMPLED_ROWS = 10_000
MAX_UNUSED = 100
MAX_CELLS = 50_000_000  # of a table that is held whole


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


class _ColumnPlan(NamedTuple):
    """What each column of one header is for."""

    columns: dict[str, str]  # by field
    features: dict[str, str] | None  # columns by the feature's name; None if one column holds them all
    negate_reward: bool  # its column holds a cost
    others: list[tuple[str, str]]  # the plain and the original name of each column that is not a field


class MappedTable:
    """A table whose columns are matched to fields and features. Iterate over it for its rows."""

    def __init__(
        self,
        location: Location,
        *,
        wanted: Collection[str],
        needed: Collection[str],
        advice: str,
        columns: Mapping[str, str] | None = None,
        features: Sequence[str] = (),
        literally: bool = False,
        reserved: Collection[str] = (),
        zone: str | None = "UTC",
    ) -> None:
        """Read the `wanted` fields. If a `needed` one has no column, the error ends in `advice`.

        `columns` gives a field's column, or "" for none. A column with a `reserved` name is never a feature;
        by default, those are the fields' names. `literally` leaves nested features and JSON text as they are,
        as some stored batches were read, and `converted` then says whether that would make a difference.
        """
        columns = columns or {}
        self._column_names = {field: field for field in reserved or (*FIELDS, *wanted)} | dict(columns)
        self._literally = literally
        self.converted = False
        self._unused: dict[str, None] = {}  # an ordered set
        self._wanted, self._features, self._advice = wanted, features, advice
        needed_columns = (self._column_names[field] for field in (*needed, *columns))
        self._needed = list(dict.fromkeys(filter(None, needed_columns)))
        self._in_header = [*self._needed, *(name for name in features if "*" not in name)]
        self.file = TableFile(location, self._in_header)
        self._plan = lru_cache(maxsize=1000)(self._make_plan)
        self._times = cells.Times(self._time_column, self.file, zone)
        self._numbers = cells.Numbers(lambda: self.file.separator, self._first_cells, self.file)

    def __iter__(self) -> Iterator[MappedRow]:
        readers = self._readers()
        header: dict[str, Any] = {}
        try:
            for row in self.file.rows():
                if self.file.format == "jsonl" and len(header) < MAX_KEYS:  # any line may leave a key out
                    header |= row.cells
                elif not header and row.cells:
                    header = row.cells
                    self._require_columns(header)
                yield MappedRow(row, {}, Fault(row.fault)) if row.fault else self._map(row, readers)
            if header:
                self._require_columns(header)
        except MissingColumnError as error:
            raise DataError(f"{error} {self._advice}") from None

    def valid_rows(self) -> Iterator[MappedRow]:
        """Yield the rows, but raise at the first that has a fault, or leaves a needed field empty."""
        for mapped in self:
            empty = (name for name in self._needed if name in self._wanted and name not in mapped.fields)
            if problem := mapped.fault or next((f"{name} is empty" for name in empty), None):
                raise self.file.error_at(mapped.row.line, f"{problem}. Mend or remove the row.")
            yield mapped

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the table was read."""
        return self.file.notes()

    def unused(self) -> list[str]:
        """Return the columns that were neither a field nor a feature."""
        unnamed = (f"column {number} (no name)" for number in sorted(self.file.unnamed))
        return list(islice((*self._unused, *unnamed), MAX_UNUSED))

    def other_cells(self, row: Row) -> list[tuple[str, str]]:
        """Return a row's filled cells that are neither a field nor its time of arrival, as sorted text."""
        others = self._plan(tuple(row.cells)).others
        return [(name, str(row.cells[column])) for name, column in others if not _is_empty(row.cells[column])]

    def _readers(self) -> dict[str, Callable[[Any], Any]]:
        number = self._numbers
        by_kind: dict[str, Callable[[Any], Any]] = {
            "time": lambda value: self._times(value, self.file.separator),
            "names": lambda value: list(map(cells.name, cells.nested(value))),
            "number": number,
            "numbers": lambda value: list(map(number, cells.nested(value))),
            "features": lambda value: self._plain(cells.nested(value), repeated_keys.spread),
            "described": lambda value: self._plain(cells.nested(value), repeated_keys.spread_by_action),
            "flag": cells.flag,
            "slate": self._slate,
        }
        readers = {name: by_kind[field.kind] for name, field in FIELDS.items() if field.kind in by_kind}
        readers["exclude"] = _excluded
        if "slots" in self._wanted:
            readers["baseline_action"] = _name_or_names
        return readers

    def _slate(self, value: Any) -> Any:
        """Return a slate, parsed if it is JSON text. Any value passes: a join ignores what is no slate."""
        places = cells.from_json_text(value) if isinstance(value, str) else None
        return self._plain(places or value, lambda unchanged: unchanged)

    def _map(self, row: Row, readers: dict[str, Callable[[Any], Any]]) -> MappedRow:
        plan = self._plan(tuple(row.cells))
        fields, fault = {}, None
        repeated = () if self._literally else repeated_keys.repeated_keys(row.cells)
        for field, column in plan.columns.items():
            value = row.cells[column]
            if column in repeated:
                fault = fault or Fault(f"{field} is given twice", value, field)
            if _is_empty(value):
                continue
            if field in readers and isinstance(value, str) and value.lower() in cells.MISSING:
                continue
            try:
                read: Callable[[Any], Any] = readers.get(field, cells.name)
                fields[field] = read(value)
            except ValueError as error:
                if not fault or field == "timestamp":  # the time says which window counts the row
                    fault = Fault(f"{field} {error}", value, field)
        if plan.negate_reward and "reward" in fields:
            fields["reward"] = 0 - fields["reward"]  # unlike -x, this never gives -0.0
        if plan.features is not None:
            try:
                fields["observation"] = self._observation(
                    row, plan.features, has_repeated_keys=bool(repeated)
                )
            except ValueError as error:
                fault = fault or Fault(f"a feature cannot be read: {error}")
        return MappedRow(row, fields, fault)

    def _observation(self, row: Row, features: dict[str, str], has_repeated_keys: bool) -> Any:
        if not has_repeated_keys:
            return {name: self._feature(row.cells[column]) for name, column in features.items()}
        names = {column: name for name, column in features.items()}
        pairs = [
            (names[column], value) for column, value in repeated_keys.pairs_of(row.cells) if column in names
        ]
        return self._plain(repeated_keys.from_pairs(pairs), repeated_keys.spread)

    def _feature(self, value: Any) -> Any:
        file_format = self.file.format
        if isinstance(value, str):
            # JSON lines can hold nested values themselves, so text in them stays text.
            if (
                file_format != "jsonl"
                and not self._literally
                and (parsed := cells.from_json_text(value)) is not None
            ):
                self.converted = True
                return repeated_keys.spread(parsed)
            return self._numbers.feature(value) if file_format == "csv" else value
        if type(value) in SCALARS:
            return value
        if isinstance(value, Decimal | bytes):
            return as_plain(value)
        return self._plain(value, repeated_keys.spread)

    def _plain(self, features: Any, spread: Callable[[Any], Any]) -> Any:
        """Return features as JSON would hold them, so that a model sees what is logged."""
        if self._literally:
            return features
        converted = as_plain(spread(features)) if self.file.format == "parquet" else spread(features)
        self.converted = self.converted or converted != features
        return converted

    def _make_plan(self, header: tuple[str, ...]) -> _ColumnPlan:
        by_plain_name = {plain(column): column for column in header}

        def find(name: str) -> str | None:
            """Return the column for a name. A leading minus is dropped, unless the column has it too."""
            if name in header:
                return name
            if not name.startswith("-"):
                return by_plain_name.get(plain(name))
            exact = (column for column in header if column.casefold() == name.casefold())
            return next(exact, None) or find(name[1:])

        matched = {
            field: column for field, name in self._column_names.items() if name and (column := find(name))
        }
        alias = find("excludedActions") if self._column_names.get("exclude") == "exclude" else None
        if alias and matched.setdefault("exclude", alias) != alias:
            raise DataError(
                f"{self.file} has {matched['exclude']} and {alias}, which mean the same. Keep one."
            )
        negated = [
            field
            for field in matched
            if _leading_minuses(self._column_names[field]) > _leading_minuses(matched[field])
        ]
        if wrong := next((field for field in negated if field != "reward"), None):
            raise DataError(
                f"{self.file} has no column {self._column_names[wrong]}. "
                f"Only a reward can be negated, not {wrong}."
            )
        columns = {field: column for field, column in matched.items() if field in self._wanted}
        features: dict[str, str] | None = None
        if "observation" in self._wanted and ("observation" not in matched or self._features):
            columns.pop("observation", None)
            features = self._feature_columns(
                [column for column in header if column not in matched.values()], find
            )
        self.converted = self.converted or "exclude" in columns
        if len(self._unused) < MAX_UNUSED:
            used = {*columns.values(), *(features or {}).values()}
            self._unused |= {column: None for column in header if column not in used}
        skipped = {*columns.values(), find("received_at")}
        others = sorted((plain(column), column) for column in header if column not in skipped)
        return _ColumnPlan(columns, features, negate_reward=bool(negated), others=others)

    def _feature_columns(self, others: list[str], find: Callable[[str], str | None]) -> dict[str, str]:
        features: dict[str, str] = {}
        for name in self._features or ["*"]:
            if "*" in name:
                pattern = plain(name).replace("[", "[[]")
                features |= {column: column for column in others if fnmatchcase(plain(column), pattern)}
            elif column := find(name):
                features[name] = column
        return features

    def _require_columns(self, header: Collection[str]) -> None:
        names = list(map(plain, header))
        for name in (*self._needed, *self._features):
            if not any(fnmatchcase(column, plain(name).replace("[", "[[]")) for column in names):
                raise MissingColumnError(
                    f"{self.file} has no column {name}; it has {', '.join(header)[:300]}."
                )

    def _first_cells(self) -> Iterator[Any]:
        for row in islice(TableFile(self.file.location, self._in_header).rows(), SAMPLED_ROWS):
            yield from row.cells.values()

    def _time_column(self) -> Iterator[Any]:
        for row in TableFile(self.file.location, self._in_header).rows():
            if column := self._plan(tuple(row.cells)).columns.get("timestamp"):
                yield row.cells[column]


def read_csv(path: Path, needed: Sequence[str]) -> tuple[TableFile, list[Row]]:
    """Return a small CSV file and all its rows. Columns are named in lower case, with underscores."""
    location = Location.of(str(path))
    table = MappedTable(location, wanted=(), needed=needed, reserved=needed, advice="Add or rename it.")
    if table.file.format != "csv":
        raise DataError(f"{path} is not a CSV file. Save it as one.")
    needed_by_plain_name = {plain(name): name for name in needed}
    names, rows = list[str](), list[Row]()
    for row, _, _ in table.valid_rows():
        names = names or [
            needed_by_plain_name.get(plain(name), re.sub(r"[\s-]+", "_", name.lower())) for name in row.cells
        ]
        rows.append(Row(row.line, dict(zip(names, row.cells.values(), strict=True))))
        if len(rows) * len(names) > MAX_CELLS:
            raise DataError(f"{path} holds over {MAX_CELLS:,} values. Use a sample of it.")
    if not rows:
        raise DataError(f"{path} has a header, but no rows.")
    return table.file, rows


def read_ids(path: Path) -> set[str]:
    """Return the units in a table with a column unit_id, or else in a file with one id on each line."""
    file = TableFile(location := Location.of(str(path)))
    lines = [line.strip() for line in file.lines()] if file.format == "csv" else []
    has_header = any(plain("unit_id") in map(plain, re.split(r'[,;|\t"]', line)) for line in lines[:20])
    if has_header or file.format != "csv":
        advice = "Call the column with the ids unit_id."
        table = MappedTable(location, wanted=["unit_id"], needed=["unit_id"], advice=advice)
        return {mapped.fields["unit_id"] for mapped in table.valid_rows()}
    for number, line in enumerate(lines, 1):
        if re.search(r"[,;\t]", line):
            raise file.error_at(number, "it has several columns. Call the one with the ids unit_id.")
    return {line.strip('"') for line in lines if line}


def _is_empty(value: Any) -> bool:
    return bool(value is None or value == "" or value != value)  # only NaN differs from itself


def _leading_minuses(name: str) -> int:
    return len(name) - len(name.lstrip("-"))


def _excluded(value: Any) -> list[str]:
    listed = cells.from_json_text(value) if isinstance(value, str) else value
    if not isinstance(listed, list):
        raise ValueError('is not a JSON array of actions like ["coupon"] (a feature needs another name)')
    return list(map(cells.name, listed))


def _name_or_names(value: Any) -> str | list[str]:
    listed = cells.from_json_text(value) if isinstance(value, str) else value
    return list(map(cells.name, listed)) if isinstance(listed, list) else cells.name(value)
