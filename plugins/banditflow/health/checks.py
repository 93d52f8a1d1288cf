"""Checks that keep bad data from being learned. Each finding gives its figure and its limit."""

from typing import NamedTuple

from banditflow.config.health import Check
from banditflow.errors import DataError
from banditflow.health import lost_rewards
from banditflow.health.earlier_decisions import traced
from banditflow.health.probabilities import check_probabilities
from banditflow.jobs.join.amounts import read_amounts
from banditflow.jobs.join.spec import JoinResult, JoinSpec
from banditflow.monitoring.window_stats import Sample
from banditflow.store.ledger.profile import Lateness
from banditflow.store.ledger.records import Join, WindowStats
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.row_files import MALFORMED_FILE
from banditflow.store.rows import RowRange
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

MIN_EXPECTED = 20  # with fewer rewards than this, a shortfall may be chance
BASELINE_REWARDS = 100
MIN_WITNESSES = 5


class Checked(NamedTuple):
    problems: dict[Check, str]
    watch: WindowStats | None
    lateness: dict[str, Lateness]


def check_join(store: Store, state: State, spec: JoinSpec, result: JoinResult, manifest: Manifest) -> Checked:
    experiment, window = store.experiment, spec.window
    sample = Sample(store, state, RowRange(output=manifest.id, start=window.start, end=window.end))
    watch = sample.watch() if result.rows else None
    as_joined = read_amounts(store.root, manifest)
    amounts = traced(store, state, spec, as_joined)
    findings: dict[Check, str | None] = {
        "malformed": _unread(spec)
        or _malformed(store, result, manifest)
        or lost_rewards.malformed(experiment, result, as_joined),
        "late": lost_rewards.late(experiment, state, spec, amounts),
        "unplaced": lost_rewards.unplaced(experiment, amounts),
        "conflicts": _conflicts(store, result),
        "ambiguous": lost_rewards.ambiguous(experiment, amounts),
        "match_rate": _match_rate(store, state, window, result, watch)
        or _only_zeros(store, state, window, result),
    }
    try:
        findings["probabilities"] = check_probabilities(store, state, sample) if result.rows else None
    except DataError as error:  # a finding can be overridden; an error would block this window for good
        findings["probabilities"] = f"The logged probabilities cannot be checked: {error}"
    problems = {check: finding for check, finding in findings.items() if finding}
    return Checked(problems, watch, lost_rewards.lateness(spec, amounts))


def _unread(spec: JoinSpec) -> str | None:
    """No share can be put on lines that nobody can count."""
    if not (files := [file for file in spec.files if file.unread]):
        return None
    more = f", and {len(files) - 1:,} more files cannot be read whole" * (len(files) > 1)
    return f"{files[0].name} {files[0].unread}{more}, so any number of lines may be missing."


def _malformed(store: Store, result: JoinResult, manifest: Manifest) -> str | None:
    """A line with a readable time counts in its own window; one without, against all the lines read."""
    counts, limit = result.counts, store.experiment.health.max_malformed
    read = sum(counts.values()) - counts["blank"] + result.run_together
    own = (
        read
        - counts["decisions_outside_window"]
        - counts["rewards_outside_window"]
        - result.malformed_outside
    )
    bad, lines = counts["malformed"] + result.run_together - result.malformed_outside, read
    if result.malformed_inside > limit * own:
        lines = own
    if bad <= limit * lines:
        return None
    return (
        f"{bad:,} of {lines:,} lines ({bad / lines:.1%}) are malformed, above "
        f"health.max_malformed ({limit:.1%}). "
        f"Most often, {result.commonest_fault}. "
        + "Some hold several objects: end each with a newline. " * bool(result.run_together)
        + f"All are listed in the store, in {manifest.path(MALFORMED_FILE)}."
    )


def _conflicts(store: Store, result: JoinResult) -> str | None:
    conflicting, limit = result.counts["decisions_conflicting"], store.experiment.health.max_conflicting
    decisions = conflicting + result.rows
    if decisions < MIN_EXPECTED or conflicting <= limit * decisions:
        return None
    return (
        f"{conflicting:,} of {decisions:,} decisions ({conflicting / decisions:.1%}) share their event_id "
        f"with a different decision and are set aside, above health.max_conflicting ({limit:.1%}). "
        "Give each decision an event_id of its own, and name the customer in unit_id."
    )


def _match_rate(
    store: Store, state: State, window: Span, result: JoinResult, watch: WindowStats | None
) -> str | None:
    """Against the latest healthy windows. Silent windows add up, so that low traffic is watched too."""
    rows, usual_rows, usual_matched = result.rows, 0, 0
    for segment in reversed(earlier := state.usable(Span(start=EPOCH, end=window.start))):
        if not (result.matched or usual_matched or segment.join.matched):
            rows += segment.join.rows
        elif usual_matched < BASELINE_REWARDS:
            usual_rows, usual_matched = usual_rows + segment.join.rows, usual_matched + segment.join.matched
    if not result.rows or usual_matched < MIN_EXPECTED:
        return None
    usual, limit = usual_matched / usual_rows, store.experiment.health.min_match_ratio
    if usual * rows < MIN_EXPECTED or result.matched >= limit * usual * rows:
        return None
    if _world_changed(result, watch, [segment.join for segment in earlier], usual, limit):
        return None
    return (
        "The "
        f"{'match rate has collapsed' if result.matched else 'reward feed looks dead'}: "
        f"{result.matched:,} of "
        f"{rows:,} decisions ({result.matched / rows:.1%}) got a reward, against {usual:.1%} before. "
        f"health.min_match_ratio ({limit:g}) asks for at least {limit * usual:.1%}."
    )


def _only_zeros(store: Store, state: State, window: Span, result: JoinResult) -> str | None:
    """A feed that reports every decision has died if it stops reporting anything but 0."""
    if not result.matched or any(result.reward_range) or not store.experiment.health.min_match_ratio:
        return None
    earlier = [each.join for each in state.usable(Span(start=EPOCH, end=window.start)) if each.join.rows][-3:]
    total = sum(join.reward_sum for join in earlier)
    squares = sum(join.profile.reward_squares for join in earlier if join.profile)
    if total <= 0 or not squares:
        return None
    paid = total**2 / squares  # at most as many as were not 0
    if min(paid, expected := paid / sum(join.rows for join in earlier) * result.rows) < MIN_EXPECTED:
        return None
    return (
        f"The reward feed looks dead: all {result.matched:,} rewards are 0, where {expected:,.0f} should pay."
    )


def _world_changed(
    result: JoinResult, watch: WindowStats | None, earlier: list[Join], usual: float, limit: float
) -> bool:
    """A failing feed loses the rewards of all actions alike. In a changed world, explored ones still earn."""
    if not watch or result.matched < MIN_WITNESSES:
        return False
    seen = [
        each.watch.uniform_matches for each in earlier[-24:] if each.watch and each.watch.uniform_matches[0]
    ]
    before = min([usual, *(share + 2 * error for share, error in seen)])
    (share, error), rate = watch.uniform_matches, result.matched / result.rows
    as_explored = (1 - watch.explore) * usual + watch.explore * before
    return rate >= limit * as_explored or share - 2 * error > 2 * before * rate / usual
