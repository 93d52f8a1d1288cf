"""Write an ExperimentSummary as the text of `status`. It keeps to one screen; the JSON has more."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import RenderableType

from banditflow.cli.common import console, table
from banditflow.evaluation.rulings import headline_of
from banditflow.formatting import format_number, pluralize
from banditflow.messages.message import model_name
from banditflow.monitoring.parts import PartSummary
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.records import Deployment
from banditflow.store.ledger.state import Segment
from banditflow.times import show_duration, show_time

WINDOWS, EVENTS, PER_KIND = 4, 5, 2  # how many are shown
_UNITS = {"day": 86400, "hour": 3600, "minute": 60}


def describe(summary: ExperimentSummary) -> Iterator[RenderableType]:
    """Yield the lines and tables of `status`."""
    state = summary.state
    yield from summary.condition.lines()
    if summary.condition.name == "retired" and not state.length:  # its store has been deleted
        return
    if summary.unreadable:
        yield summary.unreadable_sentence
    if summary.undelivered:
        yield f"Alerts that the webhook has not taken: {summary.undelivered}. The log of `monitor` says why."
    yield from _served(summary)
    yield from _data_notes(summary)
    if rows := [_window_row(summary, window) for window in summary.windows[-WINDOWS:]]:
        yield ""
        yield table(["Window until", "Decisions", "With a reward", "Mean reward", ""], rows, (1, 2, 3))
    if events := sorted(_events(summary), key=lambda event: event[0])[-EVENTS:]:
        lines = [(_minute(at), _truncate(state.numbered(what), len(_minute(at)) + 2)) for at, what in events]
        yield ""
        yield table(["When", "What happened"], lines)


def _served(summary: ExperimentSummary) -> Iterator[str]:
    serving, now = summary.serving, summary.now
    yield f"{summary.store.experiment.name} serves {serving}."
    if summary.live_since:
        yield f"{serving.live} (id {serving.live}) is live since {_when(summary.live_since, now)}."
    if freeze := summary.state.freeze:
        yield _truncate(f"Frozen since {_when(freeze.at, now)}{_by(freeze.by)}{_with_reason(freeze.reason)}")
    for last in summary.evaluations[-1:]:
        yield f"Last verdict{f', {_ago(last.at, now)}' if last.at else ''}: {last.sentence}"
    if approval := summary.proposal:
        if approval.ended:
            yield f"Last proposal, {_ago(approval.ended, now)}: {approval.sentence}"
        else:
            yield f"{approval.sentence} Answer under Required Actions in Airflow."
    if summary.joins:
        yield summary.lift.headline
    yield from map(_describe_part, summary.parts)


def _data_notes(summary: ExperimentSummary) -> Iterator[str]:
    state = summary.state
    if not summary.joined_until:
        yield "Nothing is joined yet."
    elif not summary.windows or summary.joined_until > summary.windows[-1].end:
        yield f"Joined until {_minute(summary.joined_until)}; the latest windows have no decisions."
    imports = [
        f"{imported.id}, {imported.rows:,} rows of {imported.file}" for imported in state.imports.values()
    ]
    yield from _last_few("Imported", imports)
    yield from _last_few(
        "Excluded", [f"{exclusion.span}{_with_reason(exclusion.reason)}" for exclusion in state.excluded]
    )
    held_back = [f"{window.span}: {', '.join(window.join.failed_checks)}" for window in summary.held_back]
    yield from _last_few("Held back", held_back)


def _describe_part(part: PartSummary) -> str:
    rule = f"Reward part {part.name} x {part.weight:g}, which waits {show_duration(part.wait)}"
    waiting = f"; open in {pluralize(part.open_windows, 'window')}" if part.open_windows else ""
    if part.contribution is None or not part.closed_until:
        return f"{rule}: not known yet{waiting}."
    earned = format_number(part.contribution, signed=True)
    return f"{rule}: {earned} a decision in the window until {_minute(part.closed_until)}{waiting}."


def _window_row(summary: ExperimentSummary, window: Segment) -> tuple[str, ...]:
    join, note = window.join, "excluded" if any(map(window.overlaps, summary.state.excluded)) else ""
    mean = summary.known_parts.mean_reward(join)
    reward = "unknown" if mean is None else format_number(mean, padded=True)
    note = "held back" if join.failed_checks else note
    return _minute(window.end), f"{join.rows:,}", f"{join.matched:,}", reward, note


def _events(summary: ExperimentSummary) -> Iterator[tuple[datetime, str]]:
    """Yield what has happened, each with its time, in no order."""
    state = summary.state
    for approval in summary.approvals:
        yield approval.ended or approval.asked, approval.sentence
    for change in state.deployments:
        yield change.at, _describe_change(change)
    shown = {change.evaluation_id for change in state.deployments}
    shown |= {approval.evaluation_id for approval in summary.approvals}
    for past in summary.evaluations:
        if past.at and past.id not in shown and past.verdict != "already_live":
            yield past.at, f"Not applied: {past.headline}" if past.proposal else past.headline
    for exclusion in state.excluded:
        if exclusion.at:
            yield exclusion.at, f"Exclude {exclusion.span}{_by(exclusion.by)}"
    finished = {job.output for job in state.jobs.values() if job.outcome == "succeeded"}
    for job in summary.unfinished_jobs:
        if job.outcome == "running":
            yield job.started, f"Still running: the job for {job.output}"
        elif job.output not in finished:
            yield job.ended or job.started, f"A job {job.outcome}: {job.error or job.output}"


def _describe_change(change: Deployment) -> str:
    if change.rulings:
        return headline_of(change.rulings)
    live, why = model_name(change.serving.live), _by(change.by) + _with_reason(change.reason)
    return {
        "start": f"Start with {live}",
        "force": f"Serve {live} by force{why}",
        "rollback": f"Roll back to {live}{why}",
        "freeze": f"Freeze{why}",
        "unfreeze": f"Unfreeze{why}",
    }.get(change.cause, change.reason)


def _last_few(kind: str, lines: Sequence[str]) -> Iterator[str]:
    yield from (_truncate(f"{kind}: {line}") for line in lines[-PER_KIND:])
    if lines[:-PER_KIND]:
        yield f"  and {len(lines) - PER_KIND:,} before; --json lists them all."


def _by(actor: Actor | None) -> str:
    return f", by {actor.person}" if actor and actor.person else ""


def _with_reason(reason: str) -> str:
    return f": {reason}" if reason else ""


def _truncate(text: str, indent: int = 0) -> str:
    """Shorten the text to one line, which starts after `indent` columns."""
    line, width = " ".join(text.split()), max(console().width, 80) - indent
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _minute(moment: datetime) -> str:
    return show_time(moment.replace(second=0, microsecond=0))


def _when(moment: datetime, now: datetime) -> str:
    return f"{_minute(moment)} ({_ago(moment, now)})"


def _ago(moment: datetime, now: datetime) -> str:
    for unit, seconds in _UNITS.items():
        if (count := int((now - moment).total_seconds() // seconds)) > 0:
            return f"{pluralize(count, unit)} ago"
    return "just now"
