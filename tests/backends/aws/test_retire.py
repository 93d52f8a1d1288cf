"""`retire` on the fake AWS."""

import json

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from banditflow import DeployModelOperator, JoinRewardsOperator, TrainModelOperator
from tests.backends.aws.fakes import sagemaker
from tests.backends.aws.rig import ROLE, Instance
from tests.backends.aws.test_endpoint import deploy, idle
from tests.rig import HOUR, START, Rig, banditflow

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def containers_that_do_nothing(aws, monkeypatch):
    monkeypatch.setattr(sagemaker, "_pings", lambda url: True)
    aws.sagemaker.launch = lambda image, argument, base, _: idle(base)


def join(rig):
    return Instance(JoinRewardsOperator, rig, start=START, end=START + HOUR).finish()


def inventory(aws, rig):
    fake, section = aws.sagemaker, rig.store.experiment.aws
    tables = aws.client("glue").get_tables(DatabaseName=section.athena.database)["TableList"]
    return {
        "endpoints": set(fake.endpoints),
        "configs": set(fake.configs),
        "models": set(fake.models),
        "tables": {table["Name"] for table in tables},
        "entries": aws.client("dynamodb").scan(TableName=section.dynamodb.table)["Count"],
        "files": set(aws.under(f"s3://{rig.name}/")),
    }


def unfinished(rig, *options):
    done = banditflow("retire", rig.config, *options, check=False)
    assert done.returncode == 1, done.stdout
    return " ".join(json.loads(done.stdout)["unfinished"])


def test_what_we_made_goes_and_a_namesakes_resources_stay(cloud, aws, tmp_path):
    cloud.switch_on("dynamodb", "athena", "endpoint")
    section = {key: cloud.section[key] for key in ("image", "role", "poll", "athena")}
    section["endpoint"] = {"name": "staging"}
    staging = Rig(
        tmp_path / "staging", name=cloud.name, store=f"s3://{cloud.name}/store-2", schedule=None, aws=section
    )
    staging.serve(0, events=30), join(staging), staging.cycle(1, events=30), deploy(staging)
    theirs = inventory(aws, cloud)
    cloud.serve(0, events=30)
    (
        join(cloud),
        cloud.cycle(1, events=30),
        deploy(cloud),
        deploy(cloud.switch_on("firehose", image="runtime:2")),
    )
    both = inventory(aws, cloud)
    assert [len(both[kind] - theirs[kind]) for kind in ("endpoints", "configs", "models", "tables")] == [
        1,
        2,
        2,
        1,
    ]

    planned = banditflow("retire", cloud.config, "--dry-run")
    assert inventory(aws, cloud) == both
    done = banditflow("retire", cloud.config)
    assert done | {"dry_run": True} == planned and len(done["removed"]) == 6
    assert any(f"{cloud.name}-decisions" in kept for kept in done["kept"])
    after = inventory(aws, cloud)
    assert after == theirs | {"entries": both["entries"] + 1, "files": both["files"]}
    assert banditflow("retire", cloud.config)["removed"] == []
    assert banditflow("status", cloud.config)["condition"] == "retired"

    for task in (join, deploy):
        with pytest.raises(AirflowSkipException, match="retired"):
            task(cloud)
    assert inventory(aws, cloud) | {"entries": 0, "files": 0} == theirs | {"entries": 0, "files": 0}

    banditflow("retire", cloud.config, "--delete-store")
    with pytest.raises(AirflowSkipException, match="retired"):
        deploy(cloud)
    assert inventory(aws, cloud) == theirs | {
        "files": {*theirs["files"], f"{cloud.store.root}/ledger/deleted"}
    }
    assert banditflow("retire", cloud.config, "--delete-store")["removed"] == []


def test_the_store_stays_until_a_busy_or_forbidden_endpoint_has_gone(cloud, aws):
    cloud.switch_on("endpoint").cycle(0, events=30)
    fake, task = aws.sagemaker, Instance(DeployModelOperator, cloud)
    fake.proceed.clear()
    assert task.execute() is None
    assert "Creating" in unfinished(cloud, "--delete-store")
    fake.proceed.set()
    task.await_trigger()

    aws.fail("DeleteEndpoint", "AccessDeniedException")
    assert "DeleteEndpoint" in unfinished(cloud, "--delete-store")
    assert "aws.endpoint.name" in unfinished(cloud.switch_on(endpoint={"name": "renamed"}), "--delete-store")
    assert cloud.state.retirement and cloud.state.models and fake.configs and fake.models

    fake.deletes_slowly = True
    aws.fail("DeleteModel", "ThrottlingException")
    assert "DeleteModel" in unfinished(cloud.switch_on(endpoint={"name": cloud.name}), "--delete-store")
    banditflow("retire", cloud.config, "--delete-store")
    assert (fake.endpoints[cloud.name]["EndpointStatus"], fake.configs, fake.models) == ("Deleting", {}, {})
    assert aws.under(f"{cloud.store.root}/") == [f"{cloud.store.root}/ledger/deleted"]


def test_a_strangers_endpoint_of_our_name_stays_and_a_running_job_is_stopped(cloud, aws):
    fake = aws.sagemaker
    fake.create_model(
        ModelName="my-endpoint-1", PrimaryContainer={"Image": "theirs:1"}, ExecutionRoleArn=ROLE
    )
    fake.create_endpoint_config(
        EndpointConfigName="my-endpoint-1", ProductionVariants=[{"ModelName": "my-endpoint-1"}]
    )
    fake.endpoints[cloud.name] = {"EndpointStatus": "InService", "EndpointConfigName": "my-endpoint-1"}
    cloud.serve(0, events=30), cloud.join()
    task = Instance(TrainModelOperator, cloud.switch_on("endpoint", "training"))
    fake.proceed.clear()
    assert task.execute() is None

    done, [job] = banditflow("retire", cloud.config), fake.jobs
    assert len(done["removed"]) == 1 and fake.jobs[job]["TrainingJobStatus"] == "Stopped"
    assert fake.endpoints and fake.configs and fake.models
    assert any(f"endpoint {cloud.name}" in kept for kept in done["kept"])
    with pytest.raises(AirflowSkipException, match="retired"):
        task.execute()
    assert cloud.jobs() == ["stopped"] and len(fake.jobs) == 1
