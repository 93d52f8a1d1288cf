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


def multi_experiment_app(files: dict[str, Path], access: Access) -> FastAPI:
    """Return an app that serves each experiment's file under its name."""
    registry = Registry()
    mounts: list[_Mount] = []
    mounts += [_Mount(name, path, access, Metrics(registry, name), mounts) for name, path in files.items()]

    @asynccontextmanager
    async def running(_: object) -> AsyncIterator[None]:
        await asyncio.to_thread(_start, mounts)
        yield
        await asyncio.to_thread(_stop, mounts)

    async def metrics(request: Request) -> Response:
        try:
            access.check_token(request.headers)
        except RequestError as error:
            return refusal(error)
        return Response(registry.render(), media_type=CONTENT_TYPE)

    async def unknown(scope: Scope, receive: Receive, send: Send) -> None:
        """Answer 404; or 503 while a file cannot be read, since the name may be that file's."""
        unopened = next((mount for mount in mounts if not mount.server), None)
        answer = unopened or refusal(RequestError("No experiment of this name is served.", 404))
        await answer(scope, receive, send)

    app = FastAPI(openapi_url=None, lifespan=running)
    app.add_route("/ping", lambda _: Response())
    app.add_route("/metrics", metrics)
    for mount in mounts:
        app.mount(f"/{mount.name}", mount)
    app.mount("/", unknown)
    return app


class _Mount:
    """Passes requests to one experiment's server. It answers 503 until the file and store can be read."""

    def __init__(
        self, name: str, path: Path, access: Access, metrics: Metrics, others: Sequence["_Mount"]
    ) -> None:
        self.name, self._path, self._access, self._metrics = name, path, access, metrics
        self._others, self.store = others, ""
        self.server: Server | None = None
        self.tried, self.stopping = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.server:
            await self.server.app(scope, receive, send)
        else:  # the caller may lack the token, so the reason stays in the log
            away = RequestError("This experiment cannot be served just now. The server's log says why.", 503)
            await refusal(away)(scope, receive, send)

    def _run(self) -> None:
        opening = PeriodicTask(self._open, f"{self.name} is not served", self._metrics.load_failures)
        opening.attempt()
        self.tried.set()
        while not self.server and not self.stopping.wait(RETRY_SECONDS):
            opening.attempt()
        if self.server:
            self.server.background.start()
            self.stopping.wait()
            self.server.background.stop()

    def _open(self) -> None:
        self._metrics.stale.set(1)
        if (experiment := Experiment.load(self._path)).name != self.name:
            raise ConfigError(f"{self._path}: name is now {experiment.name!r}. Restart the server.")
        if owner := next((mount for mount in self._others if mount.store == experiment.store), None):
            raise ConfigError(
                f"{self._path}: store is {experiment.store}, as in {owner.name}. Give it one of its own."
            )
        self.server, self.store = Server(Store(experiment), self._access, self._metrics), experiment.store


def _start(mounts: Sequence[_Mount]) -> None:
    deadline = time.monotonic() + START_SECONDS
    for mount in mounts:
        mount.thread.start()
        mount.tried.wait(min(1, deadline - time.monotonic()))  # mostly in turn, so that imports do not race
    for mount in mounts:
        mount.tried.wait(deadline - time.monotonic())


def _stop(mounts: Sequence[_Mount]) -> None:
    for mount in mounts:
        mount.stopping.set()
    for mount in mounts:
        if mount.server:  # any other has nothing to ship, and may hang on its store
            mount.thread.join()
