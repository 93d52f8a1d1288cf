"""A batch in shards on a live Airflow, with a new disk for each task, a store on S3, and a killed worker."""

import io
import os
import re

import pyarrow.parquet as pq
import pytest

from banditflow.demo import home
from banditflow.steps import deploy, train
from banditflow.steps.options import TrainOptions
from tests.live.airflow import eventually, running
from tests.rig import Rig
from tests.serving.servers import logged
from tests.serving.test_limited_batch import gain

pytestmark = pytest.mark.skipif("BANDITFLOW_POSTGRES" not in os.environ, reason="needs .ci/suites/live.sh")
CUSTOMERS = 3000
DAG_FILE = """
import os, signal
from airflow.sdk import DAG, get_current_context, task
from banditflow import batch_decide_group
from banditflow.batch import attempt, rows

rows.PARTITION_ROWS = 500
write = attempt.Attempt.write

def write_and_die_once(self, file, content):
    written = write(self, file, content)
    instance = get_current_context()["ti"]
    if file.name.endswith("done.json") and (instance.map_index, instance.try_number) == (1, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return written

attempt.Attempt.write = write_and_die_once

@task
def send(rows):
    return rows

with DAG("send"):
    group = batch_decide_group(
        "offers",
        config={config!r},
        contexts="s3://crm/customers.csv",
        output_file="s3://crm/{{{{ dag.dag_id }}}}.parquet",
        shards=2,
        default_args={{"retry_delay": 1}},
    )
    group >> send("{{{{ ti.xcom_pull(task_ids='offers.finish', key='rows') }}}}")
"""


def test_the_limit_holds_over_all_shards_and_a_killed_shard_repeats_nothing(tmp_path, aws):
    aws.client("s3").create_bucket(Bucket="crm")
    rig = Rig(tmp_path / "app", store="s3://crm/store", max_share={"c": 0.15})
    rig.serve(0, 400, gain), rig.join()
    deploy.force(rig.store, model := train.run(rig.store, TrainOptions()).id, "", "test")
    # Only the first part is keen on c, so a limit for each shard would waste half of it.
    rows = (f"u{row},0.7,{0.95 if row < 500 else 0.05}\n" for row in range(CUSTOMERS))
    aws.write("s3://crm/customers.csv", "".join(["unit_id,0,1\n", *rows]).encode())
    home.write(tmp_path / "project/dags/send.py", DAG_FILE.format(config=str(rig.config)))
    (tmp_path / "pods").mkdir()
    settings = {"PODS": str(tmp_path / "pods"), "AIRFLOW__CORE__EXECUTOR": "tests.live.pods.PodExecutor"}
    with running(tmp_path / "project", settings) as airflow:
        run = airflow.trigger("send")
        eventually(
            lambda: run.tasks().get("offers.write") or run.get()["state"] == "failed", "the shards", 600
        )
        assert set(run.finish().values()) == {"success"}
        tries = {
            (instance["task_id"].removeprefix("offers."), instance["map_index"]): instance["try_number"]
            for instance in run.get("/taskInstances")["task_instances"]
        }
        assert {task for task, shard in tries if shard == 1} == {"score", "decide", "log"}
        assert {key: count for key, count in tries.items() if count > 1} == {("decide", 1): 2}
        assert re.search(r"\b1 of this shard's 3 partitions", run.log("offers.decide"))
        assert run.result("send") == str(CUSTOMERS) and not run.result("offers.finish")["repeated"]
        output = aws.read("s3://crm/send.parquet")
        files = aws.under("s3://crm/store/")

        run.clear("offers.split")
        eventually(lambda: run.get("/taskInstances/send")["try_number"] == 2, "the second run", 600)
        run.finish()
        assert run.result("offers.finish")["repeated"]
        [asset] = [
            one for one in airflow.call("GET", "/assets")["assets"] if one["name"].endswith("decisions")
        ]
        assert airflow.call("GET", f"/assets/events?asset_id={asset['id']}")["total_entries"] == 1

    assert (aws.read("s3://crm/send.parquet"), aws.under("s3://crm/store/")) == (output, files)
    assert sorted(url.rpartition("/")[2] for url in files if "/batches/" in url) == [
        "logged",
        "manifest.json",
    ]
    answers = pq.read_table(io.BytesIO(output)).to_pylist()
    assert [answer["unit_id"] for answer in answers] == [f"u{row}" for row in range(CUSTOMERS)]
    lines = [line for line in logged(rig, "decisions") if line["model_id"] == model]
    assert [{field: line[field] for field in answers[0]} for line in lines] == answers
    limited = [row for row, answer in enumerate(answers) if answer["action"] == "c"]
    assert 0.9 * 450 < len(limited) <= 450 and sum(row < 500 for row in limited) > 350
