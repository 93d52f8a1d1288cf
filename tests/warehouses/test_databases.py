"""Each database, in and out, through Airflow's hook and the database's driver."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.airflow.connections import open_store
from banditflow.errors import ConfigError, DataError
from banditflow.schema import MAX_NAME
from tests.airflow.test_warehouse import catch_up, run
from tests.rig import START, decision
from tests.serving.servers import logged

LONG_ID = 12345678901234567891  # over 64 bits with a sign
AWKWARD = [
    "aB",
    "Ab",
    "x'); drop table t; --",
    'a\\"b',
    "end\\",
    "10% ? :start %s",
    "${HOME}",
    "a\nb,c",
    "é😀",
]
AWKWARD += ["NULL", "\\N", "\\.", "é" * MAX_NAME]
DECIDED_AT = datetime(2025, 3, 1, 23, 59, 58)  # noqa: DTZ001
KEY = ["batch_id", "event_id"]
SENDS = """(decided_at timestamp, batch_id varchar(99), event_id varchar(1000), unit_id varchar(1000),
    slot int, action varchar(99), action_prob double, model_id varchar(99), sent_at timestamp)"""


def only(*names):
    return pytest.mark.parametrize("database", names, indirect=True)


def dump(database, folder, sql, **options):
    bounds = {"start": START, "end": START + timedelta(hours=1)}
    count = database.warehouse.dump(sql, bounds, folder / "rows.parquet", **options)
    table = pq.read_table(folder / "rows.parquet")
    assert len(table) == count
    return table.to_pylist()


def output_table(database, name="sends"):
    """Return the name of a table that the product creates, except on Athena, where its user must."""
    if database.warehouse.hook.conn_type == "athena":
        database.run(f'create table shop."{name}" {SENDS}')
    return f"{database.schema}.{name}"


def load(database, table, ids, batch="b"):
    columns = {
        "batch_id": [batch] * len(ids),
        "event_id": ids,
        "action_prob": [1 / (3 + n) ** 7 for n in range(len(ids))],
        "model_id": pa.nulls(len(ids), pa.string()),
        "decided_at": pa.array([DECIDED_AT] * len(ids), pa.timestamp("s")),
    }
    return database.warehouse.load(table, pa.table(columns).to_reader(), KEY)


def test_rewards_come_from_a_sql_file_whose_text_is_left_as_it_is(database, rig):
    database.run(
        "create table shop.orders (who decimal(20, 0), placed timestamp, "
        "total decimal(9, 2), promo varchar(20))"
    )
    orders = [(LONG_ID, "03-01", 12.5, "10% off"), (7, "03-01", 5, "10% off"), (7, "03-01", 99, "10%% off")]
    orders += [(7, "02-01", 99, "10% off"), (8, "03-01", 1, "? :end")]
    rows = (
        f"(cast('{who}' as decimal(20, 0)), timestamp '2025-{day} 00:05:00', {total}, '{promo}')"
        for who, day, total, promo in orders
    )
    database.run(f"insert into shop.orders values {', '.join(rows)}")
    (rig.folder / "orders.sql").write_text(
        f"select who as unit_id, placed, total as reward from {database.schema}.orders -- it's since :start\n"
        "where placed >= :start and placed < :end and promo in ('10% off', '? :end');\n"
    )
    query, columns = {"connection": "shop", "sql": "orders.sql"}, {"timestamp": "placed"}
    rig.configure(
        rewards={"match": "unit_id", "wait": "1h"}, logs={"rewards": query, "tables": {"rewards": columns}}
    )
    rig.store = open_store(rig.store.experiment)
    rig.log("decisions", [decision(who, unit_id=str(who)) for who in (LONG_ID, LONG_ID + 1, 7, 8)])
    assert catch_up(rig, 0) == {str(LONG_ID): 12.5, str(LONG_ID + 1): 0, "7": 5, "8": 1}
    assert [file.parent.name for file in (rig.folder / "store/queries").rglob("*.jsonl")] == ["dt=2025-03-01"]


def test_start_and_end_are_exact_and_an_empty_answer_has_no_rows(database, tmp_path):
    database.run("create table shop.visits (n int, seen timestamp)")
    times = ["02-28 23:59:59", "03-01 00:00:00", "03-01 00:59:59", "03-01 01:00:00"]
    rows = (f"({n}, timestamp '2025-{at}')" for n, at in enumerate(times))
    database.run(f"insert into shop.visits values {', '.join(rows)}")
    sql = f"select n from {database.schema}.visits where seen >= :start and seen < :end"
    assert dump(database, tmp_path, f"{sql} order by n") == [{"n": 1}, {"n": 2}]
    assert dump(database, tmp_path, f"{sql} and n > 9") == []


def test_a_batch_goes_from_a_query_to_a_table_once(database, rig):
    database.run("create table shop.customers (unit_id varchar(9), segment varchar(9), spent decimal(9, 2))")
    database.run("insert into shop.customers values ('007', 'new', 1.5), ('ann', 'loyal', null)")
    arguments = {
        "contexts": {"connection": "shop", "sql": f"select * from {database.schema}.customers"},
        "output_table": {"connection": "shop", "table": output_table(database)},
        "slots": 2,
    }
    assert run(rig, "monday", **arguments)["rows"] == 2
    assert run(rig, "monday", **arguments)["repeated"]
    lines = {line["unit_id"]: line for line in logged(rig, "decisions")}
    assert lines["007"]["observation"] == {"segment": "new", "spent": 1.5}
    assert sorted(database.run("select unit_id, slot, action, action_prob from shop.sends")) == sorted(
        (unit, slot, place["action"], place["action_prob"])
        for unit, line in lines.items()
        for slot, place in enumerate(line["slate"], 1)
    )


def test_any_id_is_written_as_it_is_and_a_retry_adds_the_missing_rows(database):
    table = output_table(database, "order")  # a reserved word
    assert [load(database, table, ids) for ids in (AWKWARD[:5], AWKWARD, AWKWARD)] == [5, len(AWKWARD) - 5, 0]
    assert load(database, table, AWKWARD[:1], batch="next") == 1
    name = "ORDER" if database.dialect == "snowflake" else "order"
    rows = database.run(
        f"""select event_id, action_prob, model_id, decided_at from shop."{name}" where batch_id = 'b'"""
    )
    assert {row[0]: row[1] for row in rows} == {text: 1 / (3 + n) ** 7 for n, text in enumerate(AWKWARD)}
    assert {(row[2], row[3].replace(tzinfo=None)) for row in rows} == {(None, DECIDED_AT)}


def test_a_table_that_was_made_by_hand_is_used_unless_it_lacks_a_column(database):
    database.run(f"create table shop.sends {SENDS}")
    assert load(database, f"{database.schema}.sends", ["e"]) == 1
    assert database.run("select event_id, sent_at from shop.sends") == [("e", None)]
    database.run(
        "create table shop.narrow (batch_id varchar(9), event_id varchar(9), "
        "model_id varchar(9), decided_at timestamp)"
    )
    with pytest.raises(Exception, match=r"(?i)action_prob"):
        load(database, f"{database.schema}.narrow", ["e"])


@only("postgres", "mysql", "trino", "athena-on-trino", "bigquery", "databricks", "redshift", "snowflake")
def test_many_rows_go_out_in_few_statements_and_come_back_in_chunks(database, tmp_path):
    table, ids = output_table(database), [f"e{n}" for n in range(10_500)]
    assert load(database, table, ids) == len(ids)
    assert len(database.statements or ()) < 12
    assert sorted(
        row["event_id"] for row in dump(database, tmp_path, f"select event_id from {table}")
    ) == sorted(ids)
    with pytest.raises(DataError, match="over 100 rows"):
        dump(database, tmp_path, f"select event_id from {table}", max_rows=100)


@only("postgres", "redshift", "mysql", "mysql-dictcursor", "mysql-connector")
def test_rows_are_counted_before_the_whole_answer_is_read(database, tmp_path):
    """Row 90,000 raises an error, which a driver that loads the whole answer would meet first."""
    sql = "select 1 / (90000 - n) from generate_series(1, 100000) n"
    if database.dialect == "mysql":
        database.run("create table digits (d int)")
        database.run(f"insert into digits values {', '.join(f'({n})' for n in range(300))}")
        sql = "select exp(if(row_number() over () = 90000, 1e4, 0)) from digits a, digits b"
    with pytest.raises(DataError, match="over 100 rows"):
        dump(database, tmp_path, sql, max_rows=100)
    with pytest.raises(Exception, match=r"division by zero|out of range"):
        dump(database, tmp_path, sql)


@only("mysql", "mysql-connector")
def test_mysql_keeps_its_percent_signs_and_takes_one_statement(database, tmp_path):
    sql = "select date_format(:start, '%Y-%m') as month, 5 % 2 as odd, 'it\\'s :end' as `:end` # :end"
    assert dump(database, tmp_path, sql) == [{"month": "2025-03", "odd": 1, ":end": "it's :end"}]
    with pytest.raises(ConfigError, match="several statements"):
        dump(database, tmp_path, "select 1; select 2")


@only("postgres")
def test_postgres_in_another_zone_reads_and_writes_utc(database, tmp_path, monkeypatch):
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    database.run(f"create table shop.sends {SENDS.replace('timestamp', 'timestamp with time zone')}")
    load(database, "sends", ["e"])
    assert database.run("select decided_at from sends") == [(DECIDED_AT.replace(tzinfo=UTC),)]
    [row] = dump(database, tmp_path, "select :start as t, (array[1, 2])[1:1]::text as a, $$ :end $$ as s")
    assert row == {"t": "2025-03-01T09:00:00+09:00", "a": "{1}", "s": " :end "}
    with pytest.raises(DataError, match="column address"):
        dump(database, tmp_path, "select '10.0.0.1'::inet as address")


@only("trino")
def test_trinos_rows_keep_the_names_of_their_fields(database, tmp_path):
    sql = "select cast(row(41, array[row('x')]) as row(age int, tags array(row(name varchar)))) as profile"
    assert dump(database, tmp_path, sql) == [{"profile": '{"age":41,"tags":[{"name":"x"}]}'}]
