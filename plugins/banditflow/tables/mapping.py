"""Read a user's table, with its own column names, as the fields of log lines."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

from banditflow.config.features import FeatureConfig
from banditflow.errors import DataError
from banditflow.schema import FIELDS
from banditflow.storage.arrays import Values, rows_where, to_values
from banditflow.storage.location import Location
from banditflow.tables import cells
from banditflow.tables.chunks import Chunk, MappedRow
from banditflow.tables.column_roles import MAX_UNUSED, ColumnMatcher, MatchedChunk
from banditflow.tables.files import TableFile
from banditflow.tables.folders import TableParts, parts_of, without_date_folders
from banditflow.tables.header import MissingColumnError
from banditflow.tables.names import find, matching, value_at
from banditflow.tables.raw_chunks import RawChunk
from banditflow.tables.readers import ColumnReader, ReaderVersion, is_empty

MAX_KEYS = 100_000
SAMPLED_ROWS = 10_000
# In the versions before these, a column of this name was a feature.
_FIELDS_SINCE = {
    "exclude": ReaderVersion.NESTED_VALUES,
    "catalogue_version": ReaderVersion.RESERVED_NAMES,
    "random_actions": ReaderVersion.CLEAN_IDS,
}


class MappedTable:
    """A file or a folder whose columns are matched to fields and features. Read it with `chunks`."""

    def __init__(
        self,
        source: Location | TableParts,
        *,
        wanted: Collection[str],
        needed: Collection[str],
        advice: str,
        columns: Mapping[str, str] | None = None,
        features: Sequence[str] = (),
        feature_config: FeatureConfig | None = None,
        respell_dates: bool = False,
        reserved: Collection[str] = (),
        zone: str | None = "UTC",
        sparse: bool = False,
        version: ReaderVersion = ReaderVersion.CURRENT,
    ) -> None:
        """Read the `wanted` fields. If a `needed` one has no column, the error ends in `advice`.

        :param columns: A field's column or dotted path, or "" for none.
        :param features: The columns to learn from. By default, all that are not fields.
        :param feature_config: In CSV, its `ids` stay text, and the dates in its `times` become ISO 8601.
        :param respell_dates: Whether dates become ISO 8601 in every feature of a CSV file.
        :param reserved: The names that are never features. By default, those of all fields.
        :param sparse: Whether a named key may be absent from all JSON lines.
        """
        columns = columns or {}
        self._parts = source if isinstance(source, TableParts) else parts_of(source)
        self._advice, self._sparse, self._version = advice, sparse, version
        self._read_again = partial(
            MappedTable,
            self._parts,
            wanted=wanted,
            needed=needed,
            advice=advice,
            columns=columns,
            features=features,
            feature_config=feature_config,
        )
        column_names = {field: field for field in reserved or (*FIELDS, *wanted)} | dict(columns)
        column_names |= {field: "" for field, since in _FIELDS_SINCE.items() if version < since}
        slate_is_feature = cache(lambda: "slate" not in columns and self._slate_is_feature())
        self._matcher = ColumnMatcher(self, column_names, wanted, features, slate_is_feature)
        self._needed_fields = [field for field in needed if field in wanted]
        needed_columns = filter(None, (column_names[field] for field in (*needed, *columns)))
        self._named_columns = list(dict.fromkeys((*needed_columns, *features)))
        self._reader = ColumnReader(
            self,
            zone=zone,
            feature_config=feature_config or FeatureConfig(),
            respell_dates=respell_dates,
            needed=needed,
            with_slots="slots" in wanted,
            version=version,
        )
        self.blank = 0  # empty rows, titles and repeated headers, in the latest pass
        self._fields_read: set[str] = set()
        self._title: list[str] = []
        self._unnamed: set[int] = set()  # the numbers of columns that have values, but no name

    def __str__(self) -> str:
        return str(self._parts.location)

    def __iter__(self) -> Iterator[MappedRow]:
        for chunk in self.chunks():
            yield from chunk.rows()

    def chunks(self) -> Iterator[Chunk]:
        """Yield all rows in order, a few megabytes at a time."""
        self.blank = 0
        keys: dict[str, None] = {}
        unseen = [] if self._sparse else self._named_columns  # any row may leave a key out
        try:
            for file in self._files():
                for raw in file.raw_chunks():
                    if raw.objects is None:
                        self._require_columns(file, raw.columns)
                    unseen = [name for name in unseen if not _has_column(raw, name)]
                    if unseen and len(keys) < MAX_KEYS:
                        keys |= dict.fromkeys(raw.names())
                    chunk = Chunk(file, MatchedChunk(raw, self._matcher), self._reader)
                    self._fields_read.update(chunk.fields)
                    yield chunk
                self._record_pass(file)
            if unseen and keys:
                raise _missing_column(self, unseen[0], keys)
        except MissingColumnError as error:
            raise DataError(f"{error} {self._advice}") from None

    def valid_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks, but raise at the first row that has a fault, or leaves a needed field empty."""
        for chunk in self.chunks():
            problems: dict[int, object] = {}
            for name in self._needed_fields:
                empty = rows_where(chunk.fields[name].is_null()) if name in chunk.fields else [0]
                problems |= {int(row): f"{name} is empty" for row in empty[:1]}
            if problems := problems | chunk.faults:
                raise chunk.error_at(min(problems), f"{problems[min(problems)]}. Mend or remove the row.")
            yield chunk

    def earlier_versions(self) -> Iterator["MappedTable"]:
        """After a pass, yield the table as stored batches may have read it, where that differs."""
        names = (*self._fields_read, *self._matcher.unused)
        reserved = {since for field, since in _FIELDS_SINCE.items() if find(field, names)}
        for version in sorted(self._reader.changed_by | reserved):
            yield self._read_again(version=ReaderVersion(version - 1))

    def notes(self) -> Iterator[str]:
        """Yield what the user should know about how the table was read."""
        if title := self._title:
            more = f" and {len(title) - 1} more lines" if len(title) > 1 else ""
            yield f"Read as a title above the header: {title[0][:80]!r}{more}."
        yield from self._parts.notes()

    def unused(self) -> list[str]:
        """Return the columns that were neither a field nor a feature."""
        unnamed = (f"column {number} (no name)" for number in sorted(self._unnamed))
        partition = self._parts.files[0].partition
        arrival = [
            name for name in partition if name not in without_date_folders(partition, self._named_columns)
        ]
        return [*self._matcher.unused, *arrival, *unnamed][:MAX_UNUSED]

    def cells_of(self, name: str, *, is_field: bool) -> Iterator[Values]:
        """Yield all the cells of a field or a feature as the files have them, in a further pass."""
        for file in self._files():
            for raw in file.raw_chunks():
                matched = MatchedChunk(raw, self._matcher)
                yield (matched.field(name) if is_field else matched.feature(name))[0]

    def first_cells(self) -> Iterator[Any]:
        """Yield the cells of the first rows as the files have them, in a further pass."""
        for row in islice((row for file in self._files() for row in file.rows()), SAMPLED_ROWS):
            yield from row.cells.values()

    def _files(self) -> Iterator[TableFile]:
        in_header = [name for name in self._named_columns if "*" not in name]
        backslashes = self._version >= ReaderVersion.CLEAN_IDS
        for location, partition in self._parts.files:
            columns = without_date_folders(partition, self._named_columns)
            file = TableFile(location, in_header, columns, backslashes=backslashes)
            if not file.is_empty or location == self._parts.location:
                yield file

    def _record_pass(self, file: TableFile) -> None:
        self.blank += file.blank
        if file.csv:
            self._title = self._title or file.csv.title
            self._unnamed |= file.csv.unnamed
            if file.csv.had_backslashes:
                self._reader.changed_by.add(ReaderVersion.CLEAN_IDS)

    def _slate_is_feature(self) -> bool:
        """Return whether the column `slate` has values but no slates, and so is the user's."""
        has_values = False
        for raw in (raw for file in self._files() for raw in file.raw_chunks()):
            for column in matching("slate", raw.names()):
                values = [row.get(column) for row in raw.objects or ()] or raw.columns[column]
                texts = {str(value) for value in to_values(values) if not is_empty(value)}
                if any("action_prob" in text for text in texts):
                    return False
                has_values = has_values or bool(texts - {"[]", *cells.MISSING_NAMES})
        if has_values:
            self._reader.changed_by |= {ReaderVersion.RESERVED_NAMES, ReaderVersion.CLEAN_IDS}
        return has_values and self._version != ReaderVersion.RESERVED_NAMES

    def _require_columns(self, file: TableFile, header: Collection[str]) -> None:
        for name in self._named_columns:
            if not (find(name.removesuffix(".*"), header) or matching(name, header)):
                raise _missing_column(file, name, header)


def _has_column(raw: RawChunk, name: str) -> bool:
    """Return whether a chunk has a column of this name, or a value at this dotted path."""
    header = raw.names()
    path = find(name.removesuffix(".*"), header)
    if not path or len(path) == 1:
        return bool(path or matching(name, header))
    if raw.objects is None:
        return any(value_at(value, path[1:]) is not None for value in to_values(raw.columns[path[0]]))
    return any(value_at(cells, path) is not None for cells in raw.objects)


def _missing_column(source: object, name: str, header: Collection[str]) -> MissingColumnError:
    return MissingColumnError(f"{source} has no column {name}; it has {', '.join(header)[:300]}.")
