"""Remove lines from a log file, and keep its format. Erasure uses this."""

import gzip
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from banditflow.config.logs import LogFormat
from banditflow.errors import DataError
from banditflow.logs.from_tables import is_table, log_table, starts_like_table
from banditflow.logs.line_fields import FAULT, Fields, fields_of
from banditflow.schema import Role
from banditflow.storage.compression import GZIP_ERRORS, GZIP_MAGIC
from banditflow.storage.location import InMemoryFile, ListedFile, Location
from banditflow.storage.parquet import without_rows
from banditflow.storage.rewriting import BusyFileError, as_spaces, blank, can_blank, is_being_written, rewrite
from banditflow.tables.chunks import MappedRow
from banditflow.tables.files import PARQUET_MAGIC
from banditflow.tables.mapping import MappedTable
from banditflow.tables.parquet import spark_times

LinePredicate = Callable[[Fields, bytes], bool]  # whether to remove a line, by its fields and its text


@dataclass
class CleanedLog:
    """A file's new content. In a plain file, spaces replace the lines, so that its writer can go on."""

    content: bytes
    blanked: dict[int, bytes] = field(default_factory=dict)  # the removed lines by offset; empty for gzip
    partial_line: int | None = None  # the offset of a last line to remove, which may be only half written

    def write(self, listed: ListedFile) -> None:
        """Write the change. Raise BusyFileError if part of it must wait for the file's writer."""
        file = listed.location
        if not (self.blanked and can_blank(file)):
            rewrite(listed, self.content)
            return
        deferred = self.partial_line if self.partial_line is not None and is_being_written(file) else None
        blank(file, {offset: text for offset, text in self.blanked.items() if offset != deferred})
        if deferred is not None:
            raise BusyFileError(file)


def without_lines(
    file: Location, role: Role, log_format: LogFormat, should_remove: LinePredicate
) -> CleanedLog | None:
    """Return the file without the chosen lines, or None if there are none. Raise DataError if unreadable."""
    content = file.read_existing()
    if is_gzip := content.startswith(GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except GZIP_ERRORS:
            raise DataError(f"{file} is cut off or damaged") from None
    if not content.strip():
        return None
    snapshot = InMemoryFile(file.fs, file.path, content)
    if content.startswith(PARQUET_MAGIC):
        removed = [
            mapped.row.line - 1
            for mapped in log_table(snapshot, role, log_format)
            if should_remove(_fields_of_row(mapped), mapped.row.as_json())
        ]
        result = CleanedLog(_parquet_without(content, removed)) if removed else None
    elif is_table(file.name) or starts_like_table(content, file, role, log_format):
        result = _text_without(
            content, _records(log_table(snapshot, role, log_format), content), should_remove
        )
    elif b"\0" in content[:4096]:
        raise DataError(f"{file} is not JSON lines")
    else:
        result = _text_without(content, _lines(content), should_remove)
    return CleanedLog(gzip.compress(result.content, compresslevel=6)) if result and is_gzip else result


def _text_without(
    content: bytes, records: Iterator[tuple[int, bytes, Fields]], should_remove: LinePredicate
) -> CleanedLog | None:
    blanked, partial_line = {}, None
    for offset, text, fields in records:
        if should_remove(fields, text):
            blanked[offset] = text
            # Note a half-written line: its rest may show that it is another unit's, as c7 may become c70.
            is_whole = text.endswith((b"\n", b"\r")) or (fields is not None and text.endswith(b"}"))
            if not is_whole:
                partial_line = offset
    if not blanked:
        return None
    remaining = bytearray(content)
    for offset, text in blanked.items():
        remaining[offset : offset + len(text)] = as_spaces(text)
    return CleanedLog(bytes(remaining), blanked, partial_line)


def _lines(content: bytes) -> Iterator[tuple[int, bytes, Fields]]:
    offset = 0
    for line in io.BytesIO(content):
        if not line.isspace():
            yield offset, line, fields_of(line)
        offset += len(line)


def _records(table: MappedTable, content: bytes) -> Iterator[tuple[int, bytes, Fields]]:
    """Yield each row of a text table, with its offset and its text, which may be several lines."""
    offsets = [0, *accumulate(map(len, content.splitlines(keepends=True)))]
    for mapped in table:
        start, end = offsets[mapped.row.line - mapped.row.line_count], offsets[mapped.row.line]
        yield start, content[start:end], _fields_of_row(mapped)


def _fields_of_row(mapped: MappedRow) -> Fields:
    return mapped.fields | {FAULT: True} if mapped.fault else mapped.fields


def _parquet_without(content: bytes, removed: list[int]) -> bytes:
    parquet = pq.ParquetFile(pa.BufferReader(content))
    is_removed = np.isin(np.arange(parquet.metadata.num_rows), removed)
    return without_rows(parquet, is_removed, int96_times=bool(spark_times(parquet)))
