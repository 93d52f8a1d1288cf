"""The HTTP routes."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from banditflow.experiment import explain
from banditflow.serving.decider import Decider, Line, RequestError
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from banditflow.store.store import Store

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 2**20
FOLLOW_SECONDS = 1.0
_Body = TypeVar("_Body", bound=BaseModel)


class Server:
    """The decider and the spool behind one ASGI app."""

    def __init__(self, store: Store) -> None:
        self._experiment = store.experiment
        self.decider, self.spool = Decider(store), Spool(store)
        self.decider.refresh()
        self.app = FastAPI(title="banditflow", lifespan=self._lifespan, docs_url=None, redoc_url=None)
        self.app.post("/decide")(self._decide)
        self.app.post("/reward")(self._reward)
        self.app.post("/invocations")(self._invocations)
        self.app.get("/model")(self._model)
        self.app.get("/ping")(self._ping)

    async def _decide(self, request: Request) -> Response:
        line = self._decision(await _read_json(request))
        return _json({field: line[field] for field in ("action", "action_prob", "event_id", "model_id")})

    async def _reward(self, request: Request) -> Response:
        return self._take_reward(await _read_json(request))

    async def _invocations(self, request: Request) -> Response:
        """SageMaker's one route, in the protocol of its RL orchestrator."""
        body = await _read_json(request)
        kind = str(body.get("request_type")).lower()
        if kind == "reward":
            return self._take_reward(body)
        if kind == "model_id":
            return await self._model()
        event_id = body.get("event_id") or uuid.uuid4().int  # its clients take ids to be integers
        line = self._decision(body | {"event_id": event_id})
        answer = {field: line[field] for field in ("action", "action_prob", "sample_prob", "model_id")}
        return _json(answer | {"event_id": event_id, "timestamp": int(line["timestamp"])})

    async def _model(self) -> Response:
        serving = self.decider.serving
        canary = serving.canary and {"model_id": serving.canary.model_id, "share": serving.canary.share}
        return _json(
            {
                "experiment": self._experiment.name,
                "model_id": serving.live,
                "revision": serving.revision,
                "canary": canary,
            }
        )

    async def _ping(self) -> Response:
        return Response()

    def _decision(self, body: dict[str, Any]) -> Line:
        try:
            lines = self.decider.decide([_validated(DecisionRequest, body)])
        except RequestError as error:
            raise HTTPException(422, str(error)) from None
        self.spool.write("decisions", lines)
        return lines[0]

    def _take_reward(self, body: dict[str, Any]) -> Response:
        self.spool.write("rewards", [self.decider.reward(_validated(RewardRequest, body))])
        return _json({"status": "success"})

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        experiment = self._experiment
        # Lines must reach the store within the grace, or their window is joined twice.
        flush = max(min(experiment.serving.flush, experiment.rewards.grace / 2).total_seconds(), 0.25)
        chores = [
            asyncio.create_task(
                _repeat(self.decider.refresh, FOLLOW_SECONDS, "The last good model stays in service")
            ),
            asyncio.create_task(_repeat(self.spool.ship, flush, "Log lines stay in the spool")),
        ]
        yield
        for chore in chores:
            chore.cancel()
        self.spool.ship()


async def _repeat(chore: Callable[[], None], seconds: float, consequence: str) -> None:
    """Serving must outlast any fault of the store, so a fault is logged and the chore comes round again."""
    reported = None
    while True:
        await asyncio.sleep(seconds)
        try:
            await asyncio.to_thread(chore)
            reported = None
        except Exception as error:
            if str(error) != reported:
                log.exception("%s.", consequence)
            reported = str(error)


async def _read_json(request: Request) -> dict[str, Any]:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(413, "The body is over 1 MiB.")
    try:
        body = from_json(content)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise HTTPException(422, "The body must be a JSON object.")
    return body


def _validated(shape: type[_Body], body: dict[str, Any]) -> _Body:
    try:
        return shape.model_validate(body)
    except ValidationError as error:
        raise HTTPException(422, explain(error)) from None


def _json(content: dict[str, Any]) -> Response:
    return Response(to_json(content), media_type="application/json")
