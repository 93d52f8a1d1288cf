"""Runs of the demo's DAGs, in a process that `dag_runner` keeps."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime

from banditflow.demo.home import Home, airflow_environment
from banditflow.demo.simulation import WindowOutcome
from banditflow.errors import DataError
from banditflow.evaluation.messages import parts_of
from banditflow.store.machine import accept_store, spool_folder
from banditflow.store.store import Store
from banditflow.times import show_time


@contextmanager
def airflow_runs(home: Home, variables: Mapping[str, str]) -> Iterator[Callable[..., None]]:
    log, command = (
        home.logs / "airflow.log",
        [sys.executable, "-m", "banditflow.demo.dag_runner", str(home.dag_file)],
    )
    environment, pipe = {**airflow_environment(home.folder), **variables}, subprocess.PIPE
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=output, text=True, env=environment
        ) as airflow,
    ):

        def run(dag_id: str, date: datetime, clock: datetime | None = None) -> None:
            assert airflow.stdin and airflow.stdout
            print(
                dag_id, date.isoformat(), clock.isoformat() if clock else "", file=airflow.stdin, flush=True
            )
            if not airflow.stdout.readline().strip().lower().endswith("success"):
                raise DataError(f"The run of {dag_id} for {show_time(date)} failed. Its log is {log}.")

        yield run


def forget_earlier_demo(store: Store) -> None:
    """Drop what this machine keeps of a demo whose store lay at the same path, unshipped lines included."""
    accept_store(store)
    for file in spool_folder(store).glob("*.jsonl"):
        file.unlink()


def latest_outcome(store: Store, reward: float, remark: str = "") -> WindowOutcome:
    state = store.ledger.state()
    evaluation = list(state.evaluations.values())[-1]
    happened = state.numbered(parts_of(evaluation.sentence)[0])
    return WindowOutcome(
        reward, 1 - reward, evaluation.verdict, remark + evaluation.sentence, state.serving.live, happened
    )
