"""The whole loop on labelled data, through the server's decider and the real steps, without Airflow."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from tempfile import TemporaryDirectory
from typing import Any

from banditflow.config.experiment import Experiment, windows_of
from banditflow.demo.world import World
from banditflow.errors import HealthError, NoRowsError
from banditflow.evaluation.sentences import parts_of
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from banditflow.steps import deploy, evaluate, join, monitor, train
from banditflow.steps.orders import JoinOrder, TrainOrder
from banditflow.store.store import Store
from banditflow.times import Span

START = datetime(2025, 1, 1, tzinfo=UTC)
BATCH = 10_000
_SECTIONS = ("features", "rewards", "train", "learner", "trials", "gate", "health")


@dataclass
class SetClock:
    time: datetime

    def __call__(self) -> datetime:
        return self.time


@dataclass(frozen=True)
class WindowOutcome:
    reward: float
    regret: float  # the share of decisions that missed the best action
    verdict: str | None
    sentence: str
    live_model_id: str | None  # after the window's run
    happened: str  # in a few words, for people

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "happened"}


def simulate(
    world: World, like: Experiment, *, windows: int, events: int, seed: int
) -> Iterator[WindowOutcome]:
    """Uses the settings of `like`, but never its store, logs or server."""
    with TemporaryDirectory(prefix="banditflow-") as folder:
        kept = like.model_dump(include={"name", "schedule", "split"})
        sections = {name: getattr(like, name) for name in _SECTIONS if getattr(like, name)}
        clock = SetClock(START)
        places: dict[str, Any] = {"store": f"{folder}/store", "serving": {"spool": f"{folder}/spool"}}
        store = Store(Experiment(actions=world.actions, **places, **kept, **sections), clock)
        decider, spool = Decider(store), Spool(store)
        window = windows_of(like).around(START)
        for number in range(windows):
            clock.time = window.start + (window.end - window.start) / 2
            decider.refresh()
            ids = [f"{seed}-{number}-{event}" for event in range(events)]
            totals = [
                _serve(world, decider, spool, ids[first : first + BATCH]) for first in range(0, events, BATCH)
            ]
            spool.ship()
            clock.time = window.end + like.rewards.delay
            paid, missed = map(sum, zip(*totals, strict=True))
            verdict, sentence = learn(store, window)
            live, happened = store.ledger.state().serving.live, store.numbered(parts_of(sentence)[0])
            yield WindowOutcome(paid / events, missed / events, verdict, sentence, live, happened)
            window = windows_of(like).around(window.end)


def learn(store: Store, window: Span) -> tuple[str | None, str]:
    """What a scheduled run does. Gives the verdict, if it got that far, and a sentence."""
    try:
        try:
            join.run(store, JoinOrder(window, catch_up=True))
        finally:
            monitor.run(store, look_around=False)
        evaluation = evaluate.run(store, train.run(store, TrainOrder()).id)
    except (HealthError, NoRowsError) as stop:
        return None, str(stop)
    deploy.apply(store, evaluation, owner="simulation")
    return evaluation.verdict, evaluation.sentence


def _serve(world: World, decider: Decider, spool: Spool, ids: list[str]) -> tuple[int, int]:
    arrivals = [world.arrive() for _ in ids]
    requests = [
        DecisionRequest(observation=seen, event_id=each)
        for (seen, _), each in zip(arrivals, ids, strict=True)
    ]
    decisions = decider.decide(requests)
    taken = [(decision["action"], best) for decision, (_, best) in zip(decisions, arrivals, strict=True)]
    paid = [world.pay(action, best) for action, best in taken]
    spool.write("decisions", decisions)
    spool.write(
        "rewards",
        [
            decider.reward(RewardRequest(event_id=each, reward=pay))
            for each, pay in zip(ids, paid, strict=True)
        ],
    )
    return sum(paid), sum(action != best for action, best in taken)
