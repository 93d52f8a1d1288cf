"""Run the real loop in worlds that fit the logs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from statistics import median
from typing import Any

import numpy as np

from banditflow.config.experiment import Experiment, windows_of
from banditflow.config.rewards import Rewards
from banditflow.errors import ConfigError
from banditflow.evaluation.estimators import Interval
from banditflow.features.arrays import Floats
from banditflow.forecast.result import Forecast
from banditflow.forecast.world import FittedWorld, fit_world
from banditflow.formatting import format_number
from banditflow.history.rows import usable_rows
from banditflow.learners.base import Contexts
from banditflow.learners.share_limits import uniform
from banditflow.monitoring.joins import USUAL_WINDOWS, usable_joins
from banditflow.serving.requests import DecisionRequest
from banditflow.simulation import Simulation
from banditflow.store.ledger.records import Import, Join
from banditflow.store.rows import Rows
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, to_ms

FITTED_ROWS = 100_000
MAX_WINDOWS = 200
MIN_EVENTS, USUAL_EVENTS = 10, 5000
MAX_DEFAULT_EVENTS, MAX_DECISIONS = 10_000, 5_000_000  # in a window, and in one run
DECIDED_AT_ONCE = 1000


def forecast(
    store: Store,
    events: int | None,
    windows: int,
    progress: Callable[[str], None] = lambda _: None,
) -> Forecast:
    """Forecast each window's mean reward, for a loop that starts from nothing with `events` in a window."""
    _require_sizes(events, windows)
    rows = usable_rows(store, ALL_TIME, FITTED_ROWS)
    volume = events or _logged_volume(store)
    simulated = events or min(volume or USUAL_EVENTS, MAX_DEFAULT_EVENTS)
    world = fit_world(store.experiment, rows, progress)
    settings = _simulated_settings(store.experiment, rows)
    gains = _gains(world, settings, simulated, windows, progress) if world.has_effect else None
    return Forecast(
        logged=world.logged,
        logged_error=world.logged_error,
        rows=len(rows),
        has_effect=world.has_effect,
        gains=gains or [Interval(value=0, low=0, high=0)] * windows,
        events=volume or simulated,
        simulated_events=simulated,
        is_volume_known=bool(volume),
        window=windows_of(store.experiment).median_length,
        starts_from_rule=bool(settings.baseline),
    )


def _require_sizes(events: int | None, windows: int) -> None:
    if not 1 <= windows <= MAX_WINDOWS:
        raise ConfigError(f"--windows is {windows}: give 1 to {MAX_WINDOWS}.")
    if events is not None and not MIN_EVENTS <= events <= MAX_DECISIONS // windows:
        raise ConfigError(
            f"--events is {events:,}: with {windows} windows, give {MIN_EVENTS} to "
            f"{MAX_DECISIONS // windows:,}. A run may make {MAX_DECISIONS:,} decisions in all."
        )


def _logged_volume(store: Store) -> int | None:
    """Return how many decisions a window usually has: in the newest joins, or else in imports with times."""
    state, window = store.ledger.state(), windows_of(store.experiment).median_length
    joins = usable_joins(state)[-USUAL_WINDOWS:]
    spans: Sequence[Join | Import] = joins or [
        record for record in state.imports.values() if to_ms(record.start)
    ]
    rates = [span.rows / max((span.end - span.start) / window, 1) for span in spans]
    return max(round(median(rates)), MIN_EVENTS) if rates else None


def _simulated_settings(experiment: Experiment, rows: Rows) -> Experiment:
    """Return the settings without what the world has no model of. It has one reward for each decision."""
    rewards, baseline = experiment.rewards, experiment.baseline
    knows_rule = baseline and not rows.table["baseline_action"].null_count
    return experiment.model_copy(
        update={
            "actions": None,  # each request brings its logged menu, with any features from a catalogue
            "catalogue": None,
            "sticky": None,
            "guardrails": {},
            "baseline": baseline.model_copy(update={"holdout": 0}) if baseline and knows_rule else None,
            "monitor": experiment.monitor.model_copy(update={"on_alarm": "alert"}),
            "rewards": Rewards(**rewards.model_dump(include={"cap", "outliers"})).model_copy(
                update={"wait": _longest_reward_wait(experiment), "grace": rewards.grace}
            ),
        }
    )


def _longest_reward_wait(experiment: Experiment) -> timedelta:
    return max(
        [experiment.rewards.wait, *map(experiment.metric_waits.__getitem__, experiment.rewards.weights)]
    )


def _gains(
    world: FittedWorld, settings: Experiment, events: int, windows: int, progress: Callable[[str], None]
) -> list[Interval]:
    """Return each window's gain over the logs: the middle one of three runs, and a range around them all."""
    gains, (low, likely, high) = [], world.slopes
    with ExitStack() as stack:
        runs = [
            stack.enter_context(_WorldSimulation(settings, world, means, seed))
            for seed, means in enumerate(world.variants())
        ]
        for window in range(windows):
            results = [run.run_window(events) for run in runs]
            # The likely run is also scaled to the ends of the slope's interval, since a run may be lucky.
            ends = [*results, results[1] * low / likely, results[1] * high / likely]
            gains.append(Interval(value=median(results), low=min(ends), high=max(ends)))
            mean = format_number(world.logged + gains[-1].value, digits=4)
            progress(f"Window {window + 1} of {windows}: a mean reward of {mean}.")
    return gains


class _WorldSimulation(Simulation):
    """A simulation whose traffic is drawn from a world."""

    def __init__(self, settings: Experiment, world: FittedWorld, means: Floats, seed: int) -> None:
        super().__init__(settings, seed=seed)
        self._world, self._means, self._random = world, means, np.random.default_rng(seed)
        self._of_uniform = (means * uniform(world.examples.contexts.eligible)).sum(axis=1)

    def run_window(self, events: int) -> float:
        """Serve one window, run the steps, and return the expected reward of its choices beyond the logs'."""
        world, contexts, beyond_uniform = self._world, self._world.examples.contexts, 0.0
        drawn = self._random.choice(len(world.shares), events, p=world.shares)
        for rows in np.array_split(drawn, events // DECIDED_AT_ONCE + 1):
            lines = self._decide([self._request(contexts, row) for row in rows.tolist()])
            chosen = [line["actions"].index(line["action"]) for line in lines]
            paid = world.pools.draw(self._means[rows, chosen], self._random)
            for number in np.flatnonzero(paid).tolist():
                self.reward(lines[number]["event_id"], paid[number])
            # Counting from the uniform choice in the same contexts takes out the luck of their draw.
            beyond_uniform += sum(
                self._means[row, : len(line["actions"])] @ line["action_probs"] - self._of_uniform[row]
                for row, line in zip(rows.tolist(), lines, strict=True)
            )
        self.end_window()
        return float(
            beyond_uniform / events + world.shares @ self._of_uniform - world.value_of_logs(self._means)
        )

    def _request(self, contexts: Contexts, row: int) -> DecisionRequest:
        features = contexts.action_features[row]
        fields: dict[str, Any] = {
            "observation": contexts.observations[row],
            "actions": list(contexts.actions[row]),
            "action_features": None if features is None else [item or {} for item in features],
            "event_id": self._new_event_id(),
            "baseline_action": contexts.baseline_actions[row] if self.experiment.baseline else None,
        }
        return DecisionRequest.model_construct(**fields)  # the join has checked them
