"""The whole loop in one process: the server's code and the real steps, on a set clock."""

import heapq
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from banditflow.client import Client, Name
from banditflow.config.aws import Aws
from banditflow.config.experiment import Config, Experiment, last_closed_window, windows_of
from banditflow.config.logs import LogsConfig
from banditflow.config.serving import ServingConfig
from banditflow.config.sticky import Sticky
from banditflow.errors import BanditflowError
from banditflow.history.history import History, Time
from banditflow.serving.engine import Engine
from banditflow.serving.requests import DecisionRequest, as_received, validated
from banditflow.steps import scheduled_run
from banditflow.store.store import Store
from banditflow.times import MILLISECOND, SetClock, Span, parse_duration, show_time, show_times_in, to_seconds
from banditflow.values import BadValueError, as_plain

START = datetime(2025, 1, 1, tzinfo=UTC)
SHIP_BYTES = 64 * 2**20
_Key = tuple[str, str]  # "event_id" or "unit_id", and its value


@dataclass(frozen=True)
class WindowResult:
    """What the run after a window did.

    :param sentence: The verdict with its evidence, or why the run ended before the gate.
    :param headline: The same in a few words.
    :param live_model_id: What is live after the run; None for the uniform policy.
    :param canary: The canary's `model_id` and `share`, if there is one.
    :param verdict: The gate's verdict; None if the run ended before it.
    :param start: The start of the window that the run joined; None if no window had closed.
    :param end: The end of that window.
    :param rows: The decisions of that window.
    :param mean_reward: Their mean reward, as joined and without any parts; None without decisions.
    :param held_back: The health checks that the window failed, each with its message.
    :param condition: `ok`, `waiting`, `warning` or `alarm`; None if no window had closed.
    :param findings: What the monitor reports, each with a `kind`, a `level` and a `sentence`.
    """

    sentence: str
    headline: str
    live_model_id: str | None
    canary: dict[str, Any] | None
    verdict: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    rows: int = 0
    mean_reward: float | None = None
    held_back: dict[str, str] = field(default_factory=dict)
    condition: str | None = None
    findings: tuple[dict[str, Any], ...] = ()


class Simulation(Client):
    """A Client that also runs the loop, one window at a time. See docs/simulation.md.

    It uses the experiment's settings, but never its store, logs, server, webhook or remote jobs.

    :param config: An Experiment, or the path of its file.
    :param seed: Seeds the event ids that are left out, and with them the draws of actions.
    """

    def __init__(self, config: Config, *, seed: int = 0) -> None:
        experiment = config if isinstance(config, Experiment) else Experiment.load(config)
        folder, cleanup = Path(tempfile.mkdtemp(prefix="banditflow-")).resolve(), ExitStack()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._finalizer = weakref.finalize(self, _clean_up, cleanup, os.getpid())
        self._reset_state()
        self._lock, self._seed = threading.RLock(), seed
        self._event_numbers, self._reward_numbers = itertools.count(1), itertools.count(1)
        self._decided_at: dict[_Key, datetime] = {}
        self._future_rewards: list[tuple[datetime, int, dict[str, Any]]] = []  # a heap, by time of arrival
        self._clock = SetClock(START)
        self._store = Store(_isolated(experiment, folder), self._clock)
        self._engine = Engine(self._store)
        cleanup.callback(self._engine.spool.close)
        if self._engine.sticky:
            cleanup.enter_context(self._engine.sticky.assignments)
        self._window = windows_of(experiment).around(START)
        self._joined_until = self._window.start
        self._clock.time = self._time_of_run()
        self._engine_is_current = True

    @property
    def experiment(self) -> Experiment:
        """The settings in use. Its `store` is the temporary one."""
        return self._store.experiment

    @property
    def now(self) -> datetime:
        """The simulated time, which the next decision will have."""
        return self._clock.time

    @property
    def history(self) -> History:
        """The windows that have been joined so far. It can be read until the simulation is closed."""
        return _SimulatedHistory(self)

    def reward(
        self,
        event_id: Name | None,
        reward: float,
        *,
        after: str | float | timedelta = 0,
        reward_id: Name | None = None,
        metric: str | None = None,
        action: Name | None = None,
        unit_id: Name | None = None,
    ) -> None:
        """Report a reward. It is logged once the clock has reached its time.

        :param event_id: That of the decision.
        :param reward: Higher is better.
        :param after: How long after its decision it is earned: such as `"3h"`, seconds, or a timedelta.
        :param reward_id: Calls with the same one are one reward. Without it, every call is a new reward.
        :param metric: One of the experiment's `rewards.parts` or `guardrails`, which the number counts for.
        :param action: Of a slate, the item that earned it.
        :param unit_id: Who earned it. Without an `event_id`, `after` counts from its latest decision.
        """
        body = self._reward_body(event_id, reward, reward_id, metric, action, unit_id)
        try:
            delay = parse_duration(as_plain(after))
        except ValueError as error:
            raise BadValueError(f"after is {repr(after)[:80]}: {error}.") from None
        with self._lock:
            self._require_open()
            key = "event_id" if "event_id" in body else "unit_id"
            earned_at = self._decided_at.get((key, body[key]), self.now) + delay
            body["timestamp"] = earned_at.timestamp()
            line = self._engine.reward_line(as_received(body))
            if earned_at > self.now:
                heapq.heappush(self._future_rewards, (earned_at, next(self._reward_numbers), line))
            else:
                self._log_reward(line)

    def end_window(self) -> WindowResult:
        """Move the clock on by one window, and join, monitor, train, evaluate and deploy what has closed."""
        with self._lock:
            self._require_open()
            show_times_in(self.experiment.timezone)
            self._window = windows_of(self.experiment).around(self._window.end)
            self._advance_to(self._time_of_run())
            self._forget_old_decisions()
            self._engine_is_current = False
            closed = self._window_to_join()
            if closed.end <= self._joined_until:
                return self._nothing_closed()
            self._joined_until = closed.end
            return self._result(closed, scheduled_run.run(self._store, closed))

    def flush(self) -> None:
        """Do nothing, since `end_window` ships all that is logged."""

    def close(self) -> None:
        """Delete the temporary store. That also happens when the simulation is collected, or Python exits."""
        with self._lock:
            self._finalizer()

    def _new_event_id(self) -> str:
        return f"simulated-{self._seed}-{next(self._event_numbers)}"

    def _new_reward_id(self) -> str:
        return f"simulated-{next(self._reward_numbers)}"

    def _post(self, route: str, body: object) -> Any:
        request = validated(DecisionRequest, as_received(body))
        return self._engine.answer(request, self._decide([request])[0])

    def _decide(self, requests: list[DecisionRequest]) -> list[dict[str, Any]]:
        """Decide. Unlike a server's, a fault of the model or the catalogue reaches the caller."""
        with self._lock:
            self._require_open()
            if not self._engine_is_current:
                self._engine.decider.refresh()
                self._engine.decider.follow_catalogue()
                self._engine_is_current = True
            lines, now = self._engine.decide(requests), self._clock.time
            for line in lines:
                self._decided_at.setdefault(("event_id", line["event_id"]), now)
                if "unit_id" in line:
                    self._decided_at["unit_id", str(line["unit_id"])] = now
            # Distinct times keep the decisions in order, on which crediting by unit depends.
            if (later := now + MILLISECOND) < self._window.end:
                self._clock.time = later
            self._ship_if_large()
            return lines

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise BanditflowError("This Simulation is closed, and its store is deleted. Make a new one.")

    def _log_reward(self, line: dict[str, Any]) -> None:
        self._engine.log_rewards([line])
        self._ship_if_large()

    def _ship_if_large(self) -> None:
        if self._engine.spool.size > SHIP_BYTES:
            self._engine.spool.ship()

    def _window_to_join(self) -> Span:
        """Return the window that the DAG would join during the current one."""
        return last_closed_window(self.experiment, self._window.end - MILLISECOND)

    def _time_of_run(self) -> datetime:
        return max(self._window.start, self._window_to_join().end + self.experiment.rewards.delay)

    def _advance_to(self, moment: datetime) -> None:
        """Log the rewards that arrive until then, each in the folder of its hour, as a server does."""
        self._engine.spool.ship()
        while self._future_rewards and self._future_rewards[0][0] <= moment:
            earned_at, _, line = heapq.heappop(self._future_rewards)
            if earned_at.timestamp() // 3600 > self.now.timestamp() // 3600:
                self._engine.spool.ship()
            self._clock.time = max(earned_at, self.now)
            self._log_reward(line | {"received_at": to_seconds(self.now)})
        self._engine.spool.ship()
        self._clock.time = moment

    def _forget_old_decisions(self) -> None:
        """Keep memory bounded: a reward for a window that is never joined again needs no exact time."""
        lookback = self.experiment.join.horizon + self.experiment.longest_wait
        oldest = windows_of(self.experiment).last_ended(self._joined_until - lookback).start
        if min(self._decided_at.values(), default=oldest) < oldest:
            self._decided_at = {key: moment for key, moment in self._decided_at.items() if moment >= oldest}

    def _nothing_closed(self) -> WindowResult:
        serving = self._store.ledger.serving() or self._engine.decider.serving
        closes = windows_of(self.experiment).tick_after(self._joined_until) + self.experiment.rewards.delay
        sentence = f"No new window has closed. The next one closes at {show_time(closes)}."
        return WindowResult(sentence, "No new window has closed", serving.live, serving.canary_summary)

    def _result(self, window: Span, run: scheduled_run.Run) -> WindowResult:
        serving = self._store.ledger.serving() or self._engine.decider.serving
        join = self._store.ledger.state().segments(window)[-1].join
        return WindowResult(
            sentence=self._store.numbered(run.sentence),
            headline=self._store.numbered(run.headline),
            live_model_id=serving.live,
            canary=serving.canary_summary,
            verdict=run.verdict,
            start=window.start,
            end=window.end,
            rows=join.rows,
            mean_reward=join.mean_reward,
            held_back=dict(join.held_back.items()),
            condition=run.condition.name,
            findings=tuple(run.condition.summary()["findings"]),
        )


class _SimulatedHistory(History):
    """Keeps its simulation from being collected, and does not take a deleted store for an empty one."""

    def __init__(self, simulation: Simulation) -> None:
        simulation._require_open()
        super().__init__(simulation.experiment)
        self._simulation = simulation

    def _span(self, start: Time, end: Time) -> Span:
        self._simulation._require_open()
        return super()._span(start, end)


def _clean_up(cleanup: ExitStack, creator: int) -> None:
    if os.getpid() == creator:  # a forked process must leave its parent's store alone
        cleanup.close()


def _isolated(experiment: Experiment, folder: Path) -> Experiment:
    """Return the experiment with all that it writes in this folder, and all its jobs in this process."""
    return experiment.model_copy(
        update={
            "store": str(folder / "store"),
            "serving": ServingConfig(spool=str(folder / "spool")),
            "logs": LogsConfig(),
            "monitor": experiment.monitor.model_copy(update={"webhook": None}),
            "aws": Aws(region=experiment.aws.region),  # for a catalogue in S3
            "ray": None,
            "sticky": experiment.sticky and Sticky(duration=experiment.sticky.duration),
        }
    )
