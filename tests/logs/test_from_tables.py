"""Log locations that hold CSV or Parquet files."""

import json
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.config.logs import LogFormat
from banditflow.errors import DataError
from banditflow.logs import lines
from banditflow.logs.from_tables import table_lines
from banditflow.logs.line_removal import without_lines
from banditflow.retention import erase
from banditflow.storage.location import Location
from tests.rig import START, decision, hours

LOGS = {
    "decisions": "shown",
    "rewards": "clicks",
    "tables": {
        "decisions": {"event_id": "request", "timestamp": "at", "action": "offer", "action_prob": "p"},
        "rewards": {"event_id": "request", "timestamp": "clicked_at", "reward": "value"},
        "features": ["age"],
    },
}


def place(rig, name):
    (path := rig.folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path


def show(rig, day, ids):
    at = pa.array([START + timedelta(days=day, minutes=1)] * len(ids), pa.timestamp("ns"))
    same = {"offer": "a", "p": 0.5, "age": 41, "note": "no feature"}
    table = pa.table({"request": ids, "at": at} | {name: [value] * len(ids) for name, value in same.items()})
    pq.write_table(table, place(rig, f"shown/dt={START + timedelta(days=day):%Y-%m-%d}/part-0.parquet"))


def test_tables_with_their_own_names_are_joined_in_place(rig):
    show(rig.configure(logs=LOGS, health={"max_malformed": 1}), 0, [1, 2, 3])
    place(rig, "shown/dt=2025-03-01/_SUCCESS").write_text("{}")
    clicks = "Clicks\nRequest;Clicked At;Value\n1;01.03.2025 00:02;1,5\n2;01.03.2025 00:30;1\n3;soon;1\n"
    place(rig, "clicks/dt=2025-03-01/clicks.CSV").write_text(clicks, encoding="utf-8-sig")
    joined = rig.join(hours(0))
    rows = rig.rows(joined)
    assert {event_id: row["reward"] for event_id, row in rows.items()} == {"1": 1.5, "2": 0, "3": 0}
    assert json.loads(rows["1"]["observation"]) == {"age": 41}
    assert (joined.counts["rewards_late"], joined.counts["malformed"]) == (1, 1)
    malformed = json.loads(
        (rig.store.root / rig.store.outputs.get(joined.join.id).path("malformed.jsonl")).read()
    )
    assert (malformed["line"], malformed["fault"].split()[0]) == (5, "timestamp")


def test_an_unreadable_optional_cell_makes_its_row_malformed(rig):
    rig.configure(logs={"decisions": "shown"}, health={"max_malformed": 1})
    rows = [f"{n},2025-03-01 00:01,a,0.5,{holdout},1" for n, holdout in enumerate(["no", "perhaps"])]
    place(rig, "shown/all.csv").write_text(
        "\n".join(["event_id,timestamp,action,action_prob,holdout,x", *rows])
    )
    joined = rig.join(hours(0))
    assert (list(rig.rows(joined)), joined.counts["malformed"]) == (["0"], 1)


def test_features_that_are_ids_or_times_are_read_so(rig):
    header, row = (
        "event_id,timestamp,action,action_prob,version,since",
        "1,2025-03-01 00:01,a,0.5,1.10,9.12.2025",
    )
    place(rig, "shown/t.csv").write_text(f"{header}\n{row}\n")
    rig.configure(logs={"decisions": "shown"}, features={"ids": "version", "times": "since"})
    observation = rig.rows(rig.join(hours(0)))["1"]["observation"]
    assert json.loads(observation) == {"version": "1.10", "since": "2025-12-09"}


def test_a_slate_column_of_the_applications_is_a_feature(rig):
    rig.configure(logs={"decisions": "shown"})
    content = "event_id,timestamp,action,action_prob,slate,x\n1,2025-03-01 00:01,a,0.5,spring,2\n"
    place(rig, "shown/all.csv").write_text(content)
    [row] = rig.rows(rig.join(hours(0))).values()
    assert (row["slate"], json.loads(row["observation"])) == (None, {"slate": "spring", "x": 2})


def test_a_join_reads_no_file_of_other_days(rig, monkeypatch):
    rig.configure(logs=LOGS)
    for day in range(-10, 10):
        show(rig, day, [day])
    read = []
    monkeypatch.setattr(
        lines, "table_lines", lambda file, *more: read.append(file.path) or table_lines(file, *more)
    )
    assert list(rig.rows(rig.join(hours(0)))) == ["0"]
    assert len(set(read)) == 4  # the days from which a file could arrive, once, for their times
    read.clear()
    rig.join(hours(0, 2))
    assert [path.split("/")[-2] for path in read] == ["dt=2025-03-01"]


def test_a_missing_column_stops_the_join_until_the_mapping_is_mended(rig):
    show(rig.configure(logs={"decisions": "shown"}), 0, [1])
    with pytest.raises(DataError, match=r"part-0.parquet has no column event_id.*logs.tables.decisions"):
        rig.join(hours(0))
    assert rig.configure(logs=LOGS).join(hours(0)).join.rows == 1


@pytest.mark.parametrize(("decimals", "used", "malformed"), [(5, 1, 0), (2, 0, 1)])
def test_day_numbers_are_times_or_malformed_and_costs_are_negated(rig, decimals, used, malformed):
    tables = LOGS["tables"] | {"rewards": {"reward": "-cost"}}
    show(rig.configure(logs=LOGS | {"tables": tables}, health={"max_malformed": 1}), 0, [1])
    days = 25569 + (START.timestamp() + 123) / 86400
    content = f"Costs\nevent_id,cost,timestamp\n1,3,{days:.{decimals}f}\n"
    place(rig, "clicks/2025/03/01/00/costs.csv").write_text(content)
    joined = rig.join(hours(0))
    assert [joined.counts[fate] for fate in ("rewards_used", "malformed", "blank")] == [used, malformed, 1]
    assert joined.join.reward_sum == -3 * used


def test_removing_a_row_blanks_all_its_lines_and_no_others(tmp_path):
    above, below = '"c7\nann",5\n', '"c7\r\nann",2\r\n'
    content = f'{above}\nevent_id,reward\n"c8\nbob",1\n\n{below}c9,3\n'
    (tmp_path / "rewards.csv").write_bytes(content.encode())
    file = Location.of(str(tmp_path / "rewards.csv"))
    result = without_lines(file, "rewards", LogFormat(), lambda fields, text: b"ann" in text)
    assert result.blanked == {content.index(row): row.encode() for row in (above, below)}


def by_unit(rig, units=("1001", "1002"), **settings):
    rig.configure(rewards={"match": "unit_id"}, **settings)
    rig.log("decisions", [decision(unit, unit_id=unit) for unit in units])


def earned(rig):
    joined = rig.join()
    return {row["unit_id"]: row["reward"] for row in rig.rows(joined).values()}, joined.counts["malformed"]


ORDERS = {
    "floats and null markers": "who,at,total,metric\n1001.0,{at},25,\\N\n,{at},5,\\N\n",
    "the total on an order's first line": "who,at,total,item\n1001,{at},25,Mug\n1001,{at},,Cup\n",
    "JSON lines with other names": '{{"event": "purchase", "who": 1001, "at": "{at}", "total": 25}}\n',
}


@pytest.mark.parametrize("content", ORDERS.values(), ids=ORDERS)
def test_an_export_of_orders_is_joined_under_any_name(rig, content):
    by_unit(rig, logs={"tables": {"rewards": {"unit_id": "who", "timestamp": "at", "reward": "total"}}})
    place(rig, "store/rewards/0000_part_00").write_text(content.format(at="2025-03-01 00:02:00"))
    assert earned(rig) == ({"1001": 25, "1002": 0}, 0)


@pytest.mark.slow
def test_sparks_times_are_in_utc_even_after_an_erasure(rig):
    by_unit(rig, timezone="America/New_York")
    at = pa.array([START + timedelta(minutes=2)] * 2, pa.timestamp("us", "UTC"))
    table, path = (
        pa.table({"unit_id": ["1001", "1002"], "timestamp": at, "reward": [3, 4]}),
        place(rig, "store/rewards/0"),
    )
    with pq.ParquetWriter(
        path, table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as file:
        file.write_table(table)
        file.add_key_value_metadata({"org.apache.spark.version": "3.5.1"})
    assert earned(rig) == ({"1001": 3, "1002": 4}, 0)
    [(_, before)] = table_lines(Location.of(str(path)), "rewards", LogFormat(by_unit=True))
    erase.run(rig.store, ["1002"])
    [(_, after)] = table_lines(Location.of(str(path)), "rewards", LogFormat(by_unit=True))
    assert after == before[:1]


@pytest.mark.slow
def test_a_unit_is_the_same_in_both_of_unicodes_forms(rig):
    composed, decomposed = "Jos\u00e9", "Jose\u0301"
    by_unit(rig, [composed, "Zoe\u0308"])
    rows = [f"{unit},2025-03-01 00:02:00,3" for unit in (decomposed, "Zo\u00eb")]
    place(rig, "store/rewards/all.csv").write_text(
        "\n".join(["unit_id,timestamp,reward", *rows]), encoding="utf-8"
    )
    assert earned(rig) == ({composed: 3, "Zoe\u0308": 3}, 0)
    report = erase.run(rig.store, [decomposed])
    assert (report["units"], report["decisions"], report["not_found"]) == (1, 1, [])
    assert "Jos" not in place(rig, "store/rewards/all.csv").read_text(encoding="utf-8")
