"""An erasure is finished by later runs, and no way into the store brings a unit back."""

import json
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.errors import DataError
from banditflow.jobs.join.amounts import AMOUNTS_FILE, read_amounts
from banditflow.jobs.join.spec import JoinSpec
from banditflow.monitoring.condition import check_condition
from banditflow.retention import erase, prune
from banditflow.retention.erase_files import FileEraser
from banditflow.serving.decider import Decider
from banditflow.serving.spool import Spool
from banditflow.steps import join_plan, train
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.storage.location import Location
from banditflow.store import erased as erased_module
from banditflow.store.erased import Erased
from banditflow.store.erased_outputs import read_columns, rows_without_erased
from banditflow.store.outputs import Outputs
from banditflow.store.rows import REPEATS_FILE
from tests.importers.bring import bring
from tests.rig import HOUR, START, decision, hours, retry_joins, reward
from tests.serving.servers import logged
from tests.steps.test_erase_and_prune import HER, SECRET, batch, hers, traces


def finding_kinds(rig):
    return {finding.kind for finding in check_condition(rig.store).findings}


def some_traffic(rig, hour=0):
    second = 3600 * hour + 10
    others = [decision(f"{hour}-{n}", second, unit_id=f"u{n}", sample_prob=0.1) for n in range(5)]
    rig.log("decisions", [hers(f"{hour}-her", second), *others], hour)
    rig.log("rewards", [reward(f"{hour}-her", 0.98765, second), reward(f"{hour}-1", 1, second)], hour)


def erasing_before(rig, monkeypatch, owner, method):
    """Have a whole erasure run just before the first call of a method."""
    original = getattr(owner, method)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, method, original)
        erase.run(rig.store, [HER])
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["scan", "apply"])
@pytest.mark.parametrize("step", ["join", "train", "prune"])
def test_an_interrupted_erasure_is_shown_until_a_run_finishes_it(rig, monkeypatch, stage, step):
    some_traffic(rig), rig.join()
    model = train.run(rig.store, TrainOptions())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FileEraser, stage, lambda *_: 1 / 0)
        erase.run(rig.store, [HER])
    assert traces(rig, "models") and "erasure" in finding_kinds(rig)
    steps = {
        "join": rig.join,
        "train": lambda: train.run(rig.store, TrainOptions()),
        "prune": lambda: prune.run(rig.store),
    }
    steps[step]()
    assert traces(rig, "models") == [] and "erasure" not in finding_kinds(rig)
    assert rig.state.learned_erased(model) and train.run(rig.store, TrainOptions()).rows == 5


def test_an_erasure_that_is_interrupted_during_a_join_is_no_loss_of_logs(rig, monkeypatch):
    some_traffic(rig), rig.join(), rig.log("decisions", [decision("late")])
    run = JoinSpec.run

    def interrupted(*arguments):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(FileEraser, "scan", lambda *_: 1 / 0)
            erase.run(rig.store, [HER])
        return run(*arguments)

    monkeypatch.setattr(JoinSpec, "run", interrupted)
    assert len(rig.rows(rig.join())) == 6 and traces(rig) == []


def test_a_retried_join_leaves_it_to_the_erasure_to_find_the_models(rig, monkeypatch):
    some_traffic(rig)
    specs = join_plan.plan_range(rig.store, JoinOptions(hours(0)))
    retry_joins(rig.store, specs)
    model = train.run(rig.store, TrainOptions())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FileEraser, "scan", lambda *_: 1 / 0)
        erase.run(rig.store, [HER])
    (marks := rig.folder / "store/erased").rename(rig.folder / "away")
    with pytest.raises(DataError, match="store/erased"):
        train.run(rig.store, TrainOptions())
    (rig.folder / "away").rename(marks)
    retry_joins(rig.store, specs)
    assert rig.state.learned_erased(model) and traces(rig, "models") == []


def test_a_join_that_publishes_after_the_erasure_has_none_of_their_rows(rig, monkeypatch):
    some_traffic(rig), rig.log("decisions", [b'{"unit_id": "ann-4711", "street": "Rue Unique'])
    erasing_before(rig, monkeypatch, Outputs, "publish")
    joined = rig.join(ignore_checks=["malformed"])
    assert len(rig.rows(joined)) == 5 and traces(rig) == []
    rig.store.outputs.fetch(joined.join.id, rig.folder / "copy")  # which checks each file's sum


@pytest.mark.parametrize("way", ["import", "batch"])
def test_an_import_or_a_batch_that_publishes_after_the_erasure_has_none_of_them(rig, monkeypatch, way):
    erasing_before(rig, monkeypatch, Outputs, "create" if way == "batch" else "publish")
    if way == "batch":
        assert batch(rig, "late")["rows"] == 1 and HER not in (rig.folder / "out.csv").read_text()
    else:
        rows = f"{HER},a,0.5,1,{SECRET}\nbob,a,0.5,1,x\n{HER},{SECRET},0.5,0,x\n"
        report, _ = bring(rig, f"unit_id,action,action_prob,reward,street\n{rows}")
        rig.store.outputs.fetch(report.import_id, rig.folder / "copy")
    assert traces(rig) == []


def test_a_join_forgets_the_repeats_of_an_erased_unit(rig):
    line = {"repeat_of": "first", "timestamp": START.timestamp() + 5}
    rig.log("decisions", [decision(1, unit_id="bob")])
    rig.log("rewards", [line | {"event_id": n, "unit_id": unit} for n, unit in enumerate((HER, "bob"), 2)])
    file = rig.store.root / rig.store.outputs.get(rig.join().join.id).path(REPEATS_FILE)
    erase.run(rig.store, [HER])
    assert read_columns(file, "event_id")["event_id"].to_pylist() == ["3"]


def test_a_joins_sums_stay_without_the_samples_that_name_them(rig):
    rig.configure(rewards={"match": "unit_id"}).log("decisions", [decision(1, unit_id="bob")])
    stamp = START.timestamp() + 5
    rig.log("rewards", [{"unit_id": unit, "timestamp": stamp, "reward": 2} for unit in (HER, "bob", "cy")])
    joined = rig.join().join.id
    assert any(name.endswith(AMOUNTS_FILE) for name in traces(rig))
    erase.run(rig.store, [HER])
    amounts = read_amounts(rig.store.root, rig.store.outputs.get(joined))
    assert traces(rig) == [] and sum(amount.total for amount in amounts) == 6
    assert {amount.unit_id for amount in amounts} == {None, "cy"}


def test_a_batch_that_is_repeated_after_an_erasure_counts_the_rows_that_it_gives(rig):
    assert batch(rig, "once")["rows"] == 2
    erase.run(rig.store, [HER])
    assert batch(rig, "once")["rows"] == len((rig.folder / "out.csv").read_text().splitlines()) - 1 == 1


def test_a_copy_from_before_the_erasure_trains_without_them(rig):
    some_traffic(rig), rig.join()
    shutil.copytree(rig.folder / "store/joins", rig.folder / "backup")
    erase.run(rig.store, [HER])
    model = train.run(rig.store, TrainOptions(data=[str(rig.folder / "backup")]))
    assert model.rows == 5 and traces(rig) == [] and not rig.state.learned_erased(model)


def test_rows_that_are_restored_from_a_backup_go_again_with_the_model_that_learned_them(rig):
    some_traffic(rig), rig.join()
    shutil.copytree(rig.folder / "store/joins", rig.folder / "backup")
    erase.run(rig.store, [HER])
    shutil.copytree(rig.folder / "backup", rig.folder / "store/joins", dirs_exist_ok=True)
    model = train.run(rig.store, TrainOptions())
    prune.run(rig.store)
    assert model.rows == 6 and rig.state.learned_erased(model) and traces(rig, "models") == []
    assert train.run(rig.store, TrainOptions()).rows == 5


def test_a_server_logs_neither_their_decisions_nor_the_rewards_of_those(rig):
    spool = Spool(rig.configure(serving={"spool": "store/waiting"}).store)
    spool.write("decisions", [hers("waiting"), decision("his", unit_id="bob")])
    erase.run(rig.store, [HER])
    assert traces(rig) == []  # not in the open file of the spool either
    spool.ship(), spool.write("rewards", [reward("at once", 0.98765)])
    spool.write("decisions", [hers("at once"), hers("later")]), spool.ship()
    another = Spool(rig.configure().store)
    another.write("rewards", [reward(name, 0.98765) for name in ("waiting", "later")] + [reward("his")])
    another.ship()
    assert [line["event_id"] for role in ("decisions", "rewards") for line in logged(rig, role)] == [
        "his"
    ] * 2


def test_a_file_that_is_shipped_after_the_erasure_has_passed_is_rewritten(rig, monkeypatch):
    lines = "".join(json.dumps(line) + "\n" for line in (hers("late"), decision("his")))
    erasing_before(rig, monkeypatch, Location, "replace")
    rig.store.logs.append("decisions", "2025/03/01/00/late.jsonl", lines.encode())
    assert [line["event_id"] for line in logged(rig, "decisions")] == ["his"]


@pytest.mark.parametrize(("pattern", "content"), [("salt", None), ("*.json", None), ("*.json", b"{")])
def test_no_join_goes_on_once_the_list_of_erased_units_is_lost(rig, pattern, content):
    erase.run(rig.store, [HER])
    [file] = (rig.folder / "store/erased").glob(pattern)
    file.write_bytes(content) if content else file.unlink()
    some_traffic(rig)
    with pytest.raises(DataError, match="store/erased"):
        rig.join()


def test_an_erased_id_leaves_the_dictionary_of_a_categorical_column(rig):
    erase.run(rig.store, [HER])
    file = rig.folder / "rows.parquet"
    pq.write_table(pa.table({"unit_id": pa.array([HER, "bob"]).dictionary_encode()}), file)
    remaining = rows_without_erased(Location.of(str(file)), Erased(rig.store.root))
    assert pq.read_table(pa.BufferReader(remaining))["unit_id"].chunk(0).dictionary.to_pylist() == ["bob"]


def test_the_files_of_their_later_decisions_are_merged(rig, monkeypatch):
    monkeypatch.setattr(erased_module, "MAX_EVENT_FILES", 3)
    erase.run(rig.store, [HER])
    for visit in range(6):
        rig.store.logs.append("decisions", f"{visit}.jsonl", json.dumps(hers(f"v{visit}")).encode() + b"\n")
    erase.erase_from_new_files(rig.store)
    erased = Erased(rig.store.root)
    assert len(list((rig.folder / "store/erased").glob("events-*"))) == 2
    assert all(erased.matches(reward(f"v{visit}")) for visit in range(6))


@pytest.mark.slow
def test_without_retention_runs_remove_later_lines_and_the_models_that_learned_them(rig):
    rig.log("decisions", [hers("first")]), rig.cycle(0)
    old = rig.state.serving.live
    erase.run(rig.store, [HER])
    for hour in (1, 2):
        some_traffic(rig, hour), rig.cycle(hour)
    assert traces(rig) == [] and not (rig.folder / "store/models" / old).exists()
    assert Decider(rig.store).refresh().live != old and not finding_kinds(rig) & {"erasure", "excluded_data"}


def watched(monkeypatch, method):
    paths, original = [], getattr(Location, method)
    monkeypatch.setattr(Location, method, lambda file: paths.append(file.path) or original(file))
    return paths


def test_a_run_reads_only_new_logs_and_lists_old_folders_once_a_day(rig, monkeypatch):
    rig.clock.time = START + 100 * HOUR
    rig.log("decisions", [decision("old")]), rig.log("decisions", [decision("seen", 356_400)], 99)
    monkeypatch.setattr(erase, "MAX_CLOCK_SKEW_SECONDS", 0)
    erase.run(rig.store, [HER])
    time.sleep(0.02)  # a disk's clock moves in steps
    new, restored = rig.log("decisions", [hers("new", 356_400)], 99), rig.log("decisions", [hers("back")])
    read, listed = watched(monkeypatch, "read_existing"), watched(monkeypatch, "entries")
    erase.erase_from_new_files(rig.store, read=[])
    assert {path for path in read if "/decisions/" in path} == {new.path} and b"ann" not in new.read()
    assert not any("/03/01" in path for path in listed)
    tomorrow = time.time() + 86_500
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    erase.erase_from_new_files(rig.store, read=[])
    assert b"ann" not in restored.read()


def test_a_run_that_has_nobody_to_erase_touches_no_file_for_it(rig, monkeypatch):
    some_traffic(rig)
    specs, run = [], JoinSpec.run
    monkeypatch.setattr(JoinSpec, "run", lambda spec, *rest: specs.append(spec) or run(spec, *rest))
    rig.join()
    touched = [watched(monkeypatch, method) for method in ("read_existing", "entries")]
    prune.after_joins(rig.store, specs, None)
    assert specs and touched == [[], []]


def test_a_store_that_has_gone_is_not_one_without_the_unit(rig):
    some_traffic(rig), rig.join(), check_condition(rig.store)
    (rig.folder / "store").rename(rig.folder / "unmounted")
    with pytest.raises(DataError, match="Mount"):
        erase.run(rig.configure().store, [HER])
    assert not (rig.folder / "store").exists()


def test_the_default_spool_outside_the_store_is_searched_too(rig):
    spool = Spool(rig.store)
    spool.write("decisions", [hers("waiting"), decision("his", unit_id="bob")])
    assert not erase.run(rig.store, [HER])["not_found"]
    [waiting] = spool.folder.glob("*.jsonl")
    assert HER not in waiting.read_text() and "bob" in waiting.read_text()
