"""Logs and batches on SQLite and PostgreSQL. tests/warehouses has the other databases."""

import json
import uuid
from collections import defaultdict
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG

from banditflow import BatchDecideOperator, continual_learning_dag
from banditflow.airflow.connections import open_store, open_warehouse
from banditflow.cli.doctor import run_checks
from banditflow.errors import ConfigError, DataError
from banditflow.retention import erase
from banditflow.schema import MAX_NAME
from banditflow.steps import join
from banditflow.steps.options import JoinOptions
from tests.jobs.test_units import earned
from tests.rig import START, banditflow, decision, hours
from tests.serving.servers import logged

ORDERS = """
select who as "Unit ID", at as timestamp, total as reward from {} -- since :start
where at >= :start and at < :end and who not like '%:end'
"""


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def shop(request, rig, monkeypatch):
    address = json.dumps({"conn_type": "sqlite", "host": str(rig.folder / "shop.db")})
    if request.param == "postgres":
        address = request.getfixturevalue("postgres").replace("postgresql:", "postgres:")
    monkeypatch.setenv("AIRFLOW_CONN_SHOP", address)
    hook, orders = open_warehouse("shop").hook, f"orders_{uuid.uuid4().hex}"
    hook.run(f"create table {orders} (who varchar(99), at timestamp, total numeric(9, 2))")

    def order(who, minutes, total):
        at = (START + timedelta(minutes=minutes)).replace(tzinfo=None).isoformat()
        hook.insert_rows(orders, [(who, at, total)])

    query = {"connection": "shop", "sql": ORDERS.format(orders)}
    rig.configure(rewards={"match": "unit_id", "wait": "1h"}, logs={"rewards": query})
    rig.store = open_store(rig.store.experiment)
    return SimpleNamespace(hook=hook, orders=orders, order=order)


def catch_up(rig, hour):
    join.run(rig.store, JoinOptions(hours(hour), catch_up=True))
    return earned(rig)


def test_the_doctor_runs_each_query(rig, shop):
    def faults(**changes):
        rig.configure(logs={"rewards": {"connection": "shop", "sql": ORDERS.format(shop.orders)} | changes})
        store = open_store(rig.store.experiment)
        store.clock = lambda: hours(0).end
        return [check.setting for check in run_checks(store) if not check.ok]

    shop.order("ann", 5, 12.5)
    assert faults() == []
    assert faults(connection="unknown") == ["logs.rewards"]
    assert faults(sql=ORDERS.format("no_such_table")) == ["logs.rewards"]
    assert faults(sql=ORDERS.format(shop.orders).replace("at as timestamp, ", "")) == ["logs.rewards"]


def test_a_querys_rows_are_kept_found_late_and_never_lost(rig, shop):
    rig.log("decisions", [decision(who, unit_id=who) for who in ("ann", "o'bob")])
    shop.order("ann", 5, 12.5), shop.order("ann", 5, 12.5), shop.order("stranger", 9, 1)
    assert catch_up(rig, 0) == {"ann": 25, "o'bob": 0}
    shop.order("o'bob", 30, 7), shop.order("ann", 40, -12.5)
    assert catch_up(rig, 1) == {"ann": 12.5, "o'bob": 7}
    stored = (rig.store.root / "queries").files()
    catch_up(rig, 2)
    shop.hook.run(f"delete from {shop.orders}")
    with pytest.raises(DataError, match="missing_logs"):
        catch_up(rig, 3)
    assert earned(rig) == {"ann": 12.5, "o'bob": 7} and (rig.store.root / "queries").files() == stored
    shop.hook.run(f"drop table {shop.orders}")
    with pytest.raises(Exception, match=shop.orders):
        catch_up(rig, 4)
    assert earned(rig) == {"ann": 12.5, "o'bob": 7}


def test_an_answer_corrects_the_orders_that_were_changed_moved_or_deleted(rig, shop):
    rig.log("decisions", [decision(who, unit_id=who) for who in ("ann", "bob", "cy", "di")])
    shop.order("ann", 5, 80), shop.order("bob", 6, 9), shop.order("cy", 7, 3), shop.order("di", 8, 1)
    assert catch_up(rig, 0) == {"ann": 80, "bob": 9, "cy": 3, "di": 1}
    shop.hook.run(f"update {shop.orders} set total = 64 where who = 'ann'")
    shop.hook.run(f"delete from {shop.orders} where who = 'bob'")
    shop.hook.run(f"update {shop.orders} set at = '2025-02-28T23:00:00' where who = 'cy'")
    assert catch_up(rig, 1) == {"ann": 64, "bob": 0, "cy": 0, "di": 1}


def test_a_day_that_has_expired_in_the_warehouse_is_dropped_only_on_a_persons_word(rig, shop):
    rig.log("decisions", [decision("e", unit_id="ann")]), shop.order("later", 24 * 60, 1)
    shop.hook.insert_rows(shop.orders, [("ann", f"2025-03-01T00:{n:02}:00", 2) for n in range(25)])
    assert catch_up(rig, 0) == {"e": 50}
    shop.hook.run(f"delete from {shop.orders} where who = 'ann'")
    with pytest.raises(DataError, match="missing_logs"):
        rig.join()
    assert earned(rig) == {"e": 50}
    rig.join(ignore_checks=["missing_logs"])
    assert earned(rig) == {"e": 0}


@pytest.mark.slow
def test_an_erased_unit_is_not_fetched_again_and_commands_reach_the_warehouse(rig, shop):
    rig.log("decisions", [decision(n, unit_id=who) for n, who in enumerate(("ann", "bob"))])
    shop.order("ann", 5, 1), shop.order("bob", 5, 2)
    answer = banditflow("join", rig.config, "--start", "0", "--end", hours(0).end.isoformat(), process=True)
    assert answer["reward_sum"] == 3
    assert erase.run(rig.store, ["ann"])["not_owned"] == ["the database of the connection shop"]
    assert catch_up(rig, 1) == {"1": 2}
    assert not any(b"ann" in file.read() for file in (rig.store.root / "queries").files())


def run(rig, run_id, **arguments):
    with DAG("send", template_searchpath=str(rig.folder / "sql")) as dag:
        task = BatchDecideOperator(task_id="decide", config=rig.config, **arguments)
    task.contexts = task.render_template(task.contexts, {"ds": "2025-03-01"})
    instance = SimpleNamespace(dag_id="send", run_id=run_id, task_id="decide", map_index=-1)
    return task.execute(
        {
            "task": task,
            "ti": instance,
            "dag": dag,
            "task_state_store": {},
            "outlet_events": defaultdict(SimpleNamespace),
            "data_interval_start": START - timedelta(days=1),
        }
    )


@pytest.mark.parametrize("slots", [None, 2])
def test_a_batch_goes_from_a_query_to_a_table_and_a_retry_writes_no_row_twice(rig, shop, slots):
    name, awkward = f'{shop.orders} "50%"; drop', "x'); drop table t; --"
    quoted, places = '"' + name.replace('"', '""') + '"', slots or 1
    shop.order(awkward, 0, 5)
    shop.hook.insert_rows(
        shop.orders, [(str(n), "2025-03-01 00:00", n) for n in range(200)], executemany=True
    )
    arguments = {
        "contexts": {
            "connection": "shop",
            "sql": f"select who as unit_id, total from {shop.orders} where at >= :start",
        },
        "output_table": {"connection": "shop", "table": name},
        "slots": slots,
    }
    assert run(rig, "monday", **arguments)["rows"] == 201
    shop.order("newcomer", 0, 1), shop.hook.run(f"delete from {quoted} where unit_id = '7'")
    assert run(rig, "monday", **arguments)["repeated"]
    lines = logged(rig, "decisions")
    expected = [(line["unit_id"], place["action"]) for line in lines for place in line.get("slate", [line])]
    assert sorted(shop.hook.get_records(f"select unit_id, action from {quoted}")) == sorted(expected)
    assert len(expected) == 201 * places and lines[0]["observation"] == {"total": 5}
    assert not list((rig.folder / "store/batches").rglob("*.jsonl"))  # stored once
    run(rig, "tuesday", **arguments)
    assert shop.hook.get_first(f"select count(*) from {quoted}")[0] == 403 * places


def test_a_batchs_sql_file_is_found_and_rendered_by_airflow(rig, shop):
    shop.order("ann", 5, 1), shop.order("bob", -5, 1)
    (rig.folder / "sql").mkdir()
    (rig.folder / "sql/today.sql").write_text(
        f"select who as unit_id from {shop.orders} where at >= '{{{{ ds }}}}';"
    )
    run(rig, "monday", contexts={"connection": "shop", "sql": "today.sql"}, output_file="out.csv")
    assert [line["unit_id"] for line in logged(rig, "decisions")] == ["ann"]


def test_an_id_that_is_too_long_for_any_table_is_refused_before_deciding(rig, shop):
    contexts = {"connection": "shop", "sql": f"select '{'x' * (MAX_NAME + 1)}' as unit_id"}
    with pytest.raises(DataError, match="unit_id"):
        run(rig, "monday", contexts=contexts, output_table={"connection": "shop", "table": "sends"})
    assert not list(rig.folder.glob("store/batches/*/manifest.json"))


def test_faults_of_a_query_are_named(rig, shop):
    with pytest.raises(ConfigError, match="bound the rows by time"):
        rig.configure(logs={"rewards": {"connection": "shop", "sql": "select 1"}})
    rig.log("decisions", [decision(1)]), shop.order("ann", 5, 1)
    sql = f"select who, total from {shop.orders} where at >= :start and at < :end"
    for connection, error, message in (
        ("shop", DataError, "The query of logs.rewards has no column reward"),
        ("absent", ConfigError, "'absent', but Airflow has no such"),
    ):
        rig.configure(logs={"rewards": {"connection": connection, "sql": sql}})
        with pytest.raises(error, match=message):
            join.run(open_store(rig.store.experiment), JoinOptions(hours(0)))


def test_retention_adds_the_task_prune_after_deploy(rig):
    assert "prune" not in continual_learning_dag(rig.config).task_ids
    assert continual_learning_dag(rig.configure(retention="30d").config).get_task(
        "prune"
    ).upstream_task_ids == {"deploy"}


def test_a_row_that_could_not_be_used_can_be_mended(rig, shop):
    rig.log("decisions", [decision("e", unit_id="ann")]), shop.order("ann", 5, None)
    assert rig.join(ignore_checks=["malformed"]).counts["malformed"] == 1
    shop.hook.run(f"update {shop.orders} set total = 4")
    assert (rig.join().counts["malformed"], earned(rig)) == (0, {"e": 4})


def test_a_batch_that_could_earn_nothing_or_find_nobody_is_refused(rig, shop):
    shop.order("ann", 5, 1)
    contexts = {"connection": "shop", "sql": f"select who from {shop.orders}"}
    with pytest.raises(DataError, match="The query's row 1: unit_id is missing"):
        run(rig, "monday", contexts=contexts, output_file="out.csv")
