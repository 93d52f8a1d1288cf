"""Check an experiment's condition. Every command, page and metric shows this one answer."""

from dataclasses import dataclass
from typing import Any, Literal

from banditflow.errors import BanditflowError
from banditflow.messages.message import Message
from banditflow.monitoring.guardrails import breaches
from banditflow.monitoring.infrastructure import (
    catalogue_fault,
    first_logged,
    server_fault,
    unfinished_erasure,
)
from banditflow.monitoring.progress import is_stale, progress_findings
from banditflow.monitoring.traffic import traffic_findings
from banditflow.store.ledger.records import Finding, Level
from banditflow.store.ledger.state import State
from banditflow.store.machine import KnownStore, StoreGoneError
from banditflow.store.store import Store
from banditflow.times import show_time

ConditionName = Literal["ok", "waiting", "warning", "alarm"]
NUMBERS: dict[ConditionName, int] = {"ok": 0, "waiting": 1, "warning": 2, "alarm": 3}  # for metrics


@dataclass(frozen=True)
class Condition:
    """Whether all is well with an experiment, and if not, what is wrong."""

    name: ConditionName
    sentence: str
    findings: tuple[Finding, ...] = ()  # alarms first
    state: State | None = None  # none if the store cannot be read

    def summary(self) -> dict[str, Any]:
        """Return the condition as `--json` and XCom show it."""
        return {"condition": self.name, "findings": [finding.summary() for finding in self.findings]}

    def lines(self) -> list[str]:
        """Write the condition, and a line for each finding."""
        return [self.sentence, *(f"{finding.level.title()}: {finding.sentence}" for finding in self.findings)]


def check_condition(store: Store, *, look_around: bool = True) -> Condition:
    """Return the experiment's condition. Without `look_around`, only the ledger and the clock count."""
    try:
        state = KnownStore(store).checked_state() if look_around else store.ledger.state()
        began = first_logged(store) if look_around and not state.timeline else None
    except Exception as error:  # noqa: BLE001 - each cloud's library has its own, and each is a finding
        code = "store_unreadable" if isinstance(error, BanditflowError) else "store_unreachable"
        values = {"store": str(store.root), "error": str(error), "error_type": type(error).__name__}
        message = Message.of("store_gone" if isinstance(error, StoreGoneError) else code, **values)
        return _troubled(
            [Finding(kind="store", level="alarm", messages=[message], since=store.clock())], None
        )

    joined_until = state.timeline[-1].end if state.timeline else began
    findings = [*traffic_findings(store, state), *breaches(store, state)]
    findings += progress_findings(store, state, joined_until)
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


def _seen(store: Store, state: State, kind: str, level: Level, fault: Message) -> Finding:
    """Return a finding that dates from when the monitor first saw it."""
    since = known.since if (known := state.findings.get(f"{kind}/")) else store.clock()
    return Finding(kind=kind, level=level, messages=[fault, Message.of("seen_since")], since=since)


def _troubled(findings: list[Finding], state: State | None) -> Condition:
    findings.sort(key=lambda finding: finding.level != "alarm")
    count = "One thing needs" if len(findings) == 1 else f"{len(findings)} things need"
    return Condition(findings[0].level, f"{count} attention.", tuple(findings), state)
