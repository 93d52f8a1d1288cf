"""What needs no server: parameters in a query's text, the types of results, and each dialect's statements."""

import sqlite3
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlglot
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlglot import exp

from banditflow.config.logs import log_sql
from banditflow.errors import ConfigError, DataError
from banditflow.storage.sql import vendors
from banditflow.storage.sql.results import write_parquet
from banditflow.storage.sql.text import QueryText
from banditflow.storage.sql.warehouse import Warehouse
from tests.rig import START, banditflow

BOUNDED = "select * from orders where at >= :start and at < :end"


def database(conn_type, host="", **extra):
    connection = SimpleNamespace(host=host, extra_dejson=extra)
    return vendors.database_of(SimpleNamespace(conn_type=conn_type, connection=connection))


@pytest.mark.parametrize(
    ("dialect", "untouched"),
    [
        ("postgres", "a::end, b[1:end], $q$ :end $q$, E'\\' :end', 'c:\\', \":end\", 5 % 2, j ? 'k'"),
        ("mysql", "'it\\'s :end', `:end`, date_format(t, '%Y') # it's :end\n"),
        ("snowflake", "event:end, event:a[0]:end, $$ it's :end $$ // it's :end\n"),
        ("bigquery", "'''it's :end''', r'\\d :end', `a-b.c` /* it's :end */"),
        ("databricks", "raw:end, 'it\\'s :end', :ending"),
        ("tsql", "[it's :end], N':end'"),
        ("trino", "'é😀\r\n:end', json_object('a':end_of_day)"),
    ],
)
def test_only_parameters_and_a_final_semicolon_change(dialect, untouched):
    text = QueryText(f"SELECT {untouched} from t\r\nWHERE a>=:start and f(:end); -- done", dialect)
    expected = f"SELECT {untouched} from t\r\nWHERE a>=START and f(END)"
    assert text.with_literals({"start": "START", "end": "END"}) == expected and not text.is_script


@settings(max_examples=40)
@given(st.text(st.sampled_from("a'\"`\\\n\r%?:;-$/*é"), min_size=1))
def test_a_text_stays_one_literal(text):
    for name in ("bigquery", "databricks", "postgres", "redshift", "snowflake", "trino"):
        kind = database({"bigquery": "gcpbigquery"}.get(name, name))
        [select] = sqlglot.parse(kind.select_keys("t", ["batch_id"], text), name)
        assert [literal.name for literal in select.find_all(exp.Literal)] == [text]


def test_whole_decimals_keep_their_digits_whichever_chunk_they_are_in(tmp_path):
    first = Decimal("9007199254740993"), Decimal("5.00"), None, 1, float("nan")
    second = Decimal("7"), Decimal("0.25"), bytearray(b"\x01"), Decimal("12345678901234567891"), 1.5
    names = ["id", "price", "late", "long", "score"]
    assert write_parquet(names, [[first], [second]], tmp_path / "rows") == 2
    assert pq.read_table(tmp_path / "rows").to_pydict() == {
        "id": [2**53 + 1, 7],
        "price": [5.0, 0.25],
        "late": [None, "01"],
        "long": ["1", "12345678901234567891"],
        "score": [None, 1.5],
    }


def test_redshift_is_recognised_behind_a_connection_of_the_type_postgres():
    signs = [{"redshift": True}, {"redshift-serverless": True}, {"host": "a.b.redshift.amazonaws.com"}, {}]
    assert [database("postgres", **sign).dialect for sign in signs] == [*3 * ["redshift"], "postgres"]


def test_sql_server_and_odbc_get_statements_of_their_own():
    statements = []
    cursor = SimpleNamespace(execute=statements.append, description=None, close=list)
    server = database("mssql")
    server.hook.get_conn = lambda: SimpleNamespace(cursor=lambda: cursor, commit=list, close=list)
    server.create("dbo.sends", pa.schema({"id": pa.string(), "at": pa.timestamp("s")}), ["id"])
    assert statements[0].endswith("EXEC('CREATE TABLE [dbo].[sends] ([id] NVARCHAR(2000), [at] DATETIME2)')")
    assert "'2025-03-01 00:00:00+00:00' AS DATETIMEOFFSET" in server.time_literal(START)
    assert database("odbc").time_literal(START) == "{ts '2025-03-01 00:00:00'}"


def test_rows_that_a_database_drops_in_silence_are_an_error(tmp_path):
    hook = SimpleNamespace(
        conn_type="sqlite", placeholder="?", get_conn=lambda: sqlite3.connect(tmp_path / "db")
    )
    hook.get_conn().executescript("create table t (batch_id, event_id, unique (batch_id) on conflict ignore)")
    rows = pa.table({"batch_id": ["b", "b"], "event_id": ["1", "2"]})
    with pytest.raises(DataError, match="only 1 of the 2 rows"):
        Warehouse("shop", hook).load("t", rows.to_reader(), rows.column_names)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "No such file"),
        (b"select 1", "bound the rows by time"),
        (f"{BOUNDED}\nand day = '{{{{ ds }}}}'".encode(), "line 2: {{ ds }} is Jinja"),
        (b"\xe9", "UTF-8"),
    ],
)
def test_a_sql_file_that_cannot_be_used_is_named(rig, content, fault):
    rig.configure(logs={"rewards": {"connection": "shop", "sql": "orders.sql"}})
    if content:
        (rig.folder / "orders.sql").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"orders\.sql.*{fault}"):
        log_sql(rig.store.experiment.logs.rewards[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sql_file_is_read_as_editors_save_it(rig, encoding):
    rig.configure(logs={"rewards": {"connection": "shop", "sql": "orders.sql"}})
    (rig.folder / "orders.sql").write_text(BOUNDED, encoding)
    assert log_sql(rig.store.experiment.logs.rewards[0]) == BOUNDED


def test_validate_reads_a_sql_file(rig):
    rig.configure(logs={"rewards": {"connection": "shop", "sql": "orders.sql"}})
    assert banditflow("validate", rig.config, check=False).returncode == 1
    (rig.folder / "orders.sql").write_text(BOUNDED)
    assert banditflow("validate", rig.config)["errors"] == []
