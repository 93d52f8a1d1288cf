"""Deciding inside the application's own process."""

import json
import logging
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from banditflow.client import BadBodyError, Client, RefusedReport
from banditflow.config.experiment import Config, Experiment
from banditflow.errors import BanditflowError, ConfigError
from banditflow.learners.loading import learner_class
from banditflow.serving.engine import Engine
from banditflow.serving.requests import DecisionRequest, RequestError, parse_json, validated
from banditflow.serving.spool import SpoolFullError
from banditflow.store.store import Store

log = logging.getLogger(__name__)
_NEVER_LOGGED = "%d rewards and not-shown notices were never logged."
_CLIENTS: "weakref.WeakSet[LocalClient]" = weakref.WeakSet()


class LocalClient(Client):
    """A Client that needs no server: it follows the ledger and ships its logs from threads of its own.

    Threads may share one, and it goes on working in a forked process.

    :param config: An Experiment, or the path of its file.
    """

    def __init__(self, config: Config) -> None:
        self._experiment = config if isinstance(config, Experiment) else Experiment.load(config)
        self._closed = False
        self._reset_state()
        # Import the learner here, since a fork in the middle of a thread's import would hang the child.
        with suppress(ConfigError):
            learner_class(self._experiment.learner)
        self._ensure_engine()
        _CLIENTS.add(self)

    def flush(self) -> None:
        """Ship all that is logged to the store. Raises ConnectionError if that is away; nothing is lost."""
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

    def _ship(self) -> None:
        try:
            if self._engine:
                self._engine.spool.ship()
        except Exception as error:
            raise ConnectionError(f"Log lines stay in the spool: {error}") from error

    def _reset_state(self) -> None:
        """Drop the engine, the locks and the waiting reports, which after a fork are the parent's."""
        self._forget()
        self._engine: Engine | None = None
        self._start_lock = threading.Lock()

    def _after_fork(self) -> None:
        self._finalizer.detach()
        self._reset_state()

    def _ensure_engine(self) -> Engine:
        with self._start_lock:
            if not self._engine:
                # Load in a new thread. LightGBM uses OpenMP, which may hang in this one after a fork.
                with ThreadPoolExecutor(1) as thread:
                    engine = thread.submit(lambda: Engine(Store(self._experiment))).result()
                engine.background.start()
                self._finalizer = weakref.finalize(self, _finish, engine, self._pending)
                self._engine = engine
            return self._engine

    def _post(self, route: str, body: object) -> Any:
        """Answer a request from the engine, in place of Client's HTTP call."""
        if self._closed:
            raise BanditflowError("This LocalClient is closed. Make a new one.")
        try:
            received = as_received(body)
            engine = self._engine or self._ensure_engine()
            if route == "/decide":
                return engine.decide([validated(DecisionRequest, received)])[0]
            if isinstance(received, list):
                return {"refused": engine.rewards(received)}
            return engine.reward(received)
        except Exception as error:
            if isinstance(error, RequestError) and not isinstance(error, SpoolFullError):
                raise BadBodyError(str(error)) from None
            raise self._back_off(f"{self._experiment.name} cannot decide or log: {error}") from error


def as_received(body: object) -> Any:
    """Pass a body through JSON, so that each value is the feature that it would be on a server."""
    try:
        return from_json(to_json(body))
    except ValueError:  # such as for a lone surrogate, which gets the server's message
        return parse_json(json.dumps(body).encode())


def _finish(engine: Engine, pending: deque[dict[str, Any]]) -> None:
    """Stop the engine and log what waits. This also runs at exit, and when a client is collected."""
    engine.background.stop()  # which may make room in the spool
    if pending:
        with suppress(OSError, BanditflowError):
            while pending:
                _log_unless_refused(engine, pending[0])
                pending.popleft()
            engine.spool.ship()
    if pending:
        log.error(_NEVER_LOGGED, len(pending))


def _log_unless_refused(engine: Engine, report: dict[str, Any]) -> None:
    try:
        engine.reward(report)
    except SpoolFullError:
        raise
    except RequestError as error:
        RefusedReport(report, str(error)).log()


def _after_fork() -> None:
    for client in list(_CLIENTS):
        client._after_fork()


os.register_at_fork(after_in_child=_after_fork)
