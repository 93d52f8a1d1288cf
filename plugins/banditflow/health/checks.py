"""Run the health checks on a new join. A check that fails keeps the window from being learned."""

import math
from typing import NamedTuple

import numpy as np

from banditflow.config.health import Check
from banditflow.errors import DataError
from banditflow.evaluation.variance import Totals
from banditflow.features.arrays import Mask
from banditflow.health import lost_rewards
from banditflow.jobs.join.amounts import read_amounts
from banditflow.jobs.join.spec import JoinResult, JoinSpec
from banditflow.learners.base import Examples
from banditflow.learners.policy import ModelPolicy, Policy, UniformPolicy, joint_probabilities
from banditflow.learners.share_limits import groups_of, scaled
from banditflow.messages.message import Message
from banditflow.monitoring.joins import MIN_EVENTS, USUAL_WINDOWS, reward_totals
from banditflow.monitoring.window_stats import WindowSample
from banditflow.store.batch_limits import BatchLimits, batch_limits_at
from banditflow.store.ledger.join_stats import WindowStats
from banditflow.store.ledger.profile import Lateness
from banditflow.store.ledger.records import BASELINE, Join, Serving
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.rows import MALFORMED_FILE, RowRange, Rows
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span

BASELINE_REWARDS = 100  # earlier windows are pooled for the usual match rate until they have this many
MIN_MATCHED = 5  # rewarded decisions, to tell a drift from a failing feed
SAMPLED_ROWS = 200  # whose probabilities are recomputed


class HealthReport(NamedTuple):
    """The failed checks of a join, and the statistics that were measured on the way."""

    problems: dict[Check, list[Message]]
    stats: WindowStats | None
    lateness: dict[str, Lateness]


def check_join(
    store: Store, state: State, spec: JoinSpec, result: JoinResult, manifest: Manifest
) -> HealthReport:
    """Run every health check on a join's output."""
    experiment, window = store.experiment, spec.window
    sample = WindowSample(store, state, RowRange(output=manifest.id, start=window.start, end=window.end))
    stats = _window_stats(store, state, window, result, sample) if result.rows else None
    as_joined = read_amounts(store.root, manifest)
    amounts = lost_rewards.trace_unmatched(store, state, spec, as_joined)
    problems: dict[Check, list[Message]] = {
        "malformed": _unread_files(spec)
        or _malformed(store, result, manifest)
        or lost_rewards.malformed(experiment, result, as_joined),
        "late": lost_rewards.late(experiment, state, spec, amounts),
        "unplaced": lost_rewards.unplaced(experiment, spec, amounts),
        "conflicts": _conflicts(store, result),
        "ambiguous": lost_rewards.ambiguous(experiment, spec, amounts),
        "match_rate": _match_rate(store, state, window, result, stats)
        or _only_zeros(store, state, window, result, stats),
    }
    try:
        problems["probabilities"] = _wrong_probabilities(store, state, sample) if result.rows else []
    except DataError as error:  # a person can ignore a check, but an error would block this window for good
        problems["probabilities"] = [Message.of("unchecked_probabilities", error=str(error))]
    failed = {check: messages for check, messages in problems.items() if messages}
    return HealthReport(failed, stats, lost_rewards.lateness(spec, amounts))


def _window_stats(
    store: Store, state: State, window: Span, result: JoinResult, sample: WindowSample
) -> WindowStats | None:
    """Return the window's statistics, without any parts of the reward.

    A join that only closes a metric reuses the earlier ones, since the model that served may be gone by now.
    """
    for join in state.windows(window):
        if join.open_metrics and (join.span, join.rows_digest) == (window, result.rows_digest):
            return join.watch
    return sample.plain_stats() if store.experiment.rewards.weights else sample.stats()


def _share_kept(stats: WindowStats | None) -> float:
    """Return the share of the plain rewards that is left, since a model may give some up for a part."""
    return 1 if not stats or stats.kept is None else stats.kept


def _unread_files(spec: JoinSpec) -> list[Message]:
    """Fail if a file cannot be read whole, since nobody can count its lines."""
    if not (files := [file for file in spec.files if file.unread]):
        return []
    code = "unread_files" if files[1:] else "unread_file"
    return [Message.of(code, file=files[0].name, fault=files[0].unread, others=len(files) - 1)]


def _malformed(store: Store, result: JoinResult, manifest: Manifest) -> list[Message]:
    """Check the share of malformed lines. Those without a readable time count against all lines read."""
    counts, limit = result.counts, store.experiment.health.max_malformed
    read = sum(counts.values()) - counts["blank"] + result.run_together
    outside = counts["decisions_outside_window"] + counts["rewards_outside_window"] + result.malformed_outside
    bad = counts["malformed"] + result.run_together - result.malformed_outside
    inside = read - outside
    lines = inside if result.malformed_inside > limit * inside else read
    if bad <= limit * lines:
        return []
    figures = {"malformed": bad, "lines": lines, "share": bad / lines, "limit": limit}
    messages = [Message.of("malformed_lines", fault=result.commonest_fault, **figures)]
    if result.run_together:
        messages.append(Message.of("lines_run_together"))
    return [*messages, Message.of("listed_in", path=manifest.path(MALFORMED_FILE))]


def _conflicts(store: Store, result: JoinResult) -> list[Message]:
    conflicting, limit = result.counts["decisions_conflicting"], store.experiment.health.max_conflicting
    decisions = conflicting + result.rows
    if decisions < MIN_EVENTS or conflicting <= limit * decisions:
        return []
    figures = {"conflicting": conflicting, "decisions": decisions, "share": conflicting / decisions}
    return [Message.of("conflicting_decisions", limit=limit, **figures)]


def _match_rate(
    store: Store, state: State, window: Span, result: JoinResult, stats: WindowStats | None
) -> list[Message]:
    """Check the share of rewarded decisions against recent windows. Silent windows add up."""
    rows, usual_rows, usual_matched, expected = result.rows, 0, 0, 0.0
    earlier = state.usable(Span(start=EPOCH, end=window.start))
    kept = _share_kept(stats)
    for segment in reversed(earlier):
        if not (result.matched or usual_matched or segment.join.matched):
            rows += segment.join.rows
        elif usual_matched < BASELINE_REWARDS:
            usual_rows += segment.join.rows
            usual_matched += segment.join.matched
            expected += kept * segment.join.matched
            kept *= _share_kept(segment.join.watch)
    if not result.rows or usual_matched < MIN_EVENTS:
        return []
    usual_rate, limit = expected / usual_rows, store.experiment.health.min_match_ratio
    if usual_rate * rows < MIN_EVENTS or result.matched >= limit * usual_rate * rows:
        return []
    if _is_drift(result, stats, [segment.join for segment in earlier], usual_rate, limit):
        return []
    code = "match_rate_collapsed" if result.matched else "feed_dead"
    figures = {"matched": result.matched, "rows": rows, "share": result.matched / rows}
    return [Message.of(code, usual=usual_rate, limit=limit, least=limit * usual_rate, **figures)]


def _only_zeros(
    store: Store, state: State, window: Span, result: JoinResult, stats: WindowStats | None
) -> list[Message]:
    """Check for a feed that reports every decision, but has stopped reporting anything but 0."""
    if not result.matched or any(result.reward_range) or not store.experiment.health.min_match_ratio:
        return []
    earlier = [segment.join for segment in state.usable_with_rows(Span(start=EPOCH, end=window.start))[-3:]]
    totals = [reward_totals(join) for join in earlier if join.profile]
    if not totals or (usual := Totals.pooled(totals)).total <= 0:
        return []
    expected = usual.event_rate * result.rows
    expected *= _share_kept(stats) * math.prod(_share_kept(join.watch) for join in earlier)
    if min(usual.events, expected) < MIN_EVENTS:
        return []
    return [Message.of("only_zeros", matched=result.matched, expected=expected)]


def _is_drift(
    result: JoinResult, stats: WindowStats | None, earlier: list[Join], usual_rate: float, limit: float
) -> bool:
    """Return whether explored actions still earn, which tells a changed world from a failing feed."""
    if not stats or result.matched < MIN_MATCHED:
        return False
    matches = [join.watch.uniform_matches for join in earlier[-USUAL_WINDOWS:] if join.watch]
    uniform_rate = min([usual_rate, *(share + 2 * error for share, error in matches if share)])
    share, error = stats.uniform_matches
    rate = result.matched / result.rows
    expected_rate = (1 - stats.explore) * usual_rate + stats.explore * uniform_rate
    return rate >= limit * expected_rate or share - 2 * error > 2 * uniform_rate * rate / usual_rate


def _matches_models(examples: Examples, serving: Serving, sample: WindowSample, batch: BatchLimits) -> Mask:
    """Return whether each logged probability is what the models give under these share limits."""
    contexts, max_share = examples.contexts, batch.max_share
    policies: list[tuple[Policy, float]] = []
    for model_id, share in serving.shares.items():
        model, prices = sample.load(model_id), batch.prices.get(model_id or "")
        limited = (
            model.limited_to(max_share, prices)
            if isinstance(model, ModelPolicy)
            else UniformPolicy(max_share)
        )
        policies.append((limited, share))
    joint = joint_probabilities(policies, contexts, serving.explore, max_share)
    recomputed = scaled(joint, groups_of(contexts, max_share), max_share, batch.scales).sum(axis=1)
    taken = recomputed[np.arange(len(examples)), examples.chosen]
    return np.asarray(np.isclose(taken, examples.probability, rtol=0.01, atol=1e-6))


def _reproduced(store: Store, rows: Rows, serving: Serving, sample: WindowSample) -> Mask:
    """Return which rows agree under any limits that may have applied, since logs do not name them."""
    examples, agree = rows.examples(), np.zeros(len(rows), bool)
    trained = [
        model.prices.limits for model in map(sample.load, serving.shares) if isinstance(model, ModelPolicy)
    ]
    distinct = {str(limits): limits for limits in (store.experiment.max_share, *trained, {})}
    for max_share in distinct.values():
        agree |= _matches_models(examples, serving, sample, BatchLimits(max_share=max_share))
    times = rows.table["time_ms"].to_numpy()
    for time_ms in set(times[~agree].tolist()):
        for batch in batch_limits_at(store.root, time_ms):
            agree |= (times == time_ms) & _matches_models(examples, serving, sample, batch)
    return agree


def _wrong_probabilities(store: Store, state: State, sample: WindowSample) -> list[Message]:
    """Ask the logged models again for a sample of the rows, and compare their probabilities."""
    if not state.models:
        return []
    rows = sample.subsample(SAMPLED_ROWS)
    model_ids, revisions = rows.table["model_id"].to_pylist(), rows.table["revision"].to_pylist()
    sources = list(zip(model_ids, revisions, rows.are_shortlisted.tolist(), strict=True))
    checked = wrong = 0
    for model_id, revision, is_shortlisted in set(sources):
        serving = Serving(live=model_id) if revision is None else sample.served.get(revision, Serving())
        if is_shortlisted and model_id in serving.models:  # the model that made a shortlist chose alone
            serving = Serving(live=model_id, explore=serving.explore)
        shares = serving.shares
        # Skip unknown models, and mixtures with the baseline rule, whose exploration is not on record.
        if model_id in serving.models and {*serving.models} <= state.models.keys() and BASELINE not in shares:
            is_served = [source == (model_id, revision, is_shortlisted) for source in sources]
            agree = _reproduced(store, rows.where(np.array(is_served)), serving, sample)
            checked += len(agree)
            wrong += int(np.count_nonzero(~agree))
    limit = store.experiment.health.max_wrong_probabilities
    if wrong <= limit * checked:
        return []
    figures = {"wrong": wrong, "checked": checked, "share": wrong / checked}
    return [Message.of("wrong_probabilities", limit=limit, **figures)]
