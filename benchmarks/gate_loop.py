"""What it costs a simple learner over many cycles if every model needs proof."""

from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import Literal

import numpy as np

from banditflow.evaluation.gate import canary_ends, debt_after
from banditflow.features.arrays import Floats
from banditflow.steps.evaluate import EARLIER_WINDOWS
from benchmarks.gate_trials import FLOOR, GATE, Log, Truth
from benchmarks.learning import DATA

CYCLES = 30
SHIFT_AT = 10
Rule = Literal["none", "point estimate", "gate"]


@dataclass(frozen=True)
class Model:
    policy: Floats
    predicted: Floats


class Ridge:
    """One regression per action, over everything learned so far."""

    def __init__(self, features: Floats, actions: int, penalty: float, explores: bool) -> None:
        self._features, self._explores = features, explores
        self._gram = np.tile(penalty * np.eye(features.shape[1]), (actions, 1, 1))
        self._seen = np.zeros((actions, features.shape[1]))
        self._paid = np.zeros_like(self._seen)
        self._rows = self._total = 0.0

    def learn(self, log: Log) -> Model:
        actions = len(self._gram)
        for action in range(actions):
            taken = log.action == action
            inputs = self._features[log.context[taken]]
            weighted = inputs.T * log.counts[taken]
            self._gram[action] += weighted @ inputs
            self._seen[action] += weighted.sum(axis=1)
            self._paid[action] += weighted @ log.reward[taken]
        self._rows += log.counts.sum()
        self._total += float(log.counts @ log.reward)
        mean = self._total / self._rows
        weights = np.linalg.solve(self._gram, (self._paid - mean * self._seen)[:, :, None])[:, :, 0]
        predicted = mean + self._features @ weights.T
        policy = np.zeros_like(predicted)
        if self._explores:
            greed = np.sqrt(self._rows * actions / (mean * (1 - mean)))
            policy = 1 / (actions + greed * (predicted.max(axis=1, keepdims=True) - predicted))
        policy[np.arange(len(policy)), predicted.argmax(axis=1)] += 1 - policy.sum(axis=1)
        return Model(FLOOR + (1 - FLOOR * actions) * policy, predicted)


@dataclass
class _Canary:
    model: Model
    earlier: Log
    stage: int = 0
    log: Log | None = None


class Deployment:
    """The evaluate step's choices, on arrays."""

    def __init__(self, rule: Rule, first: Model) -> None:
        self._rule, self._live, self._debt = rule, first, 0.0
        self._canary: _Canary | None = None
        self._held: list[Log] = []
        self.promotions = 0

    def served(self) -> Floats:
        if not self._canary:
            return self._live.policy
        share = GATE.canary[min(self._canary.stage, len(GATE.canary) - 1)]
        return share * self._canary.model.policy + (1 - share) * self._live.policy

    def consider(self, candidate: Model, taught: Log, held: Log) -> None:
        if self._rule != "gate":
            ours, theirs = (held.estimate(m.policy, candidate.predicted) for m in (candidate, self._live))
            if self._rule == "none" or ours >= theirs:
                self._promote(candidate, 0)
            return
        if canary := self._canary:
            canary.log = canary.log + taught + held if canary.log else taught + held
            canary.stage += 1
            judged = canary.log.compare(
                canary.model.policy,
                self._live.policy,
                canary.model.predicted,
                self._debt,
                is_extra_stage=canary.stage > len(GATE.canary),
                earlier=canary.earlier,
            )
            if judged.verdict == "promote":
                self._promote(canary.model, debt_after(self._debt, judged))
            elif canary_ends(judged, stages_left=canary.stage < len(GATE.canary)):
                self._canary = None
        earlier = reduce(add, self._held) if self._held else None
        judged = held.compare(
            candidate.policy, self._live.policy, candidate.predicted, self._debt, earlier=earlier
        )
        self._held = [*self._held, held][-EARLIER_WINDOWS:]
        if judged.verdict == "promote":
            self._promote(candidate, debt_after(self._debt, judged))
        elif judged.verdict == "not_enough_evidence" and not self._canary:
            self._canary = _Canary(candidate, reduce(add, self._held))

    def _promote(self, model: Model, debt: float) -> None:
        self._live, self._canary, self._debt = model, None, debt
        self.promotions += 1


def run(rule: Rule, *, dense: bool, explores: bool, shifts: bool, seed: int) -> tuple[float, int]:
    """Regret after the first cycle, as a share of the best possible reward; and the promotions."""
    random = np.random.default_rng(seed)
    features, pays = _satellite() if dense else (np.eye(10), random.uniform(0.01, 0.03, (10, 10)))
    rows = 1000 if dense else 20_000
    learner = Ridge(features, pays.shape[1], 1 if dense else 500, explores)
    truth = _truth(pays)
    uniform = np.full_like(pays, 1 / pays.shape[1])
    deployment = Deployment(rule, learner.learn(truth.draw(uniform, rows * 4 // 5, random)))
    regrets = []
    for cycle in range(1, CYCLES):
        if shifts and cycle == SHIFT_AT:
            pays = np.column_stack([pays[:, 1], pays[:, 0], pays[:, 2:]]) if dense else _half_new(pays, seed)
            truth = _truth(pays)
        served = deployment.served()
        regrets.append(1 - truth.value(served) / pays.max(axis=1).mean())
        taught, held = (truth.draw(served, rows * fifths // 5, random, cycle) for fifths in (4, 1))
        deployment.consider(learner.learn(taught), taught, held)
    return float(np.mean(regrets)), deployment.promotions


def _half_new(pays: Floats, seed: int) -> Floats:
    return np.vstack([np.random.default_rng([seed, 1]).permuted(pays[:5], axis=1), pays[5:]])


def _truth(pays: Floats) -> Truth:
    return Truth(np.full(len(pays), 1 / len(pays)), np.array([0.0, 1.0]), np.dstack([1 - pays, pays]))


@cache
def _satellite() -> tuple[Floats, Floats]:
    """Every third row, which keeps a cycle cheap."""
    table = np.loadtxt(DATA / "satellite.csv.gz", delimiter=",", skiprows=1)[::3]
    features, labels = table[:, :-1], table[:, -1:]
    scaled = (features - features.mean(axis=0)) / features.std(axis=0)
    return np.column_stack([scaled, np.ones(len(table))]), (labels == np.unique(labels)).astype(float)
