"""Proposals that wait for a person's answer. At most one waits, and the first outcome on record stands."""

from datetime import datetime

from banditflow.store.ledger.records import Approval
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import FOREVER, show_time


def ask(store: Store, approval: Approval) -> Approval:
    """Record that a proposal waits, after closing the one that waited before. Return it as it stands."""

    def entry(state: State) -> Approval | None:
        if recorded := state.approvals.get(approval.id):  # by an earlier try
            current = standing(state, recorded, store.clock())
            return current if current != recorded else None
        for earlier in state.approvals.values():
            if earlier.state == "waiting":
                ended = standing(state, earlier, store.clock())
                return _withdrawn(earlier, "proposal", store.clock()) if ended == earlier else ended
        return approval

    while approval.id not in (state := store.ledger.commit(entry)).approvals:
        continue  # that entry closed an earlier one
    return state.approvals[approval.id]


def answer(store: Store, approval: Approval, *, approved: bool, person: str | None, at: datetime) -> Approval:
    """Record a person's answer, or without a person that none came. Return the outcome that stands."""

    def entry(state: State) -> Approval | None:
        if (recorded := state.approvals.get(approval.id, approval)).state != "waiting":
            return None
        outcome = "timed_out" if person is None else "approved" if approved else "rejected"
        # An answer that Airflow took counts, even a moment past the deadline.
        until = recorded.deadline if person is None else FOREVER
        return _overtaken(state, recorded, until) or recorded.model_copy(
            update={"state": outcome, "person": person, "ended": at}
        )

    return store.ledger.commit(entry).approvals[approval.id]


def standing(state: State, approval: Approval, now: datetime) -> Approval:
    """Return the approval as it stands now, even if its task has not recorded how it ended."""
    if approval.state != "waiting":
        return approval
    if withdrawn := _overtaken(state, approval, approval.deadline):
        return withdrawn
    if now >= approval.deadline:
        return approval.model_copy(update={"state": "timed_out", "ended": approval.deadline})
    return approval


def describe(approval: Approval) -> str:
    """Write one sentence on an approval, with the outcome first."""
    proposal = f"serve {approval.serving}{', by force' if approval.force else ''}"
    if approval.state == "waiting":
        return (
            f"Waiting for approval until {show_time(approval.deadline.replace(microsecond=0))}: {proposal}."
        )
    if approval.state == "timed_out":
        return f"Timed out without an answer: {proposal}."
    if approval.state == "withdrawn":
        causes = {"proposal": "a newer proposal", "gate": "a deploy", "force": "a forced deploy"}
        cause = causes.get(str(approval.withdrawn_by), f"the {approval.withdrawn_by}")
        return f"Withdrawn after {cause}{f' by {approval.person}' if approval.person else ''}: {proposal}."
    return f"{approval.state.title()} by {approval.person}: {proposal}."


def _overtaken(state: State, approval: Approval, until: datetime) -> Approval | None:
    """Return the approval as withdrawn, if what is served changed between the question and `until`."""
    for change in state.deployments:
        is_later = change.serving.revision > approval.against_revision
        if is_later and change.cause != "recovery" and change.at <= until:
            return _withdrawn(approval, change.cause, change.at, change.by.person if change.by else None)
    return None


def _withdrawn(approval: Approval, cause: str, at: datetime, person: str | None = None) -> Approval:
    return approval.model_copy(
        update={"state": "withdrawn", "withdrawn_by": cause, "ended": at, "person": person}
    )
