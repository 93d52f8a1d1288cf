"""A process that runs a DAG for each line of its input, and answers with the run's state.

Airflow reads its settings at import and logs to standard output, so it gets a process of its own.
"""

import os
import subprocess
import sys
from datetime import datetime
from functools import partial


def main(dag_file: str) -> None:
    """Run each line `DAG_ID LOGICAL_DATE [TIME]`. A TIME sets the clock, until a later line sets it again."""
    # Keep the real stdout for answers, and send Airflow's logs to stderr.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], stdin=subprocess.DEVNULL, check=True)
    from airflow.dag_processing.dagbag import DagBag

    from banditflow.airflow import connections

    dags = DagBag(dag_file).dags
    for dag_id, date, *clock_time in map(str.split, sys.stdin):
        if clock_time:
            connections.clock = partial(datetime.fromisoformat, clock_time[0])
        print(dags[dag_id].test(logical_date=datetime.fromisoformat(date)).state, file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
