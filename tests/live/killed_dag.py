"""An Airflow DAG whose steps are each killed twice: just before their decisive write, and just after."""

import os
import signal
from pathlib import Path

from airflow.sdk import get_current_context

from banditflow import continual_learning_dag

FOLDER = Path(__file__).parents[1] / "killed"


def doom(context):
    from banditflow.storage.location import Location

    create = Location.create

    def create_or_die(location, content):
        if location.name != "manifest.json" and b'"kind":"deployment"' not in content:
            return create(location, content)
        attempt = get_current_context()["ti"].try_number
        created = attempt > 1 and create(location, content)
        if attempt < 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return created

    Location.create = create_or_die


continual_learning_dag(FOLDER / "experiment.yaml", default_args={"retry_delay": 0, "pre_execute": doom})
