"""The health checks that go by value: how much of a window's reward was left out of its rows, and why."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile
from math import ceil

from banditflow.config.experiment import Experiment, earliest_reward
from banditflow.jobs.join.amounts import LATE, Amount
from banditflow.jobs.join.spec import JoinResult, JoinSpec
from banditflow.store.ledger.profile import Lateness
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import State
from banditflow.store.row_files import MALFORMED_FILE
from banditflow.times import EPOCH, MILLISECOND, Span, show_duration

MIN_LINES = 20  # with fewer rewards than this, a loss may be chance
FEW, RECENT_WINDOWS = 6, 24
CAUGHT = 0.95  # the share of the value that an advised wait would have caught
_USED = ("rewards_used", "metrics_used", "not_shown_notices")
_UNPLACED = {
    "rewards_unplaced": "name no item that their decision showed: send `action` with the item that earned it",
    "rewards_unmatched": "name no decision of the recent windows: check the event ids and logs.decisions",
}
_AMBIGUOUS = {
    "rewards_ambiguous": "have a date on which their unit has several decisions: give them a time of day",
    "rewards_conflicting": "have the reward_id of a line that differs in more than its time: give each "
    "reward its own id or none, or raise that limit if they are retries",
}


@dataclass(frozen=True)
class _Sum:
    """Some rewards' value without signs, their largest, and their number."""

    size: float = 0
    largest: float = 0
    lines: int = 0

    @classmethod
    def of(cls, amounts: Iterable[Amount]) -> "_Sum":
        return sum((cls(amount.size, amount.largest, amount.lines) for amount in amounts), cls())

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(self.size + other.size, max(self.largest, other.largest), self.lines + other.lines)

    def exceeds(self, limit: float, used: "_Sum") -> bool:
        """Whether these are over a share of the whole. The largest is spared, since it may be corrupt."""
        lost = self.size - self.largest
        return self.lines + used.lines >= MIN_LINES and self.lines > 1 and lost > limit * (lost + used.size)

    def share(self, used: "_Sum") -> str:
        return f"{self.size:,.6g} of {self.size + used.size:,.6g} ({self.size / (self.size + used.size):.1%})"


def lateness(spec: JoinSpec, amounts: Sequence[Amount]) -> dict[str, Lateness]:
    """Return what later windows need to know of this one's late rewards and metrics."""
    summaries = {}
    for metric in (None, *spec.metrics):
        series = _series(amounts, metric)
        used, late = _with_fate(series, *_USED), [amount for amount in series if amount.fate in LATE]
        arrived = _Sum.of(amount for amount in late if amount.in_window)
        if used.lines or late:
            summaries[metric or ""] = Lateness(
                used=used.size,
                late=arrived.size,
                largest=arrived.largest,
                lines=used.lines + arrived.lines,
                wait_ms=_wait_needed(spec, used, late),
            )
    return summaries


def late(experiment: Experiment, state: State, spec: JoinSpec, amounts: Sequence[Amount]) -> str | None:
    """Check the reward, each guardrail's metric and the notices of unshown decisions for missing the wait."""
    notices = [amount for amount in amounts if amount.is_notice]
    findings = [
        _late(experiment, spec, "the reward", _series(amounts, None), _history(state, spec, "")),
        *(
            _late(experiment, spec, f"the metric {name}", _series(amounts, name), _history(state, spec, name))
            for name in spec.metrics
        ),
        _late(experiment, spec, 'the lines with "shown": false', notices, []),
    ]
    return " ".join(filter(None, findings)) or None


def unplaced(experiment: Experiment, amounts: Sequence[Amount]) -> str | None:
    series = _series(amounts, None)
    if experiment.rewards.match == "unit_id" and any(_is_for_item(one, "rewards_used") for one in series):
        # `action` does hold the experiment's items, so the other names are other products.
        series = [amount for amount in series if not _is_for_item(amount, "rewards_unplaced")]
    return _left_out(series, _UNPLACED, "max_unplaced", experiment.health.max_unplaced)


def ambiguous(experiment: Experiment, amounts: Sequence[Amount]) -> str | None:
    # A file may hold the conflicts of other windows too.
    near = [amount for amount in amounts if amount.fate != "rewards_conflicting" or amount.in_window]
    return _left_out(_series(near, None), _AMBIGUOUS, "max_ambiguous", experiment.health.max_ambiguous)


def malformed(experiment: Experiment, result: JoinResult, amounts: Sequence[Amount]) -> str | None:
    """Check for a few malformed lines with most of the value. They may have no time, so all lines count."""
    series, limit = _series(amounts, None), experiment.health.max_unplaced
    lost = _Sum.of(amount for amount in series if amount.fate == "malformed")
    lost = _Sum(lost.size, lost.largest, result.counts["malformed"])
    others = _Sum.of(amount for amount in series if amount.fate != "malformed")
    if not lost.exceeds(limit, others):
        return None
    return (
        f"Of the reward, {lost.share(others)} is in malformed lines, above health.max_unplaced "
        f"({limit:.1%}). Most often, {result.commonest_fault}. All are listed in the join's {MALFORMED_FILE}."
    )


def _is_for_item(amount: Amount, fate: str) -> bool:
    return amount.names_item and amount.fate == fate


def _series(amounts: Iterable[Amount], metric: str | None) -> list[Amount]:
    return [amount for amount in amounts if amount.metric == metric and not amount.is_notice]


def _with_fate(amounts: Iterable[Amount], *fates: str) -> _Sum:
    return _Sum.of(amount for amount in amounts if amount.fate in fates)


def _left_out(series: Sequence[Amount], causes: dict[str, str], setting: str, limit: float) -> str | None:
    lost, used = _with_fate(series, *causes), _with_fate(series, *_USED)
    if not lost.exceeds(limit, used):
        return None
    cause = causes[max(causes, key=lambda fate: _with_fate(series, fate).size)]
    return (
        f"Of the reward, {lost.share(used)} is left out, above health.{setting} ({limit:.1%}). "
        f"Those lines {cause}."
    )


def _history(state: State, spec: JoinSpec, metric: str) -> list[tuple[Join, Lateness]]:
    """Return the earlier windows with the same wait, newest first."""
    nothing = Lateness(used=0, late=0, largest=0, lines=0, wait_ms=0)
    history = []
    for join in reversed(state.windows(Span(start=EPOCH, end=spec.window.start))):
        if join.wait_ms != spec.wait_ms or not join.profile:
            break
        history.append((join, join.profile.lateness.get(metric, nothing)))
    return history


def _late(
    experiment: Experiment,
    spec: JoinSpec,
    subject: str,
    series: Sequence[Amount],
    history: Sequence[tuple[Join, Lateness]],
) -> str | None:
    """Most late rewards show only in later windows, which then stand in for the window that lost them."""
    limit, used = experiment.health.max_late, _with_fate(series, *_USED)
    late, early = [amount for amount in series if amount.fate in LATE], _with_fate(series, "rewards_early")
    lost = _Sum.of(amount for amount in late if amount.for_window) + early
    wait_ms = _wait_needed(spec, used, late)
    where = ""
    if not lost.exceeds(limit, used):
        lost, used, wait_ms = _with_earlier_windows(spec, late, used, history, limit)
        early, where = _Sum(), " in this window and the ones before it"
    if not lost.exceeds(limit, used) or _is_chance(lost, used, history, limit):
        return None
    opening, setting = f"Of {subject}{where}, {lost.share(used)}", f"above health.max_late ({limit:.1%})"
    if 2 * early.size > lost.size:
        return (
            f"{opening} is stamped over {show_duration(earliest_reward(experiment))} before its decision, "
            f"{setting}. Check the clock, time zone and unit of the timestamps, or raise join.lookback."
        )
    return (
        f"{opening} came after rewards.wait ({show_duration(spec.wait_ms * MILLISECOND)}), {setting}. "
        f"A wait of {show_duration(wait_ms * MILLISECOND)} would have caught {CAUGHT:.0%} of what has come "
        "so far: set rewards.wait to that. If the decisions did not cause what came later, raise the limit."
    )


def _is_chance(lost: _Sum, used: _Sum, history: Sequence[tuple[Join, Lateness]], limit: float) -> bool:
    """Whether a few large rewards decide it, where the recent windows as a whole lost less."""
    if lost.size >= FEW * lost.largest:
        return False
    recent = [earlier for _, earlier in history[:RECENT_WINDOWS]]
    late = lost.size + sum(earlier.late for earlier in recent)
    return late <= limit * (late + used.size + sum(earlier.used for earlier in recent))


def _with_earlier_windows(
    spec: JoinSpec, late: Sequence[Amount], used: _Sum, history: Sequence[tuple[Join, Lateness]], limit: float
) -> tuple[_Sum, _Sum, int]:
    """Return what was late and what was used, over the windows concerned, and the wait that they need."""
    lost, wait_ms = _Sum.of(late), _wait_needed(spec, used, late)
    oldest = spec.window.start - max((amount.delay_ms or 0 for amount in late), default=0) * MILLISECOND
    # Between two batches, late rewards land in windows that have no decisions.
    quiet = list(takewhile(lambda pair: not pair[0].rows, history))
    for join, earlier in quiet if late or used.lines else ():
        lost += _Sum(earlier.late, earlier.largest, earlier.lines)
        wait_ms, oldest = (
            max(wait_ms, earlier.wait_ms),
            min(oldest, join.start - earlier.wait_ms * MILLISECOND),
        )
    if lost.size <= limit * (lost.size + used.size):
        return _Sum(), used, wait_ms
    # The tail of a busy window may outweigh a calm one, so the windows that it came from count too.
    for place, (join, earlier) in enumerate(history[len(quiet) :]):
        if place and join.end <= oldest:
            break
        lost += _Sum(earlier.late, earlier.largest, 1 if earlier.late else 0)
        used += _Sum(earlier.used, 0, earlier.lines)
    return lost, used, wait_ms


def _wait_needed(spec: JoinSpec, used: _Sum, late: Sequence[Amount]) -> int:
    """Return the wait that would have caught 95%, in whole minutes, or in hours if it is long."""
    caught, whole, wait_ms = used.size, used.size + _Sum.of(late).size, spec.wait_ms
    for amount in sorted(late, key=lambda amount: amount.delay_ms or 0):
        if caught >= CAUGHT * whole:
            break
        caught, wait_ms = caught + amount.size, amount.delay_ms or 0
    unit = timedelta(minutes=1 if wait_ms * MILLISECOND < timedelta(hours=3) else 60) // MILLISECOND
    return ceil(wait_ms / unit) * unit
