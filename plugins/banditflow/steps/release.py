"""Count and release the units that still hold what a model chose before it was rolled back."""

import time
from typing import NamedTuple

from banditflow.errors import BanditflowError
from banditflow.formatting import pluralize
from banditflow.store.assignments.assignments import Assignments, DatabaseUnavailableError
from banditflow.store.store import Store

# For so long after a rollback, a server may still assign with the bad model. A release waits that out in
# place, since a command cannot defer, and deferring a task would take longer.
SERVER_LAG_SECONDS = 3


class ReleaseResult(NamedTuple):
    """How many units held a rolled-back model's choice (None if unknown), and if they were released."""

    units: int | None
    released: bool
    error_text: str = ""

    @property
    def sentence(self) -> str:
        if self.units is None:
            return (
                f"Units may still hold what a rolled-back model chose. {self.error_text.rstrip('.')}. "
                "Once that is mended, `banditflow release` releases them."
            )
        if not self.units:
            return "No unit holds what a rolled-back model chose."
        if self.released:
            return f"Released {pluralize(self.units, 'unit')} from what a rolled-back model chose."
        return (
            f"What a rolled-back model chose is still held by {pluralize(self.units, 'unit')}. "
            "To choose for them again, run `banditflow release`."
        )

    def summary(self) -> dict[str, int | None]:
        """Return the figures as `--json` and XCom show them."""
        if self.released:
            return {"units_holding": 0, "units_released": self.units}
        return {"units_holding": self.units, "units_released": 0}


def run(store: Store, *, release: bool) -> ReleaseResult:
    """Count the units that hold a rolled-back model's choice. With `release`, end their assignments."""
    state = store.ledger.whole_state()
    models = state.rolled_back - state.serving.shares.keys()
    if release and models:
        since_change = (store.clock() - state.deployments[-1].at).total_seconds()
        time.sleep(min(max(SERVER_LAG_SECONDS - since_change, 0), SERVER_LAG_SECONDS))
    with Assignments(store) as assignments:
        return ReleaseResult(assignments.holding(models, release=release), release)


def after_rollback(store: Store, *, release: bool) -> ReleaseResult | None:
    """Do as `run`, if the experiment is sticky. The rollback stands even if the database is away."""
    try:
        return run(store, release=release) if store.experiment.sticky else None
    except (DatabaseUnavailableError, BanditflowError) as error:
        return ReleaseResult(None, released=False, error_text=str(error))
