"""The server as a process: its port and its workers."""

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

from banditflow.client import token_from_environment
from banditflow.config.experiment import setting_in
from banditflow.config.loading import experiment_files
from banditflow.config.serving import ServingConfig
from banditflow.errors import ConfigError
from banditflow.formatting import log_to_terminal
from banditflow.serving.access import Access
from banditflow.serving.metrics import SHARED_FOLDER
from banditflow.serving.served_files import MultiExperimentApp, OneExperimentApp, files_in
from banditflow.store.machine import absolute_with_links

_CONFIG = "BANDITFLOW_CONFIG"  # how the workers learn what to serve, and whether it is guarded


def serve(
    configs: Sequence[Path], host: str, port: int | None, workers: int, *, guarded: bool = False
) -> None:
    """Serve until stopped: one file at the root, or several files or a folder under their names."""
    Access(token_from_environment(), guarded).check_host(host)
    is_one_file = len(configs) == 1 and not configs[0].is_dir()
    files = configs if is_one_file else _require_files(configs)
    paths = [str(absolute_with_links(path)) for path in configs]  # since a deploy may move a link
    port = _agreed_port(files) if port is None else port
    os.environ[_CONFIG] = json.dumps(
        {"paths": paths, "is_one_file": is_one_file, "guarded": guarded, "port": port}
    )
    app = create_app()  # even with several workers, so that a fault is reported once, here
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


def create_app() -> OneExperimentApp | MultiExperimentApp:
    """Return a worker's app, for the files that `serve` has named in the environment."""
    log_to_terminal("%(levelname)s:     %(message)s")
    logging.getLogger("banditflow").setLevel(logging.INFO)
    if supervisor := multiprocessing.parent_process():
        threading.Thread(target=_exit_with_supervisor, args=(supervisor,), daemon=True).start()
    settings = json.loads(os.environ[_CONFIG])
    paths, port, is_one_file = list(map(Path, settings["paths"])), settings["port"], settings["is_one_file"]
    access = Access(token_from_environment(), settings["guarded"])
    app = OneExperimentApp(paths[0], access, port) if is_one_file else MultiExperimentApp(paths, access, port)
    gc.freeze()  # keeps imported modules out of full collections, during which requests wait
    return app


def _require_files(configs: Sequence[Path]) -> list[Path]:
    if missing := next((path for path in configs if not path.exists()), None):
        raise ConfigError(f"{missing} does not exist. Give experiments' YAML files, or a folder of them.")
    return files_in(configs) or experiment_files(configs[0])  # which refuses an empty folder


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
