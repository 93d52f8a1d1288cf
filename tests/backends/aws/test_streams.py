"""Firehose as the server's log sink, and CloudWatch."""

from datetime import timedelta

import pytest
from botocore.exceptions import ClientError

from banditflow import EvaluateModelOperator, JoinRewardsOperator
from banditflow.backends.aws.metrics import report
from banditflow.backends.aws.training import TrainingJobs
from banditflow.errors import ConfigError
from banditflow.logs import firehose
from banditflow.serving.spool import Spool
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.times import now
from tests.backends.aws.rig import Instance
from tests.rig import HOUR, START, decision, hours, reward

pytestmark = pytest.mark.slow


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(firehose, "sleep", (pauses := []).append)
    return pauses


@pytest.fixture
def spool(cloud, aws, pauses):
    aws.firehose.clock = lambda: START
    cloud.clock.time = START
    return Spool(cloud.switch_on("firehose").store)


def counts(cloud):
    cloud.clock.time = START + 9 * HOUR
    return {fate: count for fate, count in cloud.join().counts.items() if count}


def test_a_large_spool_keeps_within_the_limits(cloud, aws, spool):
    sizes = [*[30_000] * 160, 900_000, 1_030_000]
    spool.write("decisions", [decision(n, observation=["x" * size]) for n, size in enumerate(sizes)])
    spool.write("rewards", [reward(n) for n in range(2000)])
    spool.ship()
    assert [len(call["Records"]) for call in aws.requests("PutRecordBatch")] == [132, 29, 2]
    assert counts(cloud) == {"decisions_used": 162, "rewards_used": 162, "rewards_unmatched": 1838}


def test_only_the_refused_records_are_sent_again(cloud, aws, spool):
    aws.firehose.refuses = lambda position: position % 2 == 1
    spool.write("decisions", [decision(n, observation=["x" * 30_000]) for n in range(8)])
    spool.ship()
    assert [len(call["Records"]) for call in aws.requests("PutRecordBatch")] == [8, 4, 2, 1]
    assert counts(cloud) == {"decisions_used": 8}


def test_lines_wait_in_the_spool_while_firehose_is_away(cloud, aws, spool):
    spool.write("decisions", [decision(n, observation=["x" * 30_000]) for n in range(3)])
    aws.fail("PutRecordBatch", "ServiceUnavailableException", status=503)
    with pytest.raises(ClientError):
        spool.ship()
    aws.firehose.refuses = lambda position: position > 0 or len(aws.requests("PutRecordBatch")) > 1
    with pytest.raises(OSError, match="takes nothing"):
        spool.ship()
    aws.firehose.refuses = lambda position: False
    Spool(cloud.store).ship()
    assert counts(cloud) == {"decisions_used": 3}


def test_a_spool_drains_through_a_quota_that_is_smaller_than_one_file(cloud, aws, spool, pauses):
    sizes = [1_030_000, *[30_000] * 10]
    spool.write("decisions", [decision(n, observation=["x" * size]) for n, size in enumerate(sizes)])
    for _ in range(3):
        aws.firehose.allowance, before = 100_000, spool.measure()
        pauses.clear()
        with pytest.raises(OSError, match="have its quota raised"):
            spool.ship()
        assert spool.measure() < before - 90_000
        assert pauses[:5] == sorted(pauses[:5]) and sum(pauses) > 1
    aws.firehose.allowance = 100_000
    spool.ship()
    assert spool.size == 0
    assert counts(cloud) == {"decisions_used": 11}


def test_what_firehose_took_before_a_call_failed_is_not_sent_again(cloud, aws, spool, monkeypatch):
    monkeypatch.setattr(
        firehose, "sleep", lambda _: aws.fail("PutRecordBatch", "InternalFailure", status=500)
    )
    spool.write("decisions", [decision(n, observation=["x" * 30_000]) for n in range(3)])
    aws.firehose.allowance = 70_000
    with pytest.raises(ClientError):
        spool.ship()
    aws.firehose.allowance = 70_000
    spool.ship()
    assert counts(cloud) == {"decisions_used": 3}


def test_one_stream_may_carry_both_kinds_of_line(cloud, aws):
    aws.firehose.clock = lambda: START
    cloud.switch_on("firehose").switch_on(firehose={"rewards": None}).serve(0, events=5)
    assert not aws.under(f"{cloud.store.root}/rewards/")
    assert counts(cloud) == {"decisions_used": 5, "rewards_used": 5}
    with pytest.raises(ConfigError, match="the stream 'absent'"):
        cloud.switch_on(firehose={"decisions": "absent"}).serve(1, events=1)


def metrics(cloud):
    listed = cloud.aws.client("cloudwatch").list_metrics(Namespace=cloud.name)["Metrics"]
    return {
        (metric["MetricName"], *sorted(d["Value"] for d in metric["Dimensions"] if d["Name"] != "Experiment"))
        for metric in listed
    }


def test_reward_estimates_and_verdicts_reach_cloudwatch(cloud, aws):
    cloud.switch_on(cloudwatch={"namespace": cloud.name}).cycle(0)
    Instance(JoinRewardsOperator, cloud, start=START, end=hours(0).end).finish()
    assert not metrics(cloud)  # CloudWatch takes no point older than two weeks

    recent = (now() - START) // HOUR - 3
    cloud.serve(recent, pay=lambda observation, action: 0.25)
    Instance(JoinRewardsOperator, cloud, start=hours(recent).start, end=hours(recent).end).finish()
    [point] = aws.client("cloudwatch").get_metric_statistics(
        Namespace=cloud.name,
        MetricName="MeanReward",
        Dimensions=[{"Name": "Experiment", "Value": cloud.name}],
        StartTime=hours(recent).end,
        EndTime=hours(recent).end + timedelta(minutes=1),
        Period=60,
        Statistics=["Average"],
    )["Datapoints"]
    assert point["Average"] == 0.25

    train.run(cloud.store, TrainOptions())
    verdict = Instance(EvaluateModelOperator, cloud).finish()["verdict"]
    assert {
        ("Verdicts", verdict),
        ("EstimatedReward", "candidate", "dr"),
        ("EstimatedReward", "ips", "live"),
    } <= metrics(cloud)
    aws.signatures.clear()
    assert Instance(EvaluateModelOperator, cloud).finish()["verdict"] == verdict
    assert "monitoring" not in {service for *_, service in aws.signatures}


def test_a_window_that_is_joined_again_is_counted_once(cloud, aws, monkeypatch):
    recent = (now() - START) // HOUR - 5
    cloud.switch_on(cloudwatch={"namespace": cloud.name})
    cloud.clock.time = now()

    def join(first=recent, last=None):
        report(cloud.store, [cloud.join(hours(first, last)).join])

    def sent(name, statistic):
        points = aws.client("cloudwatch").get_metric_statistics(
            Namespace=cloud.name,
            MetricName=name,
            Dimensions=[{"Name": "Experiment", "Value": cloud.name}],
            StartTime=hours(recent).start,
            EndTime=now(),
            Period=3600,
            Statistics=[statistic],
        )["Datapoints"]
        return sum(point[statistic] for point in points)

    join()  # before its logs have landed
    cloud.serve(recent, events=20)
    with monkeypatch.context() as patch:
        patch.setattr(cloud.store.session.client("cloudwatch"), "put_metric_data", lambda **_: 1 / 0)
        join()
    join(), join()
    assert sent("Decisions", "Sum") == 20
    cloud.log("decisions", [decision("late", recent * 3600)], hour=recent)
    join(), join()
    assert sent("Decisions", "Sum") == 21
    assert [sent(name, "SampleCount") for name in ("MeanReward", "MatchRate", "HeldBack")] == [1, 1, 1]
    cloud.serve(recent + 1, events=5)
    join(recent + 1), join(recent, recent + 2)
    assert sent("Decisions", "Sum") == 26


@pytest.mark.parametrize("length", [0, 3, 250])
def test_the_end_of_a_log_is_found_behind_empty_pages(cloud, aws, length):
    lines = [f"line {number}" for number in range(length)]
    aws.services["logs"].groups["/aws/sagemaker/TrainingJobs"] = {"job/algo-1": lines, "job-2/algo-1": ["no"]}
    assert TrainingJobs(cloud.store).last_lines("job") == lines[-100:]


def test_a_cloudwatch_that_is_away_fails_no_run(cloud, monkeypatch, caplog):
    cloud.switch_on("cloudwatch").cycle(0, events=60)
    monkeypatch.setenv("AWS_ENDPOINT_URL_CLOUDWATCH", "http://127.0.0.1:9")
    assert Instance(EvaluateModelOperator, cloud).finish()["verdict"] == "already_live"
    assert "did not reach CloudWatch" in caplog.text
