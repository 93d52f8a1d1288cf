"""How a batch was held to `max_share`. It is stored so that the join can check the logged probabilities."""

from datetime import datetime

from pydantic import BaseModel

from banditflow.learners.share_limits import Prices
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.ledger.format import read_stored
from banditflow.times import to_ms

FOLDER = "limits"


class BatchLimits(BaseModel):
    """The limits of one batch, with the prices and scales that held it to them."""

    max_share: dict[str, float]
    prices: dict[str, Prices] = {}  # of each model, set on the batch
    scales: dict[str, float] = {}  # of each action that would still have been over its limit

    def save(self, root: Location, decided_at: datetime) -> None:
        """Store the limits under the time that all the batch's decisions carry."""
        content = self.model_dump_json()
        (root / f"{FOLDER}/{to_ms(decided_at)}/{digest(content)}.json").replace(content.encode())


def batch_limits_at(root: Location, time_ms: int) -> list[BatchLimits]:
    """Return the limits of the batches that were decided at this instant."""
    files = (entry.location for entry in (root / f"{FOLDER}/{time_ms}").entries())
    records = (read_stored(BatchLimits, file) for file in files if file.name.endswith(".json"))
    return list(filter(None, records))
