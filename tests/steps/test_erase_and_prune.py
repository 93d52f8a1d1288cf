import gzip
import io
import json
import os
import re
import tarfile
from datetime import timedelta
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import RootModel

from banditflow.batch.decide import decide_table
from banditflow.errors import ConfigError, DataError
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.report import page
from banditflow.retention import erase, prune
from banditflow.retention.erase_files import FileEraser
from banditflow.steps import deploy, train
from banditflow.steps.options import SCRATCH, TrainOptions
from banditflow.store.ledger.records import Canary, Deployment, Job, Pruning, Serving
from banditflow.tables.small import read_ids
from banditflow.times import EPOCH
from tests.importers.bring import bring
from tests.rig import HOUR, START, banditflow, decision, hours, learn, reward
from tests.serving.servers import two_models

HER, SECRET = "ann-4711", "Rue Unique"
SUMS = re.compile(r"ledger/.*|joins/.*/(manifest\.json|amounts\.jsonl)")


def contents(folder):
    """Every file as text, with Parquet and archives unpacked."""
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        if raw.startswith(b"PAR1"):
            raw = str(
                [
                    column.chunks and (column.to_pylist(), str(getattr(column.chunk(0), "dictionary", "")))
                    for column in pq.read_table(io.BytesIO(raw)).columns
                ]
            ).encode()
        elif path.suffix == ".tar":
            with tarfile.open(path) as archive:
                raw = b"".join(archive.extractfile(member).read() for member in archive if member.isfile())
        yield str(path.relative_to(folder)), raw.decode(errors="replace")


def traces(rig, *spared):
    """The files that hold her. A join's sums by fate name nobody, though one may be of a single reward."""
    return [
        name
        for name, text in contents(rig.folder / "store")
        if (HER in text or SECRET in text or ("0.98765" in text and not SUMS.fullmatch(name)))
        and not name.startswith(spared)
    ]


def hers(name, second=10, **fields):
    return decision(name, second, unit_id=HER, observation={"street": SECRET}, sample_prob=0.1, **fields)


def spread_everywhere(rig):
    store, stamp = rig.store, START.timestamp() + 20
    rig.log(
        "decisions",
        [
            hers("e1"),
            hers("twice"),
            hers("twice", action="b"),
            decision("his", unit_id="bob"),
            b'{"unit_id": "ann-4711", "obs',
        ],
    )
    rig.log("rewards", [reward("e1", 0.98765, 20), reward("his", 1, 20)])
    (store.root / "decisions/packed.gz").replace(gzip.compress(json.dumps(hers("e2")).encode() + b"\n"))
    rows = [("e3", HER, f"{SECRET}\nsecond line"), ("his2", "bob", "High Street")]
    sheet = "".join(f'{name};{stamp};a;0.5;{unit};"{street}"\n' for name, unit, street in rows)
    (store.root / "decisions/sheet.csv").replace(
        f"Export\nevent_id;timestamp;action;action_prob;unit_id;street\n{sheet}".encode()
    )
    columns = {
        "event_id": ["e4", "his3"],
        "timestamp": [stamp] * 2,
        "action": ["a"] * 2,
        "action_prob": [0.5] * 2,
    }
    units = pa.array([HER, "bob"]).dictionary_encode()
    pq.write_table(
        pa.table(columns | {"unit_id": units, "street": [SECRET, "x"]}),
        rig.folder / "store/decisions/t.parquet",
    )
    bring(
        rig,
        f"unit_id,action,action_prob,reward,street\n{HER},a,0.5,0,{SECRET}\nbob,a,0.5,1,1\n{HER},{SECRET},0.5,0,1\n",
    )
    rig.clock.time, later = START + HOUR / 2, rig.clock.time
    batch(rig, "first")
    rig.clock.time = later
    rig.cycle(0)


def batch(rig, name):
    (rig.folder / "in.csv").write_text(f"unit_id,0,1,street\n{HER},1,0,{SECRET}\nbob,1,0,High Street\n")
    return decide_table(
        rig.store, *(rig.store.locate(str(rig.folder / file)) for file in ("in.csv", "out.csv")), name=name
    )


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.slow
def test_after_erase_one_cycle_and_prune_nothing_of_a_unit_is_left(rig, learner):
    spread_everywhere(rig.configure(learner=learner, trials=learner == "vw"))
    old, before = rig.state.serving.live, dict(contents(rig.folder / "store"))
    dry = erase.run(rig.store, [HER], dry_run=True)
    assert dict(contents(rig.folder / "store")) == before and len(traces(rig)) >= 9
    done = erase.run(rig.store, [HER])
    assert done == dry | {"dry_run": False} and (done["decisions"], done["models"]) == (7, [old])
    assert traces(rig, "models") == [] and not done["unreadable"]
    assert "erased" in check_condition(rig.store, live_checks=False).findings[-1].sentence

    prune.run(rig.store)
    os.utime(rig.log("decisions", [hers("back", 3700)], 1).path, (0, 0))
    rig.log("rewards", [reward("back", 0.98765, 3800)], 1)
    assert "1 rows are left out" in batch(rig, "second")["notes"][-1]
    rig.cycle(1)
    assert (
        rig.state.serving.live != old and rig.state.timeline[-1].join.profile.counts["decisions_erased"] == 1
    )
    assert erase.run(rig.store, [HER], dry_run=True)["models"] == [old]
    prune.run(rig.store)
    assert traces(rig) == [] and not any(old in name for name, _ in contents(rig.folder / "store"))
    assert {"his", "his2", "his3"} <= rig.rows(rig.join()).keys() and batch(rig, "first")["repeated"]
    with pytest.raises(ConfigError, match="No earlier model"):
        deploy.rollback(rig.store, None, "", "test")


@pytest.mark.parametrize("files", [0, 1, 4, 7])
@pytest.mark.slow
def test_an_erasure_that_was_killed_is_finished_by_the_next(rig, monkeypatch, files):
    spread_everywhere(rig)

    def cut_off(sweep, listed, changes=FileEraser.changes):
        yield from islice(changes(sweep, listed), files)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileEraser, "changes", cut_off)
        erase.run(rig.store, [HER])
    with monkeypatch.context() as patch:
        patch.setattr(erase, "finish", lambda *_: False)  # as in a run that began before the erasure
        between = train.run(rig.store, TrainOptions())
    done = erase.run(rig.store, [HER])
    assert (traces(rig, "models"), done["decisions"]) == ([], 7) and between.id in done["models"]
    rebuilt, length = train.run(rig.store, TrainOptions()), rig.state.length
    assert rebuilt.id not in erase.run(rig.store, [HER])["models"] and rig.state.length == length
    for output in (rig.state.timeline[0].join.id, *rig.state.imports):
        rig.store.outputs.fetch(output, rig.folder / output)  # which checks each file's sum


def test_erasure_removes_what_an_earlier_release_quoted_in_an_imports_sentences(rig):
    (folder := rig.folder / "old").mkdir()
    line = {"line": 2, "fate": "malformed", "reason": f"reward is not a plain number: {SECRET!r}"}
    (folder / "rejected.jsonl").write_text(json.dumps(line) + "\n")
    report = {"rejected": [], "notes": [f"Read as a title above the header: {HER!r}."]}
    rig.store.outputs.publish("import-0123456789abcdef", folder, RootModel[dict](report))
    assert len(traces(rig)) == 2
    erase.run(rig.store, [HER])
    assert traces(rig) == []


def test_erase_names_what_it_could_not_reach(rig):
    rig.configure(logs={"rewards": "shared"}).log("decisions", [hers("e")])
    (rig.store.root / "decisions/cut.gz").replace(gzip.compress(b"x" * 999)[:20])
    done = banditflow("erase", rig.config, "--unit", HER, "another", check=False)
    report = json.loads(done.stdout)
    assert (report["units"], report["decisions"], report["not_owned"]) == (2, 1, [str(rig.folder / "shared")])
    assert report["not_found"] == ["another"]
    assert done.returncode and "cut.gz is cut off" in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        "007\r\n\r\n a b \r\n",
        "Leavers\nname;Unit ID\nx;007\ny;a b\n",
        '{"unit_id": "007"}\n{"unit_id": "a b"}',
    ],
)
def test_a_list_of_units_is_read_as_it_was_saved(tmp_path, content):
    (file := tmp_path / "units.txt").write_text(content, encoding="utf-8-sig")
    assert read_ids(file) == {"007", "a b"}
    file.write_text("customer,name\n7,x\n")
    with pytest.raises(DataError, match="Call the one with the ids unit_id"):
        read_ids(file)


def aged(rig, monkeypatch, **settings):
    """Six days, each with an hour of traffic and a model."""
    monkeypatch.setattr(prune, "ROLLBACKS", 1), monkeypatch.setattr(prune, "NEWEST_MODELS", 1)
    rig.configure(schedule="@daily", gate=False, join={"horizon": "1h"}, **settings)
    for day in range(6):
        rig.clock.time = START + timedelta(days=day + 1, hours=1)
        rig.serve(24 * day + 12, 100), learn(rig.store, hours(24 * day, 24 * day + 24))
    for file in (rig.folder / "store").rglob("*"):
        os.utime(file, (START.timestamp(),) * 2)


@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.slow
def test_prune_keeps_what_serving_a_rollback_and_the_next_run_need(rig, monkeypatch, learner):
    aged(rig, monkeypatch, retention="2d", learner=learner)
    root, lives = rig.folder / "store", [deployment.serving.live for deployment in rig.state.deployments]
    for attempt, age in (("failed", START), ("running", rig.clock.time)):
        (file := root / "models" / lives[-1] / attempt / "half").parent.mkdir()
        file.touch(), os.utime(file, (age.timestamp(),) * 2)
    (theirs := root / "models/churn-v2/model.bin").parent.mkdir()
    theirs.touch(), os.utime(theirs, (0, 0))
    prune.run(rig.store, dry_run=True)  # which brings the cache up to date
    before = dict(contents(root))
    dry = prune.run(rig.store, dry_run=True)
    assert dict(contents(root)) == before
    assert prune.run(rig.store) == dry | {"dry_run": False}
    gone = before.keys() - dict(contents(root)).keys()
    assert len(gone) == dry["files"] and dry["by_kind"]["logs"] == 6
    assert sorted(folder.name for folder in (root / "models").iterdir()) == sorted([*lives[-2:], "churn-v2"])
    assert {"failed", "running"} & {folder.name for folder in (root / "models" / lives[-1]).iterdir()} == {
        "running"
    }
    assert len(list((root / "joins").iterdir())) == 2 and prune.run(rig.store)["files"] == 0

    rig.clock.time += timedelta(days=1)
    assert deploy.rollback(rig.store, None, "", "test").serving.live == lives[-2]
    rig.serve(156, 100)
    assert (
        learn(rig.store, hours(144, 168))[0] == "promote"
        and ExperimentSummary(rig.store).as_json()["windows"]
    )
    assert "<h1>" in page.render(rig.store, "plotly.js")
    assert lives[-1] in erase.run(rig.store, ["one who left long ago"])["models"]


@pytest.mark.slow
def test_without_retention_no_data_goes_and_a_running_job_keeps_all_outputs(rig, monkeypatch):
    aged(rig, monkeypatch)
    assert prune.run(rig.store, dry_run=True)["by_kind"].keys() == {"models"}
    rig.configure(retention="2d").store.ledger.add(
        Job(name="j", output="model-1", owner="x", started=rig.clock.time)
    )
    done = prune.run(rig.store)
    assert (done["by_kind"].keys(), done["waiting_for"]) == ({"logs"}, "model-1")
    assert len(rig.state.usable(hours(0, 144))) == 6
    with pytest.raises(ConfigError, match="retention is 1h, but joins need 1d1h12m"):
        rig.configure(retention="1h")


@pytest.mark.slow
def test_a_prune_that_was_killed_is_finished_by_the_next(rig, monkeypatch):
    aged(rig, monkeypatch, retention="2d")
    whole = prune.run(rig.store, dry_run=True)["files"]
    with monkeypatch.context() as patch:
        patch.setattr(prune, "_delete", lambda store, entries, real=prune._delete: real(store, entries[:12]))
        prune.run(rig.store)
    assert train.run(rig.store, TrainOptions(parent=SCRATCH)).rows < 200
    assert prune.run(rig.store)["files"] >= whole - 12 and prune.run(rig.store)["files"] == 0


def test_a_window_that_a_pruned_canary_served_is_still_healthy(rig):
    first, second = two_models(rig)
    canary = Canary(model_id=second, share=0.5, stage=0, first_revision=1, stage_revision=1, after=START)
    for serving in (Serving(revision=1, live=first, canary=canary), Serving(revision=2, live=first)):
        rig.store.ledger.add(Deployment(serving=serving, cause="gate", reason="", owner="", at=START))
        if serving.canary:
            rig.serve(2)
    rig.store.ledger.add(Pruning(before=EPOCH, models=[second], files=0, bytes=0))
    assert prune.run(rig.store)["by_kind"].keys() == {"models"}
    assert not rig.join(hours(2)).join.problems


def test_a_broken_line_of_another_unit_stays(rig):
    file = rig.log("decisions", [b'{"unit_id": 9, "observation": {"age": 7', b'{"unit_id": 7, "obs', b"7;x"])
    erase.run(rig.store, ["7"])
    assert file.read().rstrip() == b'{"unit_id": 9, "observation": {"age": 7'
