"""The same lines give the same rows, wherever they lie and whichever run joins them; and all are counted."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditflow.config.logs import LogFormat
from banditflow.errors import DataError, HealthError
from banditflow.logs.selection import LogSelection
from banditflow.logs.time_scan import scan
from banditflow.steps import join, join_plan
from banditflow.steps.options import JoinOptions
from banditflow.storage import location
from tests.rig import HOUR, START, Rig, banditflow, decision, hours, reward
from tests.test_docs import examples

T0, YEAR = START.timestamp(), 365 * 86400
IDS = st.sampled_from("pqr")
# On both sides of each bound: the wait, the lookback, and how early a reward may be.
SECONDS = st.sampled_from([-YEAR, -9000, -4501, -4500, -901, -900, 0, 600, 601, 3599, 4199, 4200, 9000])
LINES = st.lists(
    st.builds(decision, IDS, SECONDS, action=st.sampled_from("aab"))
    | st.builds(reward, IDS, st.integers(1, 3), SECONDS, reward_id=st.sampled_from(["x", "y"]))
    | st.builds(
        lambda event_id, second: {"event_id": event_id, "shown": False, "timestamp": T0 + second},
        IDS,
        SECONDS,
    ),
    min_size=8,
    max_size=14,
)


@settings(max_examples=20)
@given(LINES, st.sampled_from([0, 3599]), st.randoms(use_true_random=False))
@pytest.mark.slow
def test_one_file_and_a_file_for_each_line_give_the_same_rows(tmp_path_factory, lines, second, random):
    lines = [*lines, *(decision(event_id, second) for event_id in "pqr")]
    together, apart = (Rig(tmp_path_factory.mktemp("lines"), rewards={"combine": "sum"}) for _ in range(2))
    together.log("decisions", lines)
    for line in lines:
        apart.log("decisions", [line], hour=random.choice([None, -3, 0, 1, 30, 900]))
    assert together.rows(together.join()) == apart.rows(apart.join())


def test_the_example_in_the_manual(tmp_path):
    (config := tmp_path / "offers.yaml").write_text(examples("yaml", "logs.md")[0])
    for role, lines in zip(("decisions", "rewards"), examples("json", "logs.md"), strict=True):
        (folder := tmp_path / f"store/{role}/2026/03/01/14").mkdir(parents=True)
        (folder / "app.jsonl").write_text(lines)
    answer = banditflow("join", config, *examples("sh", "logs.md")[0].split()[3:])
    assert (answer["rows"], answer["reward_sum"], answer["counts"]["rewards_late"]) == (2, 1, 1)


def test_a_slow_clock_costs_no_reward_and_a_wrong_one_is_named(rig):
    rig.log("decisions", [decision(n) for n in range(61)])
    rig.log("rewards", [reward(60, second=-4500)], hour=None)
    rig.log("rewards", [reward(n, second=-YEAR) for n in range(60)])
    with pytest.raises(HealthError, match=r"60 of 61 .* over 1h15m before its decision"):
        rig.join()


def test_a_notice_counts_as_long_as_a_reward_would(rig):
    rig.log("decisions", [decision("hidden"), decision("kept")])
    notices = {"hidden": 600, "kept": 601}
    rig.log("rewards", [{"event_id": key, "shown": False, "timestamp": T0 + s} for key, s in notices.items()])
    joined = rig.join()
    assert (list(rig.rows(joined)), joined.counts["rewards_late"]) == (["kept"], 1)


@pytest.mark.parametrize("hour", [0, None])
@pytest.mark.parametrize("stamp", [45717.01, T0 - 5 * 3600, T0 - YEAR, T0 + YEAR, "yesterday"])
def test_lines_at_a_time_that_no_window_reads_are_counted_where_they_land(rig, hour, stamp):
    rig.configure(health={"max_malformed": 1})
    file = rig.log("rewards", [reward(n, timestamp=stamp) for n in range(7)], hour)
    os.utime(file.path, (T0 + 60, T0 + 60))
    assert sum(rig.join().counts.values()) == 7


def test_an_untimed_reward_counts_from_a_folder_named_in_local_time(rig):
    rig.log("decisions", [decision("x")]), rig.log("rewards", [reward("x")], hour=-8)
    assert rig.join().join.matched == 1


def test_a_very_old_reward_joins_no_window_again(rig):
    for hour in (0, 6):
        rig.log("decisions", [decision(hour, hour * 3600 + 1800)], hour)
    join.run(rig.store, JoinOptions(hours(6), catch_up=True))
    rig.log("rewards", [reward(6, second=6.5 * 3600), reward("old", second=-YEAR)], hour=6)
    assert [spec.window for spec in join_plan.plan_catch_up(rig.store, JoinOptions(hours(7)))] == [
        hours(6),
        hours(7),
    ]


@pytest.mark.parametrize("landed", [30, 900])
def test_a_backfill_finds_what_catching_up_does_and_lists_a_later_day_once(rig, monkeypatch, landed):
    rig.log("decisions", [decision("x")])
    rig.log("rewards", [reward("x", 4, second=9)], hour=landed)
    rig.log("rewards", [reward("y", second=500 * 3600)], hour=500)
    [by_hand] = join_plan.plan_range(rig.store, JoinOptions(hours(0)))
    assert len(by_hand.files) == 2
    assert join_plan.plan_catch_up(rig.store, JoinOptions(hours(landed + 1)))[0].id == by_hand.id

    listed, entries = [], location.Location.entries
    monkeypatch.setattr(location.Location, "entries", lambda self: listed.append(self.path) or entries(self))
    assert join_plan.plan_range(rig.store, JoinOptions(hours(0))) == [by_hand]
    assert not [path for path in listed if f"{START + 500 * HOUR:%Y/%m/%d}" in path]


def test_the_index_spares_a_second_reading_until_a_file_changes(rig):
    def files_read():
        names = []

        def scanner(files, log_format):
            names.extend(file.source.location.name for file in files)
            return scan(files, log_format)

        LogSelection(rig.store.logs, hours(0), LogFormat(), scanner=scanner)
        return sorted(names)

    dated, undated = rig.log("decisions", [decision(1)]), rig.log("rewards", [reward(1)], hour=None)
    assert files_read() == sorted([dated.name, undated.name])
    added = rig.log("decisions", [decision(2)], hour=1)
    assert (files_read(), files_read()) == ([added.name], [])
    dated.replace(dated.read() * 2)
    assert files_read() == [dated.name]


def test_a_mount_that_held_only_todays_server_files_is_missed(rig):
    rig.configure(logs={"decisions": "mount"}).clock.time = START + 3 * HOUR
    line = json.dumps(decision(1)) + "\n"
    (folder := rig.folder / f"mount/{START:%Y/%m/%d/%H}").mkdir(parents=True)
    (folder / f"a.decisions.{T0:.0f}-{T0 + 60:.0f}-{len(line)}.jsonl").write_text(line)
    assert rig.join().join.rows == 1
    shutil.rmtree(rig.folder / "mount")
    with pytest.raises(DataError, match="mount is empty or missing"):
        rig.join(hours(1))


def test_a_backfill_keeps_the_rewards_location_of_its_window(rig):
    rig.log("decisions", [decision("x")]), rig.log("rewards", [reward("x")])
    rig.log("corrected", [reward("x", 9)], hour=None)
    rig.join(rewards_from=["corrected"])
    assert rig.configure(rewards={"default": -1}).join().join.reward_sum == 9
    wider = join.run(rig.store, JoinOptions(hours(-1, 2), by_window=False))
    assert [joined.join.reward_sum for joined in wider] == [0, 9, 0]
    assert rig.join(rewards_from=["rewards"]).join.reward_sum == 1


def test_no_text_is_kept_or_shown_from_a_place_that_the_experiment_does_not_name(rig):
    rig.log("decisions", [decision("x")])
    (private := rig.folder / "private").write_text('password=hunter2\n{"banditflow_fault": "hunter2"}\n')
    with pytest.raises(HealthError, match="private, line") as refusal:
        rig.join(rewards_from=[str(private)])
    [malformed] = rig.folder.glob("store/joins/*/*/malformed.jsonl")
    fault = {"file": str(private), "line": 1, "fault": "the line is not one JSON object", "text": None}
    assert json.loads(malformed.read_text().splitlines()[0]) == fault
    (table := rig.folder / "private.csv").write_text("user,hunter2\nme,you\n")
    with pytest.raises(DataError, match=r"private\.csv cannot be read as a table") as other:
        rig.join(rewards_from=[str(table)])
    stored = b"".join(file.read_bytes() for file in (rig.folder / "store").rglob("*") if file.is_file())
    assert "hunter2" not in f"{refusal.value}{other.value}{stored}"
