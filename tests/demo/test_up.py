"""What `banditflow up` rests on and what it refuses, without starting it. See also tests/live/test_up.py."""

import socket
import sqlite3
import sys
import threading
from contextlib import closing

import httpx
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from banditflow.demo import home, live
from banditflow.demo.sqlite_locks import CONNECT_ARGS
from banditflow.demo.stack import postgresql
from banditflow.demo.traffic import visit
from banditflow.demo.world import World
from banditflow.errors import ConfigError, DataError
from tests.serving.servers import in_thread


def test_savepoints_wait_for_another_writer_and_are_committed_together(tmp_path):
    """As Airflow makes a backfill's runs, while its scheduler writes."""
    with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False)) as scheduler:
        scheduler.executescript("PRAGMA journal_mode=WAL; CREATE TABLE runs (id)")
        scheduler.execute("INSERT INTO runs VALUES (0)")
        (committing := threading.Timer(0.2, scheduler.commit)).start()
        with Session(create_engine(f"sqlite:///{tmp_path}/db", connect_args=CONNECT_ARGS)) as session:
            for _ in range(2):
                with session.begin_nested():
                    count = session.scalar(text("SELECT count(*) FROM runs"))
                    session.execute(text("INSERT INTO runs VALUES (:id)"), {"id": count})
            committing.join()
            assert scheduler.execute("SELECT id FROM runs").fetchall() == [(0,)]
            session.commit()
        assert scheduler.execute("SELECT id FROM runs").fetchall() == [(0,), (1,), (2,)]


@pytest.mark.parametrize(
    "url",
    [
        "",
        "me:sesame@127.0.0.1/db",
        "mysql://me:sesame@127.0.0.1/db",
        "postgresql://me:sesame@127.0.0.1",
        "postgresql://me:sesame/db",
        "postgresql://me:open@sesame@127.0.0.1/db",
        "postgresql://me@127.0.0.1/db?password=sesame",
        "host=127.0.0.1 password=sesame",
    ],
)
def test_a_bad_database_url_is_refused_and_not_repeated(url):
    with pytest.raises(ConfigError, match="must look like postgresql://") as refusal:
        postgresql(url)
    assert "sesame" not in str(refusal.value)


def test_a_database_server_that_is_away_or_a_missing_driver_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{deaf.getsockname()[1]}/db"
        with pytest.raises(
            ConfigError, match=f"postgresql://me@{place} cannot be used: .*refused"
        ) as refusal:
            postgresql(f"postgres://me:sesame@{place}")
        assert "sesame" not in str(refusal.value)
        monkeypatch.setitem(sys.modules, "psycopg", None)
        with pytest.raises(ConfigError, match=r"pip install .*\[postgres\]"):
            postgresql(f"postgresql://me@{place}")


@pytest.mark.parametrize("url", ["http://127.0.0.1:80800", "http://127.0.0.1:port", "https://127.0.0.1:8081"])
def test_up_refuses_a_server_address_that_it_could_not_serve(tmp_path, url):
    project = home.Home(tmp_path, "up")
    project.write_project_files(f"name: shuttle\nstore: s\nserving: {{url: '{url}'}}")
    with pytest.raises(ConfigError, match=r"shuttle\.yaml: serving\.url is"):
        live.run(project, home.free_port(), None, print, print)


def test_traffic_that_the_server_refuses_or_misses_gives_the_reason(rig):
    (rig.folder / "data.csv").write_text("x,label\n1,a\n2,b\n")
    world = World(rig.folder / "data.csv", seed=0)
    with in_thread(rig.configure(actions=None).store) as client:
        with pytest.raises(DataError, match=r"refused the demo's traffic: .*actions"):
            visit(client, world)
        url = client.base_url
    with httpx.Client(base_url=url, trust_env=False) as client, pytest.raises(DataError, match="not answer"):
        visit(client, world)
