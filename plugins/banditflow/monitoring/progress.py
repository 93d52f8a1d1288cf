"""Findings about the loop itself: whether it runs, and gets anywhere."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from itertools import takewhile

from banditflow.config.experiment import last_closed_window, latest_end, windows_of
from banditflow.evaluation.gate import RAN_OUT
from banditflow.evaluation.messages import END_CANARY
from banditflow.store.ledger.records import Deployment, Finding
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import EPOCH, show_time

PATIENCE = 3  # periods or verdicts; and one more canary
_CANARY_ENDED = re.compile(f"^{END_CANARY}|Its canary ends")  # as earlier releases put it
_warning = partial(Finding, level="warning")


def is_stale(store: Store, joined_until: datetime) -> bool:
    """Whether PATIENCE windows have closed since."""
    window = last_closed_window(store.experiment, store.clock())
    for _ in range(PATIENCE - 1):
        window = windows_of(store.experiment).last_ended(window.start)
    return joined_until < window.end


def overdue(store: Store, since: datetime) -> Iterator[Finding]:
    if store.experiment.schedule and is_stale(store, since):
        sentence = (
            f"Nothing is joined after {show_time(since)}, so nothing is learned or checked. "
            "Is the DAG paused, or red? Unpause it, or read its last failed task's log."
        )
        yield Finding(kind="overdue", level="alarm", sentence=sentence, since=since)


def progress_findings(store: Store, state: State) -> Iterator[Finding]:
    yield from _excluded(state)
    yield from _excluded_future(store, state)
    yield from _standing_still(store, state)
    yield from _failures(state)


def _excluded(state: State) -> Iterator[Finding]:
    live = state.models.get(state.serving.live or "")
    if excluded := next(filter(None, map(state.exclusion_in, live.learned if live else ())), None):
        sentence = (
            f"The live model {state.serving.live} learned {excluded.span}, which has been excluded. "
            "Roll back, or let a run train and deploy one without it."
        )
        yield _warning(kind="excluded_data", sentence=sentence, since=excluded.start)
    if live and state.learned_erased(live):
        sentence = (
            f"The live model {live.id} learned from units that have been erased. The next run replaces it, "
            "unless the experiment is frozen or the new model is rejected: then deploy that by force."
        )
        yield _warning(kind="excluded_data", subject="erasure", sentence=sentence, since=live.learned_until)


def _excluded_future(store: Store, state: State) -> Iterator[Finding]:
    """Such an exclusion is refused, but a store may hold one already."""
    last = max(state.excluded, key=lambda exclusion: exclusion.end, default=None)
    if last and last.end > store.clock() and last.end > latest_end(store.experiment, store.clock()):
        sentence = (
            f"{last.span} is excluded, which reaches into the future, so new windows in it are not learned. "
            "Undo the exclusion for the time that was not meant: `banditflow exclude --undo`, or the form."
        )
        since = last.at or min(last.start, store.clock())
        yield Finding(kind="excluded_data", subject="future", level="alarm", sentence=sentence, since=since)


def _standing_still(store: Store, state: State) -> Iterator[Finding]:
    def has_lasted(change: Deployment) -> bool:
        verdicts = [
            each for each in state.evaluations.values() if each.against_revision >= change.serving.revision
        ]
        return (
            len(verdicts) >= PATIENCE
            or store.clock() - change.at >= PATIENCE * windows_of(store.experiment).usual
        )

    changes = state.deployments
    freeze = next((each for each in reversed(changes) if each.cause == "freeze"), None)
    if state.serving.frozen and freeze and has_lasted(freeze):
        why = f" ({freeze.reason})" if freeze.reason else ""
        sentence = (
            f"The experiment has been frozen since {show_time(freeze.at)}{why}, "
            "so no new model is served. "
            "Unfreeze it once the cause has passed."
        )
        yield _warning(kind="frozen", sentence=sentence, since=freeze.at)
    first = next(
        (n + 1 for n in reversed(range(len(changes))) if changes[n].serving.live != state.serving.live), 0
    )
    if not (reign := changes[first:]) or state.serving.frozen:
        return
    if reign[0].cause == "rollback" and has_lasted(reign[0]):
        revision = reign[0].serving.revision
        advice = "New ones may still learn the bad data: read their verdicts, and exclude it."
        if any(approval.against_revision >= revision for approval in state.approvals.values()):
            advice = "One goes live only once its proposal is approved under Required Actions."
        sentence = f"No new model has gone live since the rollback at {show_time(reign[0].at)}. {advice}"
        yield _warning(kind="stalled", subject="rollback", sentence=sentence, since=reign[0].at)
    ended = [each for each in reversed(reign) if each.cause == "gate" and _CANARY_ENDED.search(each.reason)]
    # One that trails is no loss: a model that has learned all there is sees many of them.
    if len(undecided := list(takewhile(lambda each: RAN_OUT in each.reason, ended))) > PATIENCE:
        sentence = (
            f"{len(undecided)} canaries in a row have ended undecided since {show_time(undecided[-1].at)}. "
            "Windows are likely too thin to prove a small gain: lengthen gate.canary, or the period."
        )
        yield _warning(kind="stalled", subject="canaries", sentence=sentence, since=undecided[-1].at)


def _failures(state: State) -> Iterator[Finding]:
    jobs = [job for job in state.jobs.values() if job.outcome in ("succeeded", "failed")]
    for step, job in {
        job.output.partition("-")[0]: job for job in jobs if job.output not in state.trials
    }.items():
        if job.outcome == "failed":
            sentence = (
                f"{job.output} failed at {show_time(job.started)}: {job.error} Its task's log has more."
            )
            yield _warning(kind="stalled", subject=step, sentence=sentence, since=job.started)
    started = {job.output: job.started for job in state.jobs.values()}
    newest = next(reversed(state.trials.values()), None)
    for trial in state.trials.values():
        if newest and (trial.state == "paused" or (trial.state, trial.cycle) == ("error", newest.cycle)):
            what = f"failed: {trial.error}" if trial.state == "error" else "is paused. Resume it."
            since = started.get(trial.id) or max(started.values(), default=EPOCH)
            yield _warning(
                kind="stalled",
                subject=f"trial {trial.label}",
                sentence=f"The trial {trial.label} {what}",
                since=since,
            )
