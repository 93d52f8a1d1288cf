"""Find drops in reward that are larger than a base rate's swings. docs/monitoring.md states the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from banditflow.evaluation.variance import Totals
from banditflow.monitoring.joins import USUAL_WINDOWS, comparable_joins, reward_totals, stats_of, usable_joins
from banditflow.store.ledger.records import BASELINE, Join, Level
from banditflow.store.ledger.state import State
from banditflow.times import ALL_TIME, EPOCH, Span

Z_THRESHOLD = 3  # standard errors
POOL_SIZES = (1, 2, 4, 8)  # how many windows are tested together, so that rare clicks add up
NEW_NORMAL = 168  # windows, after which a lower reward is the usual one
MIN_KEPT = 0.8  # a model that keeps less of the plain reward has traded some of it for a part
_SEASONS = (timedelta(days=1), timedelta(days=7))


@dataclass
class Drop:
    """A drop in reward, with the windows that it has lasted."""

    start: datetime
    level: Level
    usual: Totals
    origin: float  # the reward from which shares of the usual one are counted
    recovery_share: float  # the share of the usual reward at which it is over
    cause: str  # the code of the message that gives the likely cause
    windows: list[Join] = field(default_factory=list)
    over: bool = False

    @property
    def model_id(self) -> str | None:
        """The model that was live when the drop began."""
        return stats_of(self.windows[0]).model_id


def drops(state: State, span: Span = ALL_TIME, *, plain: bool = False) -> list[Drop]:
    """Return the drops in this span, oldest first. Only the last can still be open.

    A reward with parts is judged where they have all closed. The `plain` reward is judged in every window.
    """
    detected: list[Drop] = []
    joins: list[Join] = []  # outside any drop
    rewards: list[Totals] = []
    by_start: dict[datetime, Totals] = {}
    reward_rule = None
    for join in usable_joins(state, span) if plain else comparable_joins(state, span):
        is_traded = plain and (kept := stats_of(join).kept) is not None and kept < MIN_KEPT
        if is_traded or (reward_rule and join.reward_rule not in (None, reward_rule)):
            joins, rewards, by_start = [], [], {}  # earlier windows are no longer comparable
            if detected:
                detected[-1].over = True
        reward_rule = join.reward_rule or reward_rule
        seasonal = [by_start[join.start - season] for season in _SEASONS if join.start - season in by_start]
        drop = detected[-1] if detected and not detected[-1].over else None
        if drop:
            drop.windows.append(join)
            drop.over = _has_recovered(drop, seasonal) or len(drop.windows) >= NEW_NORMAL
            if not drop.over:
                if drop.level == "warning" and (
                    worse := _detect_drop([*joins, join], [*rewards, adjusted_totals(join)], seasonal)
                ):
                    drop.level, drop.cause = worse.level, worse.cause
                continue
            if len(drop.windows) >= NEW_NORMAL:
                joins, rewards, by_start = [], [], {}
        joins.append(join)
        rewards.append(adjusted_totals(join))
        if not drop and (drop := _detect_drop(joins, rewards, seasonal)):
            detected.append(drop)
            del joins[-len(drop.windows) :], rewards[-len(drop.windows) :]
        else:
            by_start[join.start] = rewards[-1]
    return detected


def chosen_by_hand(state: State, drop: Drop) -> bool:
    """Return whether the drop began as a forced deploy or a rollback took effect."""
    forced = {change.serving.live for change in state.deployments if change.cause in ("force", "rollback")}
    forced = {None if model_id == BASELINE else model_id for model_id in forced}
    before = state.usable_with_rows(Span(start=EPOCH, end=drop.start))[-1].join
    return drop.model_id in forced and stats_of(before).model_id != drop.model_id


def adjusted_totals(join: Join) -> Totals:
    """Return the totals of a join's reward, without what the extra exploration after a drop has cost."""
    if join.watch and join.watch.reward:
        mean, error = join.watch.reward
        return Totals.from_moments(join.rows, mean, join.rows * error**2)
    return reward_totals(join)


def _detect_drop(joins: Sequence[Join], rewards: Sequence[Totals], seasonal: Sequence[Totals]) -> Drop | None:
    """Return a drop that ends with the last join. `seasonal` is the same time a day and a week before."""
    for count in (count for count in POOL_SIZES if count < len(rewards)):
        now = Totals.pooled(rewards[-count:])
        before = slice(-count - USUAL_WINDOWS, -count)
        past = rewards[before]
        usual = _usual(joins[before], past, count)
        if now.mean >= usual.mean:
            return None
        usual = _lowest([usual, *seasonal])
        # A cost that doubles counts as a reward that halves.
        origin = 0 if usual.mean > 0 else usual.mean - max(-2 * usual.mean, usual.variance**0.5 / 2)
        if usual.mean <= origin or _shortfall(now, usual, 0.9, origin) < Z_THRESHOLD:
            continue
        level: Level = "alarm"
        calibration = stats_of(joins[-1]).edge
        if stats_of(joins[-1]).changes:
            cause = "drop_feature"
        elif (
            _shortfall(now, usual, 0.8, origin) >= Z_THRESHOLD
            and calibration
            and calibration[0] + Z_THRESHOLD * calibration[1] < 0.25
        ):
            cause = "drop_ranking"
        elif _shortfall(now, usual, 0.5, origin) >= Z_THRESHOLD:
            cause = "drop_large"
        elif len(past) >= 3 and all(_shortfall(now, window, 0.75, origin) >= Z_THRESHOLD for window in past):
            cause = "drop_lasting"
            level = "alarm" if joins[-count].start - joins[before][0].start >= _SEASONS[0] else "warning"
        else:
            continue
        recovery_share = min(max((1 + (now.mean - origin) / (usual.mean - origin)) / 2, 0.75), 0.9)
        if stats_of(joins[-1]).changes:  # demand more: a model may only have adapted to the broken feature
            recovery_share = 0.9
        return Drop(joins[-count].start, level, usual, origin, recovery_share, cause, list(joins[-count:]))
    return None


def _shortfall(now: Totals, usual: Totals, share: float, origin: float) -> float:
    """Return the standard errors by which `now` lies below a share of the usual, counting from `origin`."""
    variance = max(now.variance, share * usual.variance, 1e-4 * (usual.mean - origin) ** 2) / now.rows
    gap = share * (usual.mean - origin) - (now.mean - origin)
    return float(gap / ((variance + (share * usual.error) ** 2) ** 0.5 or 1))


def _usual(joins: Sequence[Join], before: Sequence[Totals], count: int) -> Totals:
    """Return the usual reward: that of the last few windows, or of all in `before` if those are too noisy.

    Of the last few, only the newest model's windows count if they earned clearly more.
    """
    last = zip(joins[-3 * count :], before[-3 * count :], strict=True)
    model_id = stats_of(joins[-1]).model_id
    of_model = Totals.pooled([totals for join, totals in last if stats_of(join).model_id == model_id])
    recent = Totals.pooled(before[-3 * count :])
    recent = of_model if of_model.mean - Z_THRESHOLD * of_model.error > recent.mean else recent
    return recent if recent.error < 0.1 * abs(recent.mean) else Totals.pooled(before)


def _lowest(candidates: Sequence[Totals]) -> Totals:
    """Return the totals whose mean has the lowest upper bound."""
    return min(candidates, key=lambda totals: totals.mean + 2 * totals.error)


def _has_recovered(drop: Drop, seasonal: Sequence[Totals]) -> bool:
    usual = _lowest([drop.usual, *seasonal])
    pools = (Totals.pooled([adjusted_totals(join) for join in drop.windows[-count:]]) for count in POOL_SIZES)
    return any(
        _shortfall(now, usual, drop.recovery_share, drop.origin) <= 0
        and _shortfall(now, usual, 0.5, drop.origin) < -2
        for now in pools
    )
