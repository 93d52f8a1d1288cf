import gzip
import json
import math
import shutil

import pytest

from banditflow.errors import ConfigError, HealthError
from banditflow.steps import join
from banditflow.times import parse_span
from tests.rig import DATA, HOUR, START, Rig, decision, hours, reward

LENIENT = {"max_malformed": 1}


def counted(joined):
    return {fate: count for fate, count in joined.counts.items() if count}


@pytest.mark.parametrize(("combine", "total"), [("max", 86), ("first", 85), ("last", 86), ("mean", 85.5)])
def test_the_old_systems_logs_join_as_they_are(rig, combine, total):
    old = DATA / "legacy" / "s3" / "demo-bandit"
    logs = {"decisions": str(old / "inference_data"), "rewards": str(old / "rewards_data")}
    rig.configure(actions=7, logs=logs, rewards={"combine": combine})
    answer = join.summarise([rig.join(parse_span("2020-03-02T09:00Z", "2020-03-02T11:00Z"))])
    assert (answer["rows"], answer["reward_sum"]) == (300, total)
    assert sum(answer["counts"].values()) == 307 + 247
    assert (answer["counts"]["rewards_unmatched"], answer["counts"]["decisions_duplicate"]) == (4, 2)


def test_unrewarded_decisions_get_the_default(rig):
    rig.log("decisions", [decision(n) for n in range(100)])
    rig.log("rewards", [reward(n) for n in range(3)])
    joined = rig.join().join
    assert (joined.rows, joined.reward_sum / joined.rows) == (100, 0.03)
    assert rig.configure(rewards={"default": -1}).join().join.reward_sum == 3 - 97


def test_a_reward_counts_up_to_the_wait_and_no_later(rig):
    rig.log("decisions", [decision("on time", 3599), decision("late", 3599)])
    rig.log("rewards", [reward("on time", second=3599 + 600), reward("late", second=3599 + 600.001)], hour=1)
    joined = rig.join()
    assert {key: row["reward"] for key, row in rig.rows(joined).items()} == {"on time": 1, "late": 0}
    assert joined.counts["rewards_late"] == 1


def test_an_open_window_is_not_joined(rig):
    rig.clock.time = START + HOUR + 11.9 * HOUR / 60
    with pytest.raises(ConfigError, match=r"still open.*01:12"):
        rig.join()


def test_retries_count_once_and_conflicts_are_set_aside(rig):
    rig.configure(rewards={"combine": "sum"})
    rig.log("decisions", [decision("retried", 9), decision("retried", 5), decision("two"), decision("torn")])
    rig.log("decisions", [decision("torn", action="b"), decision("hidden")])
    rig.log("rewards", [reward("retried", received_at=START.timestamp() + s) for s in (20, 30)])
    rig.log(
        "rewards",
        [reward("two", 2), reward("two", 3), reward("torn"), {"event_id": "hidden", "shown": False}],
    )
    joined = rig.join()
    rows = rig.rows(joined)
    assert {key: row["reward"] for key, row in rows.items()} == {"retried": 1, "two": 5}
    assert rows["retried"]["time_ms"] == START.timestamp() * 1000 + 5000
    assert counted(joined) == {
        "decisions_used": 2,
        "decisions_duplicate": 1,
        "decisions_conflicting": 2,
        "decisions_not_shown": 1,
        "rewards_used": 3,
        "rewards_duplicate": 1,
        "rewards_set_aside": 1,
        "not_shown_notices": 1,
    }


def test_equal_rewards_that_differ_in_another_field_are_two(rig):
    rig.configure(rewards={"combine": "sum"})
    rig.log("decisions", [decision(1)])
    rig.log("rewards", [reward(1, kind="click"), reward("1", 1.0, kind="click"), reward(1, kind="sale")])
    assert rig.join().join.reward_sum == 2


def test_a_decision_retried_across_the_edge_of_a_window_is_in_one_window(rig):
    rig.log("decisions", [decision("edge", 3599)])
    rig.log("decisions", [decision("edge", 3601)], hour=1)
    assert [rig.join(hours(hour)).join.rows for hour in (1, 0)] == [0, 1]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        *(
            (decision("x", action_prob=p), "action_prob")
            for p in (0, 1e-9, 1.5, -1, None, "high", float("nan"))
        ),
        *((decision("x", timestamp=t), "timestamp") for t in (None, "02/03/2025", 45717.5)),
        *(
            (decision("x", observation=o), "observation")
            for o in (None, 5, "[1]", json.loads("[" * 99 + "]" * 99))
        ),
        (decision("x", action="z"), "not among"),
        (decision("x", actions=["a", "a"]), "different actions"),
        (decision("x", actions=["a", "b"], action_probs=[0.1, 0.9]), "does not agree"),
        (decision("x", actions=["a", "b"], action_features=[[1]]), "action_features"),
        (decision("x", action_features=[[1]]), "action_features"),
        (decision("x", sample_prob=2), "sample_prob"),
        (decision(""), "event_id"),
        *(
            (reward("good", value, type="rewards"), "reward is not")
            for value in (float("nan"), "much", None, 1e300)
        ),
        *(
            pytest.param(json.dumps(decision("x")).replace("[1]", odd).encode(), "observation", id=odd[:9])
            for odd in ("[nan]", "[-NaN]", "[0," * 250 + "0" + "]" * 250, f"[{'9' * 5000}]")
        ),
        (b'{"event_id": "cut', "not one JSON object"),
        (b'{"event_id": 1}{"event_id": 2}', "not one JSON object"),
        (b"\xff\xfe", "not UTF-8"),
        pytest.param(b"x" * (13 * 2**20), "over 4 MiB", id="endless"),
    ],
)
def test_a_malformed_line_is_counted_and_kept(rig, line, fault):
    rig.configure(health=LENIENT)
    file = rig.log(
        "decisions",
        [
            decision("good"),
            line,
            decision("also good", observation={"info": "nan", "n": [-math.inf, math.nan]}),
        ],
    )
    joined = rig.join()
    assert counted(joined) == {"decisions_used": 2, "malformed": 1}
    stored = json.loads(
        (rig.store.root / rig.store.outputs.get(joined.join.id).path("malformed.jsonl")).read()
    )
    assert fault in stored["fault"]
    assert (stored["line"], file.path.endswith(stored["file"])) == (2, True)


def test_too_many_malformed_lines_fail_the_join_and_say_why(rig):
    rig.log("decisions", [decision(n, action_prob=0 if n > 7 else 1) for n in range(10)])
    with pytest.raises(HealthError, match=r"2 of 10 lines \(20.0%\).*\(5.0%\).*action_prob.*file-1, line 9"):
        rig.join()
    assert not rig.state.usable(hours(0))
    rig.join(ignore_checks=["malformed"])
    assert rig.state.usable(hours(0))


@pytest.mark.parametrize(
    "saved",
    [gzip.compress, lambda b: b"\xef\xbb\xbf" + b, lambda b: b.replace(b"\n", b"\r\n\r\n"), bytes.rstrip],
)
def test_files_as_they_are_really_saved(rig, saved):
    stamps = ["2025-03-01T00:10:00Z", "2025-03-01 01:10:00+01:00", "2025-03-01t00:10:00.000z", "1740787800"]
    file = rig.log("decisions", [decision(2**127 + n, timestamp=stamp) for n, stamp in enumerate(stamps)])
    file.replace(saved(file.read()))
    times = {key: row["time_ms"] for key, row in rig.rows(rig.join()).items()}
    assert times == {str(2**127 + n): 1740787800_000 for n in range(4)}


def test_a_gzip_file_that_is_cut_off_is_reported(rig):
    file = rig.log("decisions", [decision(n) for n in range(50)])
    file.replace(gzip.compress(file.read())[:-20])
    with pytest.raises(HealthError, match="file-1"):
        rig.join()


def test_users_text_stays_text(tmp_path):
    odd = "'); DROP TABLE lines; -- \"é\n"
    rig = Rig(tmp_path / "it's [a] *", actions=[odd, "COMBINE"])
    rig.log("decisions", [decision(odd, action=odd)])
    rig.log("rewards", [reward(odd, 7)])
    assert rig.rows(rig.join())[odd]["reward"] == 7


def test_the_id_follows_the_files_that_bear_on_the_window(rig):
    rig.log("decisions", [decision("x")])
    first = rig.join().join.id
    rig.log("decisions", [decision("y", 5 * 3600)], hour=5)
    assert rig.join().join.id == first
    rig.log("rewards", [reward("x", second=1)], hour=7)
    assert rig.join().join.id != first


def test_a_moved_store_finds_its_joins(rig, tmp_path_factory):
    rig.log("decisions", [decision("x")])
    first, moved = rig.join().join.id, tmp_path_factory.mktemp("moved")
    shutil.copytree(rig.folder, moved, dirs_exist_ok=True, copy_function=shutil.copy)
    assert Rig(moved).join().join.id == first
