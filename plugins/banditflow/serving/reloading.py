"""Reload an engine when its experiment's file changes."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Generic, TypeVar

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.serving.background import PeriodicTask
from banditflow.serving.engine import Engine
from banditflow.serving.metrics import Metrics
from banditflow.store.machine import load_for_deciding

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
RETRY_SECONDS = 5
LAST_REQUEST_SECONDS = 120  # for how long a request may be under way in an engine that has been stopped
_Engine = TypeVar("_Engine", bound=Engine)


class EngineReloader(Generic[_Engine]):
    """Replaces an engine when its file changes. If the change is broken, the last good one stays.

    Without a `path`, the engine is never replaced.
    """

    def __init__(
        self,
        path: Path | None,
        open_engine: Callable[[Experiment], _Engine],
        metrics: Metrics,
        port: int | None = None,
    ) -> None:
        self.path, self._open_engine, self._metrics, self._port = path, open_engine, metrics, port
        self.engine: _Engine | None = None
        self.attempted = threading.Event()  # set once there is an engine, or a failure to open one
        self._stopping = threading.Event()
        self._swap_lock = threading.RLock()  # a finalizer may call `stop` in any thread
        self._stopped_engines: list[tuple[_Engine, float]] = []  # with the time until which each may log

    def open(self, experiment: Experiment) -> None:
        """Open the first engine in this thread, and raise if that fails. Call this before `start`."""
        self.engine = self._open_engine(experiment)

    def start(self) -> None:
        """Start the engine's background work, and poll the file. Without an engine, open one."""
        if self.engine:
            self.engine.background.start()
        if self.path:
            threading.Thread(target=self._poll, daemon=True).start()

    def stop(self) -> None:
        """Stop polling, and ship what is left. This does not wait for a store that hangs as it opens."""
        with self._swap_lock:
            if self.engine and not self._stopping.is_set():
                self._stopped_engines.append((self.engine, time.monotonic() + LAST_REQUEST_SECONDS))
            self._stopping.set()
        for engine, _ in self._stopped_engines:
            engine.close()

    def ship_pending(self, skip: Collection[Path]) -> bool:
        """Ship the spools of stopped engines, except those in these folders. Return whether more may come."""
        with self._swap_lock:
            self._stopped_engines = [
                (engine, until)
                for engine, until in self._stopped_engines
                if engine.spool.folder not in skip and (time.monotonic() < until or engine.spool.measure())
            ]
        for engine, _ in self._stopped_engines:
            engine.background.ship_pending()
        return bool(self._stopped_engines)

    def _poll(self) -> None:
        loading = PeriodicTask(self._load, f"{self.path} cannot be loaded", self._metrics.load_failures)
        loaded = seen = self._content()
        retry_at: float | None = 0
        while not self._stopping.is_set():
            content = self._content()
            # Wait until a change has lasted for one poll, since half a file may be a valid experiment.
            if content == seen and (
                content != loaded or (retry_at is not None and time.monotonic() > retry_at)
            ):
                succeeded = loading.attempt()
                loaded, retry_at = content, None if succeeded else time.monotonic() + RETRY_SECONDS
                (self.engine.metrics if self.engine else self._metrics).file_stale.set(not succeeded)
                self.attempted.set()
            seen = content
            if self.engine and not self._stopping.is_set():
                self.ship_pending(skip=[self.engine.spool.folder])
            self._stopping.wait(POLL_SECONDS)

    def _content(self) -> tuple[Path, bytes] | None:
        """Return the file's bytes and its real path, from which the relative paths in it start."""
        try:
            return (self.path.resolve(), self.path.read_bytes()) if self.path else None
        except (OSError, RuntimeError):  # loading says why
            return None

    def _load(self) -> None:
        assert self.path
        new, old = load_for_deciding(self.path, self._port), self.engine and self.engine.experiment
        spool = new.serving.spool
        if old and spool and new.store != old.store and (spool, new.name) == (old.serving.spool, old.name):
            raise ConfigError(
                f"store is now {new.store}, but serving.spool has the lines and the model of {old.store}. "
                "Give the new store a spool of its own."
            )
        if new != old:
            self._replace(self._open_engine(new))

    def _replace(self, new: _Engine) -> None:
        with self._swap_lock:
            if self._stopping.is_set():
                return
            old, self.engine = self.engine, new
            new.background.start()
            if old:
                self._stopped_engines.append((old, time.monotonic() + LAST_REQUEST_SECONDS))
        if old:
            log.info("%s has changed, and is served as it is now.", self.path)
            old.close()
