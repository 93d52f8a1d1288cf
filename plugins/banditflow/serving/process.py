"""The server as a process, with one worker or several."""

import logging
import os
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from banditflow.experiment import Experiment
from banditflow.serving.app import Server
from banditflow.serving.decider import Decider
from banditflow.store.store import Store

_CONFIG = "BANDITFLOW_CONFIG"  # how the workers learn what to serve


def serve(config: Path, host: str, port: int, workers: int) -> None:
    Decider(Store(Experiment.load(config))).refresh()  # fail here, with one message, not in each worker
    os.environ[_CONFIG] = str(config.resolve())
    uvicorn.run(
        f"{__name__}:create_app", factory=True, host=host, port=port, workers=workers, access_log=False
    )


def create_app() -> FastAPI:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s:     %(message)s")
    return Server(Store(Experiment.load(os.environ[_CONFIG]))).app
