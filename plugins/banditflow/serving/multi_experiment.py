"""Several experiments in one process, each under /NAME/. One that cannot start holds up no other."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.serving.access import Access
from banditflow.serving.app import Server, refusal
from banditflow.serving.background import PeriodicTask
from banditflow.serving.metrics import CONTENT_TYPE, Metrics, Registry
from banditflow.serving.requests import RequestError
from banditflow.store.store import Store

START_SECONDS = 20  # after which the others are served, while a slow one goes on loading
RETRY_SECONDS = 5


def several(files: dict[str, Path], access: Access) -> FastAPI:
    registry = Registry()
    slots: list[_Slot] = []
    slots += [_Slot(name, path, access, Metrics(registry, name), slots) for name, path in files.items()]

    @asynccontextmanager
    async def running(_: object) -> AsyncIterator[None]:
        await asyncio.to_thread(_start, slots)
        yield
        await asyncio.to_thread(_stop, slots)

    async def metrics(request: Request) -> Response:
        try:
            access.check_token(request.headers)
        except RequestError as error:
            return refusal(error)
        return Response(registry.render(), media_type=CONTENT_TYPE)

    async def unknown(scope: Scope, receive: Receive, send: Send) -> None:
        """It may be meant for a file whose name cannot be read, and a client falls back only on a 503."""
        unopened = next((slot for slot in slots if not slot.server), None)
        await (unopened or refusal(RequestError("No experiment of this name is served.", 404)))(
            scope, receive, send
        )

    app = FastAPI(openapi_url=None, lifespan=running)
    app.add_route("/ping", lambda _: Response())
    app.add_route("/metrics", metrics)
    for slot in slots:
        app.mount(f"/{slot.name}", slot)
    app.mount("/", unknown)
    return app


class _Slot:
    """An experiment's server; or 503, until its file and store can be read."""

    def __init__(
        self, name: str, path: Path, access: Access, metrics: Metrics, others: Sequence["_Slot"]
    ) -> None:
        self.name, self._path, self._access, self._metrics = name, path, access, metrics
        self._others, self.store = others, ""
        self.server: Server | None = None
        self.tried, self.stopping = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._live, daemon=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.server:
            await self.server.app(scope, receive, send)
        else:  # the caller may lack the token, so the reason stays in the log
            away = RequestError("This experiment cannot be served just now. The server's log says why.", 503)
            await refusal(away)(scope, receive, send)

    def _live(self) -> None:
        opening = PeriodicTask(self._open, f"{self.name} is not served", self._metrics.load_failures)
        opening.attempt()
        self.tried.set()
        while not self.server and not self.stopping.wait(RETRY_SECONDS):
            opening.attempt()
        if self.server:
            self.server.upkeep.start()
            self.stopping.wait()
            self.server.upkeep.stop()

    def _open(self) -> None:
        self._metrics.stale.set(1)
        if (experiment := Experiment.load(self._path)).name != self.name:
            raise ConfigError(f"{self._path}: name is now {experiment.name!r}. Restart the server.")
        if owner := next((slot for slot in self._others if slot.store == experiment.store), None):
            raise ConfigError(
                f"{self._path}: store is {experiment.store}, as in {owner.name}. Give it one of its own."
            )
        self.server, self.store = Server(Store(experiment), self._access, self._metrics), experiment.store


def _start(slots: Sequence[_Slot]) -> None:
    deadline = time.monotonic() + START_SECONDS
    for slot in slots:
        slot.thread.start()
        slot.tried.wait(min(1, deadline - time.monotonic()))  # mostly in turn, so that imports do not race
    for slot in slots:
        slot.tried.wait(deadline - time.monotonic())


def _stop(slots: Sequence[_Slot]) -> None:
    for slot in slots:
        slot.stopping.set()
    for slot in slots:
        if slot.server:  # any other has nothing to ship, and may hang on its store
            slot.thread.join()
