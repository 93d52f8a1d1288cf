"""`banditflow up --database`, on the real PostgreSQL of .ci/suites/live.sh."""

import os
import uuid

import httpx
import pytest
from sqlalchemy import make_url

from banditflow.demo.stack import postgresql
from banditflow.errors import ConfigError
from tests.live.airflow import eventually, new_database, sql
from tests.live.up import listening, started

pytestmark = pytest.mark.skipif("BANDITFLOW_POSTGRES" not in os.environ, reason="needs .ci/suites/live.sh")


def test_up_keeps_its_runs_in_postgresql_and_the_password_nowhere(tmp_path, monkeypatch):
    url = new_database()
    monkeypatch.setenv("BANDITFLOW_DATABASE", url)
    monkeypatch.setenv("BANDITFLOW_TOKEN", "left over from serving")
    with started(tmp_path) as up:
        assert listening(up) == {"127.0.0.1"}
        assert httpx.get(up.airflow.url, trust_env=False).is_success
        token = {"Authorization": "Bearer left over from serving"}
        assert httpx.get(f"{up.server}/model", headers=token, trust_env=False).json()["revision"] == 0
        up.airflow.await_dag("shuttle")
        run = eventually(lambda: up.airflow.runs("shuttle", "scheduled"), "a scheduled run")[0]
        run.finish()
    assert "refused" not in up.said()
    assert (run.id, "success") in sql(url, "SELECT run_id, state FROM dag_run")
    assert not list(tmp_path.rglob("airflow.db"))
    password = make_url(url).password.rpartition("@")[2].encode()  # the same whether encoded or not
    assert [file for file in tmp_path.rglob("*") if file.is_file() and password in file.read_bytes()] == []
    assert postgresql(url), "a second start finds the database its own"


def test_a_database_with_other_tables_is_left_alone():
    sql(url := new_database(), "CREATE TABLE dag_run (id int)")
    with pytest.raises(ConfigError, match="did not make, such as 'dag_run'"):
        postgresql(url)
    assert sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("dag_run",)]


@pytest.mark.parametrize(
    ("part", "message"), [("password", "password authentication failed"), ("database", "does not exist")]
)
def test_a_wrong_password_or_name_gets_the_servers_reason(part, message):
    url = make_url(os.environ["BANDITFLOW_POSTGRES"]).set(**{part: uuid.uuid4().hex})
    with pytest.raises(ConfigError, match=message) as refusal:
        postgresql(url.render_as_string(hide_password=False))
    assert url.password not in str(refusal.value)


def test_the_password_can_come_from_the_environment(monkeypatch):
    url = make_url(new_database())
    monkeypatch.setenv("PGPASSWORD", url.password)
    assert url.password not in str(postgresql(url._replace(password=None).render_as_string()))
