"""The button that leads from a task to its remote job."""

from typing import Any

from airflow.providers.common.compat.sdk import XCom
from airflow.sdk import BaseOperator, BaseOperatorLink

JOB_URL = "job_url"


class RemoteJobLink(BaseOperatorLink):
    name = "Remote job"

    @property
    def xcom_key(self) -> str:
        """The UI reads this key. A task writes it before it defers, so the link works while the job runs."""
        return JOB_URL

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return str(XCom.get_value(key=JOB_URL, ti_key=ti_key) or "")
