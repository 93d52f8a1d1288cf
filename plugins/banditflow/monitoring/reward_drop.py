"""Whether the reward has fallen by more than a base rate moves. docs/monitoring.md states the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from banditflow.store.ledger.records import BASELINE, Join, Level, WindowStats
from banditflow.store.ledger.state import State
from banditflow.times import ALL_TIME, EPOCH, Span

SURE = 3  # standard errors
POOLED = (1, 2, 4, 8)  # windows, so that rare clicks add up
USUAL_WINDOWS = 24
NEW_NORMAL = 168  # windows, after which a lower reward is the usual one
_PERIODS = (timedelta(days=1), timedelta(days=7))


class Reward(NamedTuple):
    rows: float
    total: float
    squares: float

    @classmethod
    def of(cls, join: Join) -> "Reward":
        """Without what recovery spent on exploring."""
        if join.watch and join.watch.reward:
            mean, error = join.watch.reward
            return cls(join.rows, join.rows * mean, join.rows * (mean**2 + join.rows * error**2))
        return cls(join.rows, join.reward_sum, join.profile.reward_squares if join.profile else 0)

    @classmethod
    def pooled(cls, parts: Sequence["Reward"]) -> "Reward":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def variance(self) -> float:
        return max(self.squares / self.rows - self.mean**2, 0)

    @property
    def error(self) -> float:
        return float((self.variance / self.rows) ** 0.5)

    def shortfall(self, usual: "Reward", share: float, floor: float = 0) -> float:
        """By how many standard errors it lies below this share of the usual, both counted from `floor`."""
        variance = max(self.variance, share * usual.variance, 1e-4 * (usual.mean - floor) ** 2) / self.rows
        gap = share * (usual.mean - floor) - (self.mean - floor)
        return float(gap / ((variance + (share * usual.error) ** 2) ** 0.5 or 1))


@dataclass
class Drop:
    start: datetime
    level: Level
    usual: Reward
    floor: float
    back_at: float  # the share of the usual reward at which it is over
    why: str
    windows: list[Join] = field(default_factory=list)
    over: bool = False

    @property
    def model_id(self) -> str | None:
        return watch_of(self.windows[0]).model_id


def drops(state: State, span: Span = ALL_TIME) -> list[Drop]:
    found: list[Drop] = []
    joins: list[Join] = []  # outside any drop
    rewards: list[Reward] = []
    by_start: dict[datetime, Reward] = {}
    rule = None
    for join in {each.join.id: each.join for each in state.usable(span) if each.join.rows}.values():
        if rule and join.reward_rule not in (None, rule):  # rewards by another rule are no measure
            joins, rewards, by_start = [], [], {}
            if found:
                found[-1].over = True
        rule = join.reward_rule or rule
        earlier = [by_start[join.start - back] for back in _PERIODS if join.start - back in by_start]
        drop = found[-1] if found and not found[-1].over else None
        if drop:
            drop.windows.append(join)
            drop.over = _is_back(drop, earlier) or len(drop.windows) >= NEW_NORMAL
            if not drop.over:
                if drop.level == "warning" and (
                    worse := _drop([*joins, join], [*rewards, Reward.of(join)], earlier)
                ):
                    drop.level, drop.why = worse.level, worse.why
                continue
            if len(drop.windows) >= NEW_NORMAL:
                joins, rewards, by_start = [], [], {}
        joins.append(join)
        rewards.append(Reward.of(join))
        if not drop and (drop := _drop(joins, rewards, earlier)):
            found.append(drop)
            del joins[-len(drop.windows) :], rewards[-len(drop.windows) :]
        else:
            by_start[join.start] = rewards[-1]
    return found


def chosen_by_hand(state: State, drop: Drop) -> bool:
    """Whether it began as a forced deploy or a rollback took effect."""
    forced = {each.serving.live for each in state.deployments if each.cause in ("force", "rollback")}
    before = [each.join for each in state.usable(Span(start=EPOCH, end=drop.start)) if each.join.rows][-1]
    return (
        drop.model_id in {None if each == BASELINE else each for each in forced}
        and watch_of(before).model_id != drop.model_id
    )


def watch_of(join: Join) -> WindowStats:
    return join.watch or WindowStats()


def _drop(joins: Sequence[Join], rewards: Sequence[Reward], earlier: Sequence[Reward]) -> Drop | None:
    """One that ends with the last of these. `earlier` is the same time a day and a week before."""
    for count in (count for count in POOLED if count < len(rewards)):
        now = Reward.pooled(rewards[-count:])
        usual = _usual(
            joins[-count - USUAL_WINDOWS : -count], rewards[-count - USUAL_WINDOWS : -count], count
        )
        if now.mean >= usual.mean:
            return None
        usual = min([usual, *earlier], key=lambda each: each.mean + 2 * each.error)
        # A cost that doubles counts as a reward that halves.
        floor = 0 if usual.mean > 0 else usual.mean - max(-2 * usual.mean, usual.variance**0.5 / 2)
        if usual.mean <= floor or now.shortfall(usual, 0.9, floor) < SURE:
            continue
        level: Level = "alarm"
        edge = watch_of(joins[-1]).edge
        if watch_of(joins[-1]).changes:
            why = "a feature has changed"
        elif now.shortfall(usual, 0.8, floor) >= SURE and edge and edge[0] + SURE * edge[1] < 0.25:
            why = "the model no longer tells good actions from bad, so the world has likely changed"
        elif now.shortfall(usual, 0.5, floor) >= SURE:
            why = "the world or the model has changed"
        elif len(past := rewards[-count - USUAL_WINDOWS : -count]) >= 3 and all(
            now.shortfall(each, 0.75, floor) >= SURE for each in past
        ):
            why = "the world, the model or the time of day has changed"
            level = (
                "alarm" if joins[-count].start - joins[-count - len(past)].start >= _PERIODS[0] else "warning"
            )
        else:
            continue
        back_at = min(max((1 + (now.mean - floor) / (usual.mean - floor)) / 2, 0.75), 0.9)
        if watch_of(joins[-1]).changes:  # a model that has learned to do without a feature mends nothing
            back_at = 0.9
        return Drop(joins[-count].start, level, usual, floor, back_at, why, list(joins[-count:]))
    return None


def _usual(joins: Sequence[Join], before: Sequence[Reward], count: int) -> Reward:
    """Of the last few windows, without those of a weaker model; or of more, if those are thin."""
    last = zip(joins[-3 * count :], before[-3 * count :], strict=True)
    own = Reward.pooled(
        [each for join, each in last if watch_of(join).model_id == watch_of(joins[-1]).model_id]
    )
    recent = Reward.pooled(before[-3 * count :])
    recent = own if own.mean - SURE * own.error > recent.mean else recent
    return recent if recent.error < 0.1 * abs(recent.mean) else Reward.pooled(before)


def _is_back(drop: Drop, earlier: Sequence[Reward]) -> bool:
    usual = min([drop.usual, *earlier], key=lambda each: each.mean + 2 * each.error)
    pools = (Reward.pooled([Reward.of(join) for join in drop.windows[-count:]]) for count in POOLED)
    return any(
        now.shortfall(usual, drop.back_at, drop.floor) <= 0 and now.shortfall(usual, 0.5, drop.floor) < -2
        for now in pools
    )
