"""The commands, as a user runs them."""

import gzip
import json
import os
import random
import socket
import subprocess
import sys

import pytest

from banditflow.config.experiment import Experiment
from banditflow.demo import home
from banditflow.demo.world import World
from banditflow.errors import ConfigError, DataError
from banditflow.evaluation.estimators import estimate
from banditflow.importers.estimates import read_logged
from tests.rig import START, banditflow, hours

LOGGED = """\
action,action_prob,reward,target_prob_1,target_prob_2,predicted_reward_1,predicted_reward_2
1,0.5,1,1,0,0.5,0.25
2,0.25,0,0.5,0.5,0.5,0.25
"""


@pytest.mark.skipif("BANDITFLOW_DEMO" not in os.environ, reason="needs .ci/suites/wheels.sh")
def test_the_demo_learns_through_the_real_dag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = banditflow("demo", process=True)
    rewards = [window["reward"] for window in answer["windows"]]
    assert answer["windows"][0]["verdict"] == "promote"
    assert rewards[0] < 0.2 and rewards[3] > 0.93 and rewards[-1] >= 0.95, rewards
    status = banditflow("status", answer["config"])
    assert (len(status["windows"]), status["condition"]) == (6, "ok")


def test_the_demo_leaves_other_peoples_folders_alone(tmp_path):
    (tmp_path / "dags").mkdir()
    done = banditflow("demo", "--home", tmp_path, check=False)
    assert (done.returncode, "Choose another --home" in done.stderr) == (1, True)


def test_a_home_that_cannot_be_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch(), (tmp_path / "loop").symlink_to("loop")
    for name in ("file", "loop"):
        with pytest.raises(ConfigError, match=f"{name}.* Choose another folder"):
            home.Home(tmp_path / name, "demo")


@pytest.mark.slow
def test_a_port_in_use_is_named_with_the_remedy(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "banditflow", "serve", rig.config, "--port", port]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, port in done.stderr, "another --port" in done.stderr) == (1, True, True)


def test_init_writes_an_experiment_and_overwrites_nothing(tmp_path):
    config = banditflow("init", tmp_path, "--name", "emails")["config"]
    assert Experiment.load(config).name == "emails"
    assert "exists already" in banditflow("init", tmp_path, "--name", "emails", check=False).stderr


@pytest.mark.parametrize("name", ["2025", "no", "1.10", "null", "2025-03-01"])
def test_init_keeps_a_name_that_yaml_would_read_as_something_else(tmp_path, name):
    assert Experiment.load(home.init(tmp_path, name)[0]).name == name


@pytest.mark.slow
def test_one_step_at_a_time(rig):
    rig.configure(gate=False).serve(0)
    assert banditflow("join", rig.config)["rows"] == 300
    first = banditflow("train", rig.config)["model_id"]
    assert banditflow("evaluate", rig.config)["verdict"] == "promote"
    assert banditflow("deploy", rig.config)["live_model_id"] == first
    second = banditflow("train", rig.config, "--split", 1)["model_id"]
    assert banditflow("deploy", rig.config, "--model", second, "--force")["live_model_id"] == second
    assert banditflow("rollback", rig.config)["live_model_id"] == first
    assert banditflow("freeze", rig.config)["frozen"]
    banditflow("exclude", rig.config, "--start", START, "--end", hours(0).end, "--reason", "[bold]bots")
    shown = subprocess.run(
        [sys.executable, "-m", "banditflow", "status", rig.config], capture_output=True, text=True
    )
    assert "serves #1 (frozen)" in shown.stdout
    assert "[bold]bots" in shown.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "no healthy joined data"),
        (["deploy", "--model", "../x"], "has no model '../x'"),
        (["join", "--start", "01/03/2025"], "start: '01/03/2025' is not a time"),
    ],
)
def test_an_error_is_one_line_and_a_non_zero_exit(rig, arguments, message):
    done = banditflow(arguments[0], rig.config, *arguments[1:], check=False)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert message in done.stderr


@pytest.mark.slow
def test_simulate_learns_any_labelled_file_and_repeats_by_seed(rig):
    draws = random.Random(0)
    rows = [f"{colour},{draws.random()},is {colour}" for colour in draws.choices(["red", "dark blue"], k=200)]
    (data := rig.folder / "data.csv.gz").write_bytes(
        gzip.compress("\n".join(["Colour,noise,Label", *rows]).encode())
    )
    arguments = ["simulate", data, "--windows", 3, "--events", 200, "--no-gate", "--config", rig.config]
    answer = banditflow(*arguments, "--click-rates", "0.1,0.9")
    assert answer["regret"] < 0.1
    assert answer["regret"] == banditflow(*arguments, "--click-rates", "0.1,0.9")["regret"]
    assert not (rig.folder / "store").exists()


def test_a_numeric_column_does_not_quietly_become_categories(tmp_path):
    (data := tmp_path / "data.csv").write_text('x,label\n"1,300.25",a\n#DIV/0!,b\n?,b\n')
    world = World(data, seed=0)
    assert {world.arrive()[0][0] for _ in range(3)} == {1300.25, None}
    data.write_text("x,label\n" + "1,a\n" * 20 + "about 3,b\n")
    with pytest.raises(DataError, match="line 22: x is 'about 3'"):
        World(data, seed=0)


def test_estimate_matches_open_bandit_pipeline(reference):
    expected = json.loads((reference / "ope" / "satellite.expected.json").read_text())
    answer = banditflow("estimate", reference / "ope" / "satellite.csv.gz")
    for name in ("ips", "snips", "dm", "dr", "sndr"):
        assert answer[name]["value"] == pytest.approx(expected[name], abs=1e-9)
        assert answer[name]["low"] < answer[name]["value"] < answer[name]["high"]


@pytest.mark.parametrize(
    "text",
    [
        LOGGED,
        LOGGED.replace(",", ";").replace(".", ","),
        "\ufeffLogged clicks, March\r\n\r\n" + LOGGED.upper().replace("_", " ").replace("\n", "\r\n,,\r\n"),
    ],
)
def test_estimates_worked_by_hand_from_files_as_they_are_saved(tmp_path, text):
    (tmp_path / "log.csv").write_bytes(text.encode())
    values = {name: interval.value for name, interval in estimate(*read_logged(tmp_path / "log.csv")).items()}
    assert values == {"ips": 1, "snips": 0.5, "dm": 0.4375, "dr": 0.6875, "sndr": 0.5625}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2,0.25,0", "2,0,0", "line 3: action_prob is 0"),
        ("2,0.25,0", "3,0.25,0", "line 3: action is '3'"),
        ("1,1,0,", "1,1,1,", "line 2: the target probabilities sum to 2"),
        (",reward,", ",click,", "no header row with the column reward"),
    ],
)
def test_a_bad_value_in_a_logged_file_is_named(tmp_path, old, new, message):
    (tmp_path / "log.csv").write_text(LOGGED.replace(old, new))
    with pytest.raises(DataError, match=message):
        read_logged(tmp_path / "log.csv")
