"""The health checks that go by value: how much of a window's reward was left out of its rows, and why."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import takewhile
from math import ceil

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.config.experiment import Experiment, max_reward_lead_time
from banditflow.errors import DataError
from banditflow.jobs.join.amounts import LATE, Amount
from banditflow.jobs.join.spec import JoinResult, JoinSpec
from banditflow.messages.message import Message
from banditflow.monitoring.joins import MIN_EVENTS, USUAL_WINDOWS
from banditflow.storage.parquet import open_parquet
from banditflow.store.ledger.profile import Lateness
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import Segment, State
from banditflow.store.reading import scan
from banditflow.store.rows import MALFORMED_FILE, RowRange, holds_repeats, item_of
from banditflow.store.store import Store
from banditflow.times import EPOCH, MILLISECOND, Span, to_ms

FEW_REWARDS = 6  # a loss below this many times its largest reward may be chance
WAIT_COVERAGE = 0.95  # the share of the value that an advised wait would have caught
_USED = ("rewards_used", "metrics_used", "not_shown_notices")
_UNPLACED = ("rewards_unplaced", "rewards_unmatched")
_AMBIGUOUS = ("rewards_ambiguous", "rewards_conflicting")
SEARCH_HORIZON = timedelta(days=7)  # beyond the wait; longer if units keep their action for longer
MAX_SEARCHED_ROWS = 5_000_000
MIN_SEARCHED_SHARE = 0.05  # of the value used; less unexplained value is not worth a search
_UNEXPLAINED = ("rewards_unmatched", "rewards_unprompted")
_Decisions = list[tuple[int, list[str]]]  # the time and the items of each decision


@dataclass(frozen=True)
class _Rewards:
    """The sum of some rewards' absolute values, the largest of those, and their number."""

    size: float = 0
    largest: float = 0
    lines: int = 0

    @classmethod
    def of(cls, amounts: Iterable[Amount]) -> "_Rewards":
        return sum((cls(amount.size, amount.largest, amount.lines) for amount in amounts), cls())

    def __add__(self, other: "_Rewards") -> "_Rewards":
        return _Rewards(self.size + other.size, max(self.largest, other.largest), self.lines + other.lines)

    def exceeds(self, limit: float, used: "_Rewards") -> bool:
        """Return whether these are over a share of the whole, without the largest, which may be corrupt."""
        lost = self.size - self.largest
        return self.lines + used.lines >= MIN_EVENTS and self.lines > 1 and lost > limit * (lost + used.size)

    def figures(self, used: "_Rewards") -> dict[str, float]:
        """Return the values for a message that says how much was lost."""
        total = self.size + used.size
        return {"lost": self.size, "total": total, "share": self.size / total}


def lateness(spec: JoinSpec, amounts: Sequence[Amount]) -> dict[str, Lateness]:
    """Return what later windows need to know of this one's late rewards and metrics."""
    summaries = {}
    for metric in (None, *spec.metrics):
        series = _series(amounts, metric)
        used = _with_status(series, *_USED)
        late = [amount for amount in series if amount.fate in LATE]
        arrived = _Rewards.of(amount for amount in late if amount.in_window)
        if used.lines or late:
            summaries[metric or ""] = Lateness(
                used=used.size,
                late=arrived.size,
                largest=arrived.largest,
                lines=used.lines + arrived.lines,
                wait_ms=_wait_needed(spec.wait_of(metric), used, late),
            )
    return summaries


def late(experiment: Experiment, state: State, spec: JoinSpec, amounts: Sequence[Amount]) -> list[Message]:
    """Check the reward, each metric and the notices of unshown decisions for missing the wait."""
    check = partial(_late, experiment, spec)
    messages = check(None, Message.of("reward_series"), _series(amounts, None), _history(state, spec, ""))
    for name in spec.metrics:
        subject = Message.of("metric_series", metric=name)
        messages += check(name, subject, _series(amounts, name), _history(state, spec, name))
    notices = [amount for amount in amounts if amount.is_notice]
    return messages + check(None, Message.of("notice_series"), notices, history=[])


def unplaced(experiment: Experiment, spec: JoinSpec, amounts: Sequence[Amount]) -> list[Message]:
    """Check for rewards that name no decision, or no item of their decision."""
    series = _series(amounts, None)
    if experiment.rewards.match == "unit_id" and any(
        _is_for_item(amount, "rewards_used") for amount in series
    ):
        # Some rewards name items of ours, so ignore those that name others: they are for other products.
        series = [amount for amount in series if not _is_for_item(amount, "rewards_unplaced")]
    check = partial(_left_out, causes=_UNPLACED, setting="max_unplaced", limit=experiment.health.max_unplaced)
    return check(series) + _of_parts(check, spec, amounts)


def ambiguous(experiment: Experiment, spec: JoinSpec, amounts: Sequence[Amount]) -> list[Message]:
    """Check for rewards that fit several decisions, or share an id with a different reward."""
    # Leave out the conflicts of other windows, which the same file may hold.
    relevant = [amount for amount in amounts if amount.fate != "rewards_conflicting" or amount.in_window]
    check = partial(
        _left_out, causes=_AMBIGUOUS, setting="max_ambiguous", limit=experiment.health.max_ambiguous
    )
    return check(_series(relevant, None)) + _of_parts(check, spec, relevant)


def _of_parts(
    check: Callable[[Sequence[Amount]], list[Message]], spec: JoinSpec, amounts: Sequence[Amount]
) -> list[Message]:
    """Apply a check of the plain reward to each part that has closed."""
    failed = ((name, message) for name in spec.parts for message in check(_series(amounts, name)))
    return [Message.of("in_part", metric=name, message=message) for name, message in failed]


def malformed(experiment: Experiment, result: JoinResult, amounts: Sequence[Amount]) -> list[Message]:
    """Check for a few malformed lines with most of the value. They may have no time, so all lines count."""
    series, limit = _series(amounts, None), experiment.health.max_unplaced
    lost = _Rewards.of(amount for amount in series if amount.fate == "malformed")
    lost = _Rewards(lost.size, lost.largest, result.counts["malformed"])
    others = _Rewards.of(amount for amount in series if amount.fate != "malformed")
    if not lost.exceeds(limit, others):
        return []
    figures = lost.figures(others) | {"limit": limit}
    return [Message.of("malformed_rewards", fault=result.commonest_fault, file=MALFORMED_FILE, **figures)]


def _is_for_item(amount: Amount, status: str) -> bool:
    return amount.names_item and amount.fate == status


def _series(amounts: Iterable[Amount], metric: str | None) -> list[Amount]:
    return [amount for amount in amounts if amount.metric == metric and not amount.is_notice]


def _with_status(amounts: Iterable[Amount], *statuses: str) -> _Rewards:
    return _Rewards.of(amount for amount in amounts if amount.fate in statuses)


def _left_out(series: Sequence[Amount], causes: Sequence[str], setting: str, limit: float) -> list[Message]:
    lost, used = _with_status(series, *causes), _with_status(series, *_USED)
    if not lost.exceeds(limit, used):
        return []
    cause = max(causes, key=lambda status: _with_status(series, status).size)
    return [Message.of(cause, setting=setting, limit=limit, **lost.figures(used))]


def _history(state: State, spec: JoinSpec, metric: str) -> list[tuple[Join, Lateness]]:
    """Return the earlier windows with the same wait, newest first."""
    nothing = Lateness(used=0, late=0, largest=0, lines=0, wait_ms=0)
    history = []
    for join in reversed(state.windows(Span(start=EPOCH, end=spec.window.start))):
        if join.wait_of(metric) != spec.wait_of(metric) or not join.profile:
            break
        history.append((join, join.profile.lateness.get(metric, nothing)))
    return history


def _late(
    experiment: Experiment,
    spec: JoinSpec,
    metric: str | None,
    subject: Message,
    series: Sequence[Amount],
    history: Sequence[tuple[Join, Lateness]],
) -> list[Message]:
    """Check one series for lateness. Most late rewards show only in later windows, which then fail."""
    limit, used = experiment.health.max_late, _with_status(series, *_USED)
    late = [amount for amount in series if amount.fate in LATE]
    early = _with_status(series, "rewards_early")
    lost = _Rewards.of(amount for amount in late if amount.for_window) + early
    wait_ms = _wait_needed(spec.wait_of(metric), used, late)
    if not lost.exceeds(limit, used):
        lost, used, wait_ms = _with_earlier_windows(spec, metric, late, used, history, limit)
        early = _Rewards()
        subject = Message.of("with_earlier_windows", series=subject)
    if not lost.exceeds(limit, used) or _is_chance(lost, used, history, limit):
        return []
    message = partial(Message.of, series=subject, limit=limit, **lost.figures(used))
    if 2 * early.size > lost.size:
        return [message("stamped_early", early_ms=max_reward_lead_time(experiment) // MILLISECOND)]
    code = "metric_came_late" if metric in spec.metric_waits_ms else "came_late"
    return [message(code, wait_ms=spec.wait_of(metric), needed_ms=wait_ms, caught=WAIT_COVERAGE)]


def _is_chance(
    lost: _Rewards, used: _Rewards, history: Sequence[tuple[Join, Lateness]], limit: float
) -> bool:
    """Return whether a few large rewards decide it, while the recent windows as a whole lost less."""
    if lost.size >= FEW_REWARDS * lost.largest:
        return False
    recent = [earlier for _, earlier in history[:USUAL_WINDOWS]]
    late = lost.size + sum(earlier.late for earlier in recent)
    return late <= limit * (late + used.size + sum(earlier.used for earlier in recent))


def _with_earlier_windows(
    spec: JoinSpec,
    metric: str | None,
    late: Sequence[Amount],
    used: _Rewards,
    history: Sequence[tuple[Join, Lateness]],
    limit: float,
) -> tuple[_Rewards, _Rewards, int]:
    """Return what was late and what was used, over the windows concerned, and the wait that they need."""
    lost, wait_ms = _Rewards.of(late), _wait_needed(spec.wait_of(metric), used, late)
    oldest = spec.window.start - max((amount.delay_ms or 0 for amount in late), default=0) * MILLISECOND
    # Add the windows without decisions just before this one: between two batches, late rewards land there.
    empty_windows = list(takewhile(lambda pair: not pair[0].rows, history))
    if late or used.lines:
        for join, earlier in empty_windows:
            lost += _Rewards(earlier.late, earlier.largest, earlier.lines)
            wait_ms = max(wait_ms, earlier.wait_ms)
            oldest = min(oldest, join.start - earlier.wait_ms * MILLISECOND)
    if lost.size <= limit * (lost.size + used.size):
        return _Rewards(), used, wait_ms
    # The tail of a busy window may outweigh a calm one, so the windows that it came from count too.
    for index, (join, earlier) in enumerate(history[len(empty_windows) :]):
        if index and join.end <= oldest:
            break
        lost += _Rewards(earlier.late, earlier.largest, 1 if earlier.late else 0)
        used += _Rewards(earlier.used, 0, earlier.lines)
    return lost, used, wait_ms


def _wait_needed(wait_ms: int, used: _Rewards, late: Sequence[Amount]) -> int:
    """Return the wait that would have caught 95%, in whole minutes, or in hours if it is long."""
    caught, total = used.size, used.size + _Rewards.of(late).size
    for amount in sorted(late, key=lambda amount: amount.delay_ms or 0):
        if caught >= WAIT_COVERAGE * total:
            break
        caught += amount.size
        wait_ms = amount.delay_ms or 0
    step_ms = timedelta(minutes=1 if wait_ms * MILLISECOND < timedelta(hours=3) else 60) // MILLISECOND
    return ceil(wait_ms / step_ms) * step_ms


def trace_unmatched(store: Store, state: State, spec: JoinSpec, amounts: Sequence[Amount]) -> list[Amount]:
    """Return the amounts, with what earlier windows tell about rewards that have no decision.

    One whose decision lies more than the wait back becomes late. One stays `rewards_unmatched` only if no
    decision within its wait has its id. The others are left out: an earlier window uses them, or may.
    """
    explained = [amount for amount in amounts if amount.fate not in _UNEXPLAINED]
    samples = _worth_a_search([amount for amount in amounts if amount.time_ms is not None], explained, spec)
    if not samples:
        return explained
    decisions, searched_from = _search(store, state, spec, samples)
    for sample in samples:
        time, by_unit = sample.time_ms or 0, sample.unit_id is not None
        delays = [
            time - decided
            for decided, items in decisions.get(_key(sample), ())
            if not (by_unit and sample.action) or sample.action in items
        ]
        wait_ms = spec.wait_of(sample.metric)
        if delays and min(delays) > wait_ms:
            fate = "rewards_late" if sample.metric is None else "metrics_late"
            explained.append(sample._replace(fate=fate, delay_ms=min(delays), in_window=True))
        elif not (delays or by_unit) and time - wait_ms >= searched_from and _is_past(sample, spec):
            explained.append(sample)
    return explained


def _worth_a_search(samples: Sequence[Amount], explained: Sequence[Amount], spec: JoinSpec) -> list[Amount]:
    def size(amounts: Sequence[Amount], metric: str | None) -> float:
        return sum(amount.size for amount in amounts if amount.metric == metric)

    used = [amount for amount in explained if amount.fate in ("rewards_used", "metrics_used")]
    wanted = [
        name for name in (None, *spec.metrics) if size(samples, name) > MIN_SEARCHED_SHARE * size(used, name)
    ]
    return [sample for sample in samples if sample.metric in wanted]


def _is_past(sample: Amount, spec: JoinSpec) -> bool:
    """Return whether the join has read every decision that a reward with only a date may be for."""
    return (sample.last_ms or 0) < to_ms(spec.reach.end)


def _key(sample: Amount) -> tuple[str, str]:
    return ("event_id", sample.event_id or "") if sample.unit_id is None else ("unit_id", sample.unit_id)


def _search(
    store: Store, state: State, spec: JoinSpec, samples: Sequence[Amount]
) -> tuple[dict[tuple[str, str], _Decisions], int]:
    """Return the decisions that these ids stand for, and the time from which none can have been missed."""
    ids: dict[str, list[str]] = defaultdict(list)
    for column, name in set(map(_key, samples)):
        ids[column].append(name)
    decisions: dict[tuple[str, str], _Decisions] = defaultdict(list)
    searched_from, rows, sticky = spec.window.start, 0, store.experiment.sticky
    horizon = max(SEARCH_HORIZON, sticky.duration) if sticky else SEARCH_HORIZON
    wait_ms = max(spec.wait_of(sample.metric) for sample in samples)
    earlier = Span(start=searched_from - horizon - wait_ms * MILLISECOND, end=searched_from)
    for segment in reversed(state.segments(earlier)):
        rows += segment.join.rows
        if rows > MAX_SEARCHED_ROWS or segment.join.end <= state.pruned_before:
            break
        try:
            if segment.join.rows:
                for key, time, items in _matches(store, segment, ids):
                    decisions[key].append((time, items))
            for event_id, time in _repeats(store, segment.join, ids.get("event_id", [])):
                decisions["event_id", event_id].append((time, []))
        except DataError:
            break  # training reports a damaged join, and this window is not at fault
        if segment.end >= searched_from:
            searched_from = segment.start
    return decisions, to_ms(min(searched_from, spec.reach.start))


def _matches(
    store: Store, segment: Segment, ids: dict[str, list[str]]
) -> Iterator[tuple[tuple[str, str], int, list[str]]]:
    """Yield the id, time and items of each of a join's decisions that has one of these ids."""
    row_range = RowRange(output=segment.join.id, start=segment.join.start, end=segment.join.end)
    for batch in scan(store, [row_range], [*ids, "time_ms", "action", "slate"], with_holdout=True):
        for column, names in ids.items():
            for row in batch.filter(pc.field(column).isin(names)).to_pylist():
                places = from_json(row["slate"]) if row.get("slate") else ()
                yield (column, row[column]), row["time_ms"], [row["action"], *map(item_of, places)]


def _repeats(store: Store, join: Join, event_ids: list[str]) -> Iterator[tuple[str, int]]:
    """Yield each of these ids that a repeat in the join's window has, with the time of its decision."""
    if not (event_ids and join.lines("repeats")):
        return
    manifest = store.outputs.get(join.id)
    for name in filter(holds_repeats, manifest.files):
        with open_parquet(store.root / manifest.path(name)) as parquet:
            for batch in parquet.iter_batches(columns=["event_id", "time_ms"]):
                for row in pa.table(batch).filter(pc.field("event_id").isin(event_ids)).to_pylist():
                    yield row["event_id"], row["time_ms"]
