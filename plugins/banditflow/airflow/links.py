"""The buttons that lead from a task to what it made, and to its remote job."""

from typing import Any
from urllib.parse import quote

from airflow.providers.common.compat.sdk import XCom
from airflow.sdk import BaseOperator, BaseOperatorLink, conf

JOB_URL, RESULT_URL = "job_url", "result_url"


def result_url(dag_id: str, output: str) -> str:
    """Return the address of the page of a join, a model or an evaluation."""
    base = conf.get("api", "base_url", fallback="")
    return f"{base.rstrip('/')}/banditflow/dags/{quote(dag_id)}/{output}"


class _PushedLink(BaseOperatorLink):
    """The UI reads `xcom_key`. A task writes it before it defers, so the link works while a job runs."""

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return str(XCom.get_value(key=self.xcom_key, ti_key=ti_key) or "")


class RemoteJobLink(_PushedLink):
    """Leads to the job in its service's console."""

    name = "Remote job"

    @property
    def xcom_key(self) -> str:
        return JOB_URL


class ResultLink(_PushedLink):
    """Leads to the page of what the task made."""

    name = "Result"

    @property
    def xcom_key(self) -> str:
        return RESULT_URL
