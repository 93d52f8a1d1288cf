import gzip
import io
import json
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.errors import DataError
from banditflow.importers import history
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.options import TrainOptions
from banditflow.times import parse_span
from tests.importers.bring import bring, rows_of
from tests.rig import START, banditflow, by_sign

HEADER = "timestamp,action,action_prob,reward,age,zip\n"
CLEAN = HEADER + "2025-03-01T10:00:00Z,a,0.5,1.5,41,01234\n2025-03-14T18:30:00Z,b,0.25,0,,Köln\n"
TIMES = [datetime(2025, 3, 1, 10, tzinfo=UTC), datetime(2025, 3, 14, 18, 30, tzinfo=UTC)]
TYPED = {
    "timestamp": TIMES,
    "action": ["a", "b"],
    "action_prob": [0.5, 0.25],
    "reward": [1.5, 0],
    "age": [41.0, None],
    "zip": ["01234", "Köln"],
}


def dated(first, second):
    return CLEAN.replace("2025-03-01T10:00:00Z", first).replace("2025-03-14T18:30:00Z", second)


def as_parquet(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "title and blank rows": "Offers, March\n,,\n\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
    "letter case": CLEAN.replace("action_prob", "Action Prob")
    .replace("reward", "REWARD")
    .replace(",a,", ",A,"),
    "spaces": CLEAN.replace(",", " , "),
    "NA": CLEAN.replace(",,", ",NA,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "month first": dated("3/1/2025 10:00 AM", "3/14/2025 6:30 PM"),
    "day first": dated("01/03/2025 10:00", "14/03/2025 18:30"),
    "dots": dated("01.03.2025 10:00", "14.03.2025 18:30"),
    "words and zones": dated("1 Mar 2025 11:00 GMT+1", "2025-03-14 18:30:00 UTC"),
    "spreadsheet days": dated("45717.4166666667", "45730.7708333333"),
    "epoch": dated("1740823200", "1741977000000"),
    "Parquet": as_parquet(TYPED),
    "JSON lines": "\r\n\r\n".join(json.dumps(row, default=str) for row in pa.table(TYPED).to_pylist()),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_is_the_clean_one_and_adds_nothing_to_it(rig, saved):
    clean, _ = bring(rig, CLEAN)
    assert [(row["time_ms"] / 1000, json.loads(row["observation"])) for row in rows_of(rig, clean)] == [
        (TIMES[0].timestamp(), {"age": 41, "zip": "01234"}),
        (TIMES[1].timestamp(), {"age": None, "zip": "Köln"}),
    ]
    report, added = bring(rig, saved, "other")
    assert (report.import_id, report.rows, report.reward_sum, added) == (clean.import_id, 2, 1.5, False)


UNREADABLE = {
    "day or month": (dated("01/03/2025", "02/03/2025"), "day may come first or second"),
    "decimals or thousands": ("action;action_prob;reward\na;1;1,200", "may mark decimals or thousands"),
    "UTF-16": (CLEAN.encode("utf-16"), "not UTF-8"),
    "workbook": (b"PK\x03\x04", "workbook"),
    "empty": ("", "is empty"),
    "header alone": (HEADER, "no rows"),
    "other names": (CLEAN.replace("reward", "click"), "column reward; line 1 has timestamp.*--column"),
    "other names in Parquet": (as_parquet({"click": [1]}), "no column action; it has click"),
    "other names in JSON": ('{"action": "a", "action_prob": 1, "click": 1}', "no column reward"),
    "a name twice": (CLEAN.replace("zip", "Age"), "two columns are named 'age'"),
    "open quote": (CLEAN.replace("01234", '"01234'), "line 2: a quote is left open"),
    "cut off": (gzip.compress(CLEAN.encode())[:-12], "cut off"),
    "JSON array": ('[{"action": "a"}]', "JSON lines"),
    "endless line": (HEADER + "x" * 5 * 2**20, "line 2: it is over 4 MiB"),
    "rounded days": (dated("45717.4", "45730.8"), "2 where timestamp is not a date.*lost its seconds"),
    "days in 32 bits": (dated("45717.41796875", "45730.76953125"), "2 where timestamp is not a date"),
    "a counter": (dated("45717", "45718"), "2 where timestamp is not a date"),
    "a stopwatch": (dated("45717.416667", "12.250013"), "timestamp is not a date"),
    "a date past all calendars": (
        as_parquet(TYPED | {"until": pa.array([0, 2**31 - 1], pa.date32())}),
        "the column until has a value that cannot be read",
    ),
}


@pytest.mark.parametrize(("saved", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(rig, saved, message):
    with pytest.raises(DataError, match=message):
        bring(rig, saved)
    assert not rig.state.imports


@pytest.mark.parametrize(
    ("separator", "chance", "typed", "meant"),
    [
        (";", "0,5", "1.200", 1200),
        (";", "0,5", "1,200", 1.2),
        (";", "0,5", "1\xa0234,5", 1234.5),
        (";", "0.5", "1.200", 1.2),
        ("\t", "0.5", "1,200", 1200),
        (",", "0.5", '"1,234.5"', 1234.5),
    ],
)
def test_the_other_numbers_settle_what_a_mark_means(rig, separator, chance, typed, meant):
    lines = [("action", "action_prob", "reward", "spend"), ("a", chance, typed, typed)]
    [row] = rows_of(rig, bring(rig, "\n".join(map(separator.join, lines)))[0])
    assert (row["reward"], json.loads(row["observation"])) == (meant, {"spend": meant})


def test_text_among_numbers_is_pointed_out(rig):
    report, _ = bring(rig, CLEAN.replace(",,", ",about 30,"))
    assert "'about 30' in line 3" in report.notes[-1]
    assert "about 30" not in str(rig.store.outputs.get(report.import_id).result)


def test_every_row_is_used_or_counted_with_its_line_and_reason(rig):
    rows = [
        "1,a,0.5,1",
        "1,a,0.5,1",
        "2,a,0.5,1",
        "2,b,0.5,1",
        "",
        "3,z,0.5,1",
        "4,a,0,1",
        "5,a,,1",
        "6,a,0.5,x",
        "7,a",
        "8,b,0.5,",
    ]
    report, _ = bring(rig, "\n".join(["event_id,action,action_prob,reward", *rows]))
    assert report.counts == {
        "used": 2,
        "duplicate": 1,
        "conflicting": 2,
        "not_shown": 0,
        "erased": 0,
        "malformed": 5,
        "blank": 1,
    }
    assert sum(report.counts.values()) == len(rows)
    stored = (rig.store.root / rig.store.outputs.get(report.import_id).path("rejected.jsonl")).read()
    reasons = {
        rejection["line"]: (rejection["reason"], rejection["value"])
        for rejection in map(json.loads, stored.splitlines())
    }
    assert sorted(reasons) == [3, 4, 5, 7, 8, 9, 10, 11]
    assert (reasons[7], reasons[10]) == (
        ("action is not among the actions", "'z'"),
        ("reward is not a plain number", "'x'"),
    )
    assert "1 rows have no reward" in report.notes[-1]


def uniform_history(rows, header="timestamp,action,action_prob,reward,x,noise"):
    draws, lines = random.Random(0), [header]
    for number in range(rows):
        x, action = draws.uniform(-1, 1), draws.choice("abc")
        lines.append(
            f"{START.timestamp() - 1e6 + number},{action},{1 / 3},{by_sign([x], action)},{x},{number}"
        )
    return "\n".join(lines)


@pytest.mark.slow
def test_the_command_maps_columns_and_a_second_import_adds_nothing(rig):
    (file := rig.folder / "mine.csv").write_text(uniform_history(50, "when,offer,p,click,x,noise"))
    columns = ["timestamp=when", "action=offer", "action_prob=p", "reward=click"]
    command = ["import", rig.config, file, *(f"--column={pair}" for pair in columns), "--features", "x"]
    first, second = banditflow(*command), banditflow(*command)
    assert (first["rows"], first["files"][0]["notes"]) == (50, ["Features read as numbers: x."])
    assert first["files"][0]["unused_columns"] == ["noise"]
    assert (second["rows"], second["reward_sum"], second["counts"]["already_imported"]) == (0, 0, 50)
    assert "did you mean 'reward'" in banditflow(*command, "--column", "rewrd=click", check=False).stderr


@pytest.mark.slow
def test_imported_history_trains_the_first_model_and_is_evidence_for_the_gate(rig):
    bring(rig, uniform_history(3000))
    weak = train.run(rig.configure(learner={"floor": 1}).store, TrainOptions())
    deploy.force(rig.store, weak.id, "", "me")
    model = train.run(rig.configure(learner={}).store, TrainOptions())
    evaluation = evaluate.run(rig.store)
    judged = rig.store.outputs.get(evaluation.id).result["candidate"]
    assert (evaluation.verdict, judged["rival"]) == ("promote", weak.id)
    assert model.rows + judged["comparison"]["rows"] == 3000
    against_logs = evaluate.run(rig.store, against_logs=True)
    assert (against_logs.verdict, against_logs.proposal) == ("promote", None)


@pytest.mark.parametrize("learner", ["default", "vw"])
def test_rows_without_a_probability_train_on_request_and_are_never_evidence(rig, learner):
    content = uniform_history(400).replace("action_prob", "unused")
    report, _ = bring(rig.configure(learner=learner), content, features=["x"], without_probabilities=True)
    assert {row["action_prob"] for row in rows_of(rig, report)} == {None}
    assert train.run(rig.store, TrainOptions()).rows > 280
    assert "there is no row" in evaluate.run(rig.store, against_logs=True).sentence


def test_a_longer_export_repeats_no_decision_in_training(rig):
    bring(rig, uniform_history(100))
    bring(rig, uniform_history(150))
    assert train.run(rig.store, TrainOptions(split=1)).rows == 150


def test_an_import_can_be_read_anew_excluded_or_removed(rig):
    bring(rig, uniform_history(100))
    report, added = bring(rig, uniform_history(100), features=["x"])
    assert (added, list(rig.state.imports)) == (True, [report.import_id])
    rig.serve(0), rig.join()
    assert train.run(rig.store, TrainOptions(split=1)).rows == 400
    deploy.exclude(rig.store, parse_span(None, str(START.timestamp() - 1e6 + 40)), "bots")
    assert train.run(rig.store, TrainOptions(split=1)).rows == 360
    history.remove(rig.store, report.import_id)
    assert train.run(rig.store, TrainOptions(split=1)).rows == 300


@pytest.mark.slow
def test_a_week_with_46_clicks_is_not_enough_evidence(rig, reference):
    columns = {"action": "item_id", "action_prob": "propensity_score", "reward": "click"}
    file = reference / "open-bandit/random-men.csv.gz"
    report, _ = bring(
        rig.configure(actions=None), file, columns=columns, features=["user_feature_*", "position"]
    )
    assert (report.rows, report.reward_sum) == (10_000, 46)
    train.run(rig.store, TrainOptions())
    evaluation = evaluate.run(rig.store, against_logs=True)
    assert evaluation.verdict == "not_enough_evidence"
    assert "46 rewards in 10,000 decisions, is not enough evidence" in evaluation.sentence
    assert "it would take about" in evaluate.run(rig.store).sentence
