"""An executor that gives each task what a new pod would: an empty disk, which goes when the task ends."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from airflow.executors.base_executor import BaseExecutor
from airflow.executors.local_executor import LocalExecutor

_run_workload = BaseExecutor.run_workload


def _run_in_pod(workload, **options):
    pods = Path(os.environ["PODS"])
    disk = Path(tempfile.mkdtemp(dir=pods))
    (disk / "home").mkdir(), (disk / "tmp").mkdir()
    variables = {
        "HOME": str(disk / "home"),
        "TMPDIR": str(disk / "tmp"),
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": str(disk / "bundles"),
    }
    with mock.patch.dict(os.environ, variables), mock.patch.object(tempfile, "tempdir", None):
        del os.environ["XDG_CACHE_HOME"], os.environ["BANDITFLOW_SPOOLS"]
        try:
            return _run_workload(workload, **options)
        finally:
            with (pods / "left-in-homes").open("a") as listing:
                listing.writelines(f"{file}\n" for file in (disk / "home").rglob("*") if file.is_file())
            shutil.rmtree(disk)
            # A folder that has one path in all the DAG's pods, as an emptyDir has.
            shutil.rmtree(pods / workload.ti.dag_id, ignore_errors=True)


class PodExecutor(LocalExecutor):
    def start(self):
        BaseExecutor.run_workload = staticmethod(_run_in_pod)  # before the workers are forked
        super().start()
