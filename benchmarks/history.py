"""A cycle after a year of hourly windows, beside one after a month."""

import json
import statistics
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from banditflow.backends.runner import end_job
from banditflow.config.experiment import Experiment
from banditflow.schema import Role
from banditflow.steps import join, scheduled_run
from banditflow.steps.options import JoinOptions
from banditflow.store.ledger.records import Job
from banditflow.store.store import Store
from banditflow.times import Span
from benchmarks.report import figure, heading

START, HOUR = datetime(2020, 1, 1, tzinfo=UTC), timedelta(hours=1)
EVENTS = 50
REAL_WINDOWS = 730  # all that a training reads
CYCLES = 5
DAYS = (31, 365)


def window(hour: int) -> Span:
    return Span(start=START + hour * HOUR, end=START + (hour + 1) * HOUR)


def write_logs(store: Store, hour: int) -> None:
    second, ids = window(hour).start.timestamp() + 1800, range(hour * EVENTS, (hour + 1) * EVENTS)
    lines: dict[Role, list[dict[str, object]]] = {
        "decisions": [
            {"event_id": n, "observation": [n % 5], "action": n % 3 + 1, "action_prob": 1 / 3} for n in ids
        ],
        "rewards": [{"event_id": n, "reward": int(n % 5 == n % 3)} for n in ids],
    }
    for role, role_lines in lines.items():
        text = "".join(json.dumps(line | {"timestamp": second}) + "\n" for line in role_lines)
        store.logs.append(role, f"{window(hour).start:%Y/%m/%d/%H}/log", text.encode())


def age(store: Store, hours: range) -> None:
    """Log files and ten ledger entries an hour, as cycles leave them, but copied from the first."""
    state = store.ledger.state()
    [segment], [model], [evaluation], [deployment] = (
        state.timeline,
        state.models.values(),
        state.evaluations.values(),
        state.deployments,
    )
    for hour in hours:
        write_logs(store, hour)
        for step in range(3):
            store.ledger.add(job := Job(name=f"{hour}-{step}", output="", owner="", started=START))
            end_job(store, job, "succeeded", None)
        store.ledger.add(segment.join.model_copy(update=dict(window(hour))))
        store.ledger.add(model.model_copy(update={"id": f"model-{hour}", "settings_digest": "other"}))
        store.ledger.add(evaluation.model_copy(update={"id": f"evaluation-{hour}"}))
        store.ledger.add(deployment)


def cycle_seconds(folder: Path, hours: int) -> tuple[float, float]:
    """The median cycle and the median first read of the ledger, each by a store that is opened afresh."""
    experiment = Experiment(name="benchmark", store=str(folder), actions=3)
    store = Store(experiment)
    write_logs(store, 0)
    scheduled_run.run(store, window(0))
    age(store, range(1, hours))
    real = Span(start=window(hours - REAL_WINDOWS).start, end=window(hours).start)
    join.run(store, JoinOptions(real))
    cycles, reads = [], []
    for hour in range(hours, hours + CYCLES):
        write_logs(store, hour)
        start = time.process_time()
        (fresh := Store(experiment)).ledger.state()
        reads.append(time.process_time() - start)
        assert scheduled_run.run(fresh, window(hour)).verdict
        cycles.append(time.process_time() - start)
    return statistics.median(cycles), statistics.median(reads)


def main() -> None:
    with TemporaryDirectory() as name:
        month, year = (cycle_seconds(Path(name) / str(days), days * 24) for days in DAYS)
    heading("After a year of hourly windows, in processor time")
    figure(
        f"A cycle ({year[0]:.2f} s): times one after a month",
        year[0] / month[0],
        peer=f"{month[0]:.2f} s",
    )
    figure("Reading the ledger", year[1], peer=f"after a month: {month[1]:.3f} s", form="{:.3f} s")


if __name__ == "__main__":
    main()
