"""The apps that serve experiments' files as they change: one at the root, or several under /NAME/."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from banditflow.config.experiment import Experiment, name_in
from banditflow.config.loading import YAML_SUFFIXES, experiment_files, require_unique
from banditflow.serving.access import Access
from banditflow.serving.app import Server, lifespan, refusal
from banditflow.serving.background import PeriodicTask
from banditflow.serving.metrics import CONTENT_TYPE, Metrics, Registry
from banditflow.serving.reloading import POLL_SECONDS, EngineReloader
from banditflow.serving.requests import RequestError
from banditflow.store.machine import load_for_deciding
from banditflow.store.store import Store

log = logging.getLogger(__name__)
START_SECONDS = 20  # the longest that a slow experiment delays the others; it then goes on loading
DELETED_SECONDS = 2  # a file that is missing for less may be in the middle of being saved
_Reloader = EngineReloader[Server]


class OneExperimentApp:
    """An ASGI app that serves one experiment at the root. Making it raises if that cannot be served."""

    def __init__(self, path: Path, access: Access, port: int | None = None) -> None:
        metrics = Metrics()
        self._reloader = EngineReloader(
            path, lambda experiment: Server(Store(experiment), access, metrics), metrics, port
        )
        self._reloader.open(load_for_deciding(path, port))
        self._router = Router(lifespan=lifespan(self._reloader.start, self._reloader.stop))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self._reloader.engine
        app = self._router if scope["type"] == "lifespan" else self._reloader.engine.app
        await app(scope, receive, send)


class MultiExperimentApp:
    """An ASGI app that serves each experiment under its name. `configs` are files and folders."""

    def __init__(self, configs: Sequence[Path], access: Access, port: int | None = None) -> None:
        self._configs, self._access, self._port, self._registry = configs, access, port, Registry()
        self._by_path: dict[Path, _Reloader] = {}
        self._last_seen: dict[Path, float] = {}
        self._deleted: list[_Reloader] = []  # their spools may still have lines
        self._experiments: dict[_Reloader, Experiment] = {}  # what each file serves, or is about to
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        routes = [Route("/ping", lambda _: Response()), Route("/metrics", self._metrics)]
        start_and_stop = lifespan(self._start, self._stop)
        self._router = Router(routes, redirect_slashes=False, default=self._dispatch, lifespan=start_and_stop)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        root, servers = scope.get("root_path", ""), [reloader.engine for reloader in self._by_path.values()]
        name = scope["path"].removeprefix(f"{root}/").partition("/")[0]
        if server := next((server for server in servers if server and server.experiment.name == name), None):
            await server.app({**scope, "root_path": f"{root}/{name}"}, receive, send)
        elif all(servers):
            await refusal(RequestError("No experiment of this name is served.", 404))(scope, receive, send)
        else:  # the name may be that of a broken file. The caller may lack the token, so it gets no reason.
            error = RequestError("This experiment cannot be served just now. The server's log says why.", 503)
            await refusal(error)(scope, receive, send)

    def _metrics(self, request: Request) -> Response:
        try:
            self._access.check_token(request.headers)
        except RequestError as error:
            return refusal(error)
        names = {_name_of(path, reloader) for path, reloader in self._by_path.items()}
        return Response(self._registry.render(names), media_type=CONTENT_TYPE)

    def _start(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        self._scan(deadline=deadline)
        for reloader in self._by_path.values():
            reloader.attempted.wait(deadline - time.monotonic())
        self._thread.start()

    def _stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        for reloader in (*self._by_path.values(), *self._deleted):
            reloader.stop()

    def _poll(self) -> None:
        scanning = PeriodicTask(self._scan, "The same files stay in service", None)
        while not self._stopping.wait(POLL_SECONDS):
            scanning.attempt()
            in_use = {reloader.engine.spool.folder for reloader in self._by_path.values() if reloader.engine}
            self._deleted = [reloader for reloader in self._deleted if reloader.ship_pending(skip=in_use)]

    def _scan(self, deadline: float = math.inf) -> None:
        """Serve the files that are new, and stop serving those that are gone."""
        paths, now = files_in(self._configs), time.monotonic()
        self._last_seen |= dict.fromkeys(paths, now)
        for path in [path for path in paths if path not in self._by_path]:
            self._add(path, missing=self._by_path.keys() - paths)
            # Let it load before the next, so that imports do not race, and the first file gets a name.
            self._by_path[path].attempted.wait(min(1, deadline - time.monotonic()))
        for path, reloader in self._by_path.items():
            if self._last_seen[path] < now - DELETED_SECONDS:
                self._by_path = {other: kept for other, kept in self._by_path.items() if other != path}
                self._deleted.append(reloader)
                reloader.stop()
                with self._lock:
                    self._experiments.pop(reloader, None)
                log.info("%s is gone, so it is no longer served.", path)

    def _add(self, path: Path, missing: set[Path]) -> None:
        name = name_in(path)
        if renamed := next((old for old in missing if _name_of(old, self._by_path[old]) == name), None):
            self._by_path[renamed].path = path
            self._by_path = {path if old == renamed else old: kept for old, kept in self._by_path.items()}
            return
        metrics = Metrics(self._registry, name)
        if name not in {_name_of(*other) for other in self._by_path.items()}:
            metrics.stale.set(1)
        reloader: _Reloader = EngineReloader(
            path, lambda experiment: self._open(reloader, experiment), metrics, self._port
        )
        self._by_path = self._by_path | {path: reloader}  # a new dict, since requests read the old one
        reloader.start()

    def _open(self, reloader: _Reloader, experiment: Experiment) -> Server:
        with self._lock:
            others = {owner: other for owner, other in self._experiments.items() if owner is not reloader}
            for key in ("name", "store"):
                paths = {getattr(other, key): owner.path for owner, other in others.items()}
                require_unique(reloader.path, key, getattr(experiment, key), paths)
            self._experiments[reloader] = experiment
        try:
            return Server(Store(experiment), self._access, Metrics(self._registry, experiment.name))
        except Exception:
            with self._lock:
                self._experiments.pop(reloader, None)
                if reloader.engine:
                    self._experiments[reloader] = reloader.engine.experiment
            raise


def files_in(configs: Sequence[Path]) -> list[Path]:
    """Return those of these files that exist, and the folders' files. A folder that is gone raises."""
    files: list[Path] = []
    for path in configs:
        if path.is_dir() or (not path.exists() and path.suffix.lower() not in YAML_SUFFIXES):
            files += experiment_files(path, may_be_empty=True)
        elif path.exists() or not path.parent.is_dir():  # a whole folder that is gone may be a lost mount
            files.append(path)
    return list(dict.fromkeys(files))


def _name_of(path: Path, reloader: _Reloader) -> str:
    return reloader.engine.experiment.name if reloader.engine else name_in(path)
