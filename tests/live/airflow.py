"""A real API server, scheduler, triggerer and DAG processor, driven through Airflow's REST API."""

import json
import os
import re
import secrets
import time
import uuid
from contextlib import contextmanager
from datetime import datetime
from urllib.parse import quote

import httpx

from banditflow.demo import home
from banditflow.demo.stack import SQLITE, Stack


def eventually(look, what, seconds=240):
    """The first true value that `look` gives."""
    deadline = time.monotonic() + seconds
    while not (result := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.25)
    return result


def sql(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def new_database(server=None):
    """The URL of an empty database, by default on the suite's PostgreSQL."""
    server, name = server or os.environ["BANDITFLOW_POSTGRES"], f"test_{uuid.uuid4().hex}"
    sql(server, f"CREATE DATABASE {name}")
    return f"{server.rpartition('/')[0]}/{name}"


def logins(project, users):
    """The settings under which only these users get in, each with a password."""
    file = project / "passwords.json"
    home.write(file, json.dumps({user: secrets.token_hex() for user in users}))
    return {
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{user}:admin" for user in users),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(file),
    }


@contextmanager
def running(project, settings=None, database=SQLITE, user=None):
    """Airflow on a project folder. Its experiments are the YAML files in include/experiments."""
    home.write(project / "dags" / "continual_learning.py", home.DAG_FILE)
    with Stack(project, home.free_port(), settings, database) as stack:
        stack.start_airflow()
        with connected(project, stack.url, stack, user) as airflow:
            yield airflow


@contextmanager
def connected(project, url, stack=None, user=None):
    # A connection that is kept may be closed by the server just as it is used again.
    options = {"trust_env": False, "timeout": 120, "limits": httpx.Limits(max_keepalive_connections=0)}
    with httpx.Client(base_url=f"{url}/api/v2", **options) as client:
        if user:
            password = json.loads((project / "passwords.json").read_text())[user]
            login = client.post(f"{url}/auth/token", json={"username": user, "password": password})
        else:
            login = client.get(f"{url}/auth/token")
        client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        yield Airflow(project, url, stack, client)


class Airflow:
    def __init__(self, project, url, stack, client):
        self.project, self.url, self.stack, self.client = project, url, stack, client

    def call(self, method, path, **body):
        if self.stack:
            self.stack.require_running()
        response = self.client.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json()

    def await_dag(self, dag):
        eventually(lambda: self.client.get(f"/dags/{dag}").is_success, f"the DAG {dag}")

    def trigger(self, dag, logical_date=None, **conf):
        self.await_dag(dag)
        date = logical_date and logical_date.isoformat()
        return Run(self, self.call("POST", f"/dags/{dag}/dagRuns", logical_date=date, conf=conf))

    def backfill(self, dag, span, **options):
        """Airflow's bounds are inclusive, and pick windows by their start."""
        self.await_dag(dag)
        bounds = {"from_date": span.start.isoformat(), "to_date": span.end.isoformat()}
        return self.call("POST", "/backfills", dag_id=dag, **bounds, **options)

    def required_actions(self, dag):
        """The runs whose questions the page Required Actions lists as pending, by the page's own query."""
        query = "response_received=false&state=deferred&state=awaiting_input"
        questions = self.call("GET", f"/dags/{dag}/dagRuns/~/hitlDetails?{query}")["hitl_details"]
        return [question["task_instance"]["dag_run_id"] for question in questions]

    def runs(self, dag, kind=None):
        query = "order_by=run_after&limit=100" + (f"&run_type={kind}" if kind else "")
        runs = self.call("GET", f"/dags/{dag}/dagRuns?{query}")["dag_runs"]
        return [Run(self, run) for run in runs]


class Run:
    def __init__(self, airflow, run):
        self.airflow, self.dag, self.id = airflow, run["dag_id"], run["dag_run_id"]
        self.path = f"/dags/{self.dag}/dagRuns/{quote(self.id)}"
        self.start = run["data_interval_start"] and datetime.fromisoformat(run["data_interval_start"])

    def get(self, path=""):
        return self.airflow.call("GET", self.path + path)

    def tasks(self):
        return {task["task_id"]: task["state"] for task in self.get("/taskInstances")["task_instances"]}

    def mapped(self, task):
        """The state of each instance, by its label."""
        instances = self.get("/taskInstances")["task_instances"]
        return {
            instance["rendered_map_index"]: instance["state"]
            for instance in instances
            if instance["task_id"] == task
        }

    def await_task(self, task, state):
        eventually(lambda: self.tasks().get(task) == state, f"{task} of {self.id} to be {state}")

    def finish(self, state="success"):
        """Wait for the run to end so, and give the state of each task."""
        ended = eventually(lambda: {self.get()["state"]} & {"success", "failed"}, f"{self.id} to end")
        tasks = self.tasks()
        assert ended == {state}, (
            tasks,
            [self.log(task)[-3000:] for task in tasks if tasks[task] == "failed"],
        )
        return tasks

    def result(self, task):
        return self.get(f"/taskInstances/{task}/xcomEntries/return_value")["value"]

    def log(self, task):
        folder = self.airflow.project / "airflow" / "logs" / f"dag_id={self.dag}" / f"run_id={self.id}"
        text = "".join(path.read_text() for path in sorted(folder.glob(f"task_id={task}/**/*.log")))
        return text.replace("\\n", " ")  # advice is broken into lines

    def clear(self, task):
        body = {"dry_run": False, "only_failed": False, "include_downstream": True}
        self.airflow.call(
            "POST", f"/dags/{self.dag}/clearTaskInstances", dag_run_id=self.id, task_ids=[task], **body
        )

    def answer(self, option, at_once=False, by=None):
        """A person is slower than the scheduler, which must first hear that the asking worker has exited."""
        self.await_task("approve", "deferred")
        attempt = self.get("/taskInstances/approve")["try_number"]
        heard = re.compile(rf"Finished: .*run_id={re.escape(self.id)},.*deferred,.* try_number={attempt},")
        log = self.airflow.project / "logs" / "scheduler.log"
        eventually(lambda: at_once or heard.search(log.read_text()), "the scheduler")
        path = "/taskInstances/approve/-1/hitlDetails"
        question = self.get(path)
        (by or self.airflow).call("PATCH", self.path + path, chosen_options=[option], params_input={})
        return question
