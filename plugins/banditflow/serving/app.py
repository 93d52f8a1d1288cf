"""The HTTP routes."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from fastapi import Request, Response
from fastapi_offline import FastAPIOffline
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Lifespan

from banditflow.serving import openapi, sagemaker_protocol
from banditflow.serving.access import Access
from banditflow.serving.engine import Engine
from banditflow.serving.log_lines import Line
from banditflow.serving.metrics import CONTENT_TYPE, Metrics
from banditflow.serving.requests import (
    MAX_BODY_BYTES,
    DecisionRequest,
    RequestError,
    RewardRequest,
    UnknownKeys,
    parse_json,
    validated,
    validated_batch,
)
from banditflow.serving.sagemaker_protocol import CSV, JSON, JSON_LINES
from banditflow.store.store import Store

log = logging.getLogger(__name__)
ERROR_LOG_INTERVAL_SECONDS = 10
_Handler = Callable[[Request], Awaitable[Response]]
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}
MAX_MICRO_BATCH = 256
_Waiting = tuple[DecisionRequest, asyncio.Future[Line]]


class Server(Engine):
    """An engine with the ASGI app that serves it, which is `app`."""

    def __init__(self, store: Store, access: Access | None = None, metrics: Metrics | None = None) -> None:
        super().__init__(store, metrics)
        self.background.add_condition_metrics()
        self._access = access or Access()
        sticky = self.experiment.sticky
        self._batcher = Batcher(self.decide, may_block=bool(sticky and sticky.is_remote))
        self._next_error_log = 0.0
        self._unknown_keys = UnknownKeys(self.metrics.ignored_keys)
        self.app = FastAPIOffline(
            title="banditflow", lifespan=lifespan(self.background.start, self.close), redoc_url=None
        )
        self.app.openapi = lambda: openapi.document(self.experiment)  # type: ignore[method-assign]
        self.app.router.routes[:0] = [  # at the front, since routes are tried in order
            self._route("POST", "/decide", self._decide),
            self._route("POST", "/reward", self._reward),
            self._route("POST", "/invocations", self._invocations),
            self._route("GET", "/metrics", self._metrics),
            self._route("GET", "/model", self._model, public=True),
            self._route("GET", "/ping", _ping, public=True),
            self._route("GET", "/execution-parameters", _execution_parameters, public=True),
        ]

    async def _decide(self, request: Request) -> Response:
        body = parse_json(await _read_body(request))
        if isinstance(body, list):
            return await asyncio.to_thread(self._decide_batch, body)
        parsed = validated(DecisionRequest, body)
        line = await self._batcher.submit(parsed)
        return _json(self.answer(parsed, line) | self._ignored_in(body))

    async def _reward(self, request: Request) -> Response:
        return self._log_reward_body(parse_json(await _read_body(request)))

    async def _invocations(self, request: Request) -> Response:
        """Answer SageMaker's one route, in the protocol of its RL orchestrator."""
        content = await _read_body(request)
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower() or JSON
        if content and content_type in (JSON_LINES, CSV):
            accept = ",".join(request.headers.getlist("accept"))
            return await asyncio.to_thread(self._invoke_batch, content, content_type, accept)
        if not content.strip():
            return Response(status_code=204)
        if content_type != JSON:
            raise RequestError(
                f"Content-Type is {content_type!r}: "
                "send application/json, application/jsonlines or text/csv.",
                415,
            )
        if not isinstance(body := parse_json(content), dict):
            raise RequestError("Send a JSON object, or a batch as application/jsonlines or text/csv.")
        match str(body.pop("request_type", None)).lower():
            case "reward":
                return self._log_reward_body(body)
            case "model_id":
                return _json(self._serving_info() | {"soft_model_update_status": "Models follow the ledger."})
            case "metrics":
                return await self._metrics(request)
        parsed = sagemaker_protocol.request_of(body)
        answer = sagemaker_protocol.answer_of(parsed, await self._batcher.submit(parsed))
        return _json(answer | self._ignored_in(body))

    async def _model(self, _: Request) -> Response:
        return _json(self._serving_info())

    async def _metrics(self, _: Request) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE)

    def _serving_info(self) -> dict[str, Any]:
        serving, items = self.decider.serving, self.decider.items
        return {
            "experiment": self.experiment.name,
            "model_id": serving.live,
            "revision": serving.revision,
            "canary": serving.canary_summary,
        } | ({"catalogue_version": items.version} if items else {})

    def _decide_batch(self, bodies: list[Any]) -> Response:
        requests = validated_batch(DecisionRequest, bodies)
        answers = map(self.answer, requests, self.decide(requests))
        return _json([answer | self._ignored_in(body) for body, answer in zip(bodies, answers, strict=True)])

    def _invoke_batch(self, content: bytes, content_type: str, accept: str) -> Response:
        batch = sagemaker_protocol.read_batch(content, content_type)
        lines = self.decide([request for _, request in batch.values()])
        answers = {
            number: sagemaker_protocol.answer_of(request, line) | self._ignored_in(body)
            for (number, (body, request)), line in zip(batch.items(), lines, strict=True)
        }
        media_type = sagemaker_protocol.answer_type(accept, content_type)
        reply = sagemaker_protocol.write_batch(answers, sagemaker_protocol.count_lines(content), media_type)
        return Response(reply, headers={"Content-Type": media_type})

    def _ignored_in(self, body: dict[str, Any]) -> dict[str, list[str]]:
        return self._unknown_keys.report(DecisionRequest, [body])

    def _log_reward_body(self, body: Any) -> Response:
        if isinstance(body, list):
            refused, objects = self.rewards(body), [item for item in body if isinstance(item, dict)]
        else:
            self.reward(body)
            refused, objects = [], [body]
        ignored = self._unknown_keys.report(RewardRequest, objects)
        if not refused:
            return _json({"status": "success"} | ignored)
        first, logged = refused[0], len(body) - len(refused)
        detail = (
            f"Item {first['index'] + 1}: {first['detail'].rstrip('.')}. "
            f"{logged:,} of {len(body):,} rewards were logged: send again only those under refused."
        )
        return _json({"detail": detail, "logged": logged, "refused": refused} | ignored, 422)

    def _route(self, method: str, path: str, handler: _Handler, *, public: bool = False) -> Route:
        """Return a route that checks access, turns refusals into answers, and times each request."""
        timer = cache(lambda status: self.metrics.timer(path, status))

        async def answer(request: Request) -> Response:
            started = time.perf_counter()
            try:
                if method == "POST":
                    self._access.check_origin(request.headers)
                if not public:
                    self._access.check_token(request.headers)
                response = await handler(request)
            except RequestError as error:
                response = self._refusal(error)
            except Exception:
                timer(500).observe(time.perf_counter() - started)
                raise
            timer(response.status_code).observe(time.perf_counter() - started)
            return response

        return Route(path, answer, methods=[method])

    def _refusal(self, error: RequestError) -> Response:
        if error.status == 503 and time.monotonic() > self._next_error_log:
            self._next_error_log = time.monotonic() + ERROR_LOG_INTERVAL_SECONDS
            log.error("%s: %s The spool is %s.", self.experiment.name, error, self.spool.folder)
        return refusal(error)


class Batcher:
    """Decides waiting requests in one micro-batch, since a few cost no more than one.

    If deciding `may_block`, it runs in a thread, and the requests that come meanwhile are the next batch.
    """

    def __init__(self, decide: Callable[[Sequence[DecisionRequest]], list[Line]], *, may_block: bool) -> None:
        self._decide = decide
        self._thread = ThreadPoolExecutor(1) if may_block else None
        self._waiting: deque[_Waiting] = deque()
        self._is_busy = False

    def submit(self, request: DecisionRequest) -> asyncio.Future[Line]:
        """Queue a request, and return the future of its log line."""
        loop = asyncio.get_running_loop()
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._take_batch)
        future: asyncio.Future[Line] = loop.create_future()
        self._waiting.append((request, future))
        return future

    def _take_batch(self) -> None:
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), MAX_MICRO_BATCH))]
        requests = [request for request, _ in batch]
        if self._thread:
            outcomes = asyncio.get_running_loop().run_in_executor(self._thread, self._outcomes, requests)
            outcomes.add_done_callback(lambda done: self._resolve(batch, done.result()))
        else:
            self._resolve(batch, self._outcomes(requests))

    def _outcomes(self, requests: list[DecisionRequest]) -> Sequence[Line | Exception]:
        try:
            return self._decide(requests)
        except Exception as error:  # noqa: BLE001 - it is raised in the request that caused it
            if not (half := len(requests) // 2):
                return [error]
            # Retry in halves, so that one request's fault does not fail the others.
            return [*self._outcomes(requests[:half]), *self._outcomes(requests[half:])]

    def _resolve(self, batch: list[_Waiting], outcomes: Sequence[Line | Exception]) -> None:
        for (_, future), outcome in zip(batch, outcomes, strict=True):
            if future.cancelled():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        self._is_busy = bool(self._waiting)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._take_batch)


def lifespan(start: Callable[[], None], stop: Callable[[], None]) -> Lifespan[object]:
    """Return a lifespan that calls these two functions in a thread."""

    @asynccontextmanager
    async def run(_: object) -> AsyncIterator[None]:
        await asyncio.to_thread(start)
        yield
        await asyncio.to_thread(stop)

    return run


def refusal(error: RequestError) -> Response:
    """Return the answer to a request that is refused."""
    return Response(to_json({"detail": str(error)}), error.status, _HEADERS.get(error.status), JSON)


async def _ping(_: Request) -> Response:
    return Response()


async def _execution_parameters(_: Request) -> Response:
    return _json(sagemaker_protocol.execution_parameters())


async def _read_body(request: Request) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise RequestError("The body is over 6 MiB: send less at a time.", 413)
    except ClientDisconnect:
        raise RequestError("The connection closed before the body ended.", 400) from None
    return b"".join(chunks)


def _json(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type=JSON)
