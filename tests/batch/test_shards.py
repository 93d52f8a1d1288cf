"""Shards that share only the store give the batch that one process gives. tests/live has them on Airflow."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from airflow.sdk import DAG

from banditflow import batch_decide_group
from banditflow.batch.attempt import Attempt, Shard
from banditflow.batch.decide import BatchOptions, batch_id_of, split, write_output
from banditflow.batch.planned_batch import PlannedBatch
from banditflow.batch.stored_batch import StoredBatch
from banditflow.errors import ConfigError, DataError
from banditflow.retention import erase
from banditflow.steps import deploy
from tests.rig import HOUR, START, Rig
from tests.serving.servers import logged
from tests.serving.test_batch import decide
from tests.serving.test_limited_batch import LIMITS, RULE, join, keen, put_live
from tests.serving.test_limited_batch import models as models
from tests.serving.test_limited_batch import trained as trained

SHARDS = [Shard(number, 3) for number in (2, 0, 1)]


class Sharded:
    """Each step starts afresh from the store, as a task does."""

    def __init__(self, rig, rows):
        (rig.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        rig.clock.time = START + 5.5 * HOUR
        self.rig, self.id = rig, batch_id_of("monday")
        self.options = BatchOptions(rig.store.locate(str(rig.folder / "out.jsonl")), name="monday")
        self.attempt = Attempt.in_store(rig.store.root, self.id)
        self.split = split(
            rig.store, rig.store.locate(str(rig.folder / "rows.jsonl")), self.attempt, self.options
        )

    def planned(self):
        return PlannedBatch(self.rig.store, self.attempt)

    def draw(self):
        for shard in SHARDS:
            self.planned().score(shard)
        self.planned().draw()

    def finish(self):
        for shard in SHARDS:
            self.planned().decide(shard)
        stored = StoredBatch(self.rig.store, self.planned().publish(), self.attempt)
        report = write_output(stored, self.options, self.split.report())
        for shard in SHARDS:
            stored.log(shard)
        self.attempt.remove_work(), stored.mark_logged()
        return report


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"b": 0.25, "c": 0.1}])
def test_shards_give_the_batch_of_one_process_whatever_is_deployed_meanwhile(rig, models, limits):
    put_live(rig.configure(max_share=limits, baseline={"holdout": 0.2}), *models)
    shutil.copytree(rig.folder / "store", rig.folder / "alone/store")
    sharded = Sharded(rig, keen(**RULE))
    deploy.force(rig.store, models[1], "", "test")
    (rig.folder / "rows.jsonl").rename(rig.folder / "alone/rows.jsonl")  # which no shard reads
    sharded.draw(), sharded.finish()
    alone = Rig(rig.folder / "alone", max_share=limits, baseline={"holdout": 0.2})
    alone.clock.time = rig.clock.time
    decide(alone, contexts="rows.jsonl", name="monday")
    assert logged(rig, "decisions") == logged(alone, "decisions")
    assert (rig.folder / "out.jsonl").read_bytes() == (alone.folder / "out.jsonl").read_bytes()
    left = [file.name for file in (rig.folder / "store/batches").rglob("*") if file.is_file()]
    assert sorted(left) == ["logged", "manifest.json"]


@pytest.mark.parametrize("lost", ["done.json", "answers.parquet"])
@pytest.mark.slow
def test_a_retried_shard_keeps_its_lines_and_nothing_shows_until_all_are_done(rig, models, lost):
    put_live(rig.configure(max_share={}), models[0])
    sharded = Sharded(rig, keen())
    sharded.planned().decide(SHARDS[1])
    before = sharded.attempt.lines(0).read()
    sharded.attempt.file("done.json", 0).remove(), sharded.attempt.file(lost, 0).remove()
    with pytest.raises(DataError, match=r"done\.json is missing"):
        sharded.planned().publish()
    assert not (rig.store.outputs.find(sharded.id) or logged(rig, "decisions"))
    rig.clock.time += HOUR / 60
    assert sharded.finish()["rows"] == 600
    lines = logged(rig, "decisions")
    assert lines[:130] == list(map(json.loads, before.splitlines()))
    answers = map(json.loads, (rig.folder / "out.jsonl").read_text().splitlines())
    assert [answer["action"] for answer in answers] == [line["action"] for line in lines]


@pytest.mark.parametrize("after", ["split", "draw", "decide"])
@pytest.mark.slow
def test_units_that_are_erased_meanwhile_leave_no_trace(rig, models, after):
    put_live(rig, models[0])
    sharded, gone = Sharded(rig, keen()), [f"u{row}" for row in (*range(130, 260), 300, 599)]
    if after != "split":
        sharded.draw()
    if after == "decide":
        sharded.planned().decide(Shard())
    erase.run(rig.store, gone)
    assert not any(b'"u300"' in file.read() for file in rig.store.root.files())
    sharded.draw()
    assert sharded.finish()["rows"] == 468
    lines = logged(rig, "decisions")
    assert not {line["unit_id"] for line in lines} & set(gone)
    assert len((rig.folder / "out.jsonl").read_text().splitlines()) == 468
    assert sum(line["action"] == "c" for line in lines) <= LIMITS["c"] * 600
    rig.clock.time += 3 * HOUR
    assert join(rig).counts["decisions_used"] == 468


def test_a_shard_refuses_settings_that_have_changed_since_the_split(rig):
    sharded = Sharded(rig, keen(5))
    rig.configure(max_share=LIMITS)
    with pytest.raises(ConfigError, match="has changed"):
        sharded.planned()


@pytest.mark.parametrize("shards", [0, 1025, "4"])
def test_the_number_of_shards_is_checked_while_parsing(rig, shards):
    with DAG("send"), pytest.raises(ConfigError, match="shards"):
        batch_decide_group(config=rig.config, contexts="c.csv", output_file="o.csv", shards=shards)


@pytest.mark.slow
@pytest.mark.xdist_group("dag")
def test_the_tasks_go_from_a_query_to_a_table_and_stop_without_rows_or_at_a_bad_one(rig, parse, monkeypatch):
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", 2)
    monkeypatch.setenv(
        "AIRFLOW_CONN_SHOP", json.dumps({"conn_type": "sqlite", "host": str(rig.folder / "db")})
    )
    [dag] = parse(f"""
from airflow.sdk import DAG
with DAG("sharded"):
    batch_decide_group(
        config={str(rig.config)!r}, contexts={{"connection": "shop", "sql": "select * from customers"}},
        output_table={{"connection": "shop", "table": "sends"}}, shards=2, slots=2,
    )
""").dags.values()

    def run(day):
        instances = dag.test(logical_date=START + day * 24 * HOUR).get_task_instances()
        return {(one.task_id[7:], one.map_index): (one.state, one.try_number) for one in instances}

    with closing(sqlite3.connect(rig.folder / "db", isolation_level=None)) as shop:
        shop.execute("create table customers (unit_id text, age int, exclude text)")
        assert {state for state, _ in run(0).values()} == {"skipped"}
        shop.execute(
            """insert into customers values ('a', 1, null), ('b', 2, null), ('c', 3, '["a", "b", "c"]')"""
        )
        states = run(1)
        assert (states["decide", 0], states["decide", 1]) == (("success", 1), ("failed", 1))
        assert not logged(rig, "decisions")
        shop.execute("update customers set exclude = null")
        assert {state for state, _ in run(2).values()} == {"success"}
        lines = logged(rig, "decisions")
        places = [(line["unit_id"], place["action"]) for line in lines for place in line["slate"]]
        assert shop.execute("select unit_id, action from sends order by unit_id, slot").fetchall() == places
        assert len(places) == 6
