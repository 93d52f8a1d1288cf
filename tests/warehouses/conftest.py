"""`database` is each database in turn, as Airflow's connection `shop`."""

import json
from contextlib import ExitStack, closing
from importlib import import_module

import pytest
import sqlglot

from banditflow.airflow.connections import open_warehouse
from tests.rig import provided
from tests.warehouses import servers
from tests.warehouses.fakes.redshift import redshift

DATABASES = [
    "postgres",
    "postgres-dictcursor",
    "mysql",
    "mysql-dictcursor",
    "mysql-connector",
    "trino",
    "athena-on-trino",
    "bigquery",
    "databricks",
    "redshift",
    "snowflake",
]


class Database:
    """Sets up and inspects tables, without the code under test."""

    def __init__(self, dialect, schema, statements):
        self.dialect, self.schema, self.statements = dialect, schema, statements
        self.warehouse = open_warehouse("shop")

    def sql(self, trino_sql):
        """Translate a statement, in which `shop` stands for the schema."""
        return sqlglot.transpile(trino_sql.replace("shop.", f"{self.schema}."), "trino", self.dialect)[0]

    def run(self, trino_sql):
        """Run a statement, and return any rows."""
        hook, sql = open_warehouse("shop").hook, self.sql(trino_sql)
        if self.dialect == "bigquery":
            return [tuple(row) for row in hook.get_client(hook.project_id).query(sql).result()]
        with closing(hook.get_conn()) as connection:
            cursor = connection.cursor()
            cursor.execute(sql)
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
        return [tuple(row.values() if isinstance(row, dict) else row) for row in rows]


@pytest.fixture(scope="session")
def mysql_server(tmp_path_factory):
    with servers.mysql(
        provided("BANDITFLOW_MYSQL", "warehouses"), tmp_path_factory.mktemp("mysql")
    ) as server:
        yield server


@pytest.fixture(params=DATABASES)
def database(request, tmp_path, monkeypatch):
    name, _, variant = request.param.partition("-")
    extra = {"dictcursor": {"cursor": variant}, "connector": {"client": "mysql-connector-python"}}.get(
        variant, {}
    )
    statements = None  # known only where the server is ours
    with ExitStack() as stack:
        if name in ("trino", "athena"):
            port = request.getfixturevalue("trino_engine").port
            connection = servers.trino_connection(port)
        else:
            provided("BANDITFLOW_MYSQL", "warehouses")  # which also installs the drivers
        if name == "postgres":
            connection = servers.postgres_connection(request.getfixturevalue("postgres"), **extra)
        elif name == "redshift":
            connection = stack.enter_context(redshift(request.getfixturevalue("postgres")))
        elif name == "mysql":
            connection = request.getfixturevalue("mysql_server")(**extra)
        elif name != "trino":
            fake = getattr(import_module(f"tests.warehouses.fakes.{name}"), name)
            arguments = (connection,) if name == "athena" else (tmp_path, monkeypatch)
            connection, statements = stack.enter_context(fake(*arguments))
        monkeypatch.setenv("AIRFLOW_CONN_SHOP", json.dumps(connection))
        schema = "public" if name in ("postgres", "redshift") else connection.get("schema", "shop")
        yield Database("trino" if name == "athena" else name, schema, statements)
