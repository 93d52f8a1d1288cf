"""Processor time to train and to score the default learner, beside Vowpal Wabbit's SquareCB."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.demo.world import SHUTTLE, World
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.policy import ModelPolicy
from benchmarks import peers, report

ROWS = 1_000_000
PEER_ROWS = 100_000  # it takes one row at a time, so its time for more rows is a multiple
TURNS, BATCHES = 40, 500


def logged_shuttle(rows: int) -> Examples:
    """Shuttle's rows over and over, logged by a uniform policy."""
    world = World(SHUTTLE, seed=0)
    menu = tuple(world.actions)
    observations, best = zip(*(world.arrive() for _ in range(rows)), strict=True)
    chosen = np.random.default_rng(1).integers(len(menu), size=rows)
    reward = (np.array(menu)[chosen] == np.array(best)).astype(float)
    # Each row is a list of its own, as when it is read from a join.
    contexts = Contexts(np.array(observations).tolist(), [menu] * rows, [None] * rows)
    return Examples(contexts, chosen, np.full(rows, 1 / len(menu)), reward)


def seconds_per_call(score: Callable[[Any], object], inputs: Sequence[object]) -> float:
    return report.cpu_seconds(lambda: list(map(score, inputs))) / len(inputs)


def in_turns(
    policy: ModelPolicy, contexts: Contexts, peer: peers.SquareCB, rows: list[Any], size: int
) -> None:
    """The two take short turns, since a shared machine's speed can halve from one second to the next."""
    turns = []
    for first in range(0, TURNS * BATCHES, BATCHES):
        batches = [contexts[start : start + size] for start in range(first, first + BATCHES)]
        ours = seconds_per_call(policy.probabilities, batches)
        theirs = size * seconds_per_call(peer.probabilities, rows[first : first + BATCHES])
        turns.append((ours / theirs, ours * 1e6, theirs * 1e6))
    ratio, ours, theirs = np.median(turns, axis=0)
    times = f"SquareCB {theirs:.0f} us against {ours:.0f} us"
    report.figure(f"score {size} at once: times the time", ratio, peer=times)


def main() -> None:
    examples = logged_shuttle(ROWS)
    contexts = examples.contexts
    peer = peers.SquareCB(len(contexts.actions[0]), gamma_scale=100)
    raw = np.array(contexts.observations[:PEER_ROWS])
    rows = ((raw - raw.mean(axis=0)) / raw.std(axis=0)).tolist()
    outcomes = examples.chosen.tolist(), examples.probability.tolist(), examples.reward.tolist()

    peer_training = report.cpu_seconds(lambda: list(map(peer.learn, rows, *outcomes))) * ROWS / PEER_ROWS
    peer_scoring = report.cpu_seconds(lambda: list(map(peer.probabilities, rows))) * ROWS / PEER_ROWS
    report.heading(f"The default learner on {ROWS:,} rows of shuttle")
    # The peer has one thread. With more, those that spin while they wait count as processor time too.
    for threads, limit in (("one thread", 1), ("all threads", None)):
        policy = ModelPolicy(DefaultLearnerConfig(), seed=0)
        with threadpool_limits(limit):
            training = report.cpu_seconds(partial(policy.learn, examples))
            scoring = report.cpu_seconds(partial(policy.probabilities, contexts[:]))
        for work, ours, theirs in (("train", training, peer_training), ("score", scoring, peer_scoring)):
            case, times = f"{work}, {threads}: times faster", f"SquareCB {theirs:.0f} s against {ours:.1f} s"
            report.figure(case, theirs / ours, peer=times, form="{:.1f}")
    for size in (1, 32):
        in_turns(policy, contexts, peer, rows, size)


if __name__ == "__main__":
    main()
