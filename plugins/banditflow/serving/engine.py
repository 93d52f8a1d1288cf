"""Serve one experiment, for the server, LocalClient and Simulation: decide, log, and follow the ledger."""

from collections.abc import Sequence
from typing import Any

from banditflow.serving.background import BackgroundWork
from banditflow.serving.decider import Decider
from banditflow.serving.log_lines import Line, decisions_and_repeats, slate_fields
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
from banditflow.serving.sticky import StickyDecider
from banditflow.storage.digests import digest
from banditflow.store.store import Store


class Engine:
    """Decides and logs. Threads may share one. It follows the ledger once `background` is started."""

    def __init__(self, store: Store, metrics: Metrics | None = None) -> None:
        self.experiment = store.experiment
        self.decider, self.spool, self.metrics = Decider(store), Spool(store), metrics or Metrics()
        self.background = BackgroundWork(store, self.decider, self.spool, self.metrics)
        self.background.load()
        self.sticky = StickyDecider(store, self._log_decisions) if self.experiment.sticky else None
        if self.sticky:
            self.background.add_sticky_recovery(self.sticky)

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Line]:
        """Return the line of a decision or a repeat for each request, and log them all."""
        if self.sticky:
            lines = self.sticky.decide(self.decider.resolve(requests), self.decider)
        else:
            lines = self.decider.decide(requests)
        decisions, repeats = decisions_and_repeats(lines)
        self._log_decisions(decisions)
        if self.sticky:
            self.sticky.mark_logged(decisions)
        if repeats:
            self.spool.write("rewards", repeats)
            self.metrics.repeats.inc(len(repeats))
        return lines

    def answer(self, request: DecisionRequest, line: Line) -> dict[str, Any]:
        """Return what /decide answers for a line that `decide` has returned."""
        answer = {field: line[field] for field in ("action", "action_prob", "event_id", "model_id")}
        if (sticky := self.experiment.sticky) and line["action"] is not None:
            decided_at = line["decided_at" if "repeat_of" in line else "timestamp"]
            answer["held_until"] = decided_at + sticky.duration.total_seconds()
            answer["repeat_of"] = line.get("repeat_of")
            if self.experiment.catalogue:  # a client's fallback needs this to work out a request's menu
                answer["has_catalogue"] = True
        return answer | slate_fields(request, line)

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
        # Unknown keys, such as an order's number, are not logged. Hash them in, to tell rewards from retries.
        if "reward_id" not in line and not keys_of(RewardRequest).issuperset(body):
            line["reward_id"] = digest(body)
        return line

    def log_rewards(self, lines: list[Line]) -> None:
        """Log lines that `reward_line` has returned."""
        self.spool.write("rewards", lines)
        self.metrics.rewards.inc(len(lines))

    def close(self) -> None:
        """Ship what is left, and end the threads. A request that is under way is still answered."""
        self.background.stop()
        if self.sticky:
            self.sticky.assignments.close()

    def _log_decisions(self, lines: list[Line]) -> None:
        if lines:
            self.spool.write("decisions", lines)
            self.metrics.decisions.inc(len(lines))
