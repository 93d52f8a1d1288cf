"""Tasks that deferred under a release resume under this code.

tests/data/deferred has what that release left behind: its triggers and task state as Airflow keeps them, and
its store, with the output of a SageMaker job that ended during the upgrade.
"""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from banditflow import ModelLiveSensor, TrainModelOperator
from banditflow.airflow.operators.trial_tasks import TrialOperator
from banditflow.steps import deploy
from banditflow.times import now
from tests.backends.aws.rig import CloudRig, Instance
from tests.rig import DATA
from tests.serving.servers import in_thread

pytestmark = pytest.mark.parametrize(
    "release", sorted((DATA / "deferred").iterdir()), ids=lambda path: path.name
)


def revived(kind, cloud, stored, **arguments):
    task = Instance(kind, cloud)
    task.state.update(stored.get("state", {}))
    module, _, name = stored["trigger"].rpartition(".")
    task.trigger = getattr(import_module(module), name)(**stored["arguments"] | arguments)
    return task


def test_a_remote_training_a_paused_trial_and_a_wait_for_the_server_go_on(release, aws, tmp_path):
    tasks = json.loads((release / "tasks.json").read_text())
    cloud = CloudRig(aws, tmp_path, "deferred").configure(learner="vw").switch_on("training")
    for file in filter(lambda path: path.is_file(), (release / "store").rglob("*")):
        aws.write(f"s3://deferred/{file.relative_to(release)}", file.read_bytes())
    job = tasks["train"]["arguments"]["job"]
    aws.sagemaker.jobs[job["name"]] = {"TrainingJobStatus": "Completed"}

    training = revived(TrainModelOperator, cloud, tasks["train"])
    assert (event := training.await_trigger()) == {"state": "succeeded"}
    assert training.execute(tasks["train"]["method"], event)["model_id"] == job["output"]
    assert (aws.requests("CreateTrainingJob"), cloud.jobs()) == ([], ["succeeded"])

    assert revived(TrialOperator, cloud, tasks["trial"]).await_trigger() == {"resumed": True}
    assert callable(getattr(TrialOperator, tasks["trial"]["method"]))

    deploy.force(cloud.store, job["output"], "", "a test")
    with in_thread(cloud.store) as server:
        here = {"server": str(server.base_url), "deadline": now().timestamp() + 60}
        waiting = revived(ModelLiveSensor, cloud, tasks["wait_until_live"], **here)
        assert waiting.execute(tasks["wait_until_live"]["method"], waiting.await_trigger()) == {"revision": 1}


def test_a_new_triggerer_finds_each_stored_path(release):
    paths = [
        task["trigger"].rpartition(".") for task in json.loads((release / "tasks.json").read_text()).values()
    ]
    script = "".join(f"from {module} import {name}\n" for module, _, name in paths)
    script += "from banditflow.airflow.links import RemoteJobLink, ResultLink"
    subprocess.run([sys.executable, "-c", script], check=True)
