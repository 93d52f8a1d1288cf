"""One experiment in service. The server and LocalClient both decide and log through this."""

from collections.abc import Sequence
from typing import Any

from banditflow.serving.decider import Decider, Line
from banditflow.serving.metrics import Metrics
from banditflow.serving.requests import DecisionRequest, RewardRequest, validated, validated_batch
from banditflow.serving.spool import Spool
from banditflow.serving.upkeep import Upkeep
from banditflow.store.store import Store


class Engine:
    """Threads may share one. It follows the ledger and ships its lines once `upkeep` is started."""

    def __init__(self, store: Store, metrics: Metrics | None = None) -> None:
        self.decider, self.spool, self.metrics = Decider(store), Spool(store), metrics or Metrics()
        self.upkeep = Upkeep(store, self.decider, self.spool, self.metrics)
        self.upkeep.load()

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Line]:
        lines = self.decider.decide(requests)
        self.spool.write("decisions", lines)
        self.metrics.decisions.inc(len(lines))
        return lines

    def reward(self, body: Any) -> None:
        """One reward, or a list of them."""
        many = isinstance(body, list)
        rewards = validated_batch(RewardRequest, body) if many else [validated(RewardRequest, body)]
        self.spool.write("rewards", list(map(self.decider.reward, rewards)))
        self.metrics.rewards.inc(len(rewards))
