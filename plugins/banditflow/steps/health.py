"""Checks that keep bad data from being learned. Each finding gives its figure and its limit."""

from functools import cache, partial

import numpy as np

from banditflow.config.experiment import earliest_reward
from banditflow.config.health import Check
from banditflow.errors import DataError
from banditflow.jobs.join import MALFORMED_FILE, JoinResult, JoinSpec
from banditflow.store.ledger.records import BASELINE
from banditflow.store.ledger.state import State
from banditflow.store.models import load_chooser
from banditflow.store.outputs import Manifest
from banditflow.store.rows import Part, read_rows
from banditflow.store.store import Store
from banditflow.times import EPOCH, Span, show_duration

MIN_EXPECTED = 20  # with fewer rewards than this, a shortfall may be chance
BASELINE_REWARDS = 100
SAMPLED_ROWS = 200


def check_join(
    store: Store, state: State, spec: JoinSpec, result: JoinResult, manifest: Manifest
) -> dict[Check, str]:
    window = spec.window
    findings: dict[Check, str | None] = {
        "malformed": _unread(spec) or _malformed(store, result, manifest),
        "late": _late(store, result),
        "match_rate": _match_rate(store, state, window, result),
    }
    try:
        findings["probabilities"] = _probabilities(store, state, window, manifest) if result.rows else None
    except DataError as error:  # a finding can be overridden; an error would block this window for good
        findings["probabilities"] = f"The logged probabilities cannot be checked: {error}"
    return {check: finding for check, finding in findings.items() if finding}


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


def _late(store: Store, result: JoinResult) -> str | None:
    experiment, late, early = store.experiment, result.counts["rewards_late"], result.counts["rewards_early"]
    missed, limit = late + early, experiment.health.max_late
    rewards = missed + result.counts["rewards_used"]
    if rewards < MIN_EXPECTED or missed <= limit * rewards:
        return None
    causes = {
        f"came after rewards.wait ({show_duration(experiment.rewards.wait)})": late,
        f"are stamped over {show_duration(earliest_reward(experiment))} before their decision": early,
    }
    return (
        f"{missed:,} of {rewards:,} rewards ({missed / rewards:.1%}) "
        f"{' or '.join(filter(causes.get, causes))}, above health.max_late ({limit:.1%})."
        + " Check the clock, time zone and unit of their timestamps, or raise join.lookback."
        * bool(early)
    )


def _match_rate(store: Store, state: State, window: Span, result: JoinResult) -> str | None:
    """Against the latest healthy windows. Silent windows add up, so that low traffic is watched too."""
    rows, usual_rows, usual_matched = result.rows, 0, 0
    for segment in reversed(state.usable(Span(start=EPOCH, end=window.start))):
        if not (result.matched or usual_matched or segment.join.matched):
            rows += segment.join.rows
        elif usual_matched < BASELINE_REWARDS:
            usual_rows, usual_matched = usual_rows + segment.join.rows, usual_matched + segment.join.matched
    if not result.rows or usual_matched < MIN_EXPECTED:
        return None
    usual, limit = usual_matched / usual_rows, store.experiment.health.min_match_ratio
    if usual * rows < MIN_EXPECTED or result.matched >= limit * usual * rows:
        return None
    return (
        "The "
        f"{'match rate has collapsed' if result.matched else 'reward feed looks dead'}: "
        f"{result.matched:,} of "
        f"{rows:,} decisions ({result.matched / rows:.1%}) got a reward, against {usual:.1%} before. "
        f"health.min_match_ratio ({limit:g}) asks for at least {limit * usual:.1%}."
    )


def _probabilities(store: Store, state: State, window: Span, manifest: Manifest) -> str | None:
    """Ask the logged models again, for a sample of the rows that name one of ours."""
    if not state.models:
        return None
    rows = read_rows(
        store, [Part(output=manifest.id, start=window.start, end=window.end)], 100 * SAMPLED_ROWS
    )
    rows = rows.where(np.arange(len(rows)) % (len(rows) // SAMPLED_ROWS + 1) == 0)
    served = {deployment.serving.revision: deployment.serving.shares for deployment in state.deployments}
    sources = list(zip(rows.table["model_id"].to_pylist(), rows.table["revision"].to_pylist(), strict=True))
    load = cache(partial(load_chooser, store.outputs))
    checked = wrong = 0
    for model_id, revision in set(sources):
        shares = {model_id: 1.0} if revision is None else served.get(revision, {})
        # The rule's share of exploration is not on record, so a mixture with it cannot be worked out again.
        if model_id in state.models and model_id in shares and BASELINE not in shares:
            examples = rows.where(np.array([source == (model_id, revision) for source in sources])).examples()
            again = np.sum(
                [share * load(each).probabilities(examples.contexts) for each, share in shares.items()],
                axis=0,
            )
            agree = np.isclose(
                again[np.arange(len(examples)), examples.chosen], examples.probability, rtol=0.01, atol=1e-6
            )
            checked, wrong = checked + len(agree), wrong + int(np.count_nonzero(~agree))
    limit = store.experiment.health.max_wrong_probabilities
    if wrong <= limit * checked:
        return None
    return (
        "The logged model does not reproduce the logged probability of "
        f"{wrong} of {checked} sampled decisions "
        f"({wrong / checked:.1%}), above health.max_wrong_probabilities ({limit:.1%}). "
        "Was the observation or the action changed after the decision?"
    )
