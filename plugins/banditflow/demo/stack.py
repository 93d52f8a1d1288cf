"""Run a private Airflow on loopback, as child processes, with its tables in SQLite or PostgreSQL."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
from sqlalchemy import URL, NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from banditflow.demo.home import airflow_environment, free_port
from banditflow.demo.sqlite_locks import LOCK_SECONDS
from banditflow.errors import ConfigError, DataError

log = logging.getLogger(__name__)
SQLITE = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONNECT_ARGS": "banditflow.demo.sqlite_locks.CONNECT_ARGS"}
CONNECT_SECONDS = 10
MARKER_TABLE = "banditflow_up"  # an empty table, which says that `up` made the others
MAX_RESTARTS = 5
START_SECONDS = 240
STOP_SECONDS = 20
# The log servers would listen on every interface, and one machine has no need of them.
AIRFLOW_COMPONENTS = {
    "dag-processor": ["airflow", "dag-processor"],
    "scheduler": ["banditflow.demo.preloaded_airflow", "scheduler", "--skip-serve-logs"],
    "triggerer": ["airflow", "triggerer", "--skip-serve-logs"],
}


class Stack:
    """Airflow's processes. Each leads a process group, so that stopping it ends its workers too."""

    def __init__(
        self,
        project: Path,
        port: int,
        settings: Mapping[str, str] | None = None,
        database: Mapping[str, str] = SQLITE,
    ) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.stopping = threading.Event()
        self._logs, self._restarts = project / "logs", 0
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._environment = airflow_environment(project) | {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
            "AIRFLOW__LOGGING__LOGGING_CONFIG_CLASS": "banditflow.demo.task_logs.CONFIG",
            "AIRFLOW__CORE__PARALLELISM": "4",
            "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.2",
            # A worker may report its exit a heartbeat late. If the task deferred and has resumed by then,
            # Airflow fails it.
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
            # A worker's request may wait for the database while a long backfill is written.
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": str(LOCK_SECONDS),
            **database,
            **(settings or {}),
        }

    def __enter__(self) -> Self:
        self._logs.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        # The API servers go last: the others report to them as they stop.
        self.stop(*(name for name in self._children if not name.endswith("api-server")))
        self.stop(*self._children)

    def start_airflow(self) -> None:
        """Start all of Airflow. The API servers come first, since a task fails without them."""
        self.start("migrate", ["airflow", "db", "migrate"])
        if self._children["migrate"].wait():
            raise DataError(f"Airflow's database could not be set up. See {self._logs / 'migrate.log'}.")
        del self._children["migrate"]
        # Workers get an API server of their own, since a shared one can deadlock on SQLite. The UI's audit
        # log blocks the event loop while it waits for a lock, and the lock's holder needs that loop.
        port = str(free_port())
        execution = f"http://127.0.0.1:{port}/execution/"
        self._environment["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"] = execution
        self.start("api-server", ["airflow", "api-server", "--apps", "core"])
        self.start("execution-api-server", ["airflow", "api-server", "--apps", "execution", "--port", port])
        self.wait_until_responding(f"{self.url}/api/v2/monitor/health")
        self.wait_until_responding(f"{execution}health")
        for name in AIRFLOW_COMPONENTS:
            self.start_component(name)

    def start_component(self, name: str) -> None:
        """Start one of AIRFLOW_COMPONENTS."""
        self.start(name, AIRFLOW_COMPONENTS[name])

    def start(self, name: str, module: Sequence[str]) -> None:
        """Run a Python module with its arguments, and log its output under `name`."""
        with (self._logs / f"{name}.log").open("ab") as output:
            self._children[name] = subprocess.Popen(
                [sys.executable, "-m", *module],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._environment,
                start_new_session=True,
            )

    def stop(self, *names: str) -> None:
        """Stop these processes, and kill what is left of them."""
        children = [self._children.pop(name) for name in names]
        for child in children:
            child.terminate()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def require_running(self) -> None:
        """Raise if a process has stopped. Airflow's components are first restarted a few times."""
        for name, child in list(self._children.items()):
            if child.poll() is None:
                continue
            if name in AIRFLOW_COMPONENTS and self._restarts < MAX_RESTARTS:
                log.warning("The %s has stopped, and starts again. See %s.log.", name, self._logs / name)
                self._restarts += 1
                self.stop(name)
                self.start_component(name)
            else:
                raise DataError(f"The {name} has stopped. See {self._logs / name}.log.")

    def wait_until_responding(self, url: str) -> None:
        """Wait until an address answers."""
        for _ in range(START_SECONDS * 4):
            self.require_running()
            with suppress(httpx.TransportError):  # not listening yet
                if httpx.get(url, trust_env=False).is_success:
                    return
            if self.stopping.wait(0.25):
                raise KeyboardInterrupt
        raise DataError(f"{url} did not answer within {START_SECONDS} s. See the logs in {self._logs}.")


def postgresql(address: str) -> dict[str, str]:
    """Claim an empty database for `up`, and return Airflow's settings, with the password kept apart."""
    url = _parse_database_url(address)
    safe_url = url._replace(password=None).render_as_string()
    _claim_database(url, safe_url)
    settings = {
        # The one driver serves both of Airflow's engines.
        f"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN{engine}": safe_url.replace("://", "+psycopg://", 1)
        for engine in ("", "_ASYNC")
    }
    return settings | ({"PGPASSWORD": url.password} if url.password else {})


def _parse_database_url(address: str) -> URL:
    """Read a database's URL. An error repeats none of it, since any part may be a password."""
    try:
        url = make_url(address.strip())
    except (ArgumentError, ValueError):
        url = None
    if (
        not url
        or url.get_backend_name() not in ("postgresql", "postgres")
        or not url.database
        or address.count("@") > 1
        or any("password" in key.lower() for key in url.query)
    ):
        raise ConfigError(
            "--database (or BANDITFLOW_DATABASE) must look like postgresql://USER@HOST:PORT/NAME. "
            "Give the password in PGPASSWORD, or as USER:PASSWORD with any @ in it written %40."
        )
    return url.set(drivername="postgresql")


def _claim_database(url: URL, safe_url: str) -> None:
    """Refuse a database with other people's tables, which Airflow would upgrade and take over."""
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            poolclass=NullPool,
            connect_args={"connect_timeout": CONNECT_SECONDS},
        )
        with engine.begin() as connection:
            if (tables := inspect(connection).get_table_names()) and MARKER_TABLE not in tables:
                raise ConfigError(
                    f"{safe_url} has tables that `banditflow up` did not make, such as {min(tables)!r}. "
                    "Give --database an empty database."
                )
            connection.execute(text(f"CREATE TABLE IF NOT EXISTS {MARKER_TABLE} ()"))
    except ImportError:
        raise ConfigError(
            "--database needs PostgreSQL's driver. In the checkout, run: "
            f"{shlex.quote(sys.executable)} -m pip install -c constraints.txt -e '.[postgres]'"
        ) from None
    except (ArgumentError, DBAPIError) as error:
        reason = str(getattr(error, "orig", error)).splitlines()[0].rstrip(".")
        raise ConfigError(
            f"{safe_url} cannot be used: {reason}. Check --database, the password, and that the server runs."
        ) from None
