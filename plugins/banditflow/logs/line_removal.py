"""A log file without some of its lines, in the format that it had."""

import csv
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from banditflow.errors import DataError
from banditflow.logs.dialect import Dialect
from banditflow.logs.from_tables import is_table, log_table
from banditflow.schema import Role
from banditflow.storage.location import ListedFile, Location, Snapshot
from banditflow.storage.rewriting import BusyFileError, as_spaces, blank, can_blank, is_being_written, rewrite
from banditflow.tables.files import TableFile
from banditflow.tables.mapping import Mapped, MappedTable

Fields = dict[str, Any] | None  # of a line; None if it cannot be parsed
Judge = Callable[[Fields, bytes], bool]  # by a line's fields and its text
FAULT = "banditflow_fault"  # the field that marks a table's row with a cell that cannot be read
_BOM = b"\xef\xbb\xbf"


@dataclass
class Scrubbed:
    """A plain file keeps its size, with spaces for what goes, so that its writer and readers can go on."""

    content: bytes
    blanked: dict[int, bytes] = field(default_factory=dict)  # by offset; none if the file is packed
    unended: int | None = None  # the offset of a last line that goes, and may be only the start of one

    def write(self, listed: ListedFile) -> None:
        """Raises BusyFileError if some of it must wait for the file's writer."""
        file = listed.location
        if not (self.blanked and can_blank(file)):
            rewrite(listed, self.content)
            return
        waiting = self.unended if self.unended is not None and is_being_written(file) else None
        blank(file, {offset: text for offset, text in self.blanked.items() if offset != waiting})
        if waiting is not None:
            raise BusyFileError(file)


def scrubbed(file: Location, role: Role, dialect: Dialect, goes: Judge) -> Scrubbed | None:
    """The file without the lines that go, or None if none does. Raises DataError if it cannot be read."""
    content = file.read_existing()
    if packed := content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise DataError(f"{file} is cut off or damaged") from None
    if not content.strip():
        return None
    snapshot = Snapshot(file.fs, file.path, content)
    if is_table(file.name) and content.startswith(b"PAR1"):
        gone = [
            mapped.row.line - 1
            for mapped in log_table(snapshot, role, dialect)
            if goes(_fields_of_row(mapped), to_json(mapped.row.cells, bytes_mode="hex", fallback=str))
        ]
        result = Scrubbed(_parquet_without(content, gone)) if gone else None
    elif is_table(file.name):
        result = _text_without(content, _records(log_table(snapshot, role, dialect), content), goes)
    elif b"\0" in content[:4096]:
        raise DataError(f"{file} is not JSON lines")
    else:
        result = _text_without(content, _lines(content), goes)
    return Scrubbed(gzip.compress(result.content, 6)) if result and packed else result


def fields_of(line: bytes) -> Fields:
    """A JSON line's fields, or None if it is not one object."""
    try:
        parsed = from_json(line.removeprefix(_BOM))
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _text_without(
    content: bytes, records: Iterator[tuple[int, bytes, Fields]], goes: Judge
) -> Scrubbed | None:
    blanked, unended = {}, None
    for offset, text, fields in records:
        if goes(fields, text):
            blanked[offset] = text
            # The rest of such a line may show that it is another unit's: c7 may become c70.
            is_whole = text.endswith((b"\n", b"\r")) or (fields is not None and text.endswith(b"}"))
            unended = unended if is_whole else offset
    if not blanked:
        return None
    kept = bytearray(content)
    for offset, text in blanked.items():
        kept[offset : offset + len(text)] = as_spaces(text)
    return Scrubbed(bytes(kept), blanked, unended)


def _lines(content: bytes) -> Iterator[tuple[int, bytes, Fields]]:
    offset = 0
    for line in io.BytesIO(content):
        if not line.isspace():
            yield offset, line, fields_of(line)
        offset += len(line)


def _records(table: MappedTable, content: bytes) -> Iterator[tuple[int, bytes, Fields]]:
    """Each row of a text table, with its offset and its text, which may be several lines."""
    offsets = [0, *accumulate(map(len, content.splitlines(keepends=True)))]
    starts = None
    for mapped in table:
        starts = _starts(table.file) if starts is None else starts  # once the separator is known
        end = mapped.row.line
        first = offsets[starts.get(end, end - 1)]
        yield first, content[first : offsets[end]], _fields_of_row(mapped)


def _starts(file: TableFile) -> dict[int, int]:
    """For each record of several lines, how many lines come before it, by the line on which it ends."""
    reader = csv.reader(file.lines(), delimiter=file.separator, skipinitialspace=True)
    starts, before = {}, 0
    with suppress(csv.Error):  # reading the rows meets it too, and says where
        for _ in reader if file.format == "csv" else ():
            if reader.line_num > before + 1:
                starts[reader.line_num] = before
            before = reader.line_num
    return starts


def _fields_of_row(mapped: Mapped) -> Fields:
    return mapped.fields | {FAULT: True} if mapped.fault else mapped.fields


def _parquet_without(content: bytes, gone: list[int]) -> bytes:
    file, sink = pq.ParquetFile(pa.BufferReader(content)), pa.BufferOutputStream()
    table = file.read()
    kept = table.filter(~np.isin(np.arange(table.num_rows), gone))
    for number, column in enumerate(kept.schema):
        if pa.types.is_dictionary(column.type):  # it would keep the values that no row has any more
            values = kept[number].cast(column.type.value_type).dictionary_encode().cast(column.type)
            kept = kept.set_column(number, column, values)
    codec = file.metadata.row_group(0).column(0).compression.replace("UNCOMPRESSED", "NONE")
    pq.write_table(kept, sink, compression=codec)
    return bytes(sink.getvalue())
