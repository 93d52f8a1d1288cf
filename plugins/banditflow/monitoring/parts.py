"""Which parts of the reward are known in which windows, what each earns, and whether their lines arrive."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import timedelta

from pydantic import BaseModel

from banditflow.config.experiment import Experiment
from banditflow.messages.message import Message
from banditflow.monitoring.joins import joins_with_rows
from banditflow.monitoring.outages import current_outage, outages
from banditflow.store.ledger.records import Finding, Join
from banditflow.store.ledger.state import State
from banditflow.store.rows import RowRange
from banditflow.store.sources import Source
from banditflow.times import Instant


class KnownParts:
    """The parts that count in each join: those that had closed, unless their feed was down."""

    def __init__(self, experiment: Experiment, state: State) -> None:
        self._guardrails, self._weights = set(experiment.guardrails), experiment.rewards.weights
        self._by_join: dict[str, dict[str, float]] = {}
        for name, weight in experiment.rewards.weights.items():
            closed = _closed_windows(state, name)
            silent = {join.id for outage in outages(closed, name) for join in outage.joins}
            for join in closed:
                if join.id not in silent:
                    self._by_join.setdefault(join.id, {})[name] = weight

    def of(self, output: str) -> dict[str, float]:
        """Return the weights of the parts that are known in a join. An import has none."""
        return self._by_join.get(output, {})

    def is_complete(self, output: str) -> bool:
        """Return whether every part of the reward is known in a join."""
        return self.of(output) == self._weights

    def mean_reward(self, join: Join) -> float | None:
        """Return a join's mean reward with its parts, or None while one of them is unknown."""
        if not join.rows or not self.is_complete(join.id):
            return None
        of_parts = sum(weight * join.metrics[name][0] for name, weight in self._weights.items())
        return (join.reward_sum + of_parts) / join.rows

    def added_to(self, join: Join) -> Join | None:
        """Return the join with the parts in its figures; None unless it has those at today's weights."""
        if not self._weights:
            return join
        is_known = join.total and join.total.weights == self._weights and self.is_complete(join.id)
        return join.in_total() if is_known else None

    def in_any(self, outputs: Iterable[str]) -> set[str]:
        """Return the names of the parts that are known in some of these joins."""
        return {name for output in outputs for name in self.of(output)}

    def is_evidence(self, join: Join, needed: Collection[str]) -> bool:
        """Return whether a join has these parts, and no guardrail that is still open."""
        return self.of(join.id).keys() >= set(needed) and self._guardrails.isdisjoint(join.open_metrics)

    def ranges(self, ranges: Iterable[RowRange]) -> list[RowRange]:
        """Return these ranges, to be read with their known parts in the reward."""
        return [rows.with_weights(self.of(rows.output)) for rows in ranges]

    def sources(self, sources: Iterable[Source]) -> list[Source]:
        """Return these sources, to be read with their known parts in the reward."""
        return [
            source.model_copy(update={"weights": tuple(self.of(source.output).items())}) for source in sources
        ]


def with_all_parts(sources: Sequence[Source]) -> list[Source]:
    """Return the sources on which models can be compared: those with every part that any source has."""
    known = {weight for source in sources for weight in source.weights}
    return [source for source in sources if set(source.weights) == known]


class PartSummary(BaseModel):
    """One part of the reward, as `status` and the Learning page show it."""

    name: str
    weight: float
    wait: timedelta
    closed_until: Instant | None  # the end of the newest window in which it has closed
    open_windows: int  # that are joined, and still wait for it
    mean: float | None  # for a decision of that newest window, without the weight; None if its feed was down
    contribution: float | None  # the same with the weight


def part_summaries(experiment: Experiment, state: State) -> list[PartSummary]:
    """Return a summary of each part of the reward."""
    summaries = []
    for name, part in experiment.rewards.parts.items():
        closed = _closed_windows(state, name)
        newest = closed[-1] if closed else None
        mean = newest.metrics[name][0] / newest.rows if newest and not current_outage(closed, name) else None
        summaries.append(
            PartSummary(
                name=name,
                weight=part.weight,
                wait=experiment.metric_waits[name],
                closed_until=newest.end if newest else None,
                open_windows=sum(name in join.open_metrics for join in joins_with_rows(state)),
                mean=mean,
                contribution=None if mean is None else part.weight * mean,
            )
        )
    return summaries


def missing_parts(experiment: Experiment, state: State) -> Iterator[Finding]:
    """Yield a finding for each part whose lines have stopped, or have never come."""
    for name in experiment.rewards.weights:
        if outage := current_outage(_closed_windows(state, name), name):
            rows, since = sum(join.rows for join in outage.joins), outage.joins[0].start
            messages = [Message.of(f"part_{outage.cause}", metric=name, rows=rows)]
            yield Finding(kind="missing_part", level="warning", messages=messages, since=since, subject=name)


def _closed_windows(state: State, name: str) -> list[Join]:
    return [join for join in joins_with_rows(state) if name in join.metrics and not join.failed_checks]
