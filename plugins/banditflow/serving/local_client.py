"""Decide inside the application's own process."""

import logging
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from banditflow.client import BadBodyError, Client, RefusedReport
from banditflow.config.experiment import Config, Experiment
from banditflow.errors import BanditflowError, ConfigError
from banditflow.learners.loading import learner_class
from banditflow.serving.engine import Engine
from banditflow.serving.metrics import Metrics
from banditflow.serving.reloading import EngineReloader
from banditflow.serving.requests import DecisionRequest, RequestError, as_received, validated
from banditflow.store.machine import absolute_with_links, load_for_deciding
from banditflow.store.store import Store

log = logging.getLogger(__name__)
_NEVER_LOGGED = "%d rewards and not-shown notices were never logged."
_CLIENTS: "weakref.WeakSet[LocalClient]" = weakref.WeakSet()


class LocalClient(Client):
    """A Client that needs no server: it follows the ledger and ships its logs from threads of its own.

    Threads may share one, and it goes on working in a forked process.

    :param config: An Experiment, or the path of its file. A change of that file applies within seconds.
    """

    def __init__(self, config: Config) -> None:
        self._experiment = config if isinstance(config, Experiment) else load_for_deciding(Path(config))
        self._path = None if isinstance(config, Experiment) else absolute_with_links(Path(config))
        self._closed = False
        self._reset_state()
        # Import the learner here, since a fork in the middle of a thread's import would hang the child.
        with suppress(ConfigError):
            learner_class(self._experiment.learner)
        self._ensure_engine()
        _CLIENTS.add(self)

    def flush(self) -> None:
        """Ship all that is logged to the store. Raises ConnectionError if that fails; nothing is lost."""
        try:
            super().flush()
        finally:
            self._ship()

    def close(self) -> None:
        """Ship all that is logged, if the store is there, and end the threads."""
        try:
            with suppress(ConnectionError):
                super().flush()
        finally:
            self._closed = True
            if self._engine:
                self._finalizer()  # runs _finish, at most once
            elif self._pending:
                log.error(_NEVER_LOGGED, len(self._pending))

    @property
    def _engine(self) -> Engine | None:
        return self._reloader.engine if self._reloader else None

    def _ship(self) -> None:
        try:
            if self._engine:
                self._engine.spool.ship()
        except Exception as error:
            raise ConnectionError(f"Log lines stay in the spool: {error}") from error

    def _reset_state(self) -> None:
        """Drop the engine, the locks and the waiting reports, which after a fork are the parent's."""
        super()._reset_state()
        self._reloader: EngineReloader[Engine] | None = None
        self._start_lock = threading.Lock()

    def _after_fork(self) -> None:
        self._finalizer.detach()
        if self._engine:
            self._experiment = self._engine.experiment  # the last good one
        self._reset_state()

    def _ensure_engine(self) -> Engine:
        with self._start_lock:
            if not self._reloader:
                metrics = Metrics()
                reloader = EngineReloader(
                    self._path, lambda experiment: Engine(Store(experiment), metrics), metrics
                )
                # Load in a new thread. LightGBM uses OpenMP, which may hang in this one after a fork.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(reloader.open, self._experiment).result()
                reloader.start()
                self._finalizer = weakref.finalize(self, _finish, reloader, self._pending)
                self._reloader = reloader
            assert self._engine
            return self._engine

    def _post(self, route: str, body: object) -> Any:
        """Answer a request from the engine, in place of Client's HTTP call."""
        if self._closed:
            raise BanditflowError("This LocalClient is closed. Make a new one.")
        try:
            received = as_received(body)
            engine = self._engine or self._ensure_engine()
            if route == "/decide":
                request = validated(DecisionRequest, received)
                return engine.answer(request, engine.decide([request])[0])
            if isinstance(received, list):
                return {"refused": engine.rewards(received)}
            return engine.reward(received)
        except Exception as error:
            if isinstance(error, RequestError) and error.status != 503:
                raise BadBodyError(str(error)) from None
            raise self._back_off(f"{self._experiment.name} cannot decide or log: {error}") from error


def _finish(reloader: EngineReloader[Engine], pending: deque[dict[str, Any]]) -> None:
    """Stop the engine and log what waits. This also runs at exit, and when a client is collected."""
    reloader.stop()  # which may make room in the spool
    if pending and (engine := reloader.engine):
        with suppress(OSError, BanditflowError):
            while pending:
                for refused in engine.rewards([pending[0]]):  # singly, to fill what room the spool has
                    RefusedReport(pending[0], refused["detail"]).log()
                pending.popleft()
            engine.spool.ship()
    if pending:
        log.error(_NEVER_LOGGED, len(pending))


def _after_fork() -> None:
    for client in list(_CLIENTS):
        client._after_fork()


os.register_at_fork(after_in_child=_after_fork)
