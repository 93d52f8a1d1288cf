"""The whole DAG with every AWS part switched on."""

import json
import os
import random

import pytest

from banditflow.demo import home
from banditflow.times import now
from tests.backends.aws.rig import PARTS
from tests.live.airflow import eventually, running
from tests.rig import HOUR, START, by_sign, hours

in_ci_suite = pytest.mark.skipif(
    "BANDITFLOW_AWS_LIVE" not in os.environ, reason="needs .ci/suites/aws-live.sh"
)


def traffic(cloud, events):
    """Requests to the endpoint, as an application makes them. Gives the mean reward."""
    runtime, draws, paid = cloud.aws.client("sagemaker-runtime"), random.Random(0), 0

    def invoke(**body):
        return json.load(runtime.invoke_endpoint(EndpointName=cloud.name, Body=json.dumps(body))["Body"])

    for _ in range(events):
        observation = [draws.choice([-1, 1]) * draws.uniform(0.5, 1), draws.random()]
        answer = invoke(observation=observation)
        paid += (earned := by_sign(observation, answer["action"]))
        invoke(request_type="reward", event_id=answer["event_id"], reward=earned)
    return paid / events


def serve(cloud, hour):
    cloud.aws.firehose.clock = lambda: START + hour * HOUR
    lines = cloud.serve(hour)
    return sum(by_sign(line["observation"], line["action"]) for line in lines) / len(lines)


def run(cloud, parse, hour, **options):
    [dag] = parse(f"continual_learning_dag({str(cloud.config)!r})").dags.values()
    done = dag.test(logical_date=START + hour * HOUR, **options)
    states = {instance.task_id: instance.state for instance in done.get_task_instances()}
    assert set(states.values()) <= {"success", "skipped"}, states
    return {task for task, state in states.items() if state == "success"}


@in_ci_suite
def test_the_dag_starts_from_nothing_and_learns_over_several_windows(cloud, aws, parse):
    cloud.switch_on(*PARTS).configure(serving={"flush": 1})
    assert run(cloud, parse, 0.5) >= {"deploy", "wait_until_live"}
    assert (cloud.state.serving.revision, list(aws.sagemaker.endpoints)) == (0, [cloud.name])

    rewards = []
    for hour in range(3):
        rewards.append(serve(cloud, hour))
        assert run(cloud, parse, hour + 1.5) >= {"join", "train", "evaluate"}
    assert rewards[0] < 0.45 and rewards[-1] > 0.85, rewards
    assert [segment.join.rows for segment in cloud.state.timeline[-3:]] == [300] * 3
    # Two queries a window: one finds the times in Firehose's files, and one joins.
    assert (len(aws.athena.queries), len(aws.sagemaker.jobs), len(aws.sagemaker.configs)) == (6, 6, 1)
    assert set(cloud.jobs()) == {"succeeded"}

    aws.firehose.clock = now
    assert traffic(cloud, 20) > 0.8
    eventually(lambda: aws.under(f"{cloud.store.root}/rewards/{now():%Y/}"), "the endpoint's lines", 30)


@pytest.mark.xdist_group("dag")
@pytest.mark.slow
def test_a_deploy_that_runs_without_a_verdict_or_an_approval_changes_nothing(rig, parse):
    rig.configure(name="unasked", deploy={"approval": True}).serve(0)
    assert "deploy" not in run(rig, parse, 1.5, mark_success_pattern="approve")
    assert "deploy" not in run(rig, parse, 1.6, mark_success_pattern="evaluate|approve")
    assert rig.state.models and rig.state.serving.revision == 0


@in_ci_suite
def test_a_run_through_a_live_triggerer(cloud, aws, tmp_path):
    cloud.switch_on(*PARTS, connection="own")
    serve(cloud, 0)
    project = tmp_path / "project"
    home.write(project / "include" / "experiments" / "aws.yaml", cloud.config.read_text())
    aws.sagemaker.proceed.clear(), aws.athena.proceed.clear()

    def states():
        return [job["TrainingJobStatus"] for job in aws.sagemaker.jobs.values()]

    # Only the connection, which lies in Airflow's database, knows where AWS is.
    with running(project, {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}) as airflow:
        extra = json.dumps({"endpoint_url": aws.url, "region_name": "us-east-1"})
        airflow.call(
            "POST",
            "/connections",
            connection_id="own",
            conn_type="aws",
            login="OWN",
            password="own-secret",
            extra=extra,
        )
        run = airflow.trigger(cloud.name, logical_date=hours(0).end + HOUR / 2)
        run.await_task("join", "deferred")
        [query] = aws.athena.queries
        assert run.get("/taskInstances/join/links")["extra_links"]["Remote job"].endswith(query)
        aws.athena.proceed.set()

        def await_polling(number):
            name = eventually(lambda: list(aws.sagemaker.jobs)[number:], "the job")[0]
            polls = len(aws.requests("DescribeTrainingJob")) + 3
            eventually(lambda: len(aws.requests("DescribeTrainingJob")) > polls, "the trigger")
            return name

        await_polling(0)
        airflow.call("PATCH", f"{run.path}/taskInstances/train", new_state="failed")
        eventually(lambda: cloud.jobs()[-1] == "stopped", "the job to be cancelled")
        assert states() == ["Stopped"]
        run.clear("train")
        await_polling(1)
        run.clear("train")
        name = await_polling(2)
        airflow.stack.stop("triggerer")
        airflow.stack.start_component("triggerer")
        assert states() == ["Stopped", "Stopped", "InProgress"]

        aws.sagemaker.proceed.set()
        assert set(run.finish().values()) == {"success"}
        assert name in run.log("train") and "own-secret" not in run.log("train")
    assert states() == ["Stopped", "Stopped", "Completed", "Completed"]
    assert cloud.jobs() == ["succeeded"] * 2 + ["stopped"] * 2 + ["succeeded"] * 3
    assert traffic(cloud, 20) > 0.8
