"""An Airflow plugin that makes a worker report its exit late: after its task has resumed in another."""

import time
from pathlib import Path

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

WANTED, LINGERING = Path(__file__).with_name("wanted"), Path(__file__).with_name("lingering")


class LateExit:
    @hookimpl
    def on_task_instance_running(self, previous_state, task_instance):
        if LINGERING.exists():
            LINGERING.unlink()
            time.sleep(60)  # Airflow ends this worker first
        elif WANTED.exists():
            WANTED.rename(LINGERING)

    @hookimpl
    def before_stopping(self, component):
        while LINGERING.exists():
            time.sleep(0.1)


class LateExitPlugin(AirflowPlugin):
    name = "late_exit"
    listeners = (LateExit(),)
