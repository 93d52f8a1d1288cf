"""Each step under the template's policies. A denied request fails the test, even if it is forgiven."""

import pytest

from banditflow import (
    BatchDecideOperator,
    DeployModelOperator,
    EvaluateModelOperator,
    JoinRewardsOperator,
    ModelLiveSensor,
    TrainModelOperator,
)
from banditflow.backends.aws.metrics import report
from banditflow.backends.aws.training import TrainingJobs
from banditflow.batch.decide import decide_table
from banditflow.retention import erase, prune
from banditflow.steps import deploy, monitor
from banditflow.times import now
from tests.backends.aws.fakes.athena import Athena
from tests.backends.aws.fakes.duck import run_on_duckdb
from tests.backends.aws.fakes.iam import Policies, role_arn
from tests.backends.aws.rig import PARTS, Instance
from tests.backends.aws.test_dag import traffic
from tests.live.airflow import eventually
from tests.rig import HOUR, START, decision, hours

pytestmark = pytest.mark.slow
RECENT = (now() - START) // HOUR - 4  # CloudWatch is sent nothing old


@pytest.fixture
def stack(cloud, aws, monkeypatch):
    """The product runs with Airflow's policy, and the fakes with the roles that they stand for."""
    aws.policies = policies = Policies(cloud.name)
    aws.athena = aws.services["athena"] = Athena(aws.acting_as("AirflowPolicy"), run_on_duckdb)
    aws.athena.workgroups[policies.workgroup] = {}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AirflowPolicy")
    cloud.clock.time = now()
    yield cloud.switch_on(role=role_arn("JobRole"))
    assert policies.denied == []


def serve(stack, monkeypatch, hour):
    stack.aws.firehose.clock = lambda: hours(hour).start
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "ServerRole")
        stack.configure().serve(hour, events=150)
    stack.configure()


def decide(stack):
    (stack.folder / "people.csv").write_text("unit_id,age\nann,30\nbob,40\n")
    return decide_table(stack.store, stack.store.locate(str(stack.folder / "people.csv")), None)


def test_the_fake_denies_what_the_template_does_not_grant(stack, aws):
    store = stack.switch_on("firehose").store
    (store.root / "ledger/entry").create(b"")
    with pytest.raises(PermissionError):
        (store.root / "ledger/entry").remove()
    firehose = store.session.client("firehose")
    with pytest.raises(firehose.exceptions.ClientError, match="AccessDenied"):
        firehose.put_record_batch(DeliveryStreamName=f"{stack.name}-rewards", Records=[{"Data": b"\n"}])
    metrics = store.session.client("cloudwatch")
    with pytest.raises(metrics.exceptions.ClientError, match="AccessDenied"):
        metrics.put_metric_data(Namespace="another", MetricData=[{"MetricName": "n", "Value": 1}])
    denied = [action for _, action, _ in aws.policies.denied]
    assert denied == ["s3:DeleteObject", "firehose:PutRecordBatch", "cloudwatch:PutMetricData"]
    aws.policies.denied.clear()


def test_the_loop_with_every_part(stack, aws, monkeypatch):
    stack.switch_on(*PARTS).switch_on(
        athena={"workgroup": aws.policies.workgroup}, endpoint={"role": role_arn("ServerRole")}
    )
    serve(stack.configure(serving={"flush": 1}, trials={"candidates": ["default"]}), monkeypatch, RECENT)
    window = hours(RECENT)
    assert Instance(JoinRewardsOperator, stack, start=window.start, end=window.end).finish()["rows"] == 150
    model = Instance(TrainModelOperator, stack).finish()["model_id"]
    assert Instance(EvaluateModelOperator, stack).finish()["verdict"] == "promote"
    assert Instance(DeployModelOperator, stack).finish()["live_model_id"] == model
    sensor = Instance(ModelLiveSensor, stack, poke_interval=0.2)
    assert (sensor.execute() or sensor.await_trigger())["revision"] == 1
    aws.firehose.clock, sent = now, len(aws.requests("PutRecordBatch"))
    traffic(stack, 3)
    eventually(lambda: len(aws.requests("PutRecordBatch")) >= sent + 2, "the endpoint's lines", 30)
    assert "server" not in {finding.kind for finding in monitor.run(stack.store).findings}
    assert TrainingJobs(stack.store).last_lines(next(iter(aws.sagemaker.jobs)))
    Instance(DeployModelOperator, stack.switch_on(image="runtime:2")).finish()
    assert aws.requests("UpdateEndpoint")
    deploy.rollback(stack.store, "uniform", "", "me")
    assert stack.state.serving.live is None
    assert {"AirflowPolicy", "FirehoseRole", "JobRole", "ServerRole"} <= {key for key, *_ in aws.signatures}


def test_a_batch_logs_through_firehose(stack, aws):
    (stack.switch_on("firehose").configure(max_share={"a": 0.5}).folder / "people.csv").write_text(
        "x\n1\n2\n"
    )
    Instance(BatchDecideOperator, stack, contexts="people.csv", output_file="out.csv", batch="one").finish()
    assert len(aws.under(f"{stack.store.root}/decisions/")) == 1


def test_a_batch_and_the_monitor_read_a_catalogue_that_no_server_has_read(stack, aws):
    aws.write(catalogue := f"s3://{stack.name}/catalogue/items.csv", b"id,price\nmug,4\ncap,9\n")
    stack.configure(actions=None, catalogue=catalogue)
    assert "catalogue" not in {finding.kind for finding in monitor.run(stack.store).findings}
    assert decide(stack)["rows"] == 2


def test_figures_that_did_not_reach_cloudwatch_are_sent_the_next_time(stack, aws, monkeypatch):
    serve(stack.switch_on("cloudwatch"), monkeypatch, RECENT)
    joined = stack.join(hours(RECENT)).join
    aws.fail("PutMetricData", "InternalServiceError", status=500)
    listed = {"Namespace": "banditflow", "Dimensions": [{"Name": "Experiment", "Value": stack.name}]}
    for arrived in (False, True):
        report(stack.store, [joined])
        assert bool(aws.client("cloudwatch").list_metrics(**listed)["Metrics"]) == arrived


def test_erasing_and_pruning(stack, aws):
    stack.log("decisions", [decision(n, RECENT * 3600 + n, unit_id=f"u{n % 5}") for n in range(40)], RECENT)
    stack.join(hours(RECENT)), decide(stack), monitor.run(stack.store)
    assert erase.run(stack.store, ["ann", "u1"])["decisions"] == 9
    stack.clock.time += 130 * HOUR
    stack.log("decisions", [decision("later", (RECENT + 120) * 3600)], RECENT + 120)
    stack.configure(retention="2d").join(hours(RECENT + 120))
    assert prune.run(stack.store)["by_kind"].keys() >= {"logs", "joins", "batches"}
