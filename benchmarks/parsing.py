"""Parsing the DAG file with 50 experiments."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from banditflow.demo import home
from benchmarks.report import figure, heading

_PARSE = """
import sys, time
start = time.process_time()
from airflow.dag_processing.dagbag import DagBag
from airflow.sdk import DAG, BaseOperator
imported = time.process_time()
assert len(DagBag(sys.argv[1]).dags) == 50
print(imported - start, time.process_time() - imported)
"""


def main() -> None:
    with TemporaryDirectory() as name:
        project = Path(name)
        for number in range(50):
            home.init(project, f"experiment-{number}")
        command = [sys.executable, "-c", _PARSE, project / "dags"]
        runs = [
            subprocess.check_output(command, env=home.airflow_environment(project), text=True)
            for _ in range(3)
        ]
    importing, parsing = sorted(
        (tuple(map(float, run.split()[-2:])) for run in runs), key=lambda run: run[1]
    )[1]
    heading("DAG parsing, in processor time")
    figure(
        "50 experiments, beyond importing Airflow",
        parsing,
        peer=f"importing: {importing:.2f} s",
        form="{:.2f} s",
    )


if __name__ == "__main__":
    main()
