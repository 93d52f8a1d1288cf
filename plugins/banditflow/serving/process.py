"""The server as a process: its workers, and the app for one experiment or for several under /NAME/."""

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from banditflow.client import token_from_environment
from banditflow.config.experiment import Experiment, name_in, setting_in
from banditflow.config.loading import experiment_files
from banditflow.config.serving import ServingConfig
from banditflow.errors import ConfigError
from banditflow.formatting import log_to_terminal
from banditflow.serving.access import Access
from banditflow.serving.app import Server, refusal
from banditflow.serving.engine import PeriodicTask
from banditflow.serving.metrics import CONTENT_TYPE, SHARED_FOLDER, Metrics, Registry
from banditflow.serving.requests import RequestError
from banditflow.store.store import Store

log = logging.getLogger(__name__)
_CONFIG = "BANDITFLOW_CONFIG"  # how the workers learn what to serve, and whether it is guarded
_AT_ROOT = ""  # in place of a name, for a single experiment that is served at /
START_SECONDS = 20  # the longest that a slow experiment delays the others; it then goes on loading
RETRY_SECONDS = 5


def serve(
    configs: Sequence[Path], host: str, port: int | None, workers: int, *, guarded: bool = False
) -> None:
    """Serve until stopped: one file at the root, or several files or a folder under their names."""
    Access(token_from_environment(), guarded).check_host(host)
    is_one_file = len(configs) == 1 and not configs[0].is_dir()
    files = {_AT_ROOT: configs[0]} if is_one_file else _by_name(configs)
    paths = {name: str(path.resolve()) for name, path in files.items()}
    os.environ[_CONFIG] = json.dumps({"files": paths, "guarded": guarded})
    app = create_app()  # even with several workers, so that a fault is reported once, here
    port = _agreed_port(files.values()) if port is None else port
    _require_free(host, port)
    if workers == 1:
        uvicorn.run(app, host=host, port=port, access_log=False)
        return
    with TemporaryDirectory(prefix="banditflow-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        uvicorn.run(
            f"{__name__}:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            access_log=False,
            timeout_worker_healthcheck=60,  # loading a large model is no hang
        )


def create_app() -> FastAPI:
    """Return a worker's app, for the files that `serve` has named in the environment."""
    log_to_terminal("%(levelname)s:     %(message)s")
    logging.getLogger("banditflow").setLevel(logging.INFO)
    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=_exit_with_supervisor, args=(supervisor,), daemon=True).start()
    settings = json.loads(os.environ[_CONFIG])
    files = {name: Path(path) for name, path in settings["files"].items()}
    access = Access(token_from_environment(), settings["guarded"])
    if _AT_ROOT in files:
        app: FastAPI = Server(Store(Experiment.load(files[_AT_ROOT])), access).app
    else:
        app = _multi_experiment_app(files, access)
    gc.freeze()  # keeps imported modules out of full collections, during which requests wait
    return app


def _by_name(configs: Sequence[Path]) -> dict[str, Path]:
    paths = [file for path in configs for file in (experiment_files(path) if path.is_dir() else [path])]
    if missing := next((path for path in configs if not path.exists()), None):
        raise ConfigError(f"{missing} does not exist. Give experiments' YAML files, or a folder of them.")
    if not paths:
        raise ConfigError(f"{configs[0]} holds no .yaml or .yml file.")
    files: dict[str, Path] = {}
    # Broken files come last, so that a sound file wins a name that both have.
    for path in dict.fromkeys(path.resolve() for path in sorted(paths, key=_is_broken)):
        name = name_in(path)
        first = files.setdefault(name, path)
        if first != path:
            log.error("%s is not served: name is %r, as in %s. Give it a name of its own.", path, name, first)
    return files


def _is_broken(path: Path) -> bool:
    try:
        Experiment.load(path)
    except ConfigError:
        return True
    return False


def _agreed_port(files: Iterable[Path]) -> int:
    urls = filter(None, (setting_in(path, "serving", ServingConfig()).url for path in files))
    ports = {port for url in urls if (port := urlsplit(url).port)}
    if len(ports) > 1:
        raise ConfigError(f"The files' serving.url name the ports {sorted(ports)}. Give --port.")
    return ports.pop() if ports else 8080


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"Cannot listen: {error.strerror}. Give another --port or --host.") from None


def _exit_with_supervisor(supervisor: multiprocessing.process.BaseProcess) -> None:
    """End this worker with its supervisor, or it would keep the port from a restarted server."""
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _multi_experiment_app(files: dict[str, Path], access: Access) -> FastAPI:
    """Return an app that serves each experiment's file under its name."""
    registry = Registry()
    mounts: list[_Mount] = []  # each mount gets this very list, to check that no two share a store
    mounts += [_Mount(name, path, access, Metrics(registry, name), mounts) for name, path in files.items()]

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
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

    app = FastAPI(openapi_url=None, lifespan=lifespan)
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
        self._others = others
        self.store = ""  # its URL, once the server is open
        self.server: Server | None = None
        self.attempted, self.stopping = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.server:
            await self.server.app(scope, receive, send)
        else:  # the caller may lack the token, so the reason stays in the log
            unavailable = RequestError(
                "This experiment cannot be served just now. The server's log says why.", 503
            )
            await refusal(unavailable)(scope, receive, send)

    def _run(self) -> None:
        opening = PeriodicTask(self._open, f"{self.name} is not served", self._metrics.load_failures)
        opening.attempt()
        self.attempted.set()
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
        self.server = Server(Store(experiment), self._access, self._metrics)
        self.store = experiment.store


def _start(mounts: Sequence[_Mount]) -> None:
    deadline = time.monotonic() + START_SECONDS
    for mount in mounts:
        mount.thread.start()
        # Give each a head start of up to a second, so that their imports do not race.
        mount.attempted.wait(min(1, deadline - time.monotonic()))
    for mount in mounts:
        mount.attempted.wait(deadline - time.monotonic())


def _stop(mounts: Sequence[_Mount]) -> None:
    for mount in mounts:
        mount.stopping.set()
    for mount in mounts:
        if mount.server:  # any other has nothing to ship, and may hang on its store
            mount.thread.join()
