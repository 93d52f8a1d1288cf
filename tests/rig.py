"""An experiment in a folder, with a clock that tests set and traffic that they make."""

import contextvars
import io
import json
import logging
import os
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
import yaml

from banditflow import cli
from banditflow.backends.runner import Runner
from banditflow.config.experiment import Experiment
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from banditflow.steps import join, scheduled_run, train
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.store.rows import row_files
from banditflow.store.store import Store
from banditflow.times import SetClock, Span

DATA = Path(__file__).parent / "data"
START = datetime(2025, 3, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
LENIENT = dict.fromkeys(("max_malformed", "max_late", "max_unplaced", "max_conflicting", "max_ambiguous"), 1)


def hours(first, last=None):
    """The window of hour `first`, or the range from it up to hour `last`."""
    return Span(start=START + first * HOUR, end=START + (first + 1 if last is None else last) * HOUR)


def decision(event_id, second=0, **fields):
    line = {"event_id": event_id, "timestamp": START.timestamp() + second, "observation": [1]}
    return line | {"action": "a", "action_prob": 0.5} | fields


def reward(event_id, value=1, second=None, **fields):
    stamp = {} if second is None else {"timestamp": START.timestamp() + second}
    return {"event_id": event_id, "reward": value} | stamp | fields


def by_sign(observation, action):
    """Action a is right for a positive first feature, and b for a negative one."""
    return int(action == ("a" if observation[0] > 0 else "b"))


def banditflow(*arguments, check=True, process=False):
    """Run a command with --json, and return its answer. Unchecked, return its exit code and output.

    It runs in this process, unless it needs one to itself: to be killed, or to set up Airflow.
    """
    command = ["banditflow", *map(str, arguments), "--json"]
    if process:
        done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, timeout=600)
    else:
        done = contextvars.copy_context().run(_run_main, command)
    if not check:
        return done
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _run_main(command):
    """Call the command's entry point, and undo what it sets for a whole process."""
    stdout, stderr, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.multiple(sys, argv=command, path=sys.path[:], stdout=stdout, stderr=stderr),
        mock.patch.object(logging.getLogger(), "handlers", []),
        mock.patch.dict(os.environ),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            code = stop.code or 0
    if isinstance(code, str):  # Python prints such a message, and exits with 1
        print(code, file=stderr)
        code = 1
    return subprocess.CompletedProcess(command, code, stdout.getvalue(), stderr.getvalue())


def retry_joins(store, specs):
    """As a task's retry does, which keeps to what it planned."""
    runner = Runner(store)
    runner.plan_once = lambda *_: specs
    return join.run(store, JoinOptions(hours(0)), runner)


def learn(store, window):
    """Run the steps on a closed window. Gives the verdict, if there is one, and a sentence."""
    run = scheduled_run.run(store, window)
    return run.verdict, run.sentence


def run_cycle(store):
    """The winner of a cycle of trials, and the record of that choice."""
    winner = train.run(store, TrainOptions())
    choices = store.ledger.state().choices.values()
    return winner, [choice for choice in choices if choice.winner == winner.id][-1]


def provided(variable, suite):
    """A path that a CI suite sets up."""
    if variable not in os.environ:
        pytest.skip(f"needs .ci/suites/{suite}.sh")
    return Path(os.environ[variable])


class Rig:
    def __init__(self, folder, **settings):
        self.folder, self.config = folder, folder / "experiment.yaml"
        self.clock = SetClock(START + 1000 * HOUR)
        self._settings, self._files = {"name": "test", "store": "store", "actions": ["a", "b", "c"]}, 0
        self.configure(**settings)

    def configure(self, **settings):
        self._settings |= settings
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config.write_text(yaml.safe_dump(self._settings))
        self.store = Store(Experiment.load(self.config), self.clock)
        return self

    @property
    def state(self):
        return self.store.ledger.state()

    def log(self, role, lines, hour=0):
        """Write one log file into an hour's folder, or outside them all if `hour` is None."""
        self._files += 1
        folder = "" if hour is None else f"{START + hour * HOUR:%Y/%m/%d/%H}/"
        texts = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
        location = self.store.root / f"{role}/{folder}file-{self._files}"
        location.replace(b"".join(text + b"\n" for text in texts))
        return location

    def serve(self, hour, events=300, pay=by_sign, delay=0, sent=list):
        """An hour of traffic through the server's decider. A payment of None sends no reward."""
        before, draws = self.clock.time, random.Random(hour)
        self.clock.time = START + (hour + 0.5) * HOUR
        decider, spool = Decider(self.store), Spool(self.store)
        decider.refresh()
        observations = [
            [draws.choice([-1, 1]) * draws.uniform(0.5, 1), draws.random()] for _ in range(events)
        ]
        lines = decider.decide(
            [
                DecisionRequest(observation=sent(seen), event_id=f"{hour}-{n}")
                for n, seen in enumerate(observations)
            ]
        )
        spool.write("decisions", lines)
        self.clock.time += timedelta(seconds=delay)
        paid = {
            line["event_id"]: pay(seen, line["action"])
            for line, seen in zip(lines, observations, strict=True)
        }
        rewards = [
            RewardRequest(event_id=event_id, reward=value)
            for event_id, value in paid.items()
            if value is not None
        ]
        spool.write("rewards", list(map(decider.reward, rewards)))
        spool.ship()
        self.clock.time = before
        return lines

    def join(self, span=None, **options):
        [joined] = join.run(self.store, JoinOptions(span or hours(0), by_window=False, **options))
        return joined

    def rows(self, joined):
        """A join's rows by event id."""
        files = row_files(self.store.root, self.store.outputs.get(joined.join.id))
        tables = [pq.read_table(io.BytesIO(file.read())) for file in files]
        return {row["event_id"]: row for table in tables for row in table.to_pylist()}

    def cycle(self, hour, **traffic):
        """Serve an hour, then join, train, evaluate and deploy. Gives the verdict and its sentence."""
        self.serve(hour, **traffic)
        return learn(self.store, hours(hour))
