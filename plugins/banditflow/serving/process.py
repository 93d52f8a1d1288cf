"""The server as a process, with one worker or several."""

import gc
import json
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI

from banditflow.client import own_token
from banditflow.config.experiment import Experiment, experiment_files, name_in, setting_in
from banditflow.config.serving import ServingConfig
from banditflow.errors import ConfigError
from banditflow.formatting import log_to_terminal
from banditflow.serving.access import Access
from banditflow.serving.app import Server
from banditflow.serving.metrics import SHARED_FOLDER
from banditflow.serving.multi_experiment import multi_experiment_app
from banditflow.store.store import Store

log = logging.getLogger(__name__)
_CONFIG = "BANDITFLOW_CONFIG"  # how the workers learn what to serve, and whether it is guarded


def serve(
    configs: Sequence[Path], host: str, port: int | None, workers: int, *, guarded: bool = False
) -> None:
    """Serve until stopped: one file at the root, or several files or a folder under their names."""
    Access(own_token(), guarded).check_host(host)
    alone = len(configs) == 1 and not configs[0].is_dir()
    files = {"": configs[0]} if alone else _by_name(configs)
    paths = {name: str(path.resolve()) for name, path in files.items()}
    os.environ[_CONFIG] = json.dumps({"files": paths, "guarded": guarded})
    app = create_app()  # with several workers too, so that a fault gives one message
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
        threading.Thread(target=_end_with, args=(supervisor,), daemon=True).start()
    settings = json.loads(os.environ[_CONFIG])
    files = {name: Path(path) for name, path in settings["files"].items()}
    access = Access(own_token(), settings["guarded"])
    app = (
        Server(Store(Experiment.load(files[""])), access).app
        if "" in files
        else multi_experiment_app(files, access)
    )
    gc.freeze()  # or each full collection walks every imported module, while requests wait
    return app


def _by_name(configs: Sequence[Path]) -> dict[str, Path]:
    paths = [file for path in configs for file in (experiment_files(path) if path.is_dir() else [path])]
    if missing := next((path for path in configs if not path.exists()), None):
        raise ConfigError(f"{missing} does not exist. Give experiments' YAML files, or a folder of them.")
    if not paths:
        raise ConfigError(f"{configs[0]} holds no .yaml or .yml file.")
    files: dict[str, Path] = {}
    for path in dict.fromkeys(path.resolve() for path in sorted(paths, key=_is_broken)):
        if (first := files.setdefault(name := name_in(path), path)) != path:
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
    if len(ports := {port for url in urls if (port := urlsplit(url).port)}) > 1:
        raise ConfigError(f"The files' serving.url name the ports {sorted(ports)}. Give --port.")
    return ports.pop() if ports else 8080


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"Cannot listen: {error.strerror}. Give another --port or --host.") from None


def _end_with(supervisor: multiprocessing.process.BaseProcess) -> None:
    """End this worker with its supervisor, or it would keep the port from a restarted server."""
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)
