"""The files of a small Airflow project: an experiment, a DAG file, and a private Airflow home."""

import os
import shutil
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from banditflow.errors import ConfigError

DAG_FILE = '''\
"""One Airflow DAG for each experiment in include/experiments."""

from pathlib import Path

from banditflow import continual_learning_dags

continual_learning_dags(Path(__file__).parents[1] / "include" / "experiments")
'''

SCHEMA = Path(__file__).parents[1] / "config" / "experiment.schema.json"
STARTER = """\
# yaml-language-server: $schema=experiment.schema.json
# A banditflow experiment. Relative paths are relative to this file.
{name_line}
store: ./store/{name}  # every Airflow worker and the server must see this folder
actions: [banner, coupon, none]  # or leave out, if each request brings its own
schedule: "@hourly"  # a window is the time between two ticks
rewards:
  wait: 10m  # how long after its decision a reward counts
  default: 0  # the reward of a decision that got none
# serving:
#   url: http://127.0.0.1:8080  # with this, each deploy waits until the server has the model
"""

SHUTTLE_FILE = """\
name: shuttle
store: ../../store
actions: 7
schedule: "{schedule}"
rewards: {{wait: {wait}, grace: {grace}}}
serving:
  url: http://127.0.0.1:{port}
"""

SHOP_FILE = """\
name: shop
store: ../../store
catalogue:
  file: items.csv
  where: stock > 0
  max_per: {{brand: 1}}
features:
  drop: [stock]
rewards:
  parts:
    purchase: {{wait: 1h, weight: {purchase_weight}}}
serving:
  url: http://127.0.0.1:{port}
"""


def init(project: Path, name: str) -> list[Path]:
    """Write a starter experiment and DAG file. Nothing is overwritten but the schema for editors."""
    config = project / "include" / "experiments" / f"{name}.yaml"
    dag = project / "dags" / "continual_learning.py"
    if config.exists():
        raise ConfigError(f"{config} exists already. Choose another --name.")
    name_line = yaml.safe_dump({"name": name}).strip()  # quoted if YAML would read a number, date or switch
    files = {config: STARTER.format(name=name, name_line=name_line)}
    if not dag.exists():
        files[dag] = DAG_FILE
    write(config.with_name(SCHEMA.name), SCHEMA.read_text(encoding="utf-8"))
    for path, content in reversed(files.items()):  # the experiment last, so that a failed try can be repeated
        write(path, content)
    return list(files)


class Home:
    """The folder of `demo` or `up`. Nothing in it is replaced unless a marker says that they made it."""

    def __init__(self, folder: Path, purpose: str, name: str = "shuttle") -> None:
        if not find_spec("airflow"):  # only the child processes import it
            raise ModuleNotFoundError(name="airflow")
        self.folder = Path(os.path.realpath(folder))  # `resolve` raises at a loop of links
        self.config = self.folder / "include" / "experiments" / f"{name}.yaml"
        self.dag_file = self.folder / "dags" / "continual_learning.py"
        self.logs = self.folder / "logs"
        self.broken = self.folder / "broken"  # while it exists, the demo's application sends no features
        self._managed_paths = [self.folder / part for part in ("airflow", "dags", "include", "logs", "store")]
        marker = self.folder / f".banditflow-{purpose}"
        if not marker.exists() and (taken := next(filter(Path.exists, self._managed_paths), None)):
            raise ConfigError(
                f"{taken} exists, and `banditflow {purpose}` did not make it. Choose another --home."
            )
        write(marker, "")

    def empty(self) -> None:
        """Delete what an earlier demo left."""
        for path in filter(Path.exists, self._managed_paths):
            shutil.rmtree(path)

    def write_project_files(self, experiment: str) -> None:
        """Write the DAG file, and the experiment's file unless it exists, since it may have been edited."""
        if not self.config.exists():
            write(self.config, experiment)
        write(self.dag_file, DAG_FILE)
        self.logs.mkdir(exist_ok=True)


def airflow_environment(project: Path) -> dict[str, str]:
    """Return the environment of a private Airflow. Of the user's settings, only connections stay."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AIRFLOW") or name.startswith("AIRFLOW_CONN_")
    }
    return inherited | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "AIRFLOW_HOME": str(project / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(project / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "False",
    }


def free_port(port: int = 0, remedy: str = "Choose another.") -> int:
    """Return the port if it is free on loopback; by default, any free port."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise ConfigError(f"Port {port} cannot be used ({error.strerror}). {remedy}") from None
        return int(probe.getsockname()[1])


def write(path: Path, content: str) -> None:
    """Write a text file, and create its folder."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}. Choose another folder.") from None
