"""Trials without Airflow: candidates, checkpoints, stopping, failures, pausing and the choice."""

import shutil
import subprocess
import sys
import tarfile
from datetime import timedelta

import lightgbm
import numpy as np
import pytest
import vowpalwabbit

from banditflow import Contexts, ExportedModel
from banditflow.backends.runner import Runner
from banditflow.config.experiment import trial_configs
from banditflow.errors import ConfigError, DataError, PausedError
from banditflow.jobs.spec import load_spec
from banditflow.jobs.train.spec import TrainSpec
from banditflow.report import page
from banditflow.steps import deploy, evaluate, train, trial_states, trials
from banditflow.steps.options import TrainOptions
from banditflow.store import checkpoints as trial_files
from banditflow.store.checkpoints import TrialFolder
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows
from tests.learners.own import scripted, visits_in
from tests.live.airflow import eventually
from tests.rig import Rig, banditflow, decision, hours, reward, run_cycle
from tests.steps.fields import messages_in

ASKED = Contexts([[n / 5 - 1, 0.5] for n in range(11)], [("a", "b", "c")] * 11, [None] * 11)


@pytest.fixture
def joined(rig):
    rig.serve(0, events=600), rig.join()
    return rig


def one_trial(rig, learner, **rules):
    return rig.configure(trials={"candidates": [{"name": "one", "learner": learner}], **rules})


def learn(rig):
    return train.run(rig.store, TrainOptions())


def shown(rig, label="one"):
    return trial_states.details(rig.store, trial_states.named_trial(rig.store, label))


def answers(rig, model_id):
    return load_model(rig.store.outputs, model_id).probabilities(ASKED)


def attempt(rig, make=None):
    """One try of the only trial, as its task makes it."""
    [trial] = trials.plan(rig.store, TrainOptions()).entrants
    spec = load_spec(rig.store, TrainSpec, trial.spec)
    runner = Runner(rig.store, "task")
    runner.run = make or runner.run
    return trial_states.attempt(rig.store, spec, runner, trial.max_failures)


def undisturbed(rig, folder):
    calm = Rig(folder)
    calm.serve(0, events=600), calm.join()
    return answers(calm, learn(one_trial(calm, scripted(folder / "notes"))).id)


def test_a_grid_spreads_into_labelled_candidates_that_inherit_the_rest(rig):
    candidates = [
        "default",
        {"grid": {"gamma_scale": [10, 20], "max_windows": [24]}, "cpus": 2, "max_failures": -1},
        {"name": "mine", "learner": {"type": "my.module:Mine", "options": {"a": 1}}, "grid": {"depth": [2]}},
    ]
    rig.configure(learner={"type": "vw", "floor": 0.1}, train={"seed": 7}, trials={"candidates": candidates})
    configs = trial_configs(rig.store.experiment)
    assert [config.label for config in configs] == [
        "default",
        "vw gamma_scale=10 max_windows=24",
        "vw gamma_scale=20 max_windows=24",
        "mine depth=2",
    ]
    assert configs[2].settings == {"floor": 0.1, "gamma_scale": 20, "max_windows": 24, "seed": 7}
    assert configs[3].learner.options == {"a": 1, "depth": 2}
    assert [(config.resources.cpus, config.max_failures) for config in configs[:2]] == [(None, 3), (2, -1)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trials": {"candidates": ["vw", {"name": "again", "learner": "vw"}]}}, "settings of 'again' twice"),
        ({"trials": {"candidates": [{"name": "x"}, {"name": "x", "learner": "vw"}]}}, "label 'x' twice"),
        ({"trials": {"candidates": {"learner": "vw", "grid": {"gama_scale": [1]}}}}, "mean 'gamma_scale'"),
        ({"trials": {"candidates": {"grid": {"floor": [0.1, 7]}}}}, "learner.floor is 7"),
        ({"trials": {"candidates": {"grid": {key: list(range(99)) for key in "abcde"}}}}, "at most 64"),
        (
            {"trials": {"candidates": ["default", "lightgbm"]}},
            "candidates.1.learner is.*package.module:Class",
        ),
        ({"trials": {"candidates": ["default", "vw"]}, "split": 1}, "no rows to choose"),
        ({"trials": {"max_failures": -2}}, "trials.max_failures is -2"),
    ],
)
def test_bad_candidates_are_refused_by_name(rig, settings, message):
    with pytest.raises(ConfigError, match=message):
        rig.configure(**settings)


@pytest.mark.slow
def test_the_best_wins_on_rows_that_no_model_learned_and_the_gate_does_not_use(rig, tmp_path):
    broken = {"name": "broken", "learner": scripted(tmp_path / "notes", script={"2": "raise"}, times=99)}
    rig.configure(trials={"candidates": [{"grid": {"floor": [1, 0.01, 0.5]}}, "vw", broken]}).cycle(0)
    rig.serve(1), rig.join(hours(1))
    cycle = trials.plan(rig.store, TrainOptions())
    winner, choice = run_cycle(rig.store)
    labels = {trial.model_id: trial.label for trial in cycle.entrants}
    assert [labels[model_id] for model_id in sorted(choice.rewards, key=choice.rewards.get)[:2]] == [
        "default floor=1",
        "default floor=0.5",
    ]
    assert choice.rewards[winner.id] == max(choice.rewards.values())
    assert messages_in(choice)["without_model"] == {"labels": "broken"}
    assert not any(rig.state.models[model_id].rebuilt_because for model_id in choice.rewards)
    assert rig.state.models[cycle.entrants[3].model_id].parent in rig.state.models

    def rows(parts):
        return set(read_rows(rig.store, parts, 10**6).table["event_id"].to_pylist())

    spec = evaluate.plan(rig.store)
    chosen_on, evidence = rows(cycle.validation.parts), rows(spec.evidence)
    learned = rows(load_spec(rig.store, TrainSpec, cycle.entrants[0].spec).parts)
    assert spec.model_id == winner.id
    assert min(len(chosen_on), len(evidence)) > 40
    assert len(chosen_on) + len(evidence) + len(learned) == len(chosen_on | evidence | learned) == 600

    assert "ArithmeticError: the weights diverged" in page.render(rig.store, "plotly.js")
    assert "Traceback" in page.result(rig.store, cycle.entrants[-1].model_id, "dag")
    assert run_cycle(rig.store) == (winner, choice)


def test_a_candidate_that_cannot_be_imported_fails_alone(joined):
    joined.configure(trials={"candidates": [{"name": "absent", "learner": "no.such:Learner"}, "default"]})
    assert learn(joined).learner == "default"
    assert shown(joined, "absent")["state"] == "error"
    assert "cannot be imported" in shown(joined, "absent")["error"]


@pytest.mark.slow
def test_a_rollback_bars_the_runner_up_until_there_is_new_data(joined):
    joined.configure(trials={"candidates": {"grid": {"floor": [0.01, 0.02]}}}, gate=False)
    deploy.force(joined.store, learn(joined).id, "", "a test")
    deploy.rollback(joined.store, deploy.UNIFORM, "worse", "a test")
    assert evaluate.plan(joined.store, learn(joined).id).barred.code == "barred_rolled_back"
    joined.serve(1), joined.join(hours(1))
    assert not evaluate.plan(joined.store, learn(joined).id).barred


def test_stopping_rules_cost_vowpal_wabbit_neither_rows_nor_its_parent(joined):
    parent = learn(joined.configure(learner="vw"))
    joined.serve(1, events=600), joined.join(hours(1))
    model = learn(one_trial(joined, "vw", stop={"iterations": 1}, checkpoints={"by": "seconds"}))
    assert model.parent == parent.id
    assert shown(joined)["history"][shown(joined)["kept"] - 1]["rows"] == model.rows


def test_a_service_that_takes_no_job_costs_no_failure(joined):
    def refused(spec):
        raise trial_states.UnavailableError("at its quota")

    one_trial(joined, "default", max_failures=0)
    for _ in range(trial_states.MAX_INTERRUPTIONS_AT_CHECKPOINT + 2):
        with pytest.raises(trial_states.UnavailableError):
            attempt(joined, refused)
    assert [shown(joined)[key] for key in ("state", "failures", "error")] == ["pending", 0, "at its quota"]


def test_a_paused_trial_stays_listed_and_resumable_behind_newer_cycles(joined, monkeypatch):
    monkeypatch.setattr("banditflow.store.ledger.state.KEPT_RECORDS", 1)
    trials.plan(one_trial(joined, "default").store, TrainOptions())
    paused = trial_states.set_paused(joined.store, "one", True)
    joined.serve(1), joined.join(hours(1)), learn(joined)
    assert [trial["state"] for trial in trial_states.latest(joined.store, joined.state, 1)] == [
        "paused",
        "terminated",
    ]
    assert trial_states.set_paused(joined.store, "one", False).id == paused.id


def test_a_cycle_fails_when_every_trial_does(joined, tmp_path):
    one_trial(joined, scripted(tmp_path / "notes", script={"1": "raise"}))
    with pytest.raises(DataError, match=r"No trial has made a model. one: ArithmeticError"):
        learn(joined)


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.slow
def test_a_killed_trial_resumes_in_a_copied_store_and_predicts_the_same(joined, tmp_path, damaged, caplog):
    notes = tmp_path / "notes"
    one_trial(joined, scripted(notes, script={"5": "die"}))
    assert banditflow("train", joined.config, check=False, process=True).returncode == -9
    shutil.move(joined.folder / "store", tmp_path / "moved" / "store")
    moved = one_trial(Rig(tmp_path / "moved"), scripted(notes, script={"5": "die"}))
    assert shown(moved)["checkpoints"] == [3, 4]
    if damaged:
        [(_, latest), _] = TrialFolder(moved.store.root, shown(moved)["id"]).checkpoints()
        latest.replace(latest.read()[:-5000])

    model = learn(moved)
    assert visits_in(notes) == [1, 2, 3, 4, 5, *[4] * damaged, 5, 6]
    assert ("checkpoint of iteration 4 is damaged" in caplog.text) == damaged
    np.testing.assert_array_equal(answers(moved, model.id), undisturbed(moved, tmp_path / "calm"))
    details = shown(moved)
    assert (details["state"], details["iterations"], details["failures"], details["interruptions"]) == (
        "terminated",
        6,
        0,
        1,
    )


@pytest.mark.slow
def test_a_running_trial_whose_worker_is_gone_shows_as_pending(joined, tmp_path, monkeypatch):
    notes = tmp_path / "notes"
    one_trial(joined, scripted(notes, script={"2": "wait"}))
    with subprocess.Popen([sys.executable, "-m", "banditflow", "train", joined.config]) as worker:
        eventually(lambda: 2 in visits_in(notes), "the second iteration")
        assert shown(joined)["state"] == "running"
        worker.kill()
    monkeypatch.setattr(trial_files, "HEARTBEAT_TIMEOUT", timedelta(0))
    assert shown(joined)["state"] == "pending"


def test_vowpal_wabbit_stopped_between_slices_ends_the_same(joined, tmp_path, monkeypatch):
    shutil.copytree(joined.folder / "store", tmp_path / "calm" / "store")
    calm, joined = one_trial(Rig(tmp_path / "calm"), "vw"), one_trial(joined, "vw")
    with monkeypatch.context() as patch:
        patch.setattr(joined.store, "is_paused", lambda _: shown(joined)["iterations"] == 2)
        with pytest.raises(PausedError):
            attempt(joined)
    np.testing.assert_array_equal(answers(joined, learn(joined).id), answers(calm, learn(calm).id))
    assert shown(joined)["iterations"] == 4


def test_the_best_checkpoints_are_kept_and_the_best_becomes_the_model(joined, tmp_path):
    metrics = {"loss": [5, 4, 0, 1, 9, 2, 0, 8, 7], "score": [1, 2, 3, 4, 5, 6, 7, 8, 0]}
    one_trial(
        joined, scripted(tmp_path / "notes", epochs=9, say=metrics), checkpoints={"every": 2, "by": "loss"}
    )
    best, details = learn(joined), shown(joined)
    assert (details["checkpoints"], details["kept"]) == ([4, 6, 9], 4)
    assert details["metrics"]["loss"] == {"last": 7, "best": 0, "mean": 4}
    assert details["metrics"]["score"] == {"last": 0, "best": 8, "mean": 4}
    shorter = learn(one_trial(joined, scripted(tmp_path / "notes", epochs=4)))
    np.testing.assert_array_equal(answers(joined, best.id), answers(joined, shorter.id))


@pytest.mark.parametrize(
    ("stop", "iterations", "reason"),
    [
        ({}, 6, "the learner was done"),
        ({"iterations": 2}, 2, "it reached iteration 2"),
        ({"time": 0}, 1, "it had trained for"),
        ({"at_least": {"score": 3}}, 3, "score reached 3"),
        ({"at_most": {"loss": 2, "unreported": 1}}, 5, "loss reached 2"),
        ({"at_least": {"reward": 0.6}}, 1, "reward reached 0.6"),
    ],
)
def test_stopping(joined, tmp_path, stop, iterations, reason, caplog):
    metrics = {"loss": [6, "nan", 4, 3, 2, 1], "score": [1, 2, 3, 4, 5, 6]}
    learn(one_trial(joined, scripted(tmp_path / "notes", say=metrics), stop=stop))
    assert visits_in(tmp_path / "notes") == list(range(1, iterations + 1))
    assert reason in shown(joined)["stopped_because"]
    assert ("'unreported'" in caplog.text) == ("at_most" in stop)


@pytest.mark.parametrize(("max_failures", "state"), [(1, "error"), (2, "terminated"), (-1, "terminated")])
def test_failures_are_retried_up_to_the_limit_and_each_traceback_is_kept(
    joined, tmp_path, max_failures, state
):
    one_trial(joined, scripted(tmp_path / "notes", script={"3": "raise"}, times=2), max_failures=max_failures)
    with pytest.raises(ArithmeticError):
        attempt(joined)
    assert shown(joined)["state"] == "pending"
    with pytest.raises(DataError if state == "error" else ArithmeticError):
        attempt(joined)
    if state != "error":
        attempt(joined)
    details = shown(joined)
    assert (details["state"], details["failures"]) == (state, 2)
    assert ['raise ArithmeticError("the' in incident["traceback"] for incident in details["incidents"]] == [
        True
    ] * 2
    assert visits_in(tmp_path / "notes")[:4] == [1, 2, 3, 3]


def test_preemptions_do_not_count_unless_they_come_without_progress(joined):
    def preempted(spec):
        raise trial_states.PreemptedError("the node is gone")

    one_trial(joined, "default", max_failures=0)
    for _ in range(trial_states.MAX_INTERRUPTIONS_AT_CHECKPOINT):
        with pytest.raises(trial_states.PreemptedError):
            attempt(joined, preempted)
    assert (shown(joined)["state"], shown(joined)["failures"]) == ("pending", 0)
    with pytest.raises(DataError, match="given up"):
        attempt(joined, preempted)


@pytest.mark.slow
def test_pausing_from_the_command_line_checkpoints_and_resuming_goes_on(joined, tmp_path):
    notes = tmp_path / "notes"
    one_trial(joined, scripted(notes, script={"3": "wait"}), checkpoints={"every": 5})
    command = [sys.executable, "-m", "banditflow", "train", joined.config]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        eventually(lambda: 3 in visits_in(notes), "the third iteration")
        assert banditflow("trials", joined.config, "--pause", "one")["state"] == "paused"
        (notes / "go").touch()
        assert "one is paused" in worker.communicate()[1]
    assert shown(joined)["checkpoints"] == [3]
    trial_states.set_paused(joined.store, "one", False)
    learn(joined)
    assert visits_in(notes) == [1, 2, 3, 4, 5, 6]
    [listed] = banditflow("trials", joined.config)["trials"]
    assert (listed["state"], listed["winner"], listed["interruptions"]) == ("terminated", True, 0)
    with pytest.raises(ConfigError, match="has ended as terminated"):
        trial_states.set_paused(joined.store, "one", True)


@pytest.mark.slow
def test_an_export_answers_without_its_store_and_its_files_are_native(rig, tmp_path):
    random = np.random.default_rng(0)
    # A step too small for a smooth model to see takes trees.
    seen = [(n, [random.uniform(), [1, 1.001, 7][n // 2 % 3]], "ab"[n % 2]) for n in range(4000)]
    rig.log("decisions", [decision(n, observation=x, action=action) for n, x, action in seen])
    rig.log("rewards", [reward(n) for n, x, action in seen if (x[1] == 1) == (action == "a")])
    rig.join()
    expected = {}
    for learner in ("default", "vw"):
        model = learn(rig.configure(learner=learner))
        deploy.force(rig.store, model.id, "", learner)
        banditflow("export", rig.config, "--output", tmp_path / f"{learner}.tar.gz")
        expected[learner] = dict(zip("abc", answers(rig, model.id)[7], strict=True))
    shutil.rmtree(rig.folder / "store")
    for learner, probabilities in expected.items():
        exported = ExportedModel(tmp_path / f"{learner}.tar.gz")
        assert exported.probabilities(ASKED.observations[7]) == pytest.approx(probabilities)
        assert exported.probabilities(np.array(ASKED.observations[7])) == pytest.approx(probabilities)
        with tarfile.open(tmp_path / f"{learner}.tar.gz") as archive:
            archive.extractall(tmp_path / learner, filter="data")
    assert lightgbm.Booster(model_file=tmp_path / "default/model/trees.txt").num_trees() > 0
    native = vowpalwabbit.Workspace(arg_list=["--quiet", "-i", str(tmp_path / "vw/model/vw.model")])
    assert sum(native.predict(["shared |s x0:1", "|a one", "|a other"])) == pytest.approx(1)
    with pytest.raises(DataError, match="not a whole archive"):
        ExportedModel(rig.config)
