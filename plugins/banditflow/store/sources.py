"""Choose the joined and imported data that a training may draw on."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from banditflow.errors import ConfigError, DataError
from banditflow.storage.digests import checksum
from banditflow.storage.location import Location
from banditflow.storage.parquet import open_parquet
from banditflow.store.erased import Erased
from banditflow.store.erased_outputs import rows_without_erased
from banditflow.store.ledger.records import LOGS, Import
from banditflow.store.ledger.state import Segment, State
from banditflow.store.rows import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    REPEATS_FILE,
    ROWS_FILE,
    SET_ASIDE_FILE,
    RowRange,
    holds_rows,
)
from banditflow.store.store import Store
from banditflow.times import Span, from_ms


class Source(Span):
    """A range of one output. Its counts are those of the whole output."""

    output: str
    dataset: str = LOGS
    rows: int
    matched: int
    weights: tuple[tuple[str, float], ...] = ()  # of the parts of the reward that are known in it

    def row_range(self, split: float = 1, above: float = -1) -> RowRange:
        """Return the rows whose `sample_prob` lies above `above`, and up to `split`."""
        return RowRange(**self.model_dump(include=set(RowRange.model_fields)), above=above, up_to=split)


class _Copied(BaseModel):
    span: Span
    rows: int
    matched: int


def source_of_import(record: Import) -> Source:
    """Return an import as a source."""
    return Source(
        start=record.start,
        end=record.end,
        output=record.id,
        dataset=record.id,
        rows=record.rows,
        matched=record.matched,
    )


def source_of(segment: Segment) -> Source:
    """Return a stretch of the timeline as a source."""
    join = segment.join
    return Source(start=segment.start, end=segment.end, output=join.id, rows=join.rows, matched=join.matched)


def joined_sources(state: State, span: Span, max_windows: int) -> tuple[list[Source], bool]:
    """Return the newest usable windows, and whether older history could add nothing.

    Windows with an open metric do not count towards the limit, or a long wait would leave no closed one.
    """
    sources: list[Source] = []
    windows = 0
    for segment in reversed(state.usable(span)):
        if sources or segment.join.rows:
            sources.append(source_of(segment))
        windows += bool(segment.join.rows and not segment.join.open_metrics)
        if windows >= max_windows:
            return sources[::-1], True
    return sources[::-1], span.start >= state.trimmed_before


def named_sources(store: Store, state: State, names: Sequence[str], span: Span) -> list[Source]:
    """Return the sources that a user named: joins by id or folder, or joined Parquet files from elsewhere."""
    sources: list[Source] = []
    for name in dict.fromkeys(names):
        join_id = store.name_of(name).removeprefix("joins/").partition("/")[0]
        if join_id.startswith("join-"):
            matches = [source_of(segment) for segment in state.usable(span) if segment.join.id == join_id]
            if not matches:
                raise ConfigError(
                    f"Cannot train on {join_id}: it is unknown, superseded, unhealthy, "
                    "excluded or out of range."
                )
        else:
            copies = (_copy_in(store, file) for file in _parquet_files(store.locate(name)))
            matches = [copy.within(span.start, span.end) for copy in copies if copy.overlaps(span)]
        sources += [source for source in matches if source.rows and source not in sources]
    return sources


def _parquet_files(location: Location) -> list[Location]:
    without_rows = SET_ASIDE_FILE, REPEATS_FILE
    files = [
        file
        for file in location.files()
        if holds_rows(file.path) or (file.name.endswith(".parquet") and file.name not in without_rows)
    ]
    if not files:
        raise ConfigError(
            f"Cannot train on {location}: give a join's id, or a place with joined .parquet files."
        )
    return files


def _copy_in(store: Store, file: Location) -> Source:
    """Make a file a data set of its own, named by its content. Erased units are left out."""
    with TemporaryDirectory(prefix="banditflow-") as folder:
        _require_joined(file)
        file.download(copy := Path(folder, ROWS_FILE))
        if (cleaned := rows_without_erased(Location.of(str(copy)), Erased(store.root))) is not None:
            copy.write_bytes(cleaned)
        output = f"import-{checksum(copy)[:16]}"
        manifest = store.outputs.find(output) or store.outputs.publish(output, Path(folder), _summarise(copy))
    copied = _Copied.model_validate(manifest.result)
    return Source(
        **dict(copied.span), output=output, dataset=output, rows=copied.rows, matched=copied.matched
    )


def _require_joined(file: Location) -> None:
    with open_parquet(file, "Give the Parquet file of a join.") as parquet:
        missing = {*COLUMNS, "holdout"} - {*OPTIONAL_COLUMNS} - set(parquet.schema_arrow.names)
    if missing:
        raise DataError(f"{file} is not the output of a join: it lacks {', '.join(sorted(missing))}.")


def _summarise(copy: Path) -> _Copied:
    table = pq.read_table(copy, columns=["time_ms", "rewards"])
    first, last = (time_ms or 0 for time_ms in pc.min_max(table["time_ms"]).as_py().values())
    matched = table.filter(pc.field("rewards") > 0).num_rows
    return _Copied(
        span=Span(start=from_ms(first), end=from_ms(last + 1)), rows=table.num_rows, matched=matched
    )
