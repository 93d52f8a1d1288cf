"""Labelled data as a world to act in, where the label is the best action; and `banditflow simulate`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.errors import DataError
from banditflow.schema import MAX_ACTIONS
from banditflow.simulation import Simulation
from banditflow.tables.cells import as_number
from banditflow.tables.small import SmallTable

SHUTTLE = Path(__file__).with_name("shuttle.csv.gz")
_UCI_MISSING = "?"  # as the UCI repository's data sets write it


class World:
    """Draws labelled rows. The best action pays 1 at the higher click rate, and any other at the lower."""

    def __init__(
        self, path: Path, seed: int, click_rates: tuple[float, float] = (0, 1), named: bool = False
    ) -> None:
        """An observation of numbers alone is an array, unless its fields must be `named`."""
        table = SmallTable(path, {"action": "label"})
        self._labels = list(map(_label, table.fields["action"]))
        self.actions = sorted(set(self._labels), key=lambda label: (len(label), label))
        if not 2 <= len(self.actions) <= MAX_ACTIONS:
            raise DataError(f"{path} has {len(self.actions)} different labels; it needs 2 to {MAX_ACTIONS}.")
        columns = {name: _column_values(table, name) for name in table.features}
        rows = list(zip(*columns.values(), strict=True)) or [()] * len(self._labels)
        named = named or any(
            isinstance(value, str | list | dict) for values in columns.values() for value in values
        )
        self._observations = [dict(zip(columns, row, strict=True)) if named else list(row) for row in rows]
        self._click_rates = click_rates
        self._random = np.random.default_rng(seed)
        self._order = self._shuffled_for_ever()

    def arrive(self) -> tuple[list[Any] | dict[str, Any], str]:
        """Return the next observation and its best action. A row repeats only after all the others."""
        row = next(self._order)
        return self._observations[row], self._labels[row]

    def pay(self, action: str, best: str) -> int:
        """Draw the reward of an action."""
        other_rate, best_rate = self._click_rates
        return int(self._random.random() < (best_rate if action == best else other_rate))

    def _shuffled_for_ever(self) -> Iterator[int]:
        while True:
            yield from self._random.permutation(len(self._labels)).tolist()


def _label(text: str) -> str:
    return text if (number := as_number(text, ",")) is None else f"{number:.15g}"


def _column_values(table: SmallTable, name: str) -> list[Any]:
    """Return a feature's values. Raise if a few texts would turn a column of numbers into categories."""
    values = [None if value == _UCI_MISSING else value for value in table.features[name]]
    texts = [row for row, value in enumerate(values) if isinstance(value, str)]
    if texts and 10 * len(texts) < len(values) - values.count(None):
        advice = "this column looks numeric, so give a number or nothing"
        raise table.error_at(texts[0], f"{name} is {values[texts[0]]!r}; {advice}.")
    return values


@dataclass(frozen=True)
class WindowOutcome:
    """How one window of a demo or a simulation went."""

    reward: float
    regret: float | None  # the share of decisions that missed the best action, if labels say which that is
    verdict: str | None
    sentence: str
    live_model_id: str | None  # after the window's run
    headline: str  # in a few words, for people

    def summary(self) -> dict[str, Any]:
        """Return the fields that `--json` prints."""
        return {name: value for name, value in vars(self).items() if name != "headline"}


def simulate(
    world: World, experiment: Experiment, *, windows: int, events: int, seed: int
) -> Iterator[WindowOutcome]:
    """Run an experiment's settings on the world's actions, except settings that labels cannot serve."""
    overrides: dict[str, Any] = dict.fromkeys(("catalogue", "baseline", "sticky"))
    overrides |= {"max_share": {}, "guardrails": {}}
    on_alarm = "alert" if experiment.monitor.on_alarm == "baseline" else experiment.monitor.on_alarm
    overrides["monitor"] = experiment.monitor.model_copy(update={"on_alarm": on_alarm})
    with Simulation(experiment.model_copy(update={"actions": tuple(world.actions), **overrides})) as loop:
        for number in range(windows):
            total_reward = missed = 0
            for event, (observation, best) in enumerate([world.arrive() for _ in range(events)]):
                decision = loop.decide(observation, event_id=f"{seed}-{number}-{event}")
                reward = world.pay(str(decision.action), best)
                loop.reward(decision.event_id, reward)
                total_reward += reward
                missed += decision.action != best
            run = loop.end_window()
            yield WindowOutcome(
                reward=total_reward / events,
                regret=missed / events,
                verdict=run.verdict,
                sentence=run.sentence,
                live_model_id=run.live_model_id,
                headline=run.headline,
            )
