"""Read an experiment's decisions: all of them as one table, or those that an estimate can use."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from banditflow.errors import NoRowsError
from banditflow.jobs.evaluate.comparer import ACTION_BYTES
from banditflow.monitoring.parts import KnownParts
from banditflow.store.duplicates import find_duplicates
from banditflow.store.ledger.records import LOGS
from banditflow.store.ledger.state import State
from banditflow.store.reading import SCANNED_OF_HISTORY, read_rows, scan_table
from banditflow.store.reward_parts import RewardParts
from banditflow.store.rows import SCHEMA, RowRange, Rows
from banditflow.store.sources import source_of, source_of_import
from banditflow.store.store import Store
from banditflow.times import Span

_COPIED = ("event_id", "unit_id", "action", "action_prob", "reward", "holdout", "model_id", "baseline_action")
_COPIED_IF_USED = ("action_probs", "action_features", "slate", "slate_rewards")
_READ = (*_COPIED, *_COPIED_IF_USED, "time_ms", "observation", "actions")
_ADDED = {"source": pa.string(), "left_out": pa.string(), "plain_reward": pa.float64()}
_EMPTY = pa.schema([*map(SCHEMA.field, _READ), *_ADDED.items()]).empty_table()
FEATURE_PREFIX = "observation."


def joined_rows(store: Store, span: Span) -> pa.Table:
    """Return each decision in a span once. If one is both imported and joined, the joined row wins."""
    state = store.ledger.whole_state()
    known, has_parts = KnownParts(store.experiment, state), bool(store.experiment.rewards.weights)
    tables = [(LOGS, _EMPTY)]
    for row_range, left_out in _ranges(state, span):
        table = scan_table(store, known.ranges([row_range])[0], [*_READ, "metrics"], with_holdout=True)
        if has_parts:
            plain = scan_table(store, row_range, ["reward"], with_holdout=True)
            table = table.append_column("plain_reward", plain["reward"])
        if not known.is_complete(row_range.output):
            table = table.drop_columns("reward").append_column("reward", pa.nulls(len(table), pa.float64()))
        labels = {"source": row_range.output, "left_out": left_out}
        for name, label in labels.items():
            table = table.append_column(name, pa.repeat(pa.scalar(label, pa.string()), len(table)))
        tables.append((row_range.dataset, table))
    table = pa.concat_tables([table for _, table in tables], promote_options="permissive")
    if any(dataset != LOGS for dataset, _ in tables):
        table = table.filter(~find_duplicates(tables, [], has_parts=has_parts))
    return _with_feature_columns(store, table.sort_by([("time_ms", "ascending"), ("event_id", "ascending")]))


def usable_rows(store: Store, span: Span, limit: int, min_scanned: int = SCANNED_OF_HISTORY) -> Rows:
    """Return the healthy rows outside the holdout that have a probability and all parts of their reward.

    Beyond `limit`, they are a weighted sample, drawn from at least `min_scanned` rows.
    """
    state, experiment = store.ledger.whole_state(), store.experiment
    known = KnownParts(experiment, state)
    sources = [
        *map(source_of, state.usable_with_rows(span)),
        *map(source_of_import, state.usable_imports(span)),
    ]
    ranges = known.ranges(source.row_range() for source in sources if known.is_complete(source.output))
    if sources and not ranges:
        raise NoRowsError(
            "No window has every part of rewards.parts yet, and imported rows have none. Wait for the parts "
            "to close, or use a copy of the file without rewards.parts to go by the plain reward."
        )
    if not ranges:
        raise NoRowsError("There is no healthy joined or imported data for that time. Join or import some.")
    rows = read_rows(
        store,
        ranges,
        limit,
        memory_mb=experiment.train.memory_mb,
        action_bytes=ACTION_BYTES,
        min_scanned=min_scanned,
    )
    if not (rows := rows.having("action_prob")):
        raise NoRowsError(
            "No decision outside the holdout has a probability, so the logs cannot tell what other choices "
            "would earn. For an A/B test, import it with --probability."
        )
    return rows


def _ranges(state: State, span: Span) -> Iterator[tuple[RowRange, str | None]]:
    """Yield the ranges of all stored rows, each with the reason why nothing learns from it."""
    sources = [
        (source_of(segment), "held_back" if segment.join.failed_checks else None)
        for segment in state.segments(span)
        if segment.join.rows and segment.join.end > state.pruned_before
    ]
    sources += [
        (source_of_import(record), None) for record in state.imports.values() if record.overlaps(span)
    ]
    for source, reason in sources:
        whole = source.row_range().within(span.start, span.end)
        kept = whole.without(state.excluded)
        yield from ((row_range, reason) for row_range in kept)
        yield from ((row_range, "excluded") for row_range in whole.without(kept))


def _with_feature_columns(store: Store, table: pa.Table) -> pa.Table:
    experiment, times = store.experiment, table["time_ms"]
    menus = table["actions"].cast(pa.string()).combine_chunks().dictionary_encode()
    lists = pa.array(map(from_json, menus.dictionary.to_pylist()), pa.list_(pa.string()))
    columns = {
        # An imported row without a time lies at the epoch.
        "time": pc.if_else(pc.equal(times, 0), None, times).cast(pa.timestamp("ms", experiment.timezone)),
        **{name: table[name] for name in _COPIED},
        "actions": lists.take(menus.indices),
        **{name: table[name] for name in _COPIED_IF_USED if table[name].null_count < len(table)},
        "source": table["source"],
        "left_out": table["left_out"],
    }
    if experiment.rewards.weights:
        columns["plain_reward"] = table["plain_reward"]
    for name in experiment.metric_waits:
        values = RewardParts.values(table, name)
        columns[f"metric.{name}"] = pa.array(values, mask=np.isnan(values))
    reserved = {*columns, *_COPIED_IF_USED}
    for name, values in _features(table["observation"].to_pylist()).items():
        while name in reserved:
            name = FEATURE_PREFIX + name
        columns[name] = values
        reserved.add(name)
    return pa.table(columns)


def _features(observations: list[str]) -> dict[str, pa.Array]:
    """Return a column for each feature. Nested keys are joined by dots, and an array stays one value."""
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(observations))

    def fill(row: int, features: dict[Any, Any], prefix: str) -> None:
        for key, value in features.items():
            if isinstance(value, dict):
                fill(row, value, f"{prefix}{key}.")
            else:
                name = f"{prefix}{key}"
                while columns[name][row] is not None:  # as in {"a.b": 1, "a": {"b": 2}}
                    name = FEATURE_PREFIX + name
                columns[name][row] = value

    for row, features in enumerate(map(from_json, observations)):
        if isinstance(features, dict):
            fill(row, features, "")
        else:
            fill(row, dict(enumerate(features)), FEATURE_PREFIX)
    return {name: _as_array(values) for name, values in columns.items()}


def _as_array(values: list[Any]) -> pa.Array:
    """Return the values in their own type, or as text if they have several."""
    if not {bool, float} <= set(map(type, values)):  # pyarrow would take true for 1.0
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    return pa.array([value if isinstance(value, str | None) else to_json(value).decode() for value in values])
