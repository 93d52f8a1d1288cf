"""Waiting that holds no worker."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from banditflow.times import now


async def ask_server(url: str, experiment: str, revision: int) -> tuple[bool, str]:
    """Whether the server has reached a revision, and what it said."""
    import httpx

    try:
        async with httpx.AsyncClient(timeout=10) as client:
            answer = (await client.get(f"{url}/model")).raise_for_status().json()
        if answer["experiment"] != experiment:
            return False, f"{url} serves the experiment {answer['experiment']!r}, not {experiment!r}"
        return answer[
            "revision"
        ] >= revision, f"{url} serves {answer['model_id']}, at revision {answer['revision']}"
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:  # it may be restarting
        return False, f"{url}/model gave no usable answer ({type(error).__name__}: {error})"


class ModelLiveTrigger(BaseTrigger):
    """Fires once the server has the revision, or at the deadline, with the server's last word."""

    def __init__(
        self, url: str, experiment: str, revision: int, deadline: float, poll_seconds: float
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.url, self.experiment, self.revision = url, experiment, revision
        self.deadline, self.poll_seconds = deadline, poll_seconds

    def serialize(self) -> tuple[str, dict[str, Any]]:
        fields = ("url", "experiment", "revision", "deadline", "poll_seconds")
        return f"{__name__}.{type(self).__name__}", {field: getattr(self, field) for field in fields}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            live, said = await ask_server(self.url, self.experiment, self.revision)
            if live or now().timestamp() >= self.deadline:
                yield TriggerEvent({"live": live, "said": said, "revision": self.revision})
                return
            await asyncio.sleep(self.poll_seconds)
