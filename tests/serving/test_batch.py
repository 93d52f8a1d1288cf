import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.errors import DataError
from banditflow.serving.batch import decide_table
from banditflow.steps import deploy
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
        patch.setattr(rig.store, "append_logs", lambda *_: rig.folder.read_bytes())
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
    ],
)
def test_a_bad_row_stops_the_batch_before_anything_is_decided(rig, content, message):
    (rig.folder / "contexts.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        decide(rig)
    assert not logged(rig, "decisions")
    assert not (rig.folder / "out.jsonl").exists()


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
    assert {each["event_id"] for each in written} == {line["event_id"] for line in logged(rig, "decisions")}
