"""One candidate of known worth before the product's gate, on synthetic logs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Literal

import numpy as np
from numpy.random import Generator

from banditflow.config.gate import Gate
from banditflow.evaluation.estimators import Logged
from banditflow.evaluation.gate import EXTRA_STAGE_ERRORS, Comparison, canary_ends, compare_blocks
from banditflow.evaluation.outliers import usual_range
from banditflow.evaluation.scores import STANDARD_ERRORS, Block
from banditflow.features.arrays import Floats, Indices
from banditflow.steps.evaluate import EARLIER_WINDOWS

GATE = Gate()
FLOOR = 0.001
WINDOW = 5  # a window has this many times the test rows
MAX_WINDOWS = 100  # for which a canary is followed


@dataclass(frozen=True)
class Truth:
    shares: Floats  # of each context
    rewards: Floats  # every reward that can occur
    chances: Floats  # of each reward, by context and action

    @property
    def means(self) -> Floats:
        return self.chances @ self.rewards

    def value(self, policy: Floats) -> float:
        return float(self.shares @ (policy * self.means).sum(axis=1))

    def draw(self, served: Floats, rows: int, random: Generator, window: int = 0) -> "Log":
        cells = (self.shares[:, None] * served)[:, :, None] * self.chances
        counts = random.multinomial(rows, cells.ravel() / cells.sum())
        seen = np.flatnonzero(counts)
        context, action, reward = np.unravel_index(seen, cells.shape)
        labels = np.full(len(seen), np.nan), np.full(len(seen), float(window))
        return Log(
            context, action, self.rewards[reward], served[context], counts[seen].astype(float), *labels
        )


@dataclass(frozen=True)
class Log:
    """Equal decisions are listed once, with their count."""

    context: Indices
    action: Indices
    reward: Floats
    served: Floats
    counts: Floats
    units: Floats
    windows: Floats

    def __add__(self, other: "Log") -> "Log":
        return Log(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def logged(self, predicted: Floats, whole: bool = True) -> Logged:
        probability = self.served[np.arange(len(self.action)), self.action]
        served = self.served if whole else None
        return Logged(self.action, probability, self.reward, predicted[self.context], served)

    def compare(
        self,
        candidate: Floats,
        live: Floats,
        predicted: Floats,
        debt: float = 0,
        whole: bool = True,
        *,
        is_extra_stage: bool = False,
        earlier: "Log | None" = None,
    ) -> Comparison:
        usual = usual_range(self.reward, self.counts)

        def block(log: Log) -> Block:
            logged = replace(log.logged(predicted, whole), reward=log.reward.clip(*usual))
            return Block(
                logged, candidate[log.context], live[log.context], log.counts, log.units, log.windows
            )

        def learned(log: Log) -> Block:
            """The candidate has learned all earlier windows, and the live model all but the last."""
            return replace(block(log), times_learned=1.0 + (log.windows < log.windows.max()))

        return compare_blocks(
            [block(self)],
            reward_range=(0, 0),  # nothing is known beyond the log itself
            allowance=GATE.margin - debt,
            earlier=[learned(earlier)] if earlier else (),
            errors=EXTRA_STAGE_ERRORS if is_extra_stage else STANDARD_ERRORS,
        )

    def estimate(self, policy: Floats, predicted: Floats) -> float:
        """The plain doubly-robust value, for the rule that deploys whatever looks no worse."""
        taken = self.context, self.action
        weight = policy[taken] / self.served[np.arange(len(self.action)), self.action]
        direct = (policy * predicted).sum(axis=1)[self.context]
        return float(np.average(direct + weight * (self.reward - predicted[taken]), weights=self.counts))


@dataclass(frozen=True)
class Trial:
    truth: Truth
    live: Floats
    candidate: Floats
    logger: Floats
    predicted: Floats
    whole: bool  # whether the log holds every action's probability

    def first_look(self, rows: int, random: Generator, debt: float = 0) -> tuple[Log, Comparison]:
        log, earlier = self.draw(self.logger, rows, random, 0), self._earlier(rows, random)
        return log, log.compare(self.candidate, self.live, self.predicted, debt, self.whole, earlier=earlier)

    def draw(self, served: Floats, rows: int, random: Generator, window: int) -> Log:
        return self.truth.draw(served, rows, random, window)

    def _earlier(self, rows: int, random: Generator) -> Log:
        return reduce(add, (self.draw(self.logger, rows, random, n) for n in range(-EARLIER_WINDOWS, 0)))

    def canary(
        self,
        rows: int,
        random: Generator,
        debt: float = 0,
        shares: Sequence[float] = GATE.canary,
        windows: int = MAX_WINDOWS,
    ) -> Comparison:
        """Its rows come from banditflow's server, which logs every probability."""
        log, earlier = None, self._earlier(max(rows // WINDOW, 1), random)
        for stage in range(1, windows + 1):
            share = shares[min(stage, len(shares)) - 1]
            window = self.draw(share * self.candidate + (1 - share) * self.live, rows, random, stage)
            log = log + window if log else window
            comparison = log.compare(
                self.candidate,
                self.live,
                self.predicted,
                debt,
                is_extra_stage=stage > len(shares),
                earlier=earlier,
            )
            if comparison.verdict == "promote" or canary_ends(comparison, stages_left=stage < len(shares)):
                break
        return comparison

    def decide(self, rows: int, random: Generator, debt: float = 0) -> tuple[Comparison, bool]:
        """The gate's last word, and whether the point estimate would have deployed."""
        log, comparison = self.first_look(rows, random, debt)
        if comparison.verdict == "not_enough_evidence":
            comparison = self.canary(WINDOW * rows, random, debt)
        ours, theirs = (log.estimate(policy, self.predicted) for policy in (self.candidate, self.live))
        return comparison, ours >= theirs


@dataclass(frozen=True)
class Scenario:
    """In some contexts the candidate swaps the live policy's action for a better or a worse one."""

    usual: float  # the chance that an action pays, where the policies agree
    disputed: float  # the chance that the live policy's action pays, where they do not
    moved: float = 0.2  # the share of contexts in dispute
    explored: float = 0.2  # the probability that the live policy gives the candidate's action there
    actions: int = 10
    optimism: float = 0  # added to the reward model's chance for the candidate's action
    unpaid: float = 0  # the reward when an action does not pay
    paid: float = 1
    tails: tuple[float, float] | None = None  # lognormal sigma of the live and the candidate's action
    refunds: float = 0  # the chance that any action costs ten times what it pays
    late: tuple[float, float] = (0, 0)  # the share of each one's rewards that miss the wait
    logger: Literal["live", "uniform", "older", "candidate"] = "live"
    whole: bool = True

    def trial(self, gain: float) -> Trial:
        """The candidate's true value is the live policy's plus `gain` times the size of that."""
        # Context 0 is agreed on. In context c the candidate prefers action c to action 0.
        others = np.arange(1, self.actions)
        shares = np.append(1 - self.moved, np.full(len(others), self.moved / len(others)))
        live = np.full((self.actions, self.actions), FLOOR)
        candidate = live.copy()
        live[others, others] = self.explored
        live[:, 0] += 1 - live.sum(axis=1)
        candidate[np.diag_indices(self.actions)] += 1 - self.actions * FLOOR
        theirs = np.diag(np.arange(self.actions) > 0)
        base = np.vstack([np.full(self.actions, self.usual), np.full_like(live[1:], self.disputed)])

        def missed(lift: float) -> float:
            truth = self._truth(shares, base + lift * theirs, theirs)
            return truth.value(candidate) - truth.value(live) - gain * abs(truth.value(live))

        pays = base + theirs * missed(0) / (missed(0) - missed(0.01)) * 0.01
        assert pays.min() >= 0 and pays.max() <= 1, "this gain is out of the scenario's reach"
        pays = pays * (1 - np.where(theirs, self.late[1], self.late[0]))
        predicted = self._truth(shares, pays + self.optimism * theirs, theirs).means
        uniform = np.full_like(live, 1 / self.actions)
        loggers = {
            "live": live,
            "uniform": uniform,
            "older": 0.9 * live + 0.1 * uniform,
            "candidate": 0.999 * candidate + 0.001 * uniform,
        }
        truth = self._truth(shares, pays, theirs)
        return Trial(truth, live, candidate, loggers[self.logger], predicted, self.whole)

    def _truth(self, shares: Floats, pays: Floats, theirs: np.ndarray) -> Truth:
        amounts, spread = np.array([self.paid]), np.ones((*pays.shape, 1))
        if self.tails:
            logs = np.linspace(-7, 7, 29)
            sigma = np.where(theirs, self.tails[1], self.tails[0])[:, :, None]
            spread = np.exp(-0.5 * (logs / sigma + sigma / 2) ** 2)  # the same mean for every sigma
            amounts, spread = self.paid * np.exp(logs), spread / spread.sum(axis=2, keepdims=True)
        kept = (1 - self.refunds) * np.dstack([1 - pays, pays[:, :, None] * spread])
        chances = np.dstack([kept, np.full_like(pays, self.refunds)])
        return Truth(shares, np.array([self.unpaid, *amounts, -10 * self.paid]), chances)


DENSE = Scenario(usual=0.9375, disputed=0.5)
CLICKS = Scenario(usual=0.02, disputed=0.02)
HEAVY = replace(DENSE, explored=FLOOR, optimism=0.4)
REVENUE = Scenario(usual=0.05, disputed=0.05, paid=40, tails=(1, 1))
FAT_TAIL = replace(REVENUE, tails=(1.5, 0.5))
