"""What a join in Athena costs the worker, at ten times the rows. Trino and the tests' fake AWS stand in."""

import multiprocessing
import os
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from banditflow.demo.home import airflow_environment
from benchmarks import join
from benchmarks.report import figure, heading

ROWS = 1_000_000
PATIENCE_SECONDS = 3 * 3600  # a lone Trino is far slower than Athena
ACCOUNT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def _fake(name: str) -> Any:
    return import_module(f"tests.backends.aws.{name}")


def _task_seconds(config: Path, rows: int) -> float:
    """Of all the task's stretches on a worker, once its modules are imported. Waiting is the triggerer's."""
    from banditflow import JoinRewardsOperator

    for module in ("backends.selection", "steps.join", "airflow.task_runner"):
        import_module(f"banditflow.{module}")
    span = {"start": join.START, "end": join.START + timedelta(hours=1)}
    task, seconds = _fake("rig").Instance(JoinRewardsOperator, SimpleNamespace(config=config), **span), 0.0
    while True:
        start = time.process_time()
        done = task.execute()
        seconds += time.process_time() - start
        if done:
            assert done["rows"] == rows, done
            return seconds
        task.await_trigger(PATIENCE_SECONDS)


def worker_seconds(aws: Any, folder: Path, rows: int, *parts: str) -> float:
    rig = _fake("rig").CloudRig(aws, folder / "rig", f"bench-{rows}-{len(parts)}")
    rig.switch_on(*parts, **{part: {"timeout": f"{PATIENCE_SECONDS}s"} for part in parts}).configure(
        actions=7
    )
    join.write_logs(logs := folder / "logs", rows)
    for file in logs.rglob("*.json"):
        aws.write(f"{rig.store.root}/{file.relative_to(logs)}", file.read_bytes())
    shutil.rmtree(logs)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_task_seconds, rig.config, rows).result()


def main() -> None:
    heading("The worker's processor time for a join in Athena")
    if not shutil.which("micromamba"):
        print("Not measured: Trino is installed with micromamba, which is not on the PATH.")
        return
    with TemporaryDirectory() as name:
        folder, aws = Path(name), _fake("fakes.server").FakeAws()
        install = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "trino-server=434"]
        subprocess.run([*install, "--prefix", folder / "trino"], check=True, stdout=subprocess.DEVNULL)
        environment = airflow_environment(folder) | ACCOUNT | {"AWS_ENDPOINT_URL": aws.url}
        environment.pop("AWS_PROFILE", None)
        environment["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "ERROR"
        with (
            patch.dict(os.environ, environment, clear=True),
            _fake("fakes.trino").trino(folder / "trino", folder, large=True) as engine,
        ):
            aws.reset(athena=_fake("fakes.athena").Athena(aws, engine))
            alone = worker_seconds(aws, folder, ROWS)
            small, large = (worker_seconds(aws, folder, rows, "athena") for rows in (ROWS, 10 * ROWS))
        aws.close()
    figure(f"{ROWS:,} decisions", small, peer=f"without Athena: {alone:.1f} s", form="{:.1f} s")
    figure(f"{10 * ROWS:,} ({large:.1f} s): times that", large / small, peer=f"{small:.1f} s")


if __name__ == "__main__":
    main()
