"""A user's table, with its own column names, read as the fields of log lines."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from banditflow.errors import DataError
from banditflow.settings import FIELDS
from banditflow.store.location import Location
from banditflow.store.tables import cells
from banditflow.store.tables.files import MissingColumnError, Row, TableFile, plain

MAX_KEYS = 100_000
SURVEYED_ROWS = 10_000


class Fault(NamedTuple):
    reason: str
    value: object = None
    field: str | None = None

    def __str__(self) -> str:
        return self.reason if self.value is None else f"{self.reason}: {repr(self.value)[:80]}"


class Mapped(NamedTuple):
    row: Row
    fields: dict[str, Any]  # without those that are empty
    fault: Fault | None


class _Plan(NamedTuple):
    columns: dict[str, str]  # by field
    features: dict[str, str] | None  # columns by the feature's name; None if one column holds them all


class MappedTable:
    def __init__(
        self,
        location: Location,
        *,
        wanted: Collection[str],
        needed: Collection[str],
        columns: Mapping[str, str],
        features: Sequence[str],
        advice: str,
    ) -> None:
        """`columns` gives a field's column, or "" for none. `advice` says where the user sets that."""
        self._names = {field: columns.get(field, field) for field in FIELDS} | dict(columns)
        self._wanted, self._features, self._advice = wanted, features, advice
        self._needed = [name for field in (*needed, *columns) if (name := self._names[field])]
        self._needed = list(dict.fromkeys(self._needed))
        self.file = TableFile(location, [*self._needed, *(name for name in features if "*" not in name)])
        self._plan = lru_cache(maxsize=1000)(self._make_plan)
        self._times = cells.Times(self._time_column, self.file)
        self._numbers = cells.Numbers(lambda: self.file.separator, self._first_cells, self.file)

    def __iter__(self) -> Iterator[Mapped]:
        readers = self._readers()
        header: dict[str, Any] = {}
        try:
            for row in self.file.rows():
                if self.file.format == "jsonl" and len(header) < MAX_KEYS:  # any line may leave a key out
                    header |= row.cells
                elif not header and row.cells:
                    self._require_columns(header := row.cells)
                yield Mapped(row, {}, Fault(row.fault)) if row.fault else self._map(row, readers)
            if header:
                self._require_columns(header)
        except MissingColumnError as error:
            raise DataError(f"{error} {self._advice}") from None

    def _readers(self) -> dict[str, Callable[[Any], Any]]:
        number = self._numbers
        return {
            "timestamp": lambda value: self._times(value, self.file.separator),
            "actions": lambda value: list(map(cells.name, cells.nested(value))),
            "action_probs": lambda value: list(map(number, cells.nested(value))),
            **dict.fromkeys(("action_prob", "reward", "sample_prob"), number),
            **dict.fromkeys(("observation", "action_features"), cells.nested),
            **dict.fromkeys(("holdout", "shown"), cells.flag),
        }

    def _map(self, row: Row, readers: dict[str, Callable[[Any], Any]]) -> Mapped:
        plan, fields, fault = self._plan(tuple(row.cells)), {}, None
        for field, column in plan.columns.items():
            value = row.cells[column]
            if value is None or value == "" or value != value:
                continue
            if field in readers and isinstance(value, str) and value.lower() in cells.MISSING:
                continue
            try:
                read: Callable[[Any], Any] = readers.get(field, cells.name)
                fields[field] = read(value)
            except ValueError as error:
                fault = fault or Fault(f"{field} {error}", value, field)
        if plan.features is not None:
            fields["observation"] = {
                name: self._feature(row.cells[column]) for name, column in plan.features.items()
            }
        return Mapped(row, fields, fault)

    def _feature(self, value: Any) -> Any:
        if self.file.format == "csv":
            return self._numbers.feature(value)
        return float(value) if isinstance(value, Decimal) else value.hex() if type(value) is bytes else value

    def _make_plan(self, header: tuple[str, ...]) -> _Plan:
        spelled = {plain(column): column for column in header}

        def find(name: str) -> str | None:
            return name if name in header else spelled.get(plain(name))

        found = {field: column for field, name in self._names.items() if name and (column := find(name))}
        columns = {field: column for field, column in found.items() if field in self._wanted}
        if "observation" not in self._wanted or ("observation" in found and not self._features):
            return _Plan(columns, None)
        columns.pop("observation", None)
        others = [column for column in header if column not in found.values()]
        features: dict[str, str] = {}
        for name in self._features or ["*"]:
            if "*" in name:
                pattern = plain(name).replace("[", "[[]")
                features |= {column: column for column in others if fnmatchcase(plain(column), pattern)}
            elif column := find(name):
                features[name] = column
        return _Plan(columns, features)

    def _require_columns(self, header: Collection[str]) -> None:
        names = list(map(plain, header))
        for name in (*self._needed, *self._features):
            if not any(fnmatchcase(each, plain(name).replace("[", "[[]")) for each in names):
                raise MissingColumnError(
                    f"{self.file} has no column {name}; it has {', '.join(header)[:300]}."
                )

    def _first_cells(self) -> Iterator[Any]:
        for row in islice(TableFile(self.file.location, self._needed).rows(), SURVEYED_ROWS):
            yield from row.cells.values()

    def _time_column(self) -> Iterator[Any]:
        for row in TableFile(self.file.location, self._needed).rows():
            if column := self._plan(tuple(row.cells)).columns.get("timestamp"):
                yield row.cells[column]
