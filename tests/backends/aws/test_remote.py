"""The life of a remote job, through every way that it or its task can go wrong."""

import asyncio
import json
import logging
import re
import threading
from datetime import timedelta

import certifi
import pytest
from botocore.exceptions import ClientError

from banditflow import EvaluateModelOperator, JoinRewardsOperator, TrainModelOperator
from banditflow.airflow import task_runner
from banditflow.airflow.triggers import RemoteJob
from banditflow.backends.service import JobError
from banditflow.errors import ConfigError, DataError
from banditflow.jobs.train.spec import TrainSpec
from banditflow.steps import evaluate, join_plan, train_plan
from banditflow.steps.options import JoinOptions, TrainOptions
from banditflow.store.outputs import Outputs
from tests.backends.aws.fakes.sagemaker import BROKEN_IMAGE
from tests.backends.aws.rig import Instance, TaskState
from tests.live.airflow import eventually
from tests.rig import START, decision, hours, reward

pytestmark = pytest.mark.slow

HOUR_0 = {"start": hours(0).start, "end": hours(0).end}


class Training:
    def __init__(self, cloud):
        cloud.serve(0, events=60), cloud.join()
        self.cloud, self.fake = cloud.switch_on("training"), cloud.aws.sagemaker
        self.part, self.describe, self.submit = "training", "DescribeTrainingJob", "CreateTrainingJob"

    def task(self, **arguments):
        return Instance(TrainModelOperator, self.cloud, **arguments)

    def states(self):
        words = {"InProgress": "running", "Completed": "done", "Stopped": "cancelled", "Failed": "failed"}
        return [words[job["TrainingJobStatus"]] for job in self.fake.jobs.values()]


class Joining:
    def __init__(self, cloud):
        cloud.log("decisions", [decision(1)])
        join_plan.plan_range(
            cloud.store, JoinOptions(hours(0))
        )  # so that no query need find the file's times
        self.cloud, self.fake = cloud.switch_on("athena"), cloud.aws.athena
        self.part, self.describe, self.submit = "athena", "GetQueryExecution", "StartQueryExecution"

    def task(self, **arguments):
        return Instance(JoinRewardsOperator, self.cloud, **HOUR_0, **arguments)

    def states(self):
        words = {"SUCCEEDED": "done", "CANCELLED": "cancelled", "FAILED": "failed"}
        return [words.get(query["Status"]["State"], "running") for query in self.fake.queries.values()]


def held(step):
    step.fake.proceed.clear()
    return step


@pytest.fixture(params=[Training, Joining])
def step(request, cloud):
    """A step whose remote jobs stay in progress until a test lets them proceed."""
    return held(request.param(cloud))


@pytest.fixture
def training(cloud):
    return held(Training(cloud))


@pytest.fixture
def joining(cloud):
    return held(Joining(cloud))


class Killed(BaseException):
    pass


def test_a_crash_before_the_job_is_recorded_and_a_dead_trigger_leave_one_job(step, aws, monkeypatch):
    task = step.task()

    def die_once_submitted(state, key, value):
        if aws.requests(step.submit):
            raise Killed
        dict.__setitem__(state, key, value)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(TaskState, "set", die_once_submitted)
        task.execute()
    assert (step.states(), step.cloud.jobs()) == (["running"], [])

    assert task.execute() is None
    aws.fail(step.describe, "ExpiredTokenException")
    with pytest.raises(ClientError, match="ExpiredToken"):
        task.await_trigger()
    assert task.execute() is None
    assert (step.states(), step.cloud.jobs()) == (["running"], ["running"])

    step.fake.proceed.set()
    assert task.await_trigger() == {"state": "succeeded"}
    assert task.execute()["rows"] > 0
    assert (step.states(), step.cloud.jobs()) == (["done"], ["succeeded"])
    assert re.match(r"https://console\.aws\.amazon\.com/\w+/home\?region=us-east-1#/", task.xcom["job_url"])


def test_a_crash_just_after_publishing_leaves_one_job(joining, monkeypatch):
    task, publish = joining.task(), Outputs.publish
    joining.fake.proceed.set()

    def publish_and_die(*arguments, **named):
        publish(*arguments, **named)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Outputs, "publish", publish_and_die)
        task.finish()
    assert task.execute()["rows"] == 1
    assert (joining.states(), joining.cloud.jobs()) == (["done"], ["succeeded"])


def test_a_clear_cancels_its_own_job_and_no_other(step):
    cleared, neighbour = step.task(), step.task()
    cleared.execute(), neighbour.execute()
    old_trigger = cleared.trigger
    cleared.clear()
    cleared.execute()  # Airflow starts the new try before it tells the old trigger
    asyncio.run(old_trigger.on_kill())
    assert step.states() == ["cancelled", "running", "running"]

    asyncio.run(neighbour.trigger.on_kill())  # as when it is marked failed
    assert step.states() == ["cancelled", "cancelled", "running"]
    assert step.cloud.jobs() == ["stopped", "stopped", "running"]


def test_the_deadline_cancels_the_job_and_the_retry_is_a_new_attempt(step):
    task = step.task(execution_timeout=timedelta(seconds=1.5))
    with pytest.raises(JobError, match="ran past its timeout"):
        task.finish()
    assert (step.states(), step.cloud.jobs()) == (["cancelled"], ["failed"])
    del task.arguments["execution_timeout"]  # a busy machine would miss it again
    task.execute()
    assert step.states() == ["cancelled", "running"]
    assert task.trigger.job["name"].endswith("-2")


def test_throttling_and_outages_are_not_failures(joining, aws):
    task = joining.task()
    aws.fail(joining.submit, "TooManyRequestsException")
    with pytest.raises(ClientError):
        task.execute()
    aws.fail(joining.describe, "ThrottlingException")
    aws.fail(joining.describe, "InternalServerException", status=500)
    joining.fake.proceed.set()
    assert task.finish()["rows"] == 1
    assert joining.states() == ["done"]
    assert task.state["job"]["value"]["attempt"] == 1


def test_a_job_that_is_slow_to_appear_is_awaited_and_one_that_never_does_is_a_failure(training, monkeypatch):
    monkeypatch.setattr(task_runner, "APPEAR_SECONDS", 2)
    monkeypatch.setattr(training.fake, "create_training_job", lambda **_: None)
    task = training.task()
    assert task.execute() is None
    with pytest.raises(JobError, match="never appeared"):
        task.finish()


@pytest.mark.parametrize(
    ("state", "phase", "more", "reason"),
    [
        ("Stopped", "MaxRuntimeExceeded", {}, r"ended as Stopped \(MaxRuntimeExceeded\)"),
        ("Failed", "Failed", {"FailureReason": "CapacityError: no instance"}, "CapacityError: no instance"),
    ],
)
def test_a_job_that_ends_badly_fails_the_task_with_its_reason(training, state, phase, more, reason):
    task = training.task()
    task.execute()
    [name] = training.fake.jobs
    training.fake.end(name, "InProgress", "Interrupted")
    assert task.execute() is None
    training.fake.end(name, state, phase, **more)
    with pytest.raises(JobError, match=reason):
        task.finish()
    assert re.search(reason, training.cloud.state.jobs[name].error)


def test_the_jobs_last_lines_reach_the_task_log(training, caplog):
    training.cloud.switch_on(image=BROKEN_IMAGE), training.fake.proceed.set()
    with caplog.at_level(logging.ERROR), pytest.raises(JobError, match="exit code: 1"):
        training.task().finish()
    assert "no such program" in caplog.text


def test_damaged_data_is_not_retried(training):
    cloud = training.cloud
    rows = cloud.store.outputs.get(cloud.state.timeline[0].join.id).path("rows.parquet")
    (cloud.store.root / rows).replace(b"torn"), training.fake.proceed.set()
    with pytest.raises(DataError, match=r"rows\.parquet cannot be read"):
        training.task().finish()


def test_athena_says_whether_a_failed_query_is_worth_a_retry(joining):
    joining.fake.failures += [ConnectionError("INTERNAL_ERROR"), ValueError("HIVE_BAD_DATA")]
    task = joining.task()
    joining.fake.proceed.set()
    with pytest.raises(JobError, match="INTERNAL_ERROR"):
        task.finish()
    with pytest.raises(DataError, match="HIVE_BAD_DATA"):
        task.finish()
    assert task.finish()["rows"] == 1
    assert joining.states() == ["failed", "failed", "done"]


def test_a_task_with_several_windows_joins_each_once(cloud, aws):
    for hour in range(3):
        cloud.log("decisions", [decision(hour, hour * 3600 + 1800)], hour)
    task = Instance(JoinRewardsOperator, cloud.switch_on("athena"), start=START, end=hours(2).end)
    assert task.finish()["rows"] == 3
    assert (len(aws.athena.joins), cloud.jobs()) == (3, ["succeeded"] * 4)  # one finds the times


def test_without_deferring_the_task_waits_and_cancels_when_it_is_killed(joining):
    task = joining.task(deferrable=False)

    def kill():
        eventually(lambda: hasattr(task, "operator") and task.operator.waiting_for, "the job")
        task.operator.on_kill()

    threading.Thread(target=kill).start()
    with pytest.raises(JobError, match="cancelled"):
        task.execute()
    joining.fake.proceed.set()
    assert task.execute()["rows"] == 1
    assert joining.states() == ["cancelled", "done"]


def test_a_connections_settings_reach_the_task_and_the_trigger(training, aws, monkeypatch):
    extra = {"region_name": "eu-west-3", "endpoint_url": aws.url, "verify": certifi.where()}
    connection = {"conn_type": "aws", "login": "OWNKEY", "password": "own-secret", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_OWN", json.dumps(connection))
    task = Instance(TrainModelOperator, training.cloud.switch_on(connection="own"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    aws.signatures.clear()
    task.execute()
    assert aws.signatures == {("OWNKEY", "eu-west-3", "s3"), ("OWNKEY", "eu-west-3", "sagemaker")}

    aws.signatures.clear()
    asyncio.run(task.trigger.on_kill())
    assert task.await_trigger() == {"state": "failed"}
    assert aws.signatures == {("OWNKEY", "eu-west-3", "s3"), ("OWNKEY", "eu-west-3", "sagemaker")}
    job = RemoteJob.model_validate(task.trigger.job)
    assert job.service.client._endpoint.http_session._verify == extra["verify"]
    assert job.store.root.fs.client_kwargs["verify"] == extra["verify"]
    assert "own-secret" not in json.dumps([task.trigger.serialize(), task.state, task.xcom])


def test_a_connection_that_does_not_exist_is_an_error(cloud, airflow_database):
    with pytest.raises(ConfigError, match=r"aws\.connection is 'absent'"):
        Instance(TrainModelOperator, cloud.switch_on(connection="absent")).execute()


def test_settings_reach_sagemaker_and_a_long_name_stays_legal(cloud, aws):
    cloud.configure(name="a" * 19 + "_._" + "b" * 178)
    training = held(Training(cloud))
    cloud.switch_on(
        training={"instance_type": "ml.c5.xlarge", "volume_gb": 50, "spot": True, "timeout": "2h"},
        vpc={"subnets": ["subnet-1"], "security_groups": ["sg-1"]},
        kms_key="alias/own",
        tags={"team": "growth"},
    )
    training.task().execute()
    [job] = aws.sagemaker.jobs.values()
    assert job["ResourceConfig"] == {
        "InstanceType": "ml.c5.xlarge",
        "InstanceCount": 1,
        "VolumeSizeInGB": 50,
        "VolumeKmsKeyId": "alias/own",
    }
    assert job["StoppingCondition"] == {"MaxRuntimeInSeconds": 7200, "MaxWaitTimeInSeconds": 14400}
    assert job["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    assert (job["OutputDataConfig"]["KmsKeyId"], job["Tags"][0]) == (
        "alias/own",
        {"Key": "team", "Value": "growth"},
    )

    cloud.switch_on(training={"instance_type": "ml.x1.imagined"})
    with pytest.raises(ConfigError, match=r"ml\.x1\.imagined"):
        training.task().execute()


def test_sagemaker_makes_the_model_and_the_verdict_that_the_task_would(cloud, aws, tmp_path):
    cloud.configure(learner="vw").cycle(0), cloud.cycle(1)
    for hour in (2, 3):
        cloud.serve(hour), cloud.join(hours(hour))
    spec = train_plan.plan(cloud.store, TrainOptions())
    assert isinstance(spec, TrainSpec)
    trained = Instance(TrainModelOperator, cloud.switch_on("training", "evaluation")).finish()
    [job] = aws.sagemaker.jobs.values()
    assert [channel["ChannelName"] for channel in job["InputDataConfig"]] == ["store", "parent"]
    sent = {folder.name for folder in tmp_path.glob("*/input/data/store/joins/*")}
    assert sent == {segment.join.id for segment in cloud.state.timeline[1:]}  # the parent has all of hour 0

    (tmp_path / "here").mkdir()
    result = spec.run(cloud.store, tmp_path / "here")
    manifest = cloud.store.outputs.get(trained["model_id"])
    assert (manifest.id, manifest.result) == (spec.id, result.model_dump(mode="json"))
    assert cloud.store.outputs.publish("model-here", tmp_path / "here", result).files == manifest.files

    expected = evaluate.plan(cloud.store).run(cloud.store, tmp_path / "here")
    evaluation = cloud.store.outputs.get(Instance(EvaluateModelOperator, cloud).finish()["evaluation_id"])
    assert evaluation.result == expected.model_dump(mode="json")
    assert cloud.jobs() == ["succeeded"] * 2


def test_a_job_that_finds_no_rows_is_no_failure(cloud):
    cloud.log("decisions", [decision(1, sample_prob=0.99)]), cloud.log("rewards", [reward(1)]), cloud.join()
    assert Instance(TrainModelOperator, cloud.switch_on("training")).finish()["model_id"] is None
    assert cloud.jobs() == ["stopped"]
