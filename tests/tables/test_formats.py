"""The same table gives the same join and the same batch, whatever its format."""

import csv
import json
import random
import sqlite3
from contextlib import closing
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.airflow.connections import open_store
from banditflow.batch.decide import decide_table
from banditflow.config.catalogue import CatalogueConfig
from banditflow.config.features import FeatureConfig
from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.tables.items import read_items
from banditflow.tables.small import SmallTable
from tests.airflow.test_warehouse import run
from tests.rig import START, Rig
from tests.serving.servers import logged
from tests.tables.tables import fields, save, table

FORMATS = ("csv", "tsv", "parquet", "jsonl", "folder", "query")
IDS = ["007", "12E3", "1234567890123456781", "1234567890123456782", "o'neil", 'a "b", c', "José", "Nan"]


def random_tables(seed):
    draws = random.Random(seed)
    units = [*IDS, *map(str, draws.sample(range(1000, 9999), 20))]

    def at(minutes):
        return (START + timedelta(minutes=minutes, milliseconds=draws.randrange(60_000))).isoformat()

    customers = [
        {
            "event_id": f"{draws.randrange(10**18, 10**19)}",
            "Customer": unit,
            "age": draws.choice([None, draws.randint(18, 70)]),
            "spend": draws.choice([None, 0.0, round(draws.uniform(-5, 2000), 3), 1e-7]),
            "note": draws.choice([None, "one, two", 'say "hi"', "tab\there", "two\nlines", "C:\\"]),
            "region": draws.choice(["north", "Köln/Bonn", "a=b", None]),
        }
        for unit in units
    ]
    shown = [
        row | {"at": at(5), "offer": draws.choice("abc"), "p": draws.uniform(0.1, 1)} for row in customers
    ]
    orders = [
        {"Customer": unit, "at": at(draws.choice([7, 10, 50])), "total": draws.randint(-99, 9999) / 100}
        | {"metric": draws.choice([None, None, "returned"]), "region": draws.choice(["north", "south"])}
        for unit in draws.choices([*units, "stranger"], k=40)
    ]
    return customers, shown, orders


def write(rig, monkeypatch, name, rows, form):
    """Write the rows, and return what names them in the experiment or the operator."""
    path = save(rig.folder / name / f"part-0.{form}", "")
    if form in ("csv", "tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            null, separator = ("", ",") if form == "csv" else ("\\N", "\t")
            cells = ([null if value is None else value for value in row.values()] for row in rows)
            csv.writer(file, delimiter=separator).writerows([rows[0], *cells])
    elif form == "jsonl":
        save(path, "\n".join(map(json.dumps, rows)))
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif form == "folder":
        pq.write_to_dataset(pa.Table.from_pylist(rows), path.parent, partition_cols=["region"])
    else:
        with closing(sqlite3.connect(rig.folder / "shop.db")) as database, database:
            database.execute(f"create table {name} ({', '.join(rows[0])})")
            database.executemany(f"insert into {name} values (:{', :'.join(rows[0])})", rows)
        address = {"conn_type": "sqlite", "host": str(rig.folder / "shop.db")}
        monkeypatch.setenv("AIRFLOW_CONN_SHOP", json.dumps(address))
        bounds = " where at >= :start and at < :end" if "at" in rows[0] else ""
        return {"connection": "shop", "sql": f"select * from {name}{bounds}"}
    return str(path.parent if form == "folder" else path)


def join_of(rig, monkeypatch, seed, form):
    _, shown, orders = random_tables(seed)
    logs = {}
    for role, name, rows in (("decisions", "shown", shown), ("rewards", "orders", orders)):
        place = write(rig, monkeypatch, name, rows, form)
        logs[role] = place if form == "query" else name
    common = {"unit_id": "Customer", "timestamp": "at"}
    logs["tables"] = {
        "decisions": common | {"action": "offer", "action_prob": "p"},
        "rewards": common | {"reward": "total"},
    }
    rig.configure(logs=logs, rewards={"match": "unit_id"}, guardrails={"returned": {"max_increase": 1}})
    rig.store = open_store(rig.store.experiment)
    joined = rig.join(ignore_checks=["late"])
    rows = {
        key: row | {"observation": json.loads(row["observation"])} for key, row in rig.rows(joined).items()
    }
    return rows, joined.counts


def batch_of(rig, monkeypatch, seed, form):
    contexts = write(rig, monkeypatch, "customers", random_tables(seed)[0], form)
    output, columns = str(rig.folder / "out.jsonl"), {"unit_id": "Customer"}
    if form == "query":
        run(rig, "monday", contexts=contexts, output_file=output, columns=columns)
    else:
        decide_table(rig.store, rig.store.locate(contexts), rig.store.locate(output), columns=columns)
    keys = ("unit_id", "observation", "action", "action_prob")
    return {line["event_id"]: [line[key] for key in keys] for line in logged(rig, "decisions")}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_every_format_gives_the_same_join(tmp_path, monkeypatch, seed):
    joins = {form: join_of(Rig(tmp_path / form), monkeypatch, seed, form) for form in FORMATS}
    rows, counts = joins["csv"]
    assert joins == dict.fromkeys(FORMATS, (rows, counts))
    customers = random_tables(seed)[0]
    assert {key: row["unit_id"] for key, row in rows.items()} == {
        row["event_id"]: row["Customer"] for row in customers
    }
    assert counts["rewards_used"] and counts["metrics_used"] and not counts["malformed"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_every_format_gives_the_same_batch(tmp_path, monkeypatch, seed):
    batches = {form: batch_of(Rig(tmp_path / form), monkeypatch, seed, form) for form in FORMATS}
    assert batches == dict.fromkeys(FORMATS, batches["csv"])
    meant = {row.pop("event_id"): [row.pop("Customer"), row] for row in random_tables(seed)[0]}
    assert {key: line[:2] for key, line in batches["csv"].items()} == meant


EVENT = {"id": "m1", "properties": {"Variation": "a", "value": 2, "page": "home"}, "traits": [{"age": 41}]}


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
def test_paths_lead_into_nested_fields_which_are_then_no_features(rig, monkeypatch, form):
    row = {key: json.dumps(value) if form == "csv" and key != "id" else value for key, value in EVENT.items()}
    path = write(rig, monkeypatch, "events", [row], form)
    columns = {"unit_id": "id", "action": "properties.variation", "reward": "-properties.value"}
    assert fields(path, columns=columns, features=["properties", "traits.0.age"]) == [
        {"unit_id": "m1", "action": "a", "reward": -2}
        | {"observation": {"properties": {"page": "home"}, "traits.0.age": 41}}
    ]


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("wanted", [["observation"], ["observation", "slate"]])
def test_a_column_slate_is_a_feature_unless_it_holds_slates(rig, monkeypatch, form, wanted):
    for name, slate, is_feature in (("ours", '[{"action_prob": 1}]', False), ("theirs", "spring", True)):
        rows = [{"age": 1, "slate": None}, {"age": 2, "slate": slate}]
        read = table(write(rig, monkeypatch, name, rows, form), wanted=wanted)
        assert [row.fields["observation"].get("slate") for row in read] == [
            None,
            slate if is_feature else None,
        ]
        assert read.unused() == ([] if is_feature or "slate" in wanted else ["slate"])


def test_two_columns_that_are_read_under_one_name_are_refused(tmp_path):
    path = save(tmp_path / "t.csv", "id,list price,list_price\na,1,2\n")
    with pytest.raises(DataError, match="'list price' and 'list_price'"):
        SmallTable(path, {"id": "id"})
    with pytest.raises(DataError, match="'list price' and 'list_price'"):
        read_items(Location.of(str(path)), FeatureConfig(), CatalogueConfig(file=str(path)))
