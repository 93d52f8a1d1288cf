"""Put a proposal to a person, and record the answer. At most one waits, and the first outcome is final."""

from datetime import datetime

from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import FOREVER


def ask(store: Store, approval: Approval) -> Approval:
    """Record that a proposal waits, after closing the one that waited before. Return its record."""

    def entry(state: State) -> Approval | None:
        if recorded := state.approvals.get(approval.id):  # by an earlier try
            current = recorded.current(state.deployments, store.clock())
            return current if current != recorded else None
        for earlier in state.approvals.values():
            if earlier.state == "waiting":
                ended = earlier.current(state.deployments, store.clock())
                return earlier.withdrawn("proposal", store.clock()) if ended == earlier else ended
        return approval

    while approval.id not in (state := store.ledger.commit(entry)).approvals:
        continue  # that entry closed an earlier one
    return state.approvals[approval.id]


def answer(store: Store, approval: Approval, *, approved: bool, person: str | None, at: datetime) -> Approval:
    """Record a person's answer, or without a person that none came. Return the recorded outcome."""

    def entry(state: State) -> Approval | None:
        if (recorded := state.approvals.get(approval.id, approval)).state != "waiting":
            return None
        outcome = "timed_out" if person is None else "approved" if approved else "rejected"
        # An answer that Airflow took counts, even a moment past the deadline.
        until = recorded.deadline if person is None else FOREVER
        return recorded.superseded(state.deployments, until) or recorded.model_copy(
            update={"state": outcome, "person": person, "ended": at}
        )

    return store.ledger.commit(entry).approvals[approval.id]
