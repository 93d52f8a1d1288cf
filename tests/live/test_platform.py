"""A live Airflow as platforms run it: DAGs from git, a new disk for each task, S3, and OpenLineage.

Most tests share one Airflow and one history, and run in order.
"""

import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from banditflow.demo import home
from banditflow.demo.stack import Stack
from tests.airflow.test_dag import run as run
from tests.backends.aws.fakes.server import FakeAws
from tests.live.airflow import connected, eventually
from tests.receiver import receiving
from tests.rig import HOUR, START, Rig, decision, hours, reward
from tests.test_docs import examples

pytestmark = pytest.mark.skipif(
    "BANDITFLOW_PLATFORM" not in os.environ, reason="needs .ci/suites/platform.sh"
)
STORE = "s3://platform/offers"
FILES = {
    "dags/continual_learning.py": home.DAG_FILE,
    "include/experiments/items.csv": "id,price\na,1\nb,2\nc,3\n",
    "include/experiments/offers.yaml": """\
name: offers
store: ${STORES}/offers
catalogue: ./items.csv
schedule:
monitor: {webhook: chat}
""",
    "include/experiments/in_bundle.yaml": "name: in_bundle\nstore: ./store\nschedule:\n",
    "include/experiments/in_pod.yaml": "name: in_pod\nstore: ${PODS}/in_pod/store\nschedule:\n",
}


class Platform(Stack):
    """The API servers get neither the variables of the experiments' files nor the folder of bundles."""

    def start(self, name, module):
        whole = self._environment
        if name.endswith("api-server"):
            hidden = ("STORES", "PODS", "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH")
            self._environment = {key: value for key, value in whole.items() if key not in hidden}
        super().start(name, module)
        self._environment = whole


def commit(repository, files):
    for name, text in files.items():
        home.write(repository / name, text)
    git = ["git", "-C", repository, "-c", "user.name=CI", "-c", "user.email=ci@example.invalid"]
    for arguments in (["init", "--initial-branch=main"], ["add", "."], ["commit", "-m", "Change"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    folder, aws = tmp_path_factory.mktemp("platform"), FakeAws()
    project, repository = folder / "project", folder / "repository"
    (folder / "pods").mkdir()
    bundle = {
        "name": "git",
        "classpath": "airflow.providers.git.bundles.git.GitDagBundle",
        "kwargs": {
            "repo_url": str(repository),
            "tracking_ref": "main",
            "subdir": "dags",
            "refresh_interval": 3,
        },
    }
    transport = {"type": "file", "log_file_path": str(folder / "lineage"), "append": True}
    with pytest.MonkeyPatch.context() as patch, receiving() as receiver:
        patch.setenv("AWS_ENDPOINT_URL", aws.url)
        aws.client("s3").create_bucket(Bucket="platform")
        home.write(folder / "app" / "items.csv", FILES["include/experiments/items.csv"])
        rig = Rig(
            folder / "app", name="offers", store=STORE, actions=None, catalogue="items.csv", schedule=None
        )
        settings = {
            "STORES": "s3://platform",
            "PODS": str(folder / "pods"),
            "AIRFLOW_CONN_CHAT": receiver.url,
            "AIRFLOW__CORE__EXECUTOR": "tests.live.pods.PodExecutor",
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps([bundle]),
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": str(folder / "bundles"),
            "AIRFLOW__DAG_PROCESSOR__BUNDLE_REFRESH_CHECK_INTERVAL": "1",
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(transport),
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
        }
        first = commit(repository, FILES)
        with Platform(project, home.free_port(), settings) as stack:
            stack.start_airflow()
            with connected(project, stack.url, stack) as airflow:
                yield SimpleNamespace(
                    airflow=airflow, rig=rig, aws=aws, receiver=receiver, folder=folder, first_commit=first
                )
    aws.close()


def test_the_manuals_pager_resolves_the_incident_that_it_opened(rig, run, monkeypatch):
    events = []
    client = SimpleNamespace(send_event=lambda **event: events.append(event))
    monkeypatch.setattr("pagerduty.EventsApiV2Client", lambda key: client)
    monkeypatch.setenv("AIRFLOW_CONN_PAGERDUTY_EVENTS_DEFAULT", "pagerduty-events://:testing@")
    [source] = examples("python", "platform.md")
    source = source.replace("../include/experiments", str(rig.folder))
    rig.log("decisions", [decision(1), decision(2), b"{"]), rig.log("rewards", [reward(1)])
    run(1, source), run(1.5, source, ignore_checks=["malformed"], stop_after="join")
    opened, cleared = (event for event in events if "malformed" in event["payload"]["summary"])
    assert (opened["action"], opened["payload"]["severity"]) == ("trigger", "critical")
    assert (cleared["action"], cleared["dedup_key"]) == ("resolve", opened["dedup_key"])


def learn(platform, hour, **form):
    return platform.airflow.trigger("offers", START + (hour + 1.5) * HOUR, **form)


def page(airflow, route):
    return airflow.client.get(f"{airflow.url}/banditflow/{route}").raise_for_status().text


def asset_events(airflow, name):
    [asset] = [asset for asset in airflow.call("GET", "/assets")["assets"] if asset["name"] == name]
    return airflow.call("GET", f"/assets/events?asset_id={asset['id']}&order_by=timestamp")["asset_events"]


def test_a_store_that_would_go_with_its_task_fails_the_run_with_the_cause(platform):
    in_bundle, in_pod = map(platform.airflow.trigger, ("in_bundle", "in_pod"))
    assert in_bundle.finish("failed")["wait_for_window"] == "failed"
    assert "bundle's checkout" in in_bundle.log("wait_for_window")
    assert "Task failed with exception" not in in_bundle.log("wait_for_window")  # Airflow's traceback
    [failed] = [task for task, state in in_pod.finish("failed").items() if state == "failed"]
    assert str(platform.folder / "pods/in_pod/store") in in_pod.log(failed)  # which task, the mounts decide


def test_learning_goes_on_over_two_commits(platform):
    airflow, rig = platform.airflow, platform.rig
    rig.serve(0)
    first = learn(platform, 0)
    assert set(first.finish().values()) == {"success"}

    second_commit = commit(
        platform.folder / "repository", {"README.md": "Nothing of the experiment changes."}
    )
    eventually(lambda: airflow.call("GET", "/dags/offers")["bundle_version"] == second_commit, "the commit")
    rig.serve(1)
    second = learn(platform, 1)
    second.finish()

    assert [run.get()["bundle_version"] for run in (first, second)] == [platform.first_commit, second_commit]
    older, newer = rig.state.models.values()
    assert (newer.parent, newer.learned_until) == (older.id, hours(1).end)
    assert second.result("join")["rows"] == 300  # the first window is not joined again
    assert (platform.folder / "pods/left-in-homes").read_text() == ""


def test_an_emptied_store_stops_the_join_and_is_one_alarm_which_clears(platform):
    aws, receiver = platform.aws, platform.receiver
    backup = {url: aws.read(url) for url in aws.under(f"{STORE}/")}
    for url in backup:
        aws.client("s3").delete_object(Bucket="platform", Key=url.removeprefix("s3://platform/"))
    for minute in (1, 2):
        run = learn(platform, 1 + minute / 60)
        assert run.finish("failed")["monitor"] == "success"
        assert "Airflow has seen" in run.log("join")
    assert aws.under(f"{STORE}/ledger/") == []
    assert "Airflow has seen" in page(platform.airflow, "dags/offers")
    for url, content in backup.items():
        aws.write(url, content)
    learn(platform, 1.1, stop_after="train").finish()
    opened, cleared = (body["alert"] for body in receiver.bodies if body["alert"]["kind"] == "store")
    assert (opened["state"], cleared["state"], opened["key"]) == ("open", "cleared", cleared["key"])


def test_assets_show_what_tasks_read_and_have_an_event_only_for_what_is_new(platform):
    assets = {asset["name"]: asset for asset in platform.airflow.call("GET", "/assets")["assets"]}
    tasks = {
        name.removeprefix("banditflow/offers"): [
            {task["task_id"] for task in asset[role]} for role in ("producing_tasks", "consuming_tasks")
        ]
        for name, asset in assets.items()
        if name.startswith("banditflow/offers") and not name.endswith("/alerts")
    }
    assert tasks == {
        "/decisions": [set(), {"join"}],
        "/rewards": [set(), {"join"}],
        "/joins": [{"join"}, {"train", "evaluate", "monitor"}],
        "/models": [{"train"}, {"evaluate", "deploy"}],
        "": [{"deploy"}, set()],
    }
    state = platform.rig.state
    for data, key, ids in [
        ("joins", "join_id", [segment.join.id for segment in state.timeline]),
        ("models", "model_id", list(state.models)),
    ]:
        events = asset_events(platform.airflow, f"banditflow/offers/{data}")
        assert [event["extra"][key] for event in events] == ids


def test_openlineage_gets_the_addresses(platform):
    completed = {}
    for event in map(json.loads, (platform.folder / "lineage").read_text().splitlines()):
        if event["eventType"] == "COMPLETE":
            datasets = [
                [f"{dataset['namespace']}/{dataset['name']}".removeprefix(STORE) for dataset in event[side]]
                for side in ("inputs", "outputs")
            ]
            completed.setdefault(event["job"]["name"], []).append(datasets)
    assert completed["offers.join"][0] == [["/decisions", "/rewards"], ["/joins"]]
    assert completed["offers.train"] == [[["/joins"], ["/models"]]] * 2 + [[["/joins"], []]]
    assert completed["offers.evaluate"][0] == [["/joins", "/models"], []]
    assert completed["offers.deploy"][0] == [["/models"], ["/ledger"]]


def test_the_tab_needs_neither_the_file_nor_a_workers_disk(platform):
    airflow, state = platform.airflow, platform.rig.state
    airflow.stack.stop("dag-processor", "scheduler")
    for name in ("bundles", "repository", "pods"):
        shutil.rmtree(platform.folder / name)

    text = " ".join(re.sub("<.*?>", "", page(airflow, "dags/offers")).split())

    assert f"Model #{state.numbers[state.serving.live]}" in text
    assert "items.csv" not in text  # its absence here is no finding
    assert state.serving.live in page(airflow, f"dags/offers/{state.serving.live}")
    assert all(
        f'href="dags/{dag}?show=0"' in page(airflow, "experiments")
        for dag in ("offers", "in_bundle", "in_pod")
    )
    assert "in_pod/store" in page(airflow, "dags/in_pod")
