"""One experiment in service. The server and LocalClient both decide and log through this."""

from collections.abc import Sequence
from typing import Any

from banditflow.serving.background import BackgroundWork
from banditflow.serving.decider import Decider, Line
from banditflow.serving.metrics import Metrics
from banditflow.serving.requests import (
    DecisionRequest,
    RequestError,
    RewardRequest,
    keys_of,
    require_batch_size,
    validated,
)
from banditflow.serving.spool import Spool
from banditflow.storage.digests import digest
from banditflow.store.store import Store

_REWARD_KEYS = keys_of(RewardRequest) | {"request_type"}


class Engine:
    """Decides and logs. Threads may share one. It follows the ledger once `background` is started."""

    def __init__(self, store: Store, metrics: Metrics | None = None) -> None:
        self.decider, self.spool, self.metrics = Decider(store), Spool(store), metrics or Metrics()
        self.background = BackgroundWork(store, self.decider, self.spool, self.metrics)
        self.background.load()

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Line]:
        """Make a decision for each request, and log them all."""
        lines = self.decider.decide(requests)
        self.spool.write("decisions", lines)
        self.metrics.decisions.inc(len(lines))
        return lines

    def reward(self, body: Any) -> None:
        """Log one reward, or raise RequestError."""
        self.log_rewards([self.reward_line(body)])

    def rewards(self, bodies: list[Any]) -> list[dict[str, Any]]:
        """Log the rewards that can be used. Return the `index` and `detail` of those that are refused."""
        require_batch_size(bodies)
        lines, refused = [], []
        for index, body in enumerate(bodies):
            try:
                lines.append(self.reward_line(body))
            except RequestError as error:
                refused.append({"index": index, "detail": str(error)})
        if lines:
            self.log_rewards(lines)
        return refused

    def reward_line(self, body: Any) -> Line:
        """Return the line to log for a reward, or raise RequestError."""
        line = self.decider.reward(validated(RewardRequest, body))
        # Other keys, such as an order's number, are not logged. They must still tell rewards from retries.
        if "reward_id" not in line and not _REWARD_KEYS.issuperset(body):
            line["reward_id"] = digest(body)
        return line

    def log_rewards(self, lines: list[Line]) -> None:
        """Log lines that `reward_line` has returned."""
        self.spool.write("rewards", lines)
        self.metrics.rewards.inc(len(lines))
