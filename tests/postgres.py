"""Debian's PostgreSQL on loopback. `python -m tests.postgres COMMAND` runs a command beside one."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from banditflow.demo.home import free_port
from tests.live.airflow import eventually


def programs():
    """The folder of the newest installed server, or None."""
    folders = [server.parent for server in Path("/usr/lib/postgresql").glob("*/bin/postgres")]
    return max(folders, key=lambda folder: float(folder.parent.name), default=None)


@contextmanager
def postgres():
    """Start a server, and give the URL of its first database."""
    tools, port, password = programs(), free_port(), f"p@{secrets.token_hex(12)}"
    address = ["-h", "127.0.0.1", "-p", str(port)]
    with TemporaryDirectory(prefix="banditflow-postgres-") as folder:
        log, options = Path(folder, "server.log"), {"cwd": folder}
        Path(folder, "password").write_text(password)
        if os.geteuid() == 0:  # PostgreSQL refuses root
            shutil.chown(folder, "nobody")
            options |= {"user": "nobody", "group": "nogroup", "extra_groups": []}
        # With md5, a role still logs in by SCRAM unless its password is stored as MD5.
        settings = "--username airflow --pwfile password --auth md5 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [tools / "initdb", "data", *settings.split()], check=True, stdout=subprocess.DEVNULL, **options
        )
        with log.open("wb") as output:
            server = subprocess.Popen(
                [tools / "postgres", "-D", "data", *address, "-k", "", "-F"], stderr=output, **options
            )
        try:
            is_ready = [tools / "pg_isready", "--quiet", *address]
            eventually(lambda: server.poll() is not None or subprocess.call(is_ready) == 0, "PostgreSQL")
            assert server.poll() is None, log.read_text()
            yield f"postgresql://airflow:{quote(password)}@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()


if __name__ == "__main__":
    with postgres() as url:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"BANDITFLOW_POSTGRES": url}))
