"""Findings about the loop itself: whether it runs, and whether new models get served."""

from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile

from banditflow.config.experiment import last_closed_window, latest_end, windows_of
from banditflow.messages.message import Message
from banditflow.store.ledger.records import Deployment, Finding
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import EPOCH

PATIENCE = 3  # windows or verdicts before a standstill is a finding; and one more canary


def is_stale(store: Store, joined_until: datetime) -> bool:
    """Return whether PATIENCE windows have closed since this time."""
    window = last_closed_window(store.experiment, store.clock())
    for _ in range(PATIENCE - 1):
        window = windows_of(store.experiment).last_ended(window.start)
    return joined_until < window.end


def progress_findings(store: Store, state: State, joined_until: datetime | None) -> Iterator[Finding]:
    """Yield the findings about excluded data, standstills, failures and overdue joins."""
    yield from _excluded(store, state)
    yield from _standing_still(store, state)
    yield from _failures(state)
    if joined_until and store.experiment.schedule and is_stale(store, joined_until):
        yield Finding(kind="overdue", level="alarm", messages=[Message.of("overdue")], since=joined_until)


def _warning(kind: str, subject: str, since: datetime, message: Message) -> Finding:
    return Finding(kind=kind, level="warning", messages=[message], since=since, subject=subject)


def _excluded(store: Store, state: State) -> Iterator[Finding]:
    if live := state.models.get(state.serving.live or ""):
        if excluded := next(filter(None, map(state.exclusion_in, live.learned)), None):
            message = Message.of("learned_excluded", model_id=live.id, span=excluded.span)
            yield _warning("excluded_data", "", excluded.start, message)
        if state.learned_erased(live):
            message = Message.of("learned_erased", model_id=live.id)
            yield _warning("excluded_data", "erasure", live.learned_until, message)
    # An exclusion of the future is refused, but a store may hold one already.
    last = max(state.excluded, key=lambda exclusion: exclusion.end, default=None)
    if last and last.end > store.clock() and last.end > latest_end(store.experiment, store.clock()):
        messages = [Message.of("future_excluded", span=last.span)]
        since = last.at or min(last.start, store.clock())
        yield Finding(kind="excluded_data", subject="future", level="alarm", messages=messages, since=since)


def _standing_still(store: Store, state: State) -> Iterator[Finding]:
    if (freeze := state.freeze) and _has_lasted(store, state, freeze):
        reason = Message.of("in_brackets", text=freeze.message or freeze.text) if freeze.reason else None
        yield _warning("frozen", "", freeze.at, Message.of("frozen", reason=reason))
    if state.serving.frozen or not (changes := state.live_period):
        return
    if (first := changes[-1]).cause == "rollback" and _has_lasted(store, state, first):
        revision = first.serving.revision
        was_proposed = any(approval.against_revision >= revision for approval in state.approvals.values())
        message = Message.of("no_model_approved" if was_proposed else "no_model_passes")
        yield _warning("stalled", "rollback", first.at, message)
    ended = [change for change in changes if change.rulings and change.rulings[0].action == "end_canary"]
    # A canary that trails is no loss: a model that has learned all there is sees many of them.
    undecided = list(takewhile(lambda change: change.rulings[0].canary_end == "ran_out", ended))
    if len(undecided) > PATIENCE:
        message = Message.of("canaries_undecided", count=len(undecided))
        yield _warning("stalled", "canaries", undecided[-1].at, message)


def _has_lasted(store: Store, state: State, change: Deployment) -> bool:
    verdicts = sum(past.against_revision >= change.serving.revision for past in state.evaluations.values())
    return verdicts >= PATIENCE or store.clock() - change.at >= PATIENCE * windows_of(store.experiment).usual


def _failures(state: State) -> Iterator[Finding]:
    ended = [job for job in state.jobs.values() if job.outcome in ("succeeded", "failed")]
    last_of_step = {job.output.partition("-")[0]: job for job in ended if job.output not in state.trials}
    for step, job in last_of_step.items():
        if job.outcome == "failed":
            message = Message.of("job_failed", output=job.output, error=job.error)
            yield _warning("stalled", step, job.started, message)
    started = {job.output: job.started for job in state.jobs.values()}
    newest = next(reversed(state.trials.values()), None)
    for trial in state.trials.values():
        if newest and (trial.state == "paused" or (trial.state, trial.cycle) == ("error", newest.cycle)):
            code = "trial_failed" if trial.state == "error" else "trial_paused"
            message = Message.of(code, label=trial.label, error=trial.error)
            since = started.get(trial.id) or max(started.values(), default=EPOCH)
            yield _warning("stalled", f"trial {trial.label}", since, message)
