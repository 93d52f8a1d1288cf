"""What is missing is never taken for nothing: not logs, not ledger entries, not a store."""

import bz2
import gzip
import json
import shutil
import zlib

import pytest

from banditflow.backends.runner import Runner
from banditflow.errors import DataError, HealthError
from banditflow.serving.app import Server
from banditflow.serving.decider import Decider
from banditflow.serving.spool import Spool
from banditflow.steps import deploy, join_plan, train
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.store.ledger import ledger
from banditflow.store.ledger.records import Deployment, Exclusion, Serving
from tests.rig import START, Rig, decision, hours, retry_joins, reward

NOTICE = {"event_id": "hidden", "shown": False, "timestamp": START.timestamp() + 9}


@pytest.fixture
def files(rig):
    """One joined window. Each part of it lies in a file of its own."""
    rig.configure(rewards={"combine": "sum"})
    files = {
        "early decisions": rig.log("decisions", [decision(n, n) for n in range(4)]),
        "late decisions": rig.log("decisions", [decision(n, 3000) for n in (4, 5, "hidden")]),
        "first rewards": rig.log("rewards", [reward(0, second=10), reward(4, second=3400)]),
        "second rewards": rig.log("rewards", [reward(0, 5, second=500)]),
        "notices": rig.log("rewards", [NOTICE]),
    }
    joined = rig.join().join
    assert (joined.rows, joined.reward_sum) == (6, 7)
    return files


@pytest.mark.parametrize(
    ("gone", "span", "lost"),
    [
        ("early decisions", hours(0), "4 of its decisions"),
        ("late decisions", hours(0.5, 2), "2 of its decisions"),
        ("first rewards", hours(-1, 1), "2 of its rewards"),
        ("second rewards", hours(0), "1 of its rewards"),
        ("notices", hours(0), "1 of its not-shown notices"),
    ],
)
def test_a_join_of_partly_expired_logs_stands_only_on_a_persons_word(rig, files, gone, span, lost):
    before = rig.state.timeline
    files[gone].remove()
    rig.log("decisions", [decision(f"new {n}", 2000) for n in range(9)])  # totals alone would hide it
    rig.log("rewards", [reward(f"new {n}", second=2001) for n in range(9)])
    with pytest.raises(DataError, match=f"{lost} cannot be found.*missing_logs"):
        rig.join(span, ignore_checks=["match_rate"])
    assert rig.state.timeline == before
    assert rig.join(span, ignore_checks=["missing_logs"]).join in [
        segment.join for segment in rig.state.timeline
    ]


def test_fewer_rows_for_a_reason_are_no_loss(rig, files):
    rig.log("decisions", [decision(1, 1, action="b"), decision(2, -5)])
    rig.log("rewards", [NOTICE | {"event_id": 3}])
    assert sorted(rig.rows(rig.join())) == ["0", "4", "5"]
    assert rig.configure(rewards={"combine": "sum", "wait": "1m"}).join().join.reward_sum == 1


def test_compacted_logs_are_no_loss_and_bring_back_a_deleted_join(rig, files):
    for role, names in {"decisions": list(files)[:2], "rewards": list(files)[2:]}.items():
        rig.log(role, [files[name].read().strip() for name in names] + [reward(5, 2, second=3001)], hour=3)
    for file in files.values():
        file.remove()
    shutil.rmtree(rig.folder / "store/joins")
    assert rig.join().join.reward_sum == 9


@pytest.mark.parametrize("cut", [4, 8, 100])
def test_a_cut_gzip_file_gives_the_lines_it_has_and_holds_its_window_back(rig, cut):
    rig.log("decisions", [decision(n) for n in range(500)])
    file = rig.log("rewards", [reward(n, second=n) for n in range(500)])
    whole = gzip.compress(file.read())
    file.replace(whole[:-cut])
    with pytest.raises(HealthError, match="file-2 is cut off or damaged"):
        rig.join()
    used = rig.join(ignore_checks=["malformed"]).counts["rewards_used"]
    assert used == 500 if cut <= 8 else 450 < used < 500
    file.replace(whole)
    assert rig.join().join.matched == 500


def test_a_damaged_archive_does_not_replace_a_healthy_join(rig, files):
    before = rig.state.timeline
    files["first rewards"].replace(gzip.compress(files["first rewards"].read())[:-4])
    with pytest.raises(DataError, match=r"file-3 is cut off or damaged, so join-\w+ is kept"):
        rig.join()
    assert rig.state.timeline == before


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        *(
            (pack, "file-2 is not JSON lines in UTF-8, plain or gzip")
            for pack in (bz2.compress, zlib.compress, lambda text: gzip.compress(gzip.compress(text)))
        ),
        (lambda text: text.replace(b"\n", b""), "100 of 300 lines.*end each with a newline"),
        (lambda text: text.replace(b"\n", b"\r"), "100 of 300 lines"),
    ],
)
def test_many_rewards_never_pass_for_one_malformed_line(rig, saved, message):
    rig.log("decisions", [decision(n) for n in range(200)])
    file = rig.log("rewards", [reward(n, second=n) for n in range(100)])
    file.replace(saved(file.read()))
    with pytest.raises(HealthError, match=message):
        rig.join()


@pytest.mark.parametrize("harm", [lambda file: file.remove(), lambda file: file.replace(file.read()[:-200])])
def test_a_file_that_shrinks_after_it_was_listed_makes_no_output(rig, harm):
    file = rig.log("decisions", [decision(n) for n in range(9)])
    [spec] = join_plan.plan_range(rig.store, JoinOptions(hours(0), by_window=False))
    harm(file)
    with pytest.raises(DataError, match="since it was listed"):
        Runner(rig.store, "test").run(spec)
    assert not rig.store.outputs.find(spec.id)


def test_links_are_followed_and_a_broken_one_is_refused(rig):
    rig.log("decisions", [decision(n) for n in range(3)])
    hour, disk = rig.folder / "store/rewards/2025/03/01/00", rig.folder / "disk"
    hour.parent.mkdir(parents=True), disk.mkdir()
    (rig.folder / "one.jsonl").write_text(json.dumps(reward(0, 4, second=1)))
    (disk / "linked").symlink_to(rig.folder / "one.jsonl")
    (disk / "loop").symlink_to(rig.folder / "store")
    hour.symlink_to(disk)
    assert rig.join().counts["rewards_used"] == 1
    disk.rename(rig.folder / "unmounted")
    with pytest.raises(DataError, match=r"01/00 is a link to .*disk"):
        rig.join()


def test_an_empty_mount_is_not_a_quiet_hour(rig):
    rig.configure(logs={"decisions": "mount"}).log("../mount", [decision(1)])
    rig.join()
    shutil.rmtree(rig.folder / "mount/2025"), (rig.folder / "mount/.gitkeep").touch()
    with pytest.raises(DataError, match="mount is empty or missing"):
        rig.join(hours(1))
    assert rig.join(hours(1), ignore_checks=["missing_logs"]).join.rows == 0


def test_an_old_retry_leaves_a_newer_join_alone(rig):
    rig.log("decisions", [decision(1)])
    [old] = join_plan.plan_range(rig.store, JoinOptions(hours(0), by_window=False))
    newer = rig.configure(rewards={"default": -1}).join().join
    [retried] = retry_joins(rig.store, [old])
    assert "A later run has joined" in str(retried)
    assert [segment.join for segment in rig.state.timeline] == [newer]


def test_an_old_retry_also_loses_to_a_backfill_that_changed_nothing(rig):
    rig.log("decisions", [decision(1)]), rig.join()
    [mistaken] = join_plan.plan_range(
        rig.configure(rewards={"default": -1}).store, JoinOptions(hours(0), by_window=False)
    )
    Runner(rig.store, "test").run(mistaken)
    rig.configure(rewards={"default": 0}).join()
    retry_joins(rig.store, [mistaken])
    assert rig.state.timeline[0].join.reward_sum == 0


def test_a_wide_join_that_is_overtaken_in_part_says_what_is_undone(rig):
    rig.log("decisions", [decision(1)])
    wide = join_plan.plan_range(rig.store, JoinOptions(hours(0, 3), by_window=False))
    rig.join(hours(2))
    with pytest.raises(DataError, match=r"A later run has joined.*Join the rest"):
        retry_joins(rig.store, wide)


def test_decisions_that_a_new_rule_makes_malformed_are_named_as_that(rig):
    rig.log("decisions", [decision(1), decision(2, action="c")]), rig.join()
    with pytest.raises(DataError, match=r"1 of its decisions are now malformed.*not among the actions"):
        rig.configure(actions=["a", "b"]).join()
    assert rig.join(ignore_checks=["malformed"]).join.rows == 1


def test_a_shorter_wait_is_no_loss_to_a_join_that_did_not_record_its_own(rig, files):
    rig.store.ledger.add(rig.state.timeline[0].join.model_copy(update={"wait_ms": None}))
    assert rig.configure(rewards={"combine": "sum", "wait": "1m"}).join().join.reward_sum == 1


def test_damaged_rows_are_mended_by_joining_again(rig, files):
    [rows] = rig.folder.glob("store/joins/*/*/rows.parquet")
    rows.write_bytes(b"PAR1" + b"\xff" * 100 + rows.read_bytes()[104:])
    rig.log("rewards", [reward(1, second=9)])
    assert rig.join().join.reward_sum == 8


def test_a_cut_table_holds_back_its_own_window_alone(rig):
    rig.log("decisions", [decision(1)])
    cut = gzip.compress(b"event_id,reward\n" + b"".join(b"%d,1\n" % n for n in range(99)))[:-40]
    (rig.store.root / "rewards/2025/03/01/05/clicks.csv.gz").replace(cut)
    assert rig.join().join.rows == 1
    with pytest.raises(HealthError, match=r"clicks\.csv\.gz is cut off"):
        rig.join(hours(5))


def test_a_joins_folder_can_be_trained_on_elsewhere(rig, files):
    other = Rig(rig.folder / "other").store
    assert train.run(other, TrainOptions(data=[str(rig.folder / "store/joins")], split=1)).rows == 6


def deployment(revision):
    return Deployment(serving=Serving(revision=revision), cause="force", reason="", owner="", at=START)


@pytest.mark.parametrize(
    ("lost", "cached"), [([2], False), ([1], False), ([2, 3, 4, 5, 6], False), ([7], True), ([6, 7], True)]
)
def test_missing_ledger_entries_stop_readers_and_writers(rig, lost, cached):
    for revision in range(1, 8):
        rig.store.ledger.add(deployment(revision))
    files = [rig.folder / f"store/ledger/{number:010d}.json" for number in lost]
    contents = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    if not cached:
        shutil.rmtree(rig.folder / "store/cache")
    for use in (ledger.Ledger.state, ledger.Ledger.serving, lambda book: book.add(deployment(9))):
        with pytest.raises(DataError, match=f"entry {lost[0]} is missing"):
            use(rig.configure().store.ledger)
    for file, content in zip(files, contents, strict=True):
        assert not file.exists()
        file.write_bytes(content)
    assert rig.state.serving.revision == 7


def test_a_gap_behind_the_snapshot_does_not_shorten_the_history(rig, monkeypatch):
    monkeypatch.setattr(ledger, "PAGE", 3)
    for revision in range(1, 8):
        rig.store.ledger.add(deployment(revision))
    for file in (*rig.folder.glob("store/cache/**/page-*"), rig.folder / "store/ledger/0000000002.json"):
        file.unlink()
    with pytest.raises(DataError, match="entry 2 is missing"):
        rig.configure().store.ledger.whole_state()


def test_a_store_without_its_ledger_is_no_new_experiment(rig):
    rig.join()
    for folder in ("ledger", "cache"):
        shutil.rmtree(rig.folder / "store" / folder)
    for book in (rig.store.ledger, rig.configure().store.ledger):
        with pytest.raises(DataError, match="is missing"):
            book.add(deployment(1))
    assert not (rig.folder / "store/ledger").exists()


def test_a_process_does_not_read_on_in_another_ledger(rig):
    rig.store.ledger.add(deployment(1))
    shutil.rmtree(rig.folder / "store")
    for revision in (1, 2):
        Rig(rig.folder).store.ledger.add(deployment(revision))
    with pytest.raises(DataError, match="not the ledger that this process has read"):
        rig.store.ledger.state()


@pytest.mark.parametrize("content", [b"{", b"{}", b"", b'{"length": "many"}'])
def test_a_damaged_cache_is_passed_over(rig, monkeypatch, content):
    monkeypatch.setattr(ledger, "PAGE", 3)
    for revision in range(1, 5):
        rig.store.ledger.add(deployment(revision))
    for file in rig.folder.glob("store/cache/ledger/test/*"):
        file.write_bytes(gzip.compress(content))
    book = rig.configure().store.ledger
    assert book.serving().revision == book.state().length == book.whole_state().length == 4


def test_a_server_skips_what_a_later_release_adds(rig):
    rig.store.ledger.add(Exclusion(start=START, end=hours(0).end, reason=""))
    entry = json.loads((rig.store.root / "ledger/0000000001.json").read())
    changed = json.loads(deployment(1).model_dump_json()) | {"cause": "a new cause"}
    for number, event in enumerate([{"kind": "note"}, {"kind": "job", "outcome": "new"}, changed], 2):
        (rig.store.root / f"ledger/{number:010d}.json").create(json.dumps(entry | {"event": event}).encode())
    assert Decider(rig.configure().store).refresh().revision == 1
    with pytest.raises(DataError, match=r"entry 2 .*upgrade"):
        _ = rig.state


@pytest.mark.parametrize("left", ["nothing", "an empty mount", "an old copy"])
def test_a_restart_keeps_the_last_good_model_when_the_store_has_less(rig, left):
    store = rig.configure(serving={"spool": "spool"}, gate=False).folder / "store"
    rig.cycle(0, events=20)
    shutil.copytree(store, rig.folder / "an old copy"), (rig.folder / "an empty mount").mkdir()
    deploy.set_frozen(rig.store, True, "", "me")
    served = Server(rig.store).decider.serving
    store.rename(rig.folder / "aside")
    if left != "nothing":
        (rig.folder / left).rename(store)
    for _ in range(2):
        assert Server(rig.configure().store).decider.serving == served
    assert store.exists() == (left != "nothing")


@pytest.mark.parametrize(
    ("logs", "empty_mount"), [({}, False), ({}, True), ({"decisions": "elsewhere/decisions"}, True)]
)
def test_lines_wait_in_the_spool_for_the_very_place_that_has_gone(rig, logs, empty_mount):
    rig.configure(serving={"spool": "spool"}, logs=logs)
    place, spool = rig.folder / ("elsewhere" if logs else "store"), Spool(rig.store)
    spool.write("decisions", [decision(1)])
    place.rename(rig.folder / "aside")
    if empty_mount:
        place.mkdir()
    for shipper in (spool, Spool(rig.store)):
        with pytest.raises(DataError, match="is gone"):
            shipper.ship()
    assert place.exists() == empty_mount
    assert not list(place.glob("*"))
    (rig.folder / "aside").replace(place)
    spool.ship()
    assert len(list(place.glob("decisions/*/*/*/*/*"))) == 1
