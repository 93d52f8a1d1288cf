"""`banditflow up`, as a user starts and stops it."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from banditflow.demo.home import free_port
from tests.live.airflow import connected


@contextmanager
def started(folder, *options):
    """It must end well at Ctrl-C, leave nothing behind, and never have had to restart a part."""
    command = [sys.executable, "-m", "banditflow", "up", "--port", str(free_port()), "--json", *options]
    output = folder / "up.txt"
    with (
        output.open("w") as file,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=file) as process,
    ):
        try:
            addresses = json.loads(process.stdout.readline() or "null")
            assert addresses, output.read_text()
            with connected(folder / "banditflow-up", addresses["airflow"]) as airflow:
                yield SimpleNamespace(
                    folder=folder,
                    process=psutil.Process(process.pid),
                    airflow=airflow,
                    server=addresses["server"],
                    config=Path(addresses["config"]),
                    said=output.read_text,
                )
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0, output.read_text()
    assert not psutil.wait_procs(children, timeout=10)[1]
    assert "has stopped" not in output.read_text()


def listening(up):
    """The addresses on which its processes listen."""
    pids = {child.pid for child in up.process.children(recursive=True)}
    return {
        connection.laddr.ip
        for connection in psutil.net_connections()
        if connection.pid in pids and connection.status == "LISTEN"
    }
