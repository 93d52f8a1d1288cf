"""Trials as SageMaker training jobs, and in a store that moves to S3."""

import os
from pathlib import Path

import numpy as np
import pytest

from banditflow import TrainModelOperator
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import trial_states
from banditflow.storage.location import Location
from banditflow.store.checkpoints import TrialFolder, TrialProgress
from tests.backends.aws.fakes.sync import Sync
from tests.backends.aws.rig import Instance
from tests.learners.own import scripted, visits_in
from tests.live.airflow import eventually
from tests.rig import Rig, hours
from tests.steps.test_trials import answers, learn, one_trial, shown, undisturbed

pytestmark = pytest.mark.slow


@pytest.fixture
def joined(cloud):
    cloud.configure(name="test").serve(0, events=600), cloud.join()
    return cloud.switch_on("training", training={"spot": True})


def test_a_spot_interruption_resumes_from_the_checkpoint_and_is_no_failure(joined, aws, tmp_path):
    notes = tmp_path / "notes"
    candidate = {
        "name": "one",
        "learner": scripted(notes, script={"4": "wait"}),
        "instance_type": "ml.c5.xlarge",
    }
    task = Instance(TrainModelOperator, joined.configure(trials={"candidates": candidate, "max_failures": 0}))
    assert task.execute() is None
    eventually(lambda: 4 in visits_in(notes) and 3 in shown(joined)["checkpoints"], "a checkpoint in S3")
    assert shown(joined)["state"] == "running"
    [(name, job)] = aws.sagemaker.jobs.items()
    aws.sagemaker.interrupt(name)

    model_id = task.finish()["model_id"]
    assert visits_in(notes) == [1, 2, 3, 4, 4, 5, 6]
    np.testing.assert_array_equal(answers(joined, model_id), undisturbed(joined, tmp_path / "calm"))
    assert (len(aws.sagemaker.jobs), job["ResourceConfig"]["InstanceType"]) == (1, "ml.c5.xlarge")
    assert [shown(joined)[key] for key in ("state", "failures")] == ["terminated", 0]
    assert shown(joined)["checkpoints"][-2:] == [5, 6] and 1 not in shown(joined)["checkpoints"]


def test_checkpoints_keep_out_of_the_way_of_sagemakers_sync(cloud, aws, tmp_path, monkeypatch):
    trial, prefix = TrialFolder(Location.of(str(tmp_path)), "one"), f"s3://{cloud.name}/synced/"
    (folder := Path(trial.synced.path)).mkdir(parents=True)
    sync = Sync(aws, folder, prefix)

    def checkpoint(iteration):
        trial.save(progress := TrialProgress(history=[{}] * iteration), lambda _: None)
        trial.report(progress)
        trial.prune(before=iteration, keep=[iteration])

    def in_s3():
        return [url.removeprefix(prefix)[:6] for url in aws.under(prefix)]

    with monkeypatch.context() as patch:  # the agent comes by while each draft is being written
        patch.setattr(os, "fsync", lambda _: sync.run())
        checkpoint(1)
    assert in_s3() == ["000001"]

    checkpoint(2)
    assert [iteration for iteration, _ in trial.checkpoints()] == [2, 1]  # S3 has only the first
    sync.meanwhile = lambda: checkpoint(3)
    assert sync.run()
    sync.meanwhile = lambda: None
    assert sync.run()
    trial.prune(before=3, keep=[3])
    assert sync.run()
    assert in_s3() == ["000003", "progre"]


def test_a_full_quota_is_no_failure(joined, aws):
    task = Instance(TrainModelOperator, one_trial(joined, "default"))
    aws.fail("CreateTrainingJob", "ResourceLimitExceeded")
    with pytest.raises(Exception, match="takes no job just now"):
        task.execute()
    assert [shown(joined)[key] for key in ("state", "failures")] == ["pending", 0]


def test_a_pause_stops_the_job_and_a_failed_job_leaves_its_traceback(joined, aws, tmp_path):
    notes = tmp_path / "notes"
    one_trial(joined, scripted(notes, script={"3": "wait", "5": "raise"}))
    task = Instance(TrainModelOperator, joined)
    task.execute()
    eventually(lambda: 3 in visits_in(notes) and 2 in shown(joined)["checkpoints"], "a checkpoint in S3")
    trial_states.set_paused(joined.store, "one", True)
    assert task.await_trigger() == {"state": "paused"}
    with pytest.raises(Exception, match="one is paused"):
        task.execute()
    assert [job["TrainingJobStatus"] for job in aws.sagemaker.jobs.values()] == ["Stopped"]

    trial_states.set_paused(joined.store, "one", False)
    task.clear()
    with pytest.raises(Exception, match="the weights diverged"):
        task.finish()
    assert visits_in(notes) == [1, 2, 3, 3, 4, 5]
    assert 'raise ArithmeticError("the weights' in shown(joined)["incidents"][0]["traceback"]


def test_a_store_copied_to_s3_serves_its_live_model_and_resumes_its_trials(cloud, tmp_path):
    notes, local = tmp_path / "notes", Rig(tmp_path / "local", gate=False)
    local.cycle(0), local.serve(1), local.join(hours(1))
    learner = scripted(notes, script={"4": "raise"})
    with pytest.raises(Exception, match="diverged"):
        learn(one_trial(local, learner))
    for file in (local.folder / "store").rglob("*"):
        if file.is_file():
            (cloud.store.root / file.relative_to(local.folder / "store").as_posix()).replace(file)

    decider = Decider(one_trial(cloud.configure(name="test"), learner).store)
    decider.refresh()
    [answer] = decider.decide([DecisionRequest(observation=[1, 0.5], event_id="x")])
    assert (answer["model_id"], answer["action"]) == (local.state.serving.live, "a")
    assert learn(cloud).id == shown(local)["id"]
    assert visits_in(notes) == [1, 2, 3, 4, 4, 5, 6]
