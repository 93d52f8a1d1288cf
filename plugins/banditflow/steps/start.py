"""An experiment that starts from the application's own rule has that rule as its first live model."""

from banditflow.store.ledger.records import Deployment, opening
from banditflow.store.ledger.state import State
from banditflow.store.store import Store


def record_opening(store: Store) -> State:
    """The state, with the rule on record. It keeps revision 0, since servers start with it unasked."""
    baseline = store.experiment.baseline
    start = Deployment(serving=opening(baseline), cause="start", reason="", owner="", at=store.clock())
    return store.ledger.commit(lambda state: start if baseline and not state.deployments else None)
