"""The buttons that lead from a task to what it made, and to its remote job."""

from typing import Any
from urllib.parse import quote

from airflow.sdk import BaseOperator, BaseOperatorLink, conf

JOB_URL, RESULT_URL = "job_url", "result_url"


def result_url(dag_id: str, output: str) -> str:
    """Return the address of the page of a join, a model or an evaluation."""
    base = conf.get("api", "base_url", fallback="")
    return f"{base.rstrip('/')}/banditflow/dags/{quote(dag_id)}/{output}"


def set_link(context: Any, key: str, url: str) -> None:
    """Point one of a running task's buttons at an address. It works at once, also while a job runs."""
    context["ti"].xcom_push(key, url)
    setattr(context["task"], key, url)


class _PushedLink(BaseOperatorLink):
    """The UI reads the XCom `xcom_key`, which Airflow overwrites with `get_link` as the task ends."""

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return getattr(operator, self.xcom_key, "")  # reading a missing XCom would log an error


class RemoteJobLink(_PushedLink):
    """Leads to the job in its service's console."""

    name = "Remote job"
    xcom_key = JOB_URL


class ResultLink(_PushedLink):
    """Leads to the page of what the task made."""

    name = "Result"
    xcom_key = RESULT_URL
