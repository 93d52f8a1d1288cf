"""The template, the example experiment and `banditflow doctor`."""

import json
import re
from pathlib import Path

import pytest
import yaml
from cfnlint.api import lint
from cfnlint.decode import cfn_yaml

from banditflow import JoinRewardsOperator
from banditflow.backends.aws.training import TrainingWork
from banditflow.backends.runner import Runner
from banditflow.cli.doctor import run_checks
from banditflow.config.aws import TrainingJob
from banditflow.config.experiment import Experiment
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger.dynamodb import KEYS
from tests.backends.aws.fakes.sagemaker import WITH_LOCAL_DISKS
from tests.backends.aws.rig import PARTS, ROLE, Instance
from tests.rig import START, banditflow, hours
from tests.test_docs import examples

FOLDER = Path(__file__).parents[3] / "include" / "aws"


def test_the_template_passes_cfn_lint_and_has_the_table_that_the_ledger_needs():
    text = (FOLDER / "stack.yaml").read_text()
    assert lint(text, regions=["us-east-1"]) == []
    table = cfn_yaml.loads(text)["Resources"]["Table"]["Properties"]
    pairs = zip(table["KeySchema"], table["AttributeDefinitions"], strict=True)
    assert {key["AttributeName"]: (key["KeyType"], kind["AttributeType"]) for key, kind in pairs} == KEYS


def test_the_example_takes_the_templates_outputs_and_switches_everything_on(tmp_path):
    outputs = cfn_yaml.load(FOLDER / "stack.yaml")["Outputs"]
    values = {"Region": "eu-west-1", "JobRole": ROLE, "ServerRole": ROLE}
    text = (FOLDER / "experiment.yaml").read_text()
    for output in outputs:
        text = text.replace(
            re.sub("(?<=.)(?=[A-Z])", "_", output).upper(), values.get(output, output.lower())
        )
    assert not re.search("[A-Z]{3}", json.dumps(yaml.safe_load(text)))
    (tmp_path / "filled.yaml").write_text(text)
    assert all(getattr(Experiment.load(tmp_path / "filled.yaml").aws, part) for part in PARTS)


def faults(cloud):
    return {finding.setting: finding.detail for finding in run_checks(cloud.store) if not finding.ok}


@pytest.mark.slow
def test_the_manuals_first_example_passes_the_doctor(cloud, monkeypatch):
    monkeypatch.setenv("BUCKET", cloud.name)
    cloud.config.write_text(examples("yaml", "aws.md")[0])
    assert banditflow("doctor", cloud.config)["ok"]


@pytest.mark.slow
def test_the_doctor_passes_a_whole_set_up_and_names_each_fault(cloud, aws):
    trust = {
        "Effect": "Allow",
        "Principal": {"Service": "sagemaker.amazonaws.com"},
        "Action": "sts:AssumeRole",
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
    role = aws.client("iam").create_role(RoleName=cloud.name, AssumeRolePolicyDocument=policy)["Role"]["Arn"]
    repository = aws.client("ecr").create_repository(repositoryName=cloud.name)["repository"]["repositoryUri"]
    manifest = {"mediaType": "application/vnd.docker.distribution.manifest.v2+json", "layers": []}
    aws.client("ecr").put_image(repositoryName=cloud.name, imageManifest=json.dumps(manifest), imageTag="1")
    key = aws.client("kms").create_key()["KeyMetadata"]["KeyId"]
    ec2 = aws.client("ec2")
    [subnet, *_], [group, *_] = (
        ec2.describe_subnets()["Subnets"],
        ec2.describe_security_groups()["SecurityGroups"],
    )
    vpc = {"subnets": [subnet["SubnetId"]], "security_groups": [group["GroupId"]]}
    cloud.switch_on(*PARTS, role=role, image=f"{repository}:1", kms_key=key, vpc=vpc)
    assert faults(cloud) == {}
    assert not aws.under(f"s3://{cloud.name}/")

    aws.client("kms").disable_key(KeyId=key)
    aws.sagemaker.endpoints[cloud.name] = {"EndpointStatus": "InService", "EndpointConfigName": "theirs"}
    cloud.configure(rewards={"grace": "1m"}).switch_on(
        image=f"{repository}:2",
        role=f"{role}-absent",
        vpc={"subnets": ["subnet-0"]},
        dynamodb={"table": "absent"},
        athena={"database": "absent", "workgroup": "absent"},
        firehose={"rewards": f"{cloud.name}-decisions"},
    )
    expected = {
        "aws.dynamodb.table": "not found",
        "ledger": "absent",
        "aws.athena.database": "absent not found",
        "aws.athena.workgroup": "absent is not found",
        "aws.firehose.decisions": "Set rewards.grace above",
        "aws.firehose.rewards": "but the join reads",
        "aws.image": "does not exist",
        "aws.role": "NoSuchEntity",
        "aws.kms_key": "disabled",
        "aws.vpc": "subnet-0",
        "aws.endpoint": "take_over",
    }
    details = faults(cloud)
    assert details.keys() == expected.keys()
    assert all(words in details[setting] for setting, words in expected.items()), details


def results(enforced=True, encrypted=None, **place):
    encryption = {"EncryptionConfiguration": {"EncryptionOption": encrypted}} if encrypted else {}
    return {"EnforceWorkGroupConfiguration": enforced, "ResultConfiguration": place | encryption}


@pytest.mark.slow
def test_the_doctor_names_what_in_a_workgroup_would_break_the_join(cloud, aws):
    def fault(settings):
        aws.athena.workgroups["primary"] = settings
        return faults(cloud).get("aws.athena.workgroup")

    cloud.switch_on("athena").serve(0, events=5)
    minimum = {"EnableMinimumEncryptionConfiguration": True}
    for words, settings in {
        "version 2": {"EngineVersion": {"EffectiveEngineVersion": "Athena engine version 2"}},
        "PySpark": {"EngineVersion": {"EffectiveEngineVersion": "PySpark engine version 3"}},
        "Athena's own storage": {"ManagedQueryResultsConfiguration": {"Enabled": True}},
        "Identity Center": {"IdentityCenterConfiguration": {"EnableIdentityCenter": True}},
        "CSE_KMS": results(encrypted="CSE_KMS"),
        "ask for encryption": results(enforced=False, encrypted="SSE_KMS") | minimum,
        "no such bucket": results(OutputLocation="s3://absent/results/"),
    }.items():
        assert words in fault(settings)
    assert not fault(results(enforced=False, encrypted="CSE_KMS", OutputLocation="s3://absent/"))
    assert not fault(results(encrypted="SSE_KMS", OutputLocation=f"s3://{cloud.name}/results/") | minimum)
    assert Instance(JoinRewardsOperator, cloud, start=START, end=hours(0).end).finish()["rows"] == 5


@pytest.mark.slow
def test_only_an_instance_without_local_disks_is_given_the_key_for_its_volume(cloud, aws):
    shape = aws.client("sagemaker").meta.service_model.shape_for("TrainingInstanceType")
    families = {instance_type.split(".")[1]: instance_type for instance_type in shape.enum}
    aws.sagemaker.proceed.clear()
    cloud.switch_on(kms_key="key").serve(0, events=5), cloud.join()
    runner, specs = Runner(cloud.store), []
    runner.run = lambda spec: specs.append(spec) or Runner(cloud.store).run(spec)
    train.run(cloud.store, TrainOptions(), runner)
    for family, instance_type in families.items():
        TrainingWork(cloud.store, specs[0], TrainingJob(instance_type=instance_type)).submit(family)
        job = aws.sagemaker.jobs[family]
        assert ("VolumeKmsKeyId" in job["ResourceConfig"]) == (family not in WITH_LOCAL_DISKS), family
        assert job["OutputDataConfig"]["KmsKeyId"] == "key"


def test_the_doctors_exit_code_says_whether_all_is_well(cloud):
    done = banditflow("doctor", cloud.configure(store="s3://absent/store", aws={}).config, check=False)
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (1, False)
    assert "no such bucket" in done.stdout and "fix store" in done.stderr
