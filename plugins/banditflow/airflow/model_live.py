"""Asking a server which revision it has, from a task or from the triggerer."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from banditflow.times import now

Server = str | dict[str, Any]  # an address, or a SageMaker endpoint with its connection and region


async def ask_server(server: Server, experiment: str, revision: int) -> tuple[bool, str]:
    """Whether the server has reached a revision, and what it said."""
    name = server if isinstance(server, str) else f"the endpoint {server['endpoint']}"
    try:
        answer = (
            await _get_model(server) if isinstance(server, str) else await asyncio.to_thread(_invoke, server)
        )
        if answer["experiment"] != experiment:
            return False, f"{name} serves the experiment {answer['experiment']!r}, not {experiment!r}"
        reached, model = answer["revision"], answer["model_id"] or "the uniform policy"
        return reached >= revision, f"{name} serves {model}, at revision {reached}"
    except (ConnectionError, ValueError, KeyError, TypeError) as error:  # it may be restarting
        return False, f"{name} gave no usable answer ({type(error).__name__}: {error})"


async def _get_model(url: str) -> Any:
    import httpx

    try:
        async with httpx.AsyncClient(timeout=10) as client:
            return (await client.get(f"{url}/model")).raise_for_status().json()
    except httpx.HTTPError as error:
        raise ConnectionError(f"GET /model: {error!r}") from None


def _invoke(server: dict[str, Any]) -> Any:
    from banditflow.airflow.connections import ConnectionSession
    from banditflow.backends.aws.endpoint import ask_model

    return ask_model(ConnectionSession(server["connection"], server["region"]), server["endpoint"])


class ModelLiveTrigger(BaseTrigger):
    """Fires once the server has the revision, or at the deadline, with the server's last word."""

    def __init__(
        self, server: Server, experiment: str, revision: int, deadline: float, poll_seconds: float
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.server, self.experiment, self.revision = server, experiment, revision
        self.deadline, self.poll_seconds = deadline, poll_seconds

    def serialize(self) -> tuple[str, dict[str, Any]]:
        fields = ("server", "experiment", "revision", "deadline", "poll_seconds")
        return f"{__name__}.{type(self).__name__}", {field: getattr(self, field) for field in fields}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while True:
            live, said = await ask_server(self.server, self.experiment, self.revision)
            if live or now().timestamp() >= self.deadline:
                yield TriggerEvent({"live": live, "said": said, "revision": self.revision})
                return
            await asyncio.sleep(self.poll_seconds)
