"""Read a user's table, with its own column names, as the fields of log lines."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

from banditflow.errors import DataError
from banditflow.schema import FIELDS
from banditflow.storage.location import Location
from banditflow.tables import cells
from banditflow.tables.arrays import Values, rows_where, to_values
from banditflow.tables.blocks import Block
from banditflow.tables.chunks import Chunk, Fault, MappedRow
from banditflow.tables.files import TableFile
from banditflow.tables.folders import Parts, parts_of, without_arrival
from banditflow.tables.header import MissingColumnError
from banditflow.tables.names import find, matching, value_at
from banditflow.tables.plan import MAX_UNUSED, ColumnNames, PlannedBlock
from banditflow.tables.readers import Readers, Reading, is_empty

__all__ = ["Fault", "MappedRow", "MappedTable"]
MAX_KEYS = 100_000
SAMPLED_ROWS = 10_000
_LITERAL_FIELDS = ("observation", "actions", "action_features", "event_id", "baseline_action", "unit_id")


class MappedTable:
    """A file or a folder whose columns are matched to fields and features. Read it with `chunks`."""

    def __init__(
        self,
        source: Location | Parts,
        *,
        wanted: Collection[str],
        needed: Collection[str],
        advice: str,
        columns: Mapping[str, str] | None = None,
        features: Sequence[str] = (),
        ids: Collection[str] = (),
        reserved: Collection[str] = (),
        zone: str | None = "UTC",
        sparse: bool = False,
        reading: Reading = Reading.CURRENT,
    ) -> None:
        """Read the `wanted` fields. If a `needed` one has no column, the error ends in `advice`.

        `columns` gives a field's column or dotted path, or "" for none. The features in `ids` stay text. A
        column with a `reserved` name is never a feature; by default, those are the fields' names. In a
        `sparse` table, it is no error if no row has some key of JSON.
        """
        columns = columns or {}
        self._parts = source if isinstance(source, Parts) else parts_of(source)
        self._wanted, self._advice, self._sparse, self._reading = wanted, advice, sparse, reading
        self._read_again = partial(
            MappedTable, self._parts, needed=needed, advice=advice, columns=columns, features=features
        )
        column_names = {field: field for field in reserved or (*FIELDS, *wanted)} | dict(columns)
        may_be_foreign = "slate" not in columns and reading == Reading.CURRENT
        has_foreign_slate = cache(lambda: may_be_foreign and self._has_foreign_slate())
        self._names = ColumnNames(self, column_names, wanted, features, has_foreign_slate)
        self._needed = [field for field in needed if field in wanted]
        needed_columns = filter(None, (column_names[field] for field in (*needed, *columns)))
        self._named = list(dict.fromkeys((*needed_columns, *features)))  # which the table must have
        self._readers = Readers(
            self, zone=zone, ids=ids, needed=needed, with_slots="slots" in wanted, reading=reading
        )
        self.blank = 0  # empty rows, titles and repeated headers, in the latest pass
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
        unseen = [] if self._sparse else self._named  # any row may leave a key out
        try:
            for file in self._files():
                for block in file.blocks():
                    if block.objects is None:
                        self._require_columns(file, block.columns)
                    unseen = [name for name in unseen if not _holds(block, name)]
                    if unseen and len(keys) < MAX_KEYS:
                        keys |= dict.fromkeys(block.names())
                    chunk = Chunk(file, PlannedBlock(block, self._names), self._readers)
                    if "exclude" in chunk.fields:
                        self._readers.differs_from.add(Reading.LITERAL)
                    yield chunk
                self._note_read(file)
            if unseen and keys:
                raise _missing_column(self, unseen[0], keys)
        except MissingColumnError as error:
            raise DataError(f"{error} {self._advice}") from None

    def valid_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks, but raise at the first row that has a fault, or leaves a needed field empty."""
        for chunk in self.chunks():
            problems: dict[int, object] = {}
            for name in self._needed:
                empty = rows_where(chunk.fields[name].is_null()) if name in chunk.fields else [0]
                problems |= {int(row): f"{name} is empty" for row in empty[:1]}
            if problems := problems | chunk.faults:
                raise chunk.error_at(min(problems), f"{problems[min(problems)]}. Mend or remove the row.")
            yield chunk

    def earlier_readings(self) -> Iterator["MappedTable"]:
        """After a pass, yield the table as stored batches may have read it, where that differs."""
        differs_from = self._readers.differs_from
        if Reading.IDS_AS_WRITTEN in differs_from:
            yield self._read_again(wanted=self._wanted, reading=Reading.IDS_AS_WRITTEN)
        if Reading.LITERAL in differs_from:
            yield self._read_again(wanted=_LITERAL_FIELDS, reading=Reading.LITERAL)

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
        arrival = [name for name in partition if name not in without_arrival(partition, self._named)]
        return [*self._names.unused, *arrival, *unnamed][:MAX_UNUSED]

    def times(self, feature: str) -> cells.Times:
        """Return a reader of a feature's dates, which knows whether the day comes first."""
        return self._readers.times(feature, False)

    def cells_of(self, name: str, *, is_field: bool) -> Iterator[Values]:
        """Yield all the cells of a field or a feature as the files have them, in a further pass."""
        for file in self._files():
            for block in file.blocks():
                planned = PlannedBlock(block, self._names)
                yield (planned.field(name) if is_field else planned.feature(name))[0]

    def first_cells(self) -> Iterator[Any]:
        """Yield the cells of the first rows as the files have them, in a further pass."""
        for row in islice((row for file in self._files() for row in file.rows()), SAMPLED_ROWS):
            yield from row.cells.values()

    def _files(self) -> Iterator[TableFile]:
        in_header = [name for name in self._named if "*" not in name]
        for location, partition in self._parts.files:
            columns = without_arrival(partition, self._named)
            file = TableFile(location, in_header, columns, backslashes=self._reading == Reading.CURRENT)
            if not file.is_empty or location == self._parts.location:
                yield file

    def _note_read(self, file: TableFile) -> None:
        self.blank += file.blank
        if file.csv:
            self._title = self._title or file.csv.title
            self._unnamed |= file.csv.unnamed
            if file.csv.had_backslashes:
                self._readers.differs_from.add(Reading.IDS_AS_WRITTEN)

    def _has_foreign_slate(self) -> bool:
        """Return whether the column `slate` has values but no slates, and so is the user's."""
        has_values = False
        for block in (block for file in self._files() for block in file.blocks()):
            for column in matching("slate", block.names()):
                values = [row.get(column) for row in block.objects or ()] or block.columns[column]
                texts = {str(value) for value in to_values(values) if not is_empty(value)}
                if any("action_prob" in text for text in texts):
                    return False
                has_values = has_values or bool(texts - {"[]", *cells.MISSING_NAMES})
        if has_values:
            self._readers.differs_from.add(Reading.IDS_AS_WRITTEN)
        return has_values

    def _require_columns(self, file: TableFile, header: Collection[str]) -> None:
        for name in self._named:
            if not (find(name.removesuffix(".*"), header) or matching(name, header)):
                raise _missing_column(file, name, header)


def _holds(block: Block, name: str) -> bool:
    """Return whether a block has a column of this name, or a value at this dotted path."""
    header = block.names()
    path = find(name.removesuffix(".*"), header)
    if not path or len(path) == 1:
        return bool(path or matching(name, header))
    if block.objects is None:
        return any(value_at(value, path[1:]) is not None for value in to_values(block.columns[path[0]]))
    return any(value_at(cells, path) is not None for cells in block.objects)


def _missing_column(source: object, name: str, header: Collection[str]) -> MissingColumnError:
    return MissingColumnError(f"{source} has no column {name}; it has {', '.join(header)[:300]}.")
