"""What `status` shows below the condition. It keeps to one screen; the JSON has more."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any

from rich.console import RenderableType

from banditflow.cli.charts import figure
from banditflow.cli.common import console, listing
from banditflow.evaluation.messages import parts_of
from banditflow.store import approvals
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.records import Deployment, spoken
from banditflow.store.ledger.state import State
from banditflow.times import Span, show_time

WINDOWS, EVENTS, OF_A_KIND = 4, 5, 2
_UNITS = {"day": 86400, "hour": 3600, "minute": 60}


def standing(found: dict[str, Any], state: State, now: datetime) -> Iterator[RenderableType]:
    if found["undelivered"]:
        yield f"Alerts that the webhook has not taken: {found['undelivered']}. The log of `monitor` says why."
    yield from _served(found, state, now)
    yield from _data(found, state)
    if windows := found["windows"][-WINDOWS:]:
        held = {each["start"] for each in found["held_back"]}
        rows = [
            (
                _minute(each["end"]),
                f"{each['rows']:,}",
                f"{each['matched']:,}",
                figure(each["reward"] or 0),
                "held back"
                if each["start"] in held
                else "excluded" * any(map(_span(each).overlaps, state.excluded)),
            )
            for each in windows
        ]
        yield from (
            "",
            listing(["Window until", "Decisions", "With a reward", "Mean reward", ""], rows, (1, 2, 3)),
        )
    if events := sorted(_events(state, now), key=lambda event: event[0])[-EVENTS:]:
        lines = [(_minute(at), _cut(state.numbered(what), len(_minute(at)) + 2)) for at, what in events]
        yield from ("", listing(["When", "What happened"], lines))


def _served(found: dict[str, Any], state: State, now: datetime) -> Iterator[str]:
    serving, newest = state.serving, state.deployments[::-1]
    yield "{experiment} serves {serving}.".format_map(found)
    reign = list(takewhile(lambda each: each.serving.live == serving.live, newest))
    if serving.live in serving.models:
        # The state keeps only the latest changes.
        since = "since" if len(reign) < len(newest) or reign[-1].serving.revision <= 1 else "since before"
        yield f"{serving.live} (id {serving.live}) is live {since} {_when(reign[-1].at, now)}."
    if freeze := serving.frozen and next((each for each in newest if each.cause == "freeze"), None):
        yield _cut(f"Frozen since {_when(freeze.at, now)}{_by(freeze.by)}{_because(freeze.reason)}")
    for last in list(state.evaluations.values())[-1:]:
        yield f"Last verdict{f', {_ago(last.at, now)}' if last.at else ''}: {last.sentence}"
    for approval in approvals.recent(state, now)[-1:]:
        if approval.ended:
            yield f"Last proposal, {_ago(approval.ended, now)}: {approvals.describe(approval)}"
        else:
            yield f"{approvals.describe(approval)} Answer under Required Actions in Airflow."
    if found["lift"]:
        yield found["lift"]["sentence"]


def _data(found: dict[str, Any], state: State) -> Iterator[str]:
    if not found["joined_until"]:
        yield "Nothing is joined yet."
    elif not found["windows"] or found["joined_until"] > found["windows"][-1]["end"]:
        yield f"Joined until {_minute(found['joined_until'])}; the latest windows have no decisions."
    yield from _newest(
        "Imported", [f"{each.id}, {each.rows:,} rows of {each.file}" for each in state.imports.values()]
    )
    yield from _newest("Excluded", [f"{each.span}{_because(each.reason)}" for each in state.excluded])
    held = [f"{_span(each)}: {', '.join(each['problems'])}" for each in found["held_back"]]
    yield from _newest("Held back", held)


def _events(state: State, now: datetime) -> Iterator[tuple[datetime, str]]:
    asked = approvals.recent(state, now)
    yield from ((approval.ended or approval.asked, approvals.describe(approval)) for approval in asked)
    yield from ((each.at, _change(each)) for each in state.deployments)
    shown = {change.evaluation_id for change in state.deployments}
    shown |= {approval.evaluation_id for approval in asked}
    for verdict in state.evaluations.values():
        if verdict.at and verdict.id not in shown and verdict.verdict != "already_live":
            yield verdict.at, "Not applied: " * bool(verdict.proposal) + parts_of(verdict.sentence)[0]
    yield from ((each.at, f"Exclude {each.span}{_by(each.by)}") for each in state.excluded if each.at)
    made = {job.output for job in state.jobs.values() if job.outcome == "succeeded"}
    for job in state.jobs.values():
        if job.outcome == "running":
            yield job.started, f"Still running: the job for {job.output}"
        elif job.output not in made:
            yield job.ended or job.started, f"A job {job.outcome}: {job.error or job.output}"


def _change(change: Deployment) -> str:
    live, why = spoken(change.serving.live), _by(change.by) + _because(change.reason)
    return {
        "gate": parts_of(change.reason)[0],
        "start": f"Start with {live}",
        "force": f"Serve {live} by force{why}",
        "rollback": f"Roll back to {live}{why}",
        "freeze": f"Freeze{why}",
        "unfreeze": f"Unfreeze{why}",
    }.get(change.cause, change.reason)


def _newest(kind: str, lines: Sequence[str]) -> Iterator[str]:
    yield from (_cut(f"{kind}: {line}") for line in lines[-OF_A_KIND:])
    if lines[:-OF_A_KIND]:
        yield f"  and {len(lines) - OF_A_KIND:,} before; --json lists them all."


def _span(item: dict[str, Any]) -> Span:
    return Span(start=item["start"], end=item["end"])


def _by(actor: Actor | None) -> str:
    return f", by {actor.person}" if actor and actor.person else ""


def _because(reason: str) -> str:
    return f": {reason}" if reason else ""


def _cut(text: str, taken: int = 0) -> str:
    """To what is left of one line."""
    line, room = " ".join(text.split()), max(console().width, 80) - taken
    return line if len(line) <= room else f"{line[: room - 3]}..."


def _minute(moment: datetime) -> str:
    return show_time(moment.replace(second=0, microsecond=0))


def _when(moment: datetime, now: datetime) -> str:
    return f"{_minute(moment)} ({_ago(moment, now)})"


def _ago(moment: datetime, now: datetime) -> str:
    for unit, seconds in _UNITS.items():
        if (count := int((now - moment).total_seconds() // seconds)) > 0:
            return f"{count:,} {unit}{'s' * (count != 1)} ago"
    return "just now"
