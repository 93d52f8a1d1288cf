"""The server as a process, with one worker or several."""

import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from fastapi import FastAPI

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.serving.app import Server
from banditflow.serving.metrics import SHARED_FOLDER
from banditflow.store.store import Store
from banditflow.terminal import log_to_terminal

log = logging.getLogger(__name__)
TOKEN = "BANDITFLOW_TOKEN"
_CONFIG = "BANDITFLOW_CONFIG"  # how the workers learn what to serve


def serve(config: Path, host: str, port: int, workers: int) -> None:
    os.environ[_CONFIG] = str(config.resolve())
    app = create_app()  # with several workers too, so that a fault gives one message
    _require_free(host, port)
    if not _token() and not _is_loopback(host):
        log.warning(
            "Anyone who reaches %s can decide and report rewards. Set %s to require a token.", host, TOKEN
        )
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
    log_to_terminal("%(levelname)s:     %(message)s")
    logging.getLogger("banditflow").setLevel(logging.INFO)
    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(supervisor,), daemon=True).start()
    app = Server(Store(Experiment.load(os.environ[_CONFIG])), _token()).app
    gc.freeze()  # or each full collection walks every imported module, while requests wait
    return app


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"Cannot listen: {error.strerror}. Give another --port or --host.") from None


def _end_with(supervisor: multiprocessing.process.BaseProcess) -> None:
    """Workers that outlived a killed supervisor would keep the port from its restart."""
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _token() -> str | None:
    return os.environ.get(TOKEN, "").strip() or None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
