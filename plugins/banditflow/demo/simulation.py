"""`banditflow simulate`: labelled data as the traffic of a Simulation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from banditflow.config.experiment import Experiment
from banditflow.demo.world import World
from banditflow.simulation import Simulation


@dataclass(frozen=True)
class WindowOutcome:
    """How one window of a demo or a simulation went."""

    reward: float
    regret: float  # the share of decisions that missed the best action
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
    unset: dict[str, Any] = {"catalogue": None, "baseline": None, "max_share": {}, "guardrails": {}}
    on_alarm = "alert" if experiment.monitor.on_alarm == "baseline" else experiment.monitor.on_alarm
    unset["monitor"] = experiment.monitor.model_copy(update={"on_alarm": on_alarm})
    with Simulation(experiment.model_copy(update={"actions": tuple(world.actions), **unset})) as loop:
        for number in range(windows):
            paid = missed = 0
            for event, (observation, best) in enumerate([world.arrive() for _ in range(events)]):
                decision = loop.decide(observation, event_id=f"{seed}-{number}-{event}")
                loop.reward(decision.event_id, reward := world.pay(str(decision.action), best))
                paid, missed = paid + reward, missed + (decision.action != best)
            run = loop.end_window()
            yield WindowOutcome(
                paid / events, missed / events, run.verdict, run.sentence, run.live_model_id, run.headline
            )
