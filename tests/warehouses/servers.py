"""Real databases on loopback. Each gives Airflow's connection to an empty one."""

import secrets
import subprocess
import uuid
from contextlib import closing, contextmanager
from urllib.parse import unquote, urlsplit

from banditflow.demo.home import free_port
from tests.live.airflow import eventually


def postgres_connection(url, **extra):
    parts = urlsplit(url)
    login = {"login": parts.username, "password": unquote(parts.password), "schema": parts.path[1:]}
    return {"conn_type": "postgres", "host": parts.hostname, "port": parts.port, **login, "extra": extra}


@contextmanager
def mysql(prefix, folder):
    """`prefix` is a conda environment with mysql-server. Gives a function that makes a connection."""
    import MySQLdb

    port, password, log = free_port(), secrets.token_hex(), folder / "server.log"
    (folder / "init.sql").write_text(f"ALTER USER root@localhost IDENTIFIED BY '{password}';")
    command = [prefix / "bin" / "mysqld", "--no-defaults", "--user=root", f"--datadir={folder}/data"]
    command += [f"--log-error={log}", "--skip-log-bin", "--innodb-flush-method=nosync"]
    subprocess.run([*command, "--initialize-insecure"], check=True)
    listening = ["--bind-address=127.0.0.1", f"--port={port}", "--socket=mysql.sock", "--mysqlx=OFF"]
    server = subprocess.Popen([*command, *listening, f"--init-file={folder}/init.sql"])

    def connection(**extra):
        name = f"test_{uuid.uuid4().hex}"
        with closing(MySQLdb.connect("127.0.0.1", "root", password, port=port)) as root:
            root.query(f"CREATE DATABASE {name}")
        login = {"login": "root", "password": password, "schema": name}
        return {"conn_type": "mysql", "host": "127.0.0.1", "port": port, **login, "extra": extra}

    try:
        eventually(lambda: server.poll() is not None or "ready for connections" in log.read_text(), "MySQL")
        assert server.poll() is None, log.read_text()
        yield connection
    finally:
        server.kill()
        server.wait()


def trino_connection(port):
    import trino

    name = f"test_{uuid.uuid4().hex}"
    with trino.dbapi.connect("127.0.0.1", port, "test") as connection:
        connection.cursor().execute(f"CREATE SCHEMA hive.{name}").fetchall()
    login = {"login": "test", "schema": name, "extra": {"timezone": "UTC"}}
    return {"conn_type": "trino", "host": "127.0.0.1", "port": port, **login}
