"""What it costs when a learner goes bad with no change of its settings or code.

The loop is the product's own. The world is made up, so the true value of every policy is known.
"""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from banditflow import Contexts, Examples, Experiment, Learner, Simulation
from banditflow.features.arrays import Floats
from banditflow.store.models import load_model
from banditflow.store.store import Store
from benchmarks.report import figure, heading

ACTIONS = ("a", "b", "c", "d", "e")
# By segment and action. A uniform choice earns half as much as the best one.
MEANS = np.array([np.roll([1, 0.3, 0.35, 0.4, 0.45], segment) for segment in range(len(ACTIONS))])
FAULTS = ("worst", "uniform", "constant", "memorises")
WORLDS = {"dense rewards": (0.8, 500), "3% clicks": (0.03, 5000)}  # the best mean, and a window's decisions
SEEDS, HEALTHY_WINDOWS, BAD_WINDOWS, MENDED_WINDOWS = 2, 3, 8, 4


class Knowledge(BaseModel):
    by_segment: list[list[float]]
    fault: str
    remembered: dict[float, int]  # an action for each visitor's number, which means nothing


class Fallible(Learner):
    """Thompson sampling by segment. It learns badly while the file in the option `marker` names a fault."""

    def learn(self, examples: Examples) -> None:
        marker = Path(self.options["marker"])
        fault = marker.read_text() if marker.exists() else ""
        segments, visitors = np.array(list(examples.contexts.observations)).T
        tries, wins = np.zeros(MEANS.shape), np.zeros(MEANS.shape)
        np.add.at(tries, (segments.astype(int), examples.chosen), 1)
        np.add.at(wins, (segments.astype(int), examples.chosen), examples.reward)
        usual = max(examples.reward.mean(), 0.01)
        draws = np.random.default_rng(self.seed).beta(wins + 1, tries - wins + 1 / usual, (1000, *wins.shape))
        favourites = {"worst": draws.argmin(axis=2), "constant": 0 * draws.argmax(axis=2)}
        table = np.eye(len(ACTIONS))[favourites.get(fault, draws.argmax(axis=2))].mean(axis=0)
        repeated = (examples.chosen + (examples.reward == 0)) % len(ACTIONS)  # if it paid; else the next
        self.known = Knowledge(
            by_segment=(np.ones_like(table) if fault == "uniform" else table).tolist(),
            fault=fault,
            remembered=dict(zip(visitors, repeated.tolist(), strict=True)) if fault == "memorises" else {},
        )

    def probabilities(self, contexts: Contexts) -> Floats:
        known, count = self.known, len(ACTIONS)
        if known.fault != "memorises":
            return np.array([known.by_segment[int(seen[0]) % count] for seen in contexts.observations])
        picks = [known.remembered.get(seen[1], int(seen[1] * 1e6) % count) for seen in contexts.observations]
        return np.eye(count)[picks]

    def save(self, folder: Path) -> None:
        (folder / "known.json").write_text(self.known.model_dump_json())

    def load(self, folder: Path) -> None:
        self.known = Knowledge.model_validate_json((folder / "known.json").read_bytes())


class Loop:
    def __init__(self, folder: Path, best: float, events: int, seed: int, **settings: Any) -> None:
        self.marker, self._best, self._events = folder / "fault", best, events
        learner = {"type": "benchmarks.gate_refits:Fallible", "options": {"marker": str(self.marker)}}
        experiment = Experiment(name="refits", store=".", actions=ACTIONS, learner=learner, **settings)
        self.simulation, self._random = Simulation(experiment, seed=seed), np.random.default_rng(seed)
        self.store = Store(self.simulation.experiment, lambda: self.simulation.now)

    def play(self) -> float:
        """Serve a window and run the steps. Return the true mean reward of the actions taken."""
        means = []
        for segment, visitor, luck in self._random.random((self._events, 3)) * [len(MEANS), 1, 1]:
            decision = self.simulation.decide([int(segment), visitor])
            means.append(self._best * MEANS[int(segment), ACTIONS.index(decision.action)])
            if luck < means[-1]:
                self.simulation.reward(decision.event_id, 1)
        self.simulation.end_window()
        return float(np.mean(means))

    def value(self, model_id: str) -> float:
        segments = np.arange(2000) % len(MEANS)
        seen = np.column_stack([segments, np.random.default_rng(0).random(len(segments))]).tolist()
        contexts = Contexts(seen, [ACTIONS] * len(seen), [None] * len(seen))
        chances = load_model(self.store.outputs, model_id).probabilities(contexts)
        return float(self._best * (chances * MEANS[segments]).sum(axis=1).mean())


class Outcome(NamedTuple):
    cost: float  # in windows' worth of what a bad model loses
    is_mended: bool  # a healthy model from after the fault is live


def go_bad(loop: Loop, fault: str, mended_windows: int = 0) -> Outcome:
    """Count the loss of every window from the first bad candidate until the last has had its turn."""
    for _ in range(HEALTHY_WINDOWS):
        loop.play()
    good = loop.value(loop.store.ledger.state().serving.live or "")
    loop.marker.write_text(fault)
    loop.play()
    bad = loop.value(loop.store.ledger.state().newest_first()[0].id)
    lost = sum(good - loop.play() for _ in range(BAD_WINDOWS - 1))
    loop.marker.unlink()
    earlier = set(loop.store.ledger.state().models)
    lost += good - loop.play()
    for _ in range(mended_windows):
        loop.play()
    return Outcome(lost / (good - bad), loop.store.ledger.state().serving.live not in earlier)


def main() -> None:
    logging.disable(logging.WARNING)
    heading(
        f"{BAD_WINDOWS} bad refits in a row: their cost in windows' worth of the loss, mean of {SEEDS} seeds"
    )
    for name, (best, events) in WORLDS.items():
        for fault in FAULTS:
            outcomes = []
            for seed in range(SEEDS):
                with (
                    TemporaryDirectory() as folder,
                    (loop := Loop(Path(folder), best, events, seed)).simulation,
                ):
                    outcomes.append(go_bad(loop, fault, MENDED_WINDOWS))
            costs, mended = zip(*outcomes, strict=True)
            note = f"at worst {max(costs):.2f}; mended in {sum(mended)}"
            figure(f"{name}, {fault}", np.mean(costs), peer=note, form="{:.2f}")


if __name__ == "__main__":
    main()
