"""Find lines that the recorded join has and a new join lacks, as happens when logs expire."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import duckdb
import pyarrow as pa

from banditflow.errors import DataError
from banditflow.jobs.join.spec import SPEC_FILE, JoinResult, JoinSpec
from banditflow.storage.duckdb_engine import Connection, database
from banditflow.storage.parquet import open_parquet
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import Segment
from banditflow.store.query_logs import rows_replaced
from banditflow.store.rows import SET_ASIDE_FILE, row_files
from banditflow.store.store import Store
from banditflow.times import MILLISECOND, Span, to_ms

# Counts the lost decisions, rewards and not-shown notices. A reward that the new rules would not count is
# not lost; that is judged by the delay of a row's first reward, since no other is stored.
_COMPARE = """
SELECT
    count(*) FILTER (new.event_id IS NULL AND old.time_ms IS NOT NULL
        AND old.event_id NOT IN (SELECT event_id FROM new_aside)),
    coalesce(sum(old.rewards - new.rewards) FILTER (
        new.rewards < old.rewards AND new.time_ms = old.time_ms
        AND NOT (new.rewards > 0 AND ($shortened OR new.reward = old.reward))
        AND coalesce(old.reward_delay_ms BETWEEN -$early AND $wait, true)), 0),
    count(*) FILTER (old.time_ms IS NULL AND new.time_ms >= $start AND new.time_ms < $end)
FROM (
    SELECT * FROM old_rows WHERE time_ms >= $start AND time_ms < $end UNION ALL BY NAME
    SELECT event_id FROM old_aside WHERE fate = 'decisions_not_shown' AND NOT $shortened
) AS old LEFT JOIN new_rows AS new USING (event_id)
"""
_COLUMNS = ["event_id", "time_ms", "reward", "rewards", "reward_delay_ms"]
_OTHER_STATUSES = ("metrics_used", "metrics_unnamed", "metrics_open", "rewards_unplaced", "rewards_ambiguous")
_NONE_ASIDE = pa.schema({"event_id": pa.string(), "fate": pa.string()}).empty_table()
_Counts = tuple[int, int, int]  # of decisions, rewards and not-shown notices


def describe_missing(store: Store, spec: JoinSpec, result: JoinResult, recorded: Segment) -> str | None:
    """Write what the new join would lose of a recorded segment, unless a person has accepted the loss."""
    old = recorded.join
    if "missing_logs" in spec.ignore_checks or not old.rows or old.id == spec.id:
        return None
    damaged = next((file for file in spec.files if file.unread), None)
    if damaged and not old.failed_checks and "malformed" not in (*spec.ignore_checks, *old.ignored):
        return f"{damaged.name} {damaged.unread}"
    if old.rows_digest == result.rows_digest and old.matched <= result.matched:
        lost_lines = _lost_part_lines(store, spec, result, old)
        return f"{lost_lines:,} of its lines with a metric cannot be found" if lost_lines else None
    if _reads_superset(store, spec, old):
        return None
    decisions, rewards, notices = _count_missing(store, spec, result, recorded)
    rewards = max(rewards - _reclassified(result, old), 0)
    if spec.rewards_from not in ((), old.rewards_from) and result.matched:  # a person chose other rewards
        rewards = notices = 0
    if None not in (old.orders, result.orders) and (old.span, old.wait_ms) == (spec.window, spec.wait_ms):
        # Count no more than the fall in orders: a late decision may have moved one to another window.
        rewards = min(rewards, max((old.orders or 0) - (result.orders or 0), 0)) if rewards else 0
    if decisions or rewards or notices:  # discount the rows that a logs query has since replaced
        span = Span(start=spec.reach.start, end=spec.window.end + spec.wait_ms * MILLISECOND)
        decisions = max(decisions - rows_replaced(store, "decisions", span), 0)
        replaced = rows_replaced(store, "rewards", span)
        rewards, notices = max(rewards - replaced, 0), max(notices - replaced, 0)
    if decisions and decisions <= result.malformed_inside:
        if "malformed" not in spec.ignore_checks:
            return f"{decisions:,} of its decisions are now malformed, most often as {result.commonest_fault}"
        decisions = 0
    lost = {"decisions": decisions, "rewards": rewards, "not-shown notices": notices}
    counted = " and ".join(f"{count:,} of its {what}" for what, count in lost.items() if count)
    return f"{counted} cannot be found" if counted else None


def _lost_part_lines(store: Store, spec: JoinSpec, result: JoinResult, old: Join) -> int:
    """Return how many lines of metrics are gone, if parts are among them and no setting explains it."""
    waits_as_long = all(
        name in spec.metrics and spec.wait_of(name) >= (old.wait_of(name) or 0) for name in old.metrics
    )
    if not (old.metrics.keys() & set(spec.parts) and waits_as_long) or spec.rewards_from != old.rewards_from:
        return 0
    if old.orders is not None and (result.orders or 0) >= old.orders:  # a late decision may have taken some
        return 0
    longest = max(map(spec.wait_of, (None, *spec.metrics))) * MILLISECOND
    replaced = rows_replaced(store, "rewards", Span(start=spec.reach.start, end=spec.window.end + longest))
    return max(old.lines("metrics_used") - result.counts["metrics_used"] - replaced, 0)


def _reclassified(result: JoinResult, old: Join) -> int:
    """Return how many more lines than before were read, but have a status other than a used reward."""
    return max(sum(result.counts.get(status, 0) - old.lines(status) for status in _OTHER_STATUSES), 0)


def _reads_superset(store: Store, spec: JoinSpec, old: Join) -> bool:
    """Return whether the new join reads all that the old one did, under the same rules."""
    manifest = store.outputs.find(old.id)
    stored = manifest and SPEC_FILE in manifest.files and (store.root / manifest.path(SPEC_FILE)).read()
    return spec.extends(JoinSpec.model_validate_json(stored)) if stored else False


def _count_missing(store: Store, spec: JoinSpec, result: JoinResult, recorded: Segment) -> _Counts:
    """Return how many decisions, rewards and not-shown notices the new join lacks."""
    old, overlap = recorded.join, recorded.within(spec.window.start, spec.window.end)
    bounds = {"start": to_ms(overlap.start), "end": to_ms(overlap.end)}
    rules = {"wait": spec.wait_ms, "early": spec.early_ms, "shortened": _waits_less(spec, result, old)}
    with database(spec.memory_mb) as connection, _registered(connection, store, spec.id, "new"):
        try:
            with _registered(connection, store, old.id, "old"):
                [lost] = connection.execute(_COMPARE, bounds | rules).fetchall()
        except (DataError, duckdb.InvalidInputException):
            return _count_by_totals(spec, result, old)  # the old rows are damaged, and a rejoin mends that
    return lost


def _waits_less(spec: JoinSpec, result: JoinResult, old: Join) -> bool:
    """Return whether the wait is shorter. If the old wait is not on record, more late rewards show it."""
    if old.wait_ms is not None:
        return spec.wait_ms < old.wait_ms
    return result.counts["rewards_late"] > old.lines("rewards_late")


def _count_by_totals(spec: JoinSpec, result: JoinResult, old: Join) -> _Counts:
    """Return the same three counts as `_count_missing`, from the joins' totals alone."""
    if result.rows and not spec.window.contains(old):
        return 0, 0, 0
    return max(old.rows - result.rows, 0), max(old.matched - result.matched, 0), 0


@contextmanager
def _registered(connection: Connection, store: Store, join_id: str, prefix: str) -> Iterator[None]:
    """Give DuckDB a join's rows as a stream, and the decisions that the join set aside."""
    manifest = store.outputs.get(join_id)
    with ExitStack() as files:
        rows = [files.enter_context(open_parquet(file)) for file in row_files(store.root, manifest)]
        schema = pa.schema(map(rows[0].schema_arrow.field, _COLUMNS))
        batches = (batch for file in rows for batch in file.iter_batches(columns=_COLUMNS))
        connection.register(f"{prefix}_rows", pa.RecordBatchReader.from_batches(schema, batches))
        aside = _NONE_ASIDE
        if SET_ASIDE_FILE in manifest.files:
            aside = files.enter_context(open_parquet(store.root / manifest.path(SET_ASIDE_FILE))).read()
        connection.register(f"{prefix}_aside", aside)
        yield
