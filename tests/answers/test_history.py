"""History: its rows, what_if, and how its results print."""

import random
import subprocess
import sys

import numpy as np
import pytest
import yaml

from banditflow import BanditflowError, History, Simulation
from banditflow.errors import ConfigError, DataError, NoRowsError
from banditflow.history.rows import usable_rows
from banditflow.monitoring.parts import KnownParts
from banditflow.steps import deploy, monitor
from banditflow.store.reading import read_rows
from banditflow.store.sources import source_of, source_of_import
from tests.answers.test_lift import explored, join
from tests.rig import banditflow, by_sign, decision, hours, reward

pytestmark = pytest.mark.slow


def test_rows_hold_each_decision_once_with_its_features_as_columns(rig):
    observations = [{"age": 41, "user": {"city": "Oslo"}, "reward": "gold", "tags": [1, 2]}, {"age": "old"}]
    lines = [decision(f"e{n}", 1800 * n + 1.5, observation=seen) for n, seen in enumerate(observations)]
    rig.log("decisions", lines), rig.join(hours(0, 2))
    rig.log("rewards", [reward("e0", 3, 5)]), rig.join(hours(0))  # supersedes half of the first join
    export = rig.folder / "export.csv"
    export.write_text(
        "event_id,timestamp,action,action_prob,reward,age\n"
        f"e0,{lines[0]['timestamp']},a,0.5,3,41\nearlier,{lines[0]['timestamp'] - 9},b,0.5,7,20.5\n"
    )
    banditflow("import", rig.config, export)
    deploy.exclude(rig.store, hours(0.4, 1), "a bug")

    rows = History(rig.config).rows()
    assert rows.select(
        ["event_id", "reward", "age", "user.city", "observation.reward", "tags", "left_out"]
    ).to_pydict() == {
        "event_id": ["earlier", "e0", "e1"],
        "reward": [7, 3, 0],
        "age": ["20.5", "41", "old"],
        "user.city": [None, "Oslo", None],
        "observation.reward": [None, "gold", None],
        "tags": [None, [1, 2], None],
        "left_out": [None, None, "excluded"],
    }
    assert rows["time"][1].as_py().timestamp() == lines[0]["timestamp"] and rows["actions"][1].as_py() == [
        "a",
        "b",
        "c",
    ]
    assert History(rig.config).rows(start=hours(0).start, end="2025-03-01T00:10")["event_id"].to_pylist() == [
        "e0"
    ]
    assert len(History(rig.config).rows(start="2030-01-01")) == 0


def test_a_reward_with_an_open_part_is_null(rig):
    rig.configure(rewards={"parts": {"order": {"wait": "2d", "weight": 10}}}).clock.time = hours(3).start
    rig.log("rewards", [reward("0-0", 2, 500, metric="order")])
    join(rig, 0, [{}], [1])
    assert History(rig.config).rows().select(["reward", "metric.order"]).to_pylist() == [
        {"reward": None, "metric.order": None}
    ]
    with pytest.raises(NoRowsError, match="parts"):
        History(rig.config).what_if(lambda *_: "a")
    rig.clock.time = hours(100).start
    rig.join(hours(0))
    assert History(rig.config).rows().select(["reward", "metric.order"]).to_pylist() == [
        {"reward": 21, "metric.order": 2}
    ]


def test_an_import_without_times_repeats_no_decision_whose_reward_has_parts(rig):
    rig.configure(rewards={"parts": {"order": {"wait": "2d", "weight": 10}}}).clock.time = hours(3).start
    rig.log("rewards", [reward(f"0-{n}", 2, 500, metric="order") for n in range(4)])
    join(rig, 0, [{"observation": {"age": n}} for n in range(4)], [1] * 4)
    export = rig.folder / "export.csv"
    export.write_text(
        "event_id,action,action_prob,reward,age\n" + "".join(f"0-{n},a,0.5,1,{n}\n" for n in range(5))
    )
    banditflow("import", rig.config, export)
    rewards = History(rig.config).rows().select(["reward", "plain_reward"]).to_pydict()
    assert rewards == {"reward": [None] * 5, "plain_reward": [1] * 5}
    rig.clock.time = hours(100).start
    rig.join(hours(0))
    assert History(rig.config).rows()["reward"].to_pylist() == [None, 21, 21, 21, 21]
    sources = [*map(source_of, rig.state.timeline), *map(source_of_import, rig.state.imports.values())]
    parts = KnownParts(rig.store.experiment, rig.state).ranges(source.row_range() for source in sources)
    assert len(read_rows(rig.store, parts, 100)) == 5


def test_no_value_of_a_feature_is_changed_or_lost(rig):
    observations = [{"flag": 1.5, "a": {"b": 1}, "a.b": 2}, {"flag": True}]
    join(rig, 0, [{"observation": seen} for seen in observations], [1, 1])
    features = History(rig.config).rows().select(["flag", "a.b", "observation.a.b"]).to_pydict()
    assert features == {"flag": ["1.5", "true"], "a.b": [1, None], "observation.a.b": [2, None]}


def test_what_if_samples_from_every_window_of_a_long_history(rig, monkeypatch):
    levels = [0, 0, 12, 0, 0, 0]
    for hour, level in enumerate(levels):
        lines, paid = explored(200, 1 / 3, hour)
        join(rig, hour, lines, [value + level for value in paid])
    monkeypatch.setattr("banditflow.history.what_if.MAX_ROWS", 200)
    monkeypatch.setattr("banditflow.store.sampling.SCANNED_PER_KEPT", 1)
    monkeypatch.setattr(usable_rows, "__defaults__", (200,))
    estimate = History(rig.config).what_if(lambda *_: "a").reward
    assert estimate.low < 6 + np.mean(levels) < estimate.high


def test_what_if_takes_an_action_or_probabilities_and_refuses_anything_else(rig):
    rig.serve(0, events=600), rig.join()
    history = History(rig.config)
    best = history.what_if(lambda seen, _: "a" if seen[0] > 0 else "b")
    assert best.is_reliable and best.reward.low > 0.9 and best.gain.low < 2 / 3 < best.gain.high
    uniform = history.what_if(lambda _, actions: dict.fromkeys(actions, 1 / 3))
    assert (
        uniform.reward.value == pytest.approx(uniform.logged, abs=0.01)
        and uniform.gain.low < 0 < uniform.gain.high
    )
    for answer in (
        "z",
        None,
        {"a": 0.5},
        {"a": 2, "b": -1},
        {"a": 0.5, "z": 0.5},
        {"a": "all"},
        {"a": np.nan},
    ):
        with pytest.raises(ConfigError, match="The rule returned"):
            history.what_if(lambda *_, answer=answer: answer)


@pytest.mark.parametrize("fields", [{}, {"action_probs": None}])
def test_the_logs_do_not_vouch_for_an_action_that_they_never_took(rig, fields):
    lines, _ = explored(300, 0)
    join(rig, 0, [line | fields for line in lines], [n % 2 for n in range(300)])
    guess = History(rig.config).what_if(lambda *_: "b")
    assert (guess.is_reliable, guess.unsupported, guess.reward.low, guess.reward.high) == (False, 1, 0, 1)
    assert History(rig.config).what_if(lambda *_: "a").is_reliable


def test_slates_are_refused(rig):
    slate = [{"action": "a", "action_prob": 0.5}, {"action": "b", "action_prob": 0.5}]
    join(rig, 0, [{"slate": slate}], [1])
    with pytest.raises(DataError, match="slates"):
        History(rig.config).what_if(lambda *_: "a")


def test_a_simulation_has_a_history_whose_results_show_users_text_as_text(rig):
    draws = random.Random(0)
    with Simulation(rig.configure(actions=3).config) as loop:
        for _ in range(2):
            for _ in range(200):
                made = loop.decide({"group": draws.choice(["<b>", "x"])})
                loop.reward(made.event_id, int(made.action == 2))
            loop.end_window()
        history = loop.history
        assert len(history.rows()) == 400 and "2 windows" in repr(history)
        assert history.what_if(lambda _, actions: actions[0] + 1).reward.value > 0.9
        lift = history.lift(by="group")
        assert "&lt;b&gt;" in lift._repr_html_() and "<b>" not in lift._repr_html_() and "<b>" in repr(lift)
    with pytest.raises(BanditflowError, match="closed"):
        history.rows()


def test_history_loads_no_airflow(rig):
    rig.serve(0, events=30), rig.join()
    code = "import sys, banditflow; banditflow.History(sys.argv[1]).rows(); exit('airflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, rig.config], check=True)


def test_compare_ranks_several_files(rig):
    rig.serve(0, events=1500, pay=by_sign), rig.join()
    files = {"wary.yaml": 0.5, "blind.yaml": 1, "keen.yaml": 0.002}
    for name, floor in files.items():
        (rig.folder / name).write_text(
            yaml.safe_dump({"name": "x", "store": "x", "learner": {"floor": floor}})
        )
    answer = banditflow("compare", rig.config, *(rig.folder / name for name in files))
    assert [entry["name"] for entry in answer["ranking"]] == ["keen.yaml", "wary.yaml", "blind.yaml"]
    assert answer["gain"] == answer["ranking"][0]["gain"]
    assert "only files" in banditflow("compare", rig.config, rig.config, 1, check=False).stderr


def test_history_reads_a_bucket_and_writes_nothing_to_it(cloud):
    rig = cloud.configure(aws={})
    join(rig, 0, *explored(300, 0.2))
    files, history = rig.store.root.files(), History(rig.config)
    assert len(history.rows()) == 300 and history.lift().total.low > 0
    assert history.what_if(lambda *_: "a").reward.value == pytest.approx(6, abs=0.1)
    assert rig.store.root.files() == files
    monitor.run(rig.store)
    assert History(rig.config).lift() == history.lift(start=hours(0).start)


@pytest.mark.parametrize(("units", "effective"), [(30, 15), (600, 300)])
def test_the_rows_of_a_unit_that_keeps_its_action_count_as_one(rig, units, effective):
    lines = [
        {"unit_id": f"user-{n % units}", "actions": ["a", "b"], "action": "ab"[n % 2]} for n in range(600)
    ]
    join(rig, 0, lines, [n % units % 3 for n in range(600)])
    estimate = History(rig.config).what_if(lambda *_: "a")
    assert (estimate.effective_rows, estimate.is_reliable) == (effective, effective > 20)
