"""`banditflow migrate`, against the old system's tables and bucket in a moto server."""

import json
from datetime import UTC, datetime

import boto3
import pytest
from moto.server import ThreadedMotoServer

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.importers.sagemaker.migration import migrate
from banditflow.steps import deploy, join
from banditflow.steps.options import JoinOptions
from banditflow.store.store import Store
from banditflow.times import parse_span
from tests.importers.bring import LEGACY
from tests.rig import banditflow

pytestmark = pytest.mark.xdist_group("migration")
BUCKET, CONFIG = "sagemaker-us-west-2-123456789012", LEGACY / "config.yaml"
KEYS = {"experiment": ["experiment_id"], "model": ["experiment_id", "model_id"]}


def table(name, kind):
    keys = list(zip(KEYS[kind], ("HASH", "RANGE"), strict=False))
    return {
        "TableName": name,
        "KeySchema": [{"AttributeName": key, "KeyType": role} for key, role in keys],
        "AttributeDefinitions": [{"AttributeName": key, "AttributeType": "S"} for key, _ in keys],
        "BillingMode": "PAY_PER_REQUEST",
    }


def fill(session, name, kind):
    for item in json.loads((LEGACY / f"dynamodb/{kind}_table.json").read_text())["Items"]:
        session.client("dynamodb").put_item(TableName=name, Item=item)


@pytest.fixture(scope="module")
def session():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        session = boto3.Session()
        s3 = session.client("s3")
        s3.create_bucket(Bucket=BUCKET)
        for file in filter(lambda path: path.is_file(), (LEGACY / "s3").rglob("*")):
            s3.put_object(Bucket=BUCKET, Key=str(file.relative_to(LEGACY / "s3")), Body=file.read_bytes())
        for name, kind in {"DemoExperiments": "experiment", "DemoModels": "model"}.items():
            session.client("dynamodb").create_table(**table(name, kind))
            fill(session, name, kind)
        yield session
    server.stop()


def old_resources(session):
    tables = [
        session.client("dynamodb").scan(TableName=name)["Items"] for name in ("DemoExperiments", "DemoModels")
    ]
    return tables, session.client("s3").list_objects_v2(Bucket=BUCKET)["Contents"]


@pytest.mark.slow
def test_the_hosted_model_becomes_the_live_one_and_the_old_logs_join(session, tmp_path):
    before, target = old_resources(session), tmp_path / "demo.yaml"
    done = banditflow("migrate", CONFIG, "demo-bandit", "--output", target)
    store = Store(Experiment.load(target))
    assert (done["hosted_model_id"], done["live_model_id"]) == (
        "demo-bandit-model-id-1583143920",
        done["model_id"],
    )
    assert store.ledger.model(done["model_id"]).learned_until == datetime(2020, 3, 2, 10, 12, tzinfo=UTC)
    assert "rewards.default" in done["differences"][0]
    assert (len(store.experiment.actions), store.experiment.learner.epsilon) == (7, 0.1)

    [joined] = join.run(store, JoinOptions(parse_span("2020-03-02", "2020-03-03"), by_window=False))
    assert (joined.join.rows, joined.join.matched, joined.join.reward_sum) == (300, 245, 86)
    store.logs.append("decisions", "2020/03/02/12/new", b"{}\n")
    assert old_resources(session) == before


@pytest.mark.slow
def test_migrating_again_changes_nothing_and_undoes_no_later_deployment(session, tmp_path):
    def again():
        return migrate(CONFIG, "demo-bandit", tmp_path / "demo.yaml", "./store", session)

    assert again()["live_model_id"] == again()["live_model_id"]
    store = Store(Experiment.load(tmp_path / "demo.yaml"))
    assert store.ledger.state().length == 2
    deploy.rollback(store, "uniform", "", "me")
    assert again()["live_model_id"] is None


@pytest.mark.slow
def test_the_stack_names_the_tables_if_it_exists(session, tmp_path):
    resources = {
        kind: {"Type": "AWS::DynamoDB::Table", "Properties": table(f"Real-{kind}", kind)} for kind in KEYS
    }
    session.client("cloudformation").create_stack(
        StackName="Real", TemplateBody=json.dumps({"Resources": resources})
    )
    for kind in KEYS:
        fill(session, f"Real-{kind}", kind)
    config = tmp_path / "config.yaml"
    config.write_text(CONFIG.read_text().replace("DemoSharedStack", "Real").replace("Demo", "Gone"))
    assert migrate(config, "demo-bandit", tmp_path / "demo.yaml", "./store", session)["live_model_id"]


def test_a_wrong_id_or_file_writes_nothing(session, rig):
    target = rig.folder / "new.yaml"
    with pytest.raises(ConfigError, match="DemoExperiments has no experiment 'typo'"):
        migrate(CONFIG, "typo", target, "./store", session)
    with pytest.raises(ConfigError, match=r"algor\.algorithms_parameters\.num_arms is missing"):
        migrate(rig.config, "demo-bandit", target, "./store", session)
    assert not target.exists()
