"""Whether erased units may still be in the store."""

from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.store.sweep_progress import Progress, describe_left


def unfinished_erasure(store: Store, state: State, *, look_around: bool) -> str | None:
    """What is left of an erasure, in words. Without `look_around`, by the ledger alone."""
    if any(not erasure.done for erasure in state.erasures.values()):
        return (
            "An erasure is running or was interrupted, so the store still holds some of its units. "
            "The next run finishes it, and so does `banditflow prune`."
        )
    if look_around and state.erasures and (left := Progress.load(store.root).left):
        return f"An erasure is not finished, and each run tries again. {describe_left(left)}"
    return None
