"""Whether the best actions have changed. Only that is a reason to explore, or to leave older rows out.

A base rate, a failing feed and a change all lower the reward. But only after a change do the actions that the
model avoids earn as much as those that it prefers. A window's `edge` is the calibration slope: 1 if the
predicted differences between actions show fully in the rewards, and 0 if not at all. See docs/monitoring.md.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import takewhile

import numpy as np

from banditflow.evaluation.variance import Totals, combined_z_score
from banditflow.monitoring.joins import USUAL_WINDOWS, comparable_joins, stats_of
from banditflow.monitoring.reward_drop import NEW_NORMAL, Drop, adjusted_totals, chosen_by_hand, drops
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import State
from banditflow.times import ALL_TIME, EPOCH, Span

RANKING_ERRORS = 2  # standard errors, for a calibration slope to count against a ranking
MAX_SLOPE_ERROR = 0.4  # a noisier slope is ignored, or two lucky clicks could refute a ranking
# A reward equals that of the avoided actions within this share of the model's lead, or these standard errors.
TOLERANCE_SHARE, TOLERANCE_ERRORS = 0.08, 1.7
EXPLORE_AFTER_COLLAPSE, EXPLORE_AFTER_DROP = 0.9, 0.5  # shares of the decisions
COLLAPSE, NEAR_ZERO = 1 / 3, 1 / 8  # shares of the usual reward
COOLDOWN_WINDOWS = 24  # after exploring, wait this many windows before exploring again


def since_the_change(state: State, span: Span) -> Span:
    """Return the part of the span since the best actions last changed."""
    return Span(start=change.start, end=span.end) if (change := last_change(state, span)) else span


def last_change(state: State, span: Span) -> Drop | None:
    """Return the newest drop that refuted the live model's ranking, starting at the window that did."""
    if span.start != EPOCH:
        return None
    changes = (change_in(state, drop) for drop in reversed(drops(state, span)))
    return next(filter(None, changes), None)


def change_in(state: State, drop: Drop) -> Drop | None:
    """Return the drop from the window that refuted the model's ranking, or None if it is no change.

    A drop that passed under one model is no change. Nor is one under a model that was forced or taken out.
    """
    has_passed = drop.over and stats_of(drop.windows[-1]).model_id == drop.model_id
    if has_passed or drop.model_id in state.rolled_back or chosen_by_hand(state, drop):
        return None
    usual = _usual_slope(_usable_before(state, drop.windows[0])[-USUAL_WINDOWS:])
    change = None
    for join in drop.windows:
        if not (estimate := stats_of(join).edge):
            continue
        slope, error = estimate
        refutes = error < MAX_SLOPE_ERROR and slope + RANKING_ERRORS * error < usual / 2
        if refutes and (not change or _model_learned_since(state, join, change)):
            change = replace(drop, start=join.start)
    return change


def exploring_share(state: State, due: datetime) -> float:
    """Return the share of decisions that should explore, to tell whether a drop is a change.

    Exploration that began by `due` has lasted long enough, and ends.
    """
    drop = next((drop for drop in drops(state)[-1:] if not drop.over), None)
    low = _low_windows(state, drop)
    recent = low[:COOLDOWN_WINDOWS]
    if not low or not stats_of(low[0]).model_id:  # the calibration slope needs logs that name a model
        return 0
    if not (before := _usable_before(state, low[-1])[-NEW_NORMAL:]):
        return 0
    if any(stats_of(join).explore >= EXPLORE_AFTER_DROP / 2 for join in recent):
        return 0
    for past in reversed(state.deployments):
        if past.cause == "recovery" and past.serving.explore and past.at >= recent[-1].start:
            return state.serving.explore if past.at > due else 0
    # Do not explore without any reward, as with a dead feed. `learner.floor` still tries every action.
    if (level := stats_of(low[0]).while_paying) is None or _has_enough_exploration(recent):
        return 0

    modelled = [join for join in before[-3:] if stats_of(join).model_id] or before[-3:]
    usual = drop.usual if drop else Totals.pooled(list(map(adjusted_totals, modelled)))
    # Explore if three windows with some rewards were held back, since nothing is learned until one passes.
    is_stuck = sum(bool(join.failed_checks and join.matched) for join in recent) > 2
    if (
        is_stuck
        or _contradicts_ranking(recent)
        or _fits_a_change(level, adjusted_totals(low[0]).error, usual, before)
    ):
        return EXPLORE_AFTER_COLLAPSE if 0 <= level < COLLAPSE * usual.mean else EXPLORE_AFTER_DROP
    return 0


def _low_windows(state: State, drop: Drop | None) -> list[Join]:
    """Return the windows of a drop that no known change explains, the newest first."""
    dropped = {join.id for join in drop.windows} if drop and not chosen_by_hand(state, drop) else set()
    measured = [
        join.in_total()
        for join in state.windows(ALL_TIME)
        if join.watch and join.span.without(state.excluded)
    ]
    low = takewhile(
        lambda join: join.id in dropped or set(join.failed_checks) == {"match_rate"}, reversed(measured)
    )
    change = drop and change_in(state, drop)
    return [join for join in low if not change or _model_learned_since(state, join, change)]


def _model_learned_since(state: State, join: Join, change: Drop) -> bool:
    """Return whether the join's model had learned data from after the change."""
    model = state.models.get(stats_of(join).model_id or "")
    return bool(model and model.learned_until > change.start)


def _contradicts_ranking(joins: Sequence[Join]) -> bool:
    """Return whether the rows that explored anyway, over several windows, speak against the ranking."""
    slopes = [estimate for join in joins if (estimate := stats_of(join).edge)]
    return (
        len(slopes) > 1
        and combined_z_score([(0.5 - slope) / error for slope, error in slopes]) > RANKING_ERRORS
    )


def _fits_a_change(level: float, error: float, usual: Totals, before: Sequence[Join]) -> bool:
    """Return whether the model's choices earn what its avoided actions once did, or next to nothing."""
    means, rows = np.array([stats_of(join).uniform for join in before]).T
    if not rows.any():
        return level < COLLAPSE * usual.mean
    uniform, other_actions = np.average(means, weights=rows), max(stats_of(before[-1]).menu_size - 1, 1)
    avoided = uniform - (usual.mean - uniform) / other_actions
    variance = usual.variance * (uniform / usual.mean if 0 < uniform < usual.mean else 1) / rows.sum()
    standard_error = (error**2 + variance * (1 + 1 / other_actions) ** 2) ** 0.5
    tolerance = max(TOLERANCE_SHARE * abs(usual.mean - avoided), TOLERANCE_ERRORS * standard_error)
    is_near_zero = level < NEAR_ZERO * usual.mean
    return bool(level <= avoided + tolerance and (level >= avoided - tolerance or is_near_zero))


def _has_enough_exploration(joins: Sequence[Join]) -> bool:
    """Return whether the rows that explored anyway rule a change out, or are enough to learn it from."""
    z_scores, precision = [], 0.0
    for stats in map(stats_of, joins):
        if stats.edge and stats.reversed_edge is not None:
            slope, error = stats.edge
            z_scores.append((slope - stats.reversed_edge) / error)
            precision += (stats.reversed_edge / error) ** 2
    return combined_z_score(z_scores) > RANKING_ERRORS or precision > 100


def _usual_slope(joins: Sequence[Join]) -> float:
    """Return the inverse-variance mean of these windows' slopes and a prior of 1 ± 0.5, capped at 1."""
    slopes = [(1.0, 0.5), *(pair for join in joins if (pair := stats_of(join).edge) and pair[1] > 0)]
    return min(sum(slope / error**2 for slope, error in slopes) / sum(error**-2 for _, error in slopes), 1)


def _usable_before(state: State, join: Join) -> list[Join]:
    return comparable_joins(state, Span(start=EPOCH, end=join.start))
