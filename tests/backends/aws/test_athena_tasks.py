"""What a task leaves to Athena, and what becomes of the rows that a query wrote."""

import asyncio
import gzip
import json

import pytest

from banditflow import JoinRewardsOperator
from banditflow.backends.service import JobError
from banditflow.retention import erase
from banditflow.steps import evaluate, train
from banditflow.steps.options import TrainOptions
from tests.backends.aws.rig import Instance
from tests.rig import START, decision, hours, reward

pytestmark = pytest.mark.slow


def joining(cloud, last=1):
    return Instance(JoinRewardsOperator, cloud, start=START, end=hours(last).start)


def fetched(aws, word):
    return {address: size for address, size in aws.fetched.items() if word in address}


def standing_rows(cloud):
    return cloud.rows(cloud.state.timeline[0])


@pytest.fixture
def cloud(cloud):
    return cloud.switch_on("athena")


def test_the_worker_reads_two_bytes_of_each_log(cloud, aws):
    logs = [cloud.log("decisions", map(decision, range(50))), cloud.log("rewards", map(reward, range(20)))]
    assert joining(cloud).finish()["matched"] == 20
    assert all(0 < aws.fetched[str(file)] <= 4 for file in logs)  # for each query, to see if it is gzip


def test_a_servers_files_need_no_query_for_their_times_and_no_request(cloud, aws):
    cloud.serve(0, events=40)
    assert joining(cloud).finish()["rows"] == 40
    assert len(aws.athena.queries) == 1
    assert not fetched(aws, ".decisions.") | fetched(aws, ".rewards.")


def test_a_servers_file_that_was_packed_under_its_name_is_still_joined(cloud):
    cloud.serve(0, events=40)
    [file] = (cloud.store.root / "decisions").files()
    file.replace(gzip.compress(file.read()))
    assert joining(cloud).finish()["rows"] == 40


def test_a_small_file_that_packing_left_at_its_named_size_is_joined(cloud):
    packed = gzip.compress(json.dumps(decision("small")).encode())
    second = int(START.timestamp())
    name = f"a.decisions.{second}-{second + 3599}-{len(packed)}.jsonl"
    (cloud.store.root / f"decisions/{START:%Y/%m/%d/%H}" / name).replace(packed)
    assert joining(cloud).finish()["rows"] == 1


def test_logs_that_keep_arriving_let_the_task_finish(cloud, aws):
    task, arrived = joining(cloud), 0
    aws.athena.proceed.clear()
    cloud.log("decisions", [decision("first")])
    while task.execute() is None:
        arrived += 1
        assert arrived < 5
        cloud.log("decisions", [decision(arrived)])
        aws.athena.proceed.set(), task.await_trigger(), aws.athena.proceed.clear()
    assert "first" in standing_rows(cloud)
    aws.athena.proceed.set()
    assert joining(cloud).finish()["rows"] == 1 + arrived


def test_if_the_query_for_times_fails_the_worker_reads_the_files(cloud, aws):
    cloud.log("decisions", [decision(1)])
    aws.athena.failures.append(ValueError("HIVE_CURSOR_ERROR"))
    assert joining(cloud).finish()["rows"] == 1


def test_a_catch_up_runs_side_by_side_and_records_each_window_once(cloud, aws):
    for hour in range(8):
        cloud.serve(hour, events=5)
    aws.athena.proceed.clear()
    task = joining(cloud, 8)
    assert task.execute() is None and len(aws.athena.joins) == 8
    aws.athena.proceed.set()
    assert task.finish()["rows"] == 40
    entries = [json.loads(aws.read(address)) for address in aws.under(f"{cloud.store.root}/ledger/")]
    assert [entry["event"]["kind"] for entry in entries].count("join") == len(aws.athena.joins) == 8


def test_a_killed_catch_up_cancels_every_query_and_one_retry_finishes_it(cloud, aws):
    for hour in range(3):
        cloud.serve(hour, events=5)
    aws.athena.proceed.clear()
    (task := joining(cloud, 3)).execute()
    asyncio.run(task.trigger.on_kill())
    assert [query["Status"]["State"] for query in aws.athena.joins] == ["CANCELLED"] * 3
    aws.athena.proceed.set()
    with pytest.raises(JobError, match="cancelled"):
        task.finish()
    assert task.finish()["rows"] == 15


def test_a_late_file_joins_a_window_again_without_a_reading_of_the_old_rows(cloud, aws):
    cloud.serve(0, events=40)
    old = joining(cloud).finish()["join_id"]
    cloud.log("decisions", [decision("late")])
    aws.fetched.clear()
    assert joining(cloud).finish()["rows"] == 41
    assert {old in address for address in fetched(aws, "part=rows")} == {False}


def test_a_model_learns_and_is_judged_on_rows_where_they_lie(cloud, aws):
    cloud.serve(0, events=600)
    answer = joining(cloud).finish()
    remaining = {path.partition(answer["join_id"])[2] for path in aws.under(f"{cloud.store.root}/joins/")}
    assert sum("part=rows/" in path for path in remaining) == 2 and not any(
        "notes" in path for path in remaining
    )
    train.run(cloud.store, TrainOptions())
    assert evaluate.run(cloud.store).verdict == "promote"


@pytest.mark.parametrize("finished", [False, True])
def test_a_query_that_ran_during_an_erasure_runs_again(cloud, aws, finished):
    cloud.serve(0, events=5)
    aws.athena.proceed.clear()
    (task := joining(cloud)).execute()
    if finished:
        aws.athena.proceed.set(), task.await_trigger()
    erase.run(cloud.store, ["u0"])
    aws.athena.proceed.set()
    with pytest.raises(JobError, match="must run again"):
        task.finish()
    assert task.finish()["rows"] == 5
