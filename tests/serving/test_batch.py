import csv
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.batch.decide import decide_table, parse_batch_columns
from banditflow.batch.rows import BadRowError, CheckedRows
from banditflow.config.logs import LogFormat
from banditflow.errors import DataError
from banditflow.logs.from_tables import table_lines
from banditflow.steps import deploy
from tests.importers.bring import bring, rows_of
from tests.rig import HOUR, START, banditflow, hours
from tests.serving.servers import logged, two_models

CONTEXTS = "Customers\n\nEmail;Age;City\nann@example.org;41,5;Lyon\n=1+1;;Köln\n"


def decide(rig, output="out.jsonl", contexts="contexts.csv", **options):
    source, target = (rig.store.locate(str(rig.folder / name)) for name in (contexts, output))
    return decide_table(rig.store, source, target, **options)


def test_the_command_writes_and_logs_an_action_for_each_row(rig):
    contexts, output = rig.folder / "contexts.csv", rig.folder / "out.csv"
    contexts.write_text(CONTEXTS, encoding="utf-8-sig")
    assert banditflow("decide", rig.config, contexts, output, "--column", "unit_id=email")["rows"] == 2
    lines, rows = logged(rig, "decisions"), list(csv.DictReader(output.read_text().splitlines()))
    assert [line["observation"] for line in lines] == [
        {"Age": 41.5, "City": "Lyon"},
        {"Age": None, "City": "Köln"},
    ]
    assert [(row["event_id"], row["action"]) for row in rows] == [
        (line["event_id"], line["action"]) for line in lines
    ]
    assert [row["unit_id"] for row in rows] == ["ann@example.org", "'=1+1"]
    assert lines[1]["unit_id"] == "=1+1"


def test_a_rerun_gives_the_same_decisions_and_logs_nothing_twice(rig, monkeypatch):
    first, second = two_models(rig)
    pq.write_table(pa.table({"observation": [[n % 3 - 1, 0.5] for n in range(50)]}), rig.folder / "c.parquet")
    rig.clock.time = START + 5 * HOUR
    deploy.force(rig.store, first, "", "first")
    with monkeypatch.context() as patch:
        patch.setattr(rig.store.logs, "append", lambda *_, **__: rig.folder.read_bytes())
        with pytest.raises(IsADirectoryError):
            decide(rig, contexts="c.parquet", name="monday")
    before = [json.loads(line) for line in (rig.folder / "out.jsonl").read_text().splitlines()]
    deploy.force(rig.store, second, "", "second")
    for _ in range(2):
        rig.clock.time += HOUR
        assert decide(rig, "out.parquet", "c.parquet", name="monday")["repeated"]
        assert pq.read_table(rig.folder / "out.parquet").to_pylist() == before
    assert not decide(rig, contexts="c.parquet", name="tuesday")["repeated"]
    rig.clock.time += 2 * HOUR
    joined = rig.join(hours(5, 8), ignore_checks=["match_rate"])
    assert {fate: count for fate, count in joined.counts.items() if count} == {"decisions_used": 100}
    assert {rig.rows(joined)[answer["event_id"]]["model_id"] for answer in before} == {first}


def test_a_unit_with_two_rows_stops_a_new_batch_unless_they_have_event_ids(rig, monkeypatch):
    (rig.folder / "contexts.csv").write_text("unit_id,age\nkim,1\n,2\n,3\nkim,4\n")
    with pytest.raises(BadRowError, match="line 5: unit_id 'kim' is in line 2"):
        decide(rig)
    assert not logged(rig, "decisions")
    with monkeypatch.context() as patch:  # a store may have such a batch
        patch.setattr(CheckedRows, "_needing_distinct_units", lambda _, rows: rows[:0])
        decide(rig)
    assert decide(rig)["repeated"]
    (rig.folder / "contexts.csv").write_text("event_id,unit_id,age\ntop,kim,1\nside,kim,1\n")
    assert decide(rig)["rows"] == 2


def test_a_name_cannot_be_reused_for_other_contexts(rig):
    (rig.folder / "contexts.csv").write_text("age\n1\n")
    decide(rig, name="monday")
    (rig.folder / "contexts.csv").write_text("age\n1\n2\n")
    with pytest.raises(DataError, match="other contexts"):
        decide(rig, name="monday")
    assert len(logged(rig, "decisions")) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("event_id,age\n1,2\n1,3\n", "line 3: event_id '1' is in line 2"),
        ("age,actions\n1,[1]\n2,x\n", "line 3: actions is not a JSON array"),
        ("age,city\n1,x\n2,y,z\n", "line 3: 3 values for 2 columns"),
        ("age,city\n", "no rows"),
        ("age,exclude\n1,yes\n2,[]\n", "line 2: exclude is not a JSON array"),
    ],
)
def test_a_bad_row_stops_the_batch_before_anything_is_decided(rig, content, message):
    (rig.folder / "contexts.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        decide(rig)
    assert not logged(rig, "decisions")
    assert not (rig.folder / "out.jsonl").exists()


def test_typed_cells_are_the_same_features_in_batches_imports_and_logs(rig):
    moment = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
    typed = {
        "day": pa.array([date(2026, 1, 2)]),
        "at": pa.array([1767323045_000_000_001], pa.timestamp("ns", "UTC")),
        "opens": pa.array([time(9, 30)], pa.time64("ns")),
        "waited": pa.array([timedelta(minutes=2)], pa.duration("ns")),
        "price": pa.array([Decimal("1.50")]),
        "key": pa.array([b"\xff"]),
    }
    meant = {"day": "2026-01-02", "at": "2026-01-02T03:04:05Z", "opens": "09:30:00", "waited": 120}
    meant |= {"price": 1.5, "key": "ff"}
    inner = pa.StructArray.from_arrays(list(typed.values()), list(typed))
    typed |= {"all": pa.ListArray.from_arrays([0, 1], inner), "text": pa.array(['{"a": [1]}'])}
    meant |= {"all": [dict(meant)], "text": {"a": [1]}}
    fields = {"event_id": ["e"], "timestamp": [moment], "action": ["a"], "action_prob": [1], "reward": [1]}
    pq.write_table(pa.table(typed | fields), path := rig.folder / "c.parquet")
    done = decide(rig, contexts="c.parquet")
    [decided] = (line for line in logged(rig, "decisions") if line["event_id"] == "e")
    [imported] = rows_of(rig, bring(rig, path)[0])
    [(_, lines)] = table_lines(rig.store.locate(str(path)), "decisions", LogFormat())
    [line] = lines.to_pylist()
    assert decided["observation"] == meant
    assert json.loads(imported["observation"]) == json.loads(line)["observation"] == meant
    assert done["unused_columns"] == ["timestamp", "action", "action_prob", "reward"]


def test_ids_that_can_run_nothing_come_back_as_they_were(rig):
    ids = ["-Nx3kQ9aZ", "--bT7_c2Lm==", "-", "-12", "+33612345678", "'=quoted"]
    (rig.folder / "contexts.csv").write_text("event_id,unit_id\n" + "".join(f"{n},{n}\n" for n in ids))
    decide(rig, "out.csv")
    rows = list(csv.DictReader((rig.folder / "out.csv").read_text().splitlines()))
    assert [row["event_id"] for row in rows] == [row["unit_id"] for row in rows] == ids


@pytest.mark.parametrize("formula", ["=1+1", "-SUM(A1)", "-2+3", "@A1", "+a|b!c", " =1", "\tx"])
def test_a_formula_is_guarded_and_as_an_event_id_refused(rig, formula):
    (rig.folder / "c.jsonl").write_text(json.dumps({"event_id": formula, "x": 1}))
    with pytest.raises(DataError, match=r"line 1: .*\.jsonl or \.parquet"):
        decide(rig, "out.csv", "c.jsonl")
    assert not logged(rig, "decisions")
    assert decide(rig, "out.jsonl", "c.jsonl")["rows"] == 1
    (rig.folder / "c.jsonl").write_text(json.dumps({"unit_id": formula, "actions": [formula]}))
    assert len(decide(rig, "out.csv", "c.jsonl")["notes"]) == 2
    [row] = csv.DictReader((rig.folder / "out.csv").read_text().splitlines())
    assert row["unit_id"] == row["action"] == f"'{formula}"


@pytest.mark.parametrize("column", ["exclude", "excludedActions", "bought"])
def test_a_column_takes_actions_out(rig, column):
    (rig.folder / "contexts.csv").write_text(f'age;{column}\n1;["a", "c"]\n2;\n')
    decide(rig, columns=parse_batch_columns({"exclude": column} if column == "bought" else {}, "columns"))
    assert [(line["observation"], line["actions"]) for line in logged(rig, "decisions")] == [
        ({"age": 1}, ["b"]),
        ({"age": 2}, ["a", "b", "c"]),
    ]


def test_a_column_named_exclude_is_a_feature_only_on_request(rig):
    (rig.folder / "contexts.csv").write_text("age,exclude\n1,yes\n")
    with pytest.raises(BadRowError, match="exclude") as caught:
        decide(rig)
    assert caught.value.line == 2
    decide(rig, columns={"exclude": ""})
    assert logged(rig, "decisions")[0]["observation"] == {"age": 1, "exclude": "yes"}


def test_damaged_decisions_are_not_written_again(rig):
    (rig.folder / "contexts.csv").write_text("age\n1\n2\n")
    decide(rig)
    written = (rig.folder / "out.jsonl").read_text()
    [part] = (rig.folder / "store/decisions").rglob("*.jsonl")
    part.write_text(part.read_text().splitlines()[0])
    with pytest.raises(DataError, match="fails its checksum"):
        decide(rig)
    assert (rig.folder / "out.jsonl").read_text() == written


@pytest.mark.xdist_group("dag")
def test_the_operator_decides_afresh_in_each_run(rig, parse):
    (rig.folder / "contexts.csv").write_text(CONTEXTS)
    source = f"""
from airflow.sdk import DAG
from banditflow import BatchDecideOperator
with DAG("mailing"):
    BatchDecideOperator(
        task_id="choose", config={str(rig.config)!r}, contexts="contexts.csv",
        output_file="{{{{ ds }}}}.jsonl", columns={{"unit_id": "email"}},
    )
"""
    [dag] = parse(source).dags.values()
    for day in (0, 1):
        run = dag.test(logical_date=START + day * 24 * HOUR)
        assert run.state == "success"
    written = [
        json.loads(line) for file in rig.folder.glob("2025-*") for line in file.read_text().splitlines()
    ]
    assert len(written) == 4
    assert {row["event_id"] for row in written} == {line["event_id"] for line in logged(rig, "decisions")}
