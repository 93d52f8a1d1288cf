"""`banditflow decide` and its operator, against DuckDB alone."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from banditflow.demo import home
from banditflow.simulation import Simulation
from benchmarks import report
from benchmarks.campaign import ACTIONS, COMMAND, CUSTOMERS_QUERY, LIMIT, configured, measured, windows

CUSTOMERS, FORMATS = 500_000, ("parquet", "csv", "json")
# What any program must do. It asks no model, and draws with random().
_PEER = """
import sys, duckdb
source, actions = sys.argv[1], sys.argv[2].split(",")
duckdb.sql(f'''
    CREATE TABLE lines AS SELECT 'batch-0123456789abcdef-' || row_number() OVER () AS event_id,
        1767225600.123 AS timestamp, {actions}[1 + floor(random() * 3)::INT] AS action, p[1] AS action_prob,
        'model-0123456789abcdef' AS model_id, p AS action_probs,
        {{'segment': segment, 'thrift': thrift, 'days': days, 'country': country}} AS observation,
        {actions} AS actions, unit_id, random() AS sample_prob, 1 AS revision
    FROM (SELECT *, [round(random(), 11), round(random(), 11), round(random(), 11)] AS p FROM '{source}');
    COPY lines TO 'lines.jsonl.gz' (FORMAT json, COMPRESSION gzip);
    COPY (SELECT event_id, unit_id, action, action_prob, model_id FROM lines) TO 'peer.parquet';
''')
"""
# The operator's own time, without what Airflow takes to start any task.
_DAG_FILE = """
import pathlib, time
from airflow.sdk import DAG
from banditflow import BatchDecideOperator

class Timed(BatchDecideOperator):
    def execute(self, context):
        began = time.process_time()
        result = super().execute(context)
        pathlib.Path({seconds!r}).write_text(str(time.process_time() - began))
        return result

with DAG("send"):
    Timed(task_id="decide", config={config!r}, contexts={contexts!r}, output_file="out.parquet")
"""


def with_model(folder: Path, *, is_limited: bool) -> Path:
    """Make an experiment whose live model has learned one window, and return its file."""
    folder.mkdir()
    with Simulation(
        experiment := configured(str(folder), max_share={"coupon": LIMIT} if is_limited else {})
    ) as loop:
        windows(loop, 0, 1)
        shutil.copytree(loop.experiment.store, experiment.store)
    return folder / "campaign.yaml"


def customers(file: Path, count: int, columns: str = "*") -> str:
    duckdb.execute(f"COPY (SELECT {columns} FROM ({CUSTOMERS_QUERY})) TO '{file}'", {"count": count})
    return str(file)


def operator_seconds(project: Path, config: Path, contexts: str) -> float:
    """Run the operator in a real DAG run, and return its processor time."""
    file, seconds = project / "dags/send.py", project / "seconds"
    home.write(file, _DAG_FILE.format(config=str(config), contexts=contexts, seconds=str(seconds)))
    subprocess.run(
        [sys.executable, "-m", "banditflow.demo.dag_runner", str(file)],
        input=b"send 2026-01-01T00:00:00+00:00\n",
        env=home.airflow_environment(project),
        capture_output=True,
        check=True,
    )
    return float(seconds.read_text())


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        plain, limited = (with_model(folder / str(limit), is_limited=limit) for limit in (False, True))
        report.heading(f"A batch of {CUSTOMERS:,} customers: processor time, as a multiple of DuckDB's")
        for suffix in FORMATS:
            source = customers(folder / f"customers.{suffix}", CUSTOMERS)
            peer = measured(_PEER, [source, ",".join(ACTIONS)], name)
            for case, config in (("", plain), (", with max_share", limited)):
                arguments = ["decide", str(config), source, "out.parquet", "--batch", suffix]
                ours = measured(COMMAND, arguments, name)
                times = (
                    f"{ours.processor:.1f} s against {peer.processor:.1f} s; "
                    f"by the clock {ours.seconds:.1f} s against {peer.seconds:.1f} s"
                )
                ratio = ours.processor / peer.processor
                report.figure(f"the command, from {suffix}{case}", ratio, peer=times, form="{:.2f}")
            if suffix == FORMATS[0]:
                ratio = operator_seconds(folder / "project", plain, source) / peer.processor
                report.figure(f"the operator, from {suffix}", ratio, form="{:.2f}")


if __name__ == "__main__":
    main()
