"""Check a table's rows as requests, a column at a time, and cut them into partitions of bounded size."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import PydanticSerializationError, from_json, to_json

from banditflow.batch.output import formula_rows
from banditflow.config.experiment import Experiment
from banditflow.errors import DataError
from banditflow.features.paths import drop_paths
from banditflow.schema import MAX_ACTIONS
from banditflow.serving.requests import MAX_FEATURES, DecisionRequest, RequestError, validated
from banditflow.storage.arrays import JSON, as_bytes, objects_to_columns, rows_where, to_json_objects
from banditflow.storage.duckdb_engine import database, one_thread
from banditflow.tables.chunks import Chunk
from banditflow.tables.feature_summary import FeatureSummary
from banditflow.tables.mapping import MappedTable
from banditflow.tables.raw_chunks import LineError

PARTITION_ROWS, PARTITION_BYTES = 20_000, 32 * 2**20
ACTION_BYTES = 40  # what each action of a menu adds to a log line
SAMPLED_ROWS = 10_000
DUPLICATES_MEMORY_MB = 200
# `number` counts the table's rows from 1. `options` is a JSON object of a request's other fields.
COLUMNS = ("number", "file", "line", "event_id", "unit_id", "options", "observation")
FEATURE = "feature:"  # if all features are plain values, each also has a column with this prefix
# A request's other fields enter its digest only when set, so that stored batches keep their digests.
_IN_EVERY_DIGEST = {"observation", "actions", "action_features", "event_id", "baseline_action", "unit_id"}


class BadRowError(LineError):
    """A row of the contexts cannot be used, which stops the batch."""

    def __str__(self) -> str:
        return f"{super().__str__()}. Nothing was decided."


def bad_row(rows: pa.Table, row: int, problem: object) -> BadRowError:
    """Return the error that names one of these checked rows."""
    return BadRowError(rows["file"][row], rows["line"][row].as_py(), str(problem))


class CheckedRows:
    """One pass over a table. Once `partitions` has ended, its attributes describe all rows."""

    def __init__(
        self, table: MappedTable, experiment: Experiment, slots: int | None, *, as_csv: bool
    ) -> None:
        self._table, self._experiment, self._slots, self._as_csv = table, experiment, slots, as_csv
        self.count, self.summary, self._content = 0, FeatureSummary(), hashlib.sha256()
        self.duplicate_unit: BadRowError | None = None  # not raised, since a stored batch may be repeated

    @property
    def digest(self) -> str:
        """The digest that identifies the requests."""
        return self._content.hexdigest()

    def partitions(self) -> Iterator[pa.Table]:
        """Yield the rows in partitions, whose bounds do not depend on how the table lies in files."""
        waiting: list[pa.Table] = []
        with TemporaryDirectory(prefix="banditflow-") as folder:
            unique = _UniqueIds(Path(folder))
            for chunk in self._table.chunks():
                waiting.append(rows := self._checked(chunk))
                unique.add(rows, "event_id")
                unique.add(self._needing_distinct_units(rows), "unit_id")
                if (
                    sum(map(len, waiting)) > PARTITION_ROWS
                    or sum(partition.nbytes for partition in waiting) > PARTITION_BYTES
                ):
                    *full, last = self._cut(waiting)
                    yield from full
                    waiting = [last]
            if not self.count:
                raise DataError(f"{self._table} has no rows.")
            if error := unique.duplicate("event_id", "Give each row its own, or leave the column out"):
                raise error
            remedy = "With both sticky and max_share, give each unit one row"
            if not self._experiment.sticky:
                remedy = (
                    "Each row is decided alone, so this unit could get two different actions. "
                    "Keep one row for each unit. If you mean several decisions, give each row an event_id"
                )
            self.duplicate_unit = unique.duplicate("unit_id", remedy)
        yield from self._cut(waiting)

    def rows_that_fit(self, rows: pa.Table) -> int:
        """Return how many of the first rows make one partition."""
        rows, experiment = rows[:PARTITION_ROWS], self._experiment
        sizes = sum(
            pc.binary_length(rows[name]).to_numpy().astype(int) for name in ("observation", "options")
        )
        if menu_length := len(experiment.actions or ()) or (MAX_ACTIONS if experiment.catalogue else 0):
            has_menu = pc.match_substring(rows["options"], '"actions":').to_numpy()
            sizes += ACTION_BYTES * menu_length * ~has_menu
        return max(int(np.searchsorted(np.cumsum(sizes), PARTITION_BYTES)), 1)

    def _needing_distinct_units(self, rows: pa.Table) -> pa.Table:
        """Return the rows that must not share a `unit_id`."""
        if not self._experiment.sticky:  # an event_id says that the row is meant as a decision of its own
            return rows.select(["number", "file", "line", "unit_id"]).filter(rows["event_id"].is_null())
        # A unit's second row repeats its action and is no decision, so a limit could not hold for the count.
        return rows if self._experiment.max_share else rows[:0]

    def _cut(self, tables: list[pa.Table]) -> Iterator[pa.Table]:
        if any(table.schema != tables[0].schema for table in tables):  # a feature has changed its type
            tables = [table.select(COLUMNS) for table in tables]
        rows = pa.concat_tables(tables)
        while len(rows):
            yield rows[: (size := self.rows_that_fit(rows))]
            rows = rows[size:]

    def _checked(self, chunk: Chunk) -> pa.Table:
        fields = _request_fields(chunk, self._slots)
        self._require_usable(chunk, fields)
        self._content.update(_digest_input(fields))
        observations, features = self._observations(chunk, fields.pop("observation").storage)
        columns = {
            "number": self.count + 1 + np.arange(len(chunk)),
            "file": pa.DictionaryArray.from_arrays(np.zeros(len(chunk), np.int32), [str(chunk.file)]),
            "line": chunk.lines,
            "event_id": fields.pop("event_id"),
            "unit_id": fields.pop("unit_id"),
            "options": to_json_objects(fields, len(chunk), with_nulls=False),
            "observation": observations,
        }
        self.count += len(chunk)
        return pa.table(columns | {FEATURE + name: values for name, values in features.items()})

    def _require_usable(self, chunk: Chunk, fields: dict[str, pa.Array]) -> None:
        problems: dict[int, object] = {}
        experiment, event_ids = self._experiment, fields["event_id"]
        for row in formula_rows(event_ids)[:1] if self._as_csv else ():
            problems[row] = (
                f"a spreadsheet would run the event_id {event_ids[row].as_py()[:80]!r} as a formula, and "
                "with a leading ' it would match no reward. Write the output as .jsonl or .parquet"
            )
        if experiment.sticky or experiment.rewards.match == "unit_id":
            effect = "it could not keep its action" if experiment.sticky else "no reward could reach it"
            for row in rows_where(fields["unit_id"].is_null())[:1]:
                problems[row] = (
                    f"unit_id is missing, so {effect}. "
                    "Call the column so, or name yours, as in --column unit_id=customer"
                )
        if problems := problems | chunk.faults:
            raise BadRowError(chunk.file, int(chunk.lines[min(problems)]), str(problems[min(problems)]))

    def _observations(self, chunk: Chunk, texts: pa.Array) -> tuple[pa.Array, dict[str, pa.Array]]:
        """Return the observations without the dropped features, as JSON and if possible as columns."""
        drop = self._experiment.features.drop
        features = _uniform_columns(texts) if "observation" in chunk.fields else chunk.features
        if features is not None and all(values.type != JSON for values in features.values()):
            kept = {name: features[name] for name in drop_paths(dict.fromkeys(features), drop)}
            for name, values in kept.items():
                self.summary.add_column(name, values, chunk.lines)
            return texts if len(kept) == len(features) else to_json_objects(kept, len(chunk)), kept
        observations = []
        for text, line in zip(texts.to_pylist(), chunk.lines.tolist(), strict=True):
            try:
                request = validated(DecisionRequest, {"observation": from_json(text)} if text else {})
            except RequestError as error:
                raise BadRowError(chunk.file, line, str(error)) from None
            observations.append(drop_paths(request.observation, drop))
            self.summary.add(observations[-1], line)
        return pa.array(map(to_json, observations), pa.string()) if drop else texts, {}


def earlier_digests(table: MappedTable, slots: int | None) -> Iterator[str]:
    """After a pass, yield the other digests that a stored batch of this table may have."""
    for earlier in table.earlier_versions():
        content = hashlib.sha256()
        try:
            for chunk in earlier.valid_chunks():
                content.update(_digest_input(_request_fields(chunk, slots)))
        except (DataError, PydanticSerializationError):  # so no batch was decided by those rules
            continue
        yield content.hexdigest()


class RowSample:
    """Some rows from all over a table, in random order."""

    def __init__(self, checked: CheckedRows) -> None:
        self._checked, self._random = checked, np.random.default_rng(0)
        self._ranks, self._last_rank = np.zeros(0), 1.0
        self._tables: list[pa.Table] = []

    @property
    def rows(self) -> pa.Table:
        return pa.concat_tables(self._tables)

    def add(self, partition: pa.Table) -> None:
        """Give each row a random rank, and keep the rows that rank first."""
        ranks = self._random.random(len(partition))
        self._tables.append(partition.select(COLUMNS).filter(is_early := ranks < self._last_rank))
        ranks = np.concatenate([self._ranks, ranks[is_early]])
        rows = self.rows.take(order := ranks.argsort()[:SAMPLED_ROWS])
        size = self._checked.rows_that_fit(rows)
        self._tables, self._ranks = [rows[:size]], ranks[order[:size]]
        if size < len(ranks):
            self._last_rank = self._ranks[-1]


class _UniqueIds:
    """Finds an id that two rows have. The ids wait on disk, so that memory does not grow with the table."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, rows: pa.Table, field: str) -> None:
        if rows[field].null_count < len(rows):
            (self._folder / field).mkdir(exist_ok=True)
            ids = rows.select(["number", "file", "line"]).append_column("id", rows[field])
            pq.write_table(ids, self._folder / field / str(rows["number"][0]), use_dictionary=["file"])

    def duplicate(self, field: str, remedy: str) -> BadRowError | None:
        """Return the error for the first id that two rows have in this field, if there is one."""
        if not (self._folder / field).exists() or not (rows := _first_duplicate(f"{self._folder}/{field}/*")):
            return None
        (name, first_file, first_line), (_, file, line) = rows
        place = f"line {first_line}" if file == first_file else f"{first_file}, line {first_line},"
        return BadRowError(file, line, f"{field} {name!r} is in {place} too. {remedy}")


def _first_duplicate(files: str) -> list[Any]:
    """Return the id, file and line of the first two rows that share an id, if any do."""
    # Hashes take less room than ids, and one thread less memory than many.
    query = """
        SELECT id, file, line FROM read_parquet($1) WHERE id = (
            SELECT id FROM read_parquet($1) WHERE hash(id) IN (
                SELECT hash(id) FROM read_parquet($1) WHERE id IS NOT NULL GROUP BY ALL HAVING count(*) > 1
            ) GROUP BY id HAVING count(*) > 1 ORDER BY min(number) LIMIT 1
        ) ORDER BY number LIMIT 2
    """
    with database(DUPLICATES_MEMORY_MB) as connection, one_thread(connection):
        return connection.execute(query, [files]).fetchall()


def _uniform_columns(observations: pa.Array) -> dict[str, pa.Array] | None:
    """Return JSON objects as columns, if they all have the same keys in the same order."""
    objects = [] if observations.null_count else from_json(b"[%b]" % bytes(as_bytes(observations, ",")[:-1]))
    if (
        set(map(type, objects)) != {dict}
        or len(set(map(tuple, objects))) > 1
        or len(objects[0]) > MAX_FEATURES
    ):
        return None
    return objects_to_columns(objects)


def _request_fields(chunk: Chunk, slots: int | None) -> dict[str, pa.Array]:
    """Return a column for every field of a request, in the order of the fields."""
    given = chunk.columns() | ({"slots": pa.repeat(slots, len(chunk))} if slots else {})
    missing = pa.nulls(len(chunk), pa.string())
    given.setdefault("observation", JSON.wrap_array(missing))
    return {name: given.get(name, missing) for name in DecisionRequest.model_fields}


def _digest_input(fields: dict[str, pa.Array]) -> memoryview:
    """Return the requests end to end, each as pydantic writes it."""
    columns, rows = {}, len(fields["observation"])
    for name, values in fields.items():
        if name not in _IN_EVERY_DIGEST and values.type == JSON:
            is_empty = pc.is_in(values.storage, pa.array(["[]", "{}"]))
            columns[name] = JSON.wrap_array(pc.if_else(is_empty, None, values.storage))
        else:
            columns[name] = values
    return as_bytes(to_json_objects(columns, rows, with_nulls=_IN_EVERY_DIGEST))
