"""Check an experiment's condition. Every command, page and metric shows this one answer."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from banditflow.backends.server import NO_USABLE_ANSWER, served_revision, server_of
from banditflow.errors import BanditflowError, RetiredError
from banditflow.messages.message import Message
from banditflow.monitoring.findings import is_stale, open_finding, progress_findings, traffic_findings
from banditflow.monitoring.guardrails import breaches
from banditflow.store.catalogues import Catalogue
from banditflow.store.erasure_progress import ErasureProgress, describe_left
from banditflow.store.ledger.records import Finding, Level
from banditflow.store.ledger.state import State
from banditflow.store.machine import KnownStore, StoreGoneError
from banditflow.store.store import Store
from banditflow.times import from_ms, show_time

ConditionName = Literal["ok", "waiting", "retired", "warning", "alarm"]
# The numbers that metrics report.
CONDITION_CODES: dict[ConditionName, int] = {"ok": 0, "waiting": 1, "retired": 1, "warning": 2, "alarm": 3}
SERVER_TIMEOUT_SECONDS = 5
RELOAD_GRACE = timedelta(minutes=1)  # for a server to load a new revision


@dataclass(frozen=True)
class Condition:
    """Whether all is well with an experiment, and if not, what is wrong."""

    name: ConditionName
    sentence: str
    findings: tuple[Finding, ...] = ()  # alarms first
    state: State | None = None  # none if the store cannot be read
    is_store_missing: bool = False  # its folder is not on this machine, and is not known to have been

    def summary(self) -> dict[str, Any]:
        """Return the condition as `--json` and XCom show it."""
        findings = [finding.summary() for finding in self.findings]
        missing = {"store_missing": True} if self.is_store_missing else {}
        return {"condition": self.name, "findings": findings, **missing}

    def lines(self) -> list[str]:
        """Write the condition, and a line for each finding."""
        return [self.sentence, *(f"{finding.level.title()}: {finding.sentence}" for finding in self.findings)]


def check_condition(store: Store, *, live_checks: bool = True) -> Condition:
    """Return the experiment's condition. Without `live_checks`, only the ledger and the clock count."""
    try:
        state = KnownStore(store).checked_state() if live_checks else store.ledger.state()
        first_logged = _first_logged(store) if live_checks and not state.timeline else None
    except RetiredError as error:
        return Condition("retired", str(error), state=State())
    except Exception as error:  # noqa: BLE001 - each cloud's library has its own, and each is a finding
        code = "store_unreadable" if isinstance(error, BanditflowError) else "store_unreachable"
        values = {"store": str(store.root), "error": str(error), "error_type": type(error).__name__}
        message = Message.of("store_gone" if isinstance(error, StoreGoneError) else code, **values)
        return _worst_condition(
            [Finding(kind="store", level="alarm", messages=[message], since=store.clock())], state=None
        )

    unfinished = _unfinished_erasure(store, state, live_checks=live_checks)
    erasure = [_dated_finding(store, state, "erasure", "warning", unfinished)] if unfinished else []
    if retirement := state.retirement:  # missing traffic and a server that is down are no faults now
        since = show_time(retirement.at.replace(microsecond=0))
        sentence = (
            f"Retired since {since}: nothing is learned or deployed. `banditflow unfreeze` undoes that."
        )
        return Condition("retired", sentence, tuple(erasure), state)
    joined_until = state.timeline[-1].end if state.timeline else first_logged
    findings = [*traffic_findings(store, state), *breaches(store, state)]
    findings += progress_findings(store, state, joined_until)
    nonempty = [segment for segment in state.timeline if segment.join.rows]
    if live_checks and (nonempty or state.serving.revision) and (fault := _server_fault(store, state)):
        findings.append(_dated_finding(store, state, "server", "alarm", fault))
    if live_checks and (fault := _model_fault(store, state)):
        findings.append(_dated_finding(store, state, "model", "alarm", fault))
    if not store.sees_catalogue:  # so repeat what the monitor last saw
        findings += [finding for finding in state.findings.values() if finding.kind == "catalogue"]
    elif live_checks and (catalogue_fault := _catalogue_fault(store)):
        findings.append(_dated_finding(store, state, "catalogue", *catalogue_fault))
    findings += erasure
    if live_checks and not state.length and store.root.is_local and not store.root.exists():
        missing = str(Message.of("store_missing", store=str(store.root)))
        name = _worst_condition(findings, state).name if findings else "waiting"
        return Condition(name, missing, tuple(findings), state, is_store_missing=True)
    if findings:
        return _worst_condition(findings, state)
    if not nonempty:
        advice = (
            "Its DAG joins each window once it closes." if first_logged else "Send traffic to its server."
        )
        return Condition("waiting", f"Waiting: no decision is joined yet. {advice}", state=state)
    last = show_time(nonempty[-1].end)
    if is_stale(store, nonempty[-1].end):
        return Condition("waiting", f"Waiting: no decision has been joined since {last}.", state=state)
    return Condition("ok", f"The checks pass on the decisions up to {last}.", state=state)


def _dated_finding(store: Store, state: State, kind: str, level: Level, fault: Message) -> Finding:
    """Return a finding that dates from when the monitor first saw it."""
    since = known.since if (known := open_finding(state, kind)) else store.clock()
    return Finding(kind=kind, level=level, messages=[fault, Message.of("seen_since")], since=since)


def _worst_condition(findings: list[Finding], state: State | None) -> Condition:
    findings.sort(key=lambda finding: finding.level != "alarm")
    count = "One thing needs" if len(findings) == 1 else f"{len(findings)} things need"
    return Condition(findings[0].level, f"{count} attention.", tuple(findings), state)


def _server_fault(store: Store, state: State) -> Message | None:
    """Return a message if the server is down, serves another experiment, or is behind the ledger."""
    experiment = store.experiment
    if not (server := server_of(experiment)):
        return None
    try:
        name, revision = served_revision(store.session, server, SERVER_TIMEOUT_SECONDS)
    except NO_USABLE_ANSWER as error:
        return Message.of("server_down", server=server, error_type=type(error).__name__)
    if name != experiment.name:
        return Message.of("server_of_other_experiment", server=server, experiment=str(name)[:200])
    due = [
        change.serving.revision for change in state.deployments if change.at < store.clock() - RELOAD_GRACE
    ]
    if due and revision < due[-1]:
        return Message.of("server_behind", server=server, served=revision, revision=state.serving.revision)
    return None


def _model_fault(store: Store, state: State) -> Message | None:
    """Return a message if the files of a served model are not as they were published."""
    for model_id in state.serving.models:
        try:
            store.outputs.verify(model_id)
        except (OSError, BanditflowError) as error:
            return Message.of("model_damaged", model_id=model_id, error=f"{str(error).rstrip('.')}.")
    return None


def _catalogue_fault(store: Store) -> tuple[Level, Message] | None:
    """Return a level and a message if the catalogue cannot be read."""
    if not store.experiment.catalogue:
        return None
    try:
        catalogue = Catalogue(store)
        if not (fault := catalogue.fault()):
            return None
        if version := catalogue.last_good():
            return "warning", Message.of("catalogue_stale", version=version, error=str(fault))
    except (OSError, BanditflowError) as error:
        return "warning", Message.of("catalogue_unreachable", error=str(error))
    return "alarm", Message.of("catalogue_unusable", error=str(fault))


def _first_logged(store: Store) -> datetime | None:
    """Return when one of the first files of decisions was written."""
    for name in store.logs.decisions:
        entries = store.locate(name).entries()
        for _ in range(10):  # descend only so far, since links may lead in a circle
            entries = [entry for entry in entries if not entry.location.name.startswith((".", "_"))]
            if not entries:
                break
            first = min(entries, key=lambda entry: entry.location.name)
            if not first.is_folder:
                return from_ms(round(first.modified * 1000))
            entries = first.location.entries()
    return None


def _unfinished_erasure(store: Store, state: State, *, live_checks: bool) -> Message | None:
    """Return a message if an erasure is unfinished. Without `live_checks`, only the ledger is read."""
    if any(not erasure.done for erasure in state.erasures.values()):
        return Message.of("erasure_running")
    if live_checks and state.erasures and (left := ErasureProgress.load(store.root).left):
        return Message.of("erasure_blocked", obstacles=describe_left(left))
    return None
