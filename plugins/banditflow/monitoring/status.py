"""The one judgement of an experiment's condition. Every surface shows this, and none has its own."""

from dataclasses import dataclass
from typing import Any, Literal

from banditflow.errors import BanditflowError
from banditflow.monitoring.guardrails import breaches
from banditflow.monitoring.infrastructure import (
    catalogue_fault,
    first_logged,
    lost_entries,
    server_fault,
    unfinished_erasure,
)
from banditflow.monitoring.progress import is_stale, overdue, progress_findings
from banditflow.monitoring.traffic import traffic_findings
from banditflow.store.ledger.records import Finding, Level
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import show_time

Name = Literal["ok", "waiting", "warning", "alarm"]
NUMBERS: dict[Name, int] = {"ok": 0, "waiting": 1, "warning": 2, "alarm": 3}  # for metrics


@dataclass(frozen=True)
class Condition:
    name: Name
    sentence: str
    findings: tuple[Finding, ...] = ()  # alarms first
    state: State | None = None  # none if the store cannot be read

    def summary(self) -> dict[str, Any]:
        return {"condition": self.name, "findings": [each.model_dump(mode="json") for each in self.findings]}

    def lines(self) -> list[str]:
        return [self.sentence, *(f"{each.level.title()}: {each.sentence}" for each in self.findings)]


def check_condition(store: Store, *, look_around: bool = True) -> Condition:
    """Without `look_around`, by the ledger and the clock alone, as a server or a simulation does."""
    try:
        state = store.ledger.state()
        lost = look_around and lost_entries(store, state)
        began = first_logged(store) if look_around and not state.timeline else None
    except Exception as error:  # noqa: BLE001 - each cloud's library has its own, and each is a finding
        said = (
            error
            if isinstance(error, BanditflowError)
            else f"{type(error).__name__}: {error}. Check the way to it."
        )
        lost = f"The store {store.root} cannot be read. {said}"
    if lost:
        return _troubled([Finding(kind="store", level="alarm", sentence=lost, since=store.clock())], None)

    joined_until = state.timeline[-1].end if state.timeline else began
    findings = [*traffic_findings(store, state), *breaches(store, state), *progress_findings(store, state)]
    findings += overdue(store, joined_until) if joined_until else ()
    busy = [segment for segment in state.timeline if segment.join.rows]
    if look_around and (busy or state.serving.revision) and (fault := server_fault(store, state)):
        findings.append(_seen(store, state, "server", "alarm", fault))
    if look_around and (trouble := catalogue_fault(store)):
        findings.append(_seen(store, state, "catalogue", *trouble))
    if unfinished := unfinished_erasure(store, state, look_around=look_around):
        findings.append(_seen(store, state, "erasure", "warning", unfinished))
    if findings:
        return _troubled(findings, state)
    if not busy:
        first = "Its DAG joins each window once it closes." if began else "Send traffic to its server."
        return Condition("waiting", f"Waiting: no decision is joined yet. {first}", state=state)
    last = show_time(busy[-1].end)
    if is_stale(store, busy[-1].end):
        return Condition(
            "waiting", f"Waiting: there is no new decision to judge by since {last}.", state=state
        )
    return Condition("ok", f"All is well, by the decisions up to {last}.", state=state)


def _seen(store: Store, state: State, kind: str, level: Level, fault: str) -> Finding:
    since = known.since if (known := state.findings.get(f"{kind}/")) else store.clock()
    return Finding(kind=kind, level=level, sentence=f"{fault} Seen since {show_time(since)}.", since=since)


def _troubled(findings: list[Finding], state: State | None) -> Condition:
    findings.sort(key=lambda each: each.level != "alarm")
    count = "One thing needs" if len(findings) == 1 else f"{len(findings)} things need"
    return Condition(findings[0].level, f"{count} attention.", tuple(findings), state)
