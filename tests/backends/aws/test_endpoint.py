import json
import subprocess

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from banditflow import DeployModelOperator, ModelLiveSensor
from banditflow.backends.aws.endpoint import EndpointWork
from banditflow.backends.service import JobError
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from tests.backends.aws.fakes import sagemaker
from tests.backends.aws.fakes.sagemaker import BROKEN_IMAGE
from tests.backends.aws.rig import ROLE, Instance
from tests.live.airflow import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def hosted(cloud):
    cloud.cycle(0, events=60)
    return cloud.switch_on("endpoint")


def deploy(rig):
    return Instance(DeployModelOperator, rig).finish()


def idle(base):
    """A container that does nothing."""
    (base / "log").touch()
    return subprocess.Popen(["sleep", "600"], start_new_session=True)


def invoke(rig, **body):
    answer = rig.aws.client("sagemaker-runtime").invoke_endpoint(EndpointName=rig.name, Body=json.dumps(body))
    return json.load(answer["Body"])


def test_an_endpoint_is_created_follows_the_ledger_and_survives_a_bad_update(hosted, aws, caplog):
    first, second = Instance(DeployModelOperator, hosted), Instance(DeployModelOperator, hosted)
    aws.sagemaker.proceed.clear()
    assert (first.execute(), second.execute()) == (None, None)
    aws.sagemaker.proceed.set()
    first.finish(), second.finish()
    [config] = aws.sagemaker.configs
    assert invoke(hosted, observation=[1, 0])["model_id"] == hosted.state.serving.live

    hosted.configure(gate=False).cycle(1, events=60)
    with pytest.raises(AirflowSkipException):
        deploy(hosted)
    sensor = Instance(ModelLiveSensor, hosted, poke_interval=0.2)
    assert (sensor.execute() or sensor.await_trigger())["revision"] == 2
    assert invoke(hosted, request_type="model_id")["revision"] == 2
    aws.sagemaker.replace_instance(hosted.name)
    assert invoke(hosted, request_type="model_id")["model_id"] == hosted.state.serving.live
    assert len(aws.under(f"{hosted.store.root}/decisions/")) == 3  # two hours, and the old server's line

    with pytest.raises(JobError, match=f"rolled back.*{config} is in service"):
        deploy(hosted.switch_on(image=BROKEN_IMAGE))
    assert "no such program" in caplog.text
    assert config in aws.sagemaker.configs

    deploy(hosted.switch_on(image="runtime:2", endpoint={"instances": 2}))
    now_serving = aws.sagemaker.configs[aws.sagemaker.endpoints[hosted.name]["EndpointConfigName"]]
    assert now_serving["ProductionVariants"][0]["InitialInstanceCount"] == 2
    assert "BlueGreenUpdatePolicy" in aws.requests("UpdateEndpoint")[-1]["DeploymentConfig"]


def test_an_endpoint_has_a_region_though_the_yaml_names_none(hosted, aws):
    deploy(hosted.switch_on("firehose"))
    assert hosted.store.experiment.aws.region is None
    invoke(hosted, observation=[1, 0])
    eventually(lambda: aws.requests("PutRecordBatch"), "a line in Firehose", 30)


def test_an_update_leaves_a_scaled_fleet_its_size(hosted, aws, monkeypatch):
    monkeypatch.setattr(sagemaker, "_pings", lambda url: True)
    aws.sagemaker.launch = lambda image, argument, base, _: idle(base)

    def size_with(**settings):
        deploy(hosted.switch_on(**settings))
        return aws.sagemaker.endpoints[hosted.name]["ProductionVariants"][0]["DesiredInstanceCount"]

    assert size_with(endpoint={"instances": 3}) == 3
    assert size_with(endpoint={"instances": 2}) == 2
    aws.sagemaker.autoscale(hosted.name, 7)
    assert size_with(image="runtime:2") == 7
    assert size_with(endpoint={"instances": 4}) == 7
    assert size_with(endpoint={"instances": 9}) == 9
    aws.sagemaker.autoscale(hosted.name, 1)
    assert size_with(image="runtime:3") == 1
    with pytest.raises(ConfigError, match="deregistered"):
        size_with(endpoint={"instance_type": "ml.c5.large"})


def test_the_sensor_waits_for_a_revision_that_the_endpoint_lacks(hosted):
    sensor = Instance(ModelLiveSensor, hosted, timeout=0.5, poke_interval=0.2)
    assert sensor.execute() is None
    event = sensor.await_trigger()
    assert not event["live"] and f"Endpoint {hosted.name} of account" in event["detail"]


def test_a_strangers_endpoint_is_taken_over_only_when_the_yaml_says_so(hosted, aws):
    fake, variant = aws.sagemaker, {"VariantName": "theirs"}
    fake.create_model(ModelName="old", PrimaryContainer={"Image": "theirs:1"}, ExecutionRoleArn=ROLE)
    fake.create_endpoint_config(EndpointConfigName="old", ProductionVariants=[variant | {"ModelName": "old"}])
    running = {"ProductionVariants": [variant | {"DesiredInstanceCount": 3}]}
    fake.endpoints[hosted.name] = {"EndpointStatus": "InService", "EndpointConfigName": "old", **running}
    with pytest.raises(ConfigError, match="take_over: true"):
        deploy(hosted)
    assert not aws.requests("UpdateEndpoint")

    deploy(hosted.switch_on(endpoint={"take_over": True}))
    assert invoke(hosted, request_type="model_id")["experiment"] == hosted.name
    assert "old" in fake.configs and "old" in fake.models


def test_an_endpoint_that_failed_to_start_is_replaced(hosted, aws):
    task = Instance(DeployModelOperator, hosted.switch_on(image=BROKEN_IMAGE))
    with pytest.raises(JobError, match="ping health check"):
        task.finish()
    hosted.switch_on(image="runtime:1")
    with pytest.raises(JobError, match="created afresh"):
        task.finish()
    task.finish()
    eventually(lambda: invoke(hosted, request_type="model_id")["revision"] == 1, "the model", 10)


def test_only_what_a_server_reads_makes_an_endpoint_differ(cloud):
    def work():
        return EndpointWork(cloud.store, cloud.store.experiment.aws.endpoint)

    cloud.switch_on("endpoint")
    before = work().output
    cloud.switch_on("training", "cloudwatch").configure(
        learner="vw", gate={"margin": 0.1}, serving={"spool": "."}, join={"horizon": "1h"}, retention="12h"
    )
    (file := cloud.folder / "server.yaml").write_text(work()._server_yaml)
    assert Experiment.load(file).name == cloud.name
    assert work().output == before
    cloud.switch_on("firehose").configure(rewards={"grace": "90s"}, baseline=True)
    assert work().output != before
    cloud.configure(
        catalogue={"file": "s3://shop/items.csv", "where": "id <> '$${x}'", "max_per": {"brand": 1}}
    )

    cloud.config.write_text(work()._server_yaml)
    served, original = Experiment.load(cloud.config), cloud.store.experiment
    assert (served.baseline, served.catalogue) == (original.baseline, original.catalogue)
    assert (served.rewards, served.actions, served.aws.firehose) == (
        original.rewards,
        original.actions,
        original.aws.firehose,
    )
