"""An experiment on the fake AWS, and a task instance that tests take through its life step by step."""

import asyncio
import json
from types import SimpleNamespace

from airflow.sdk.exceptions import TaskDeferred

from banditflow.store.ledger.dynamodb import KEYS
from banditflow.times import now
from tests.rig import Rig

ROLE = "arn:aws:iam::123456789012:role/banditflow"
PARTS = ("dynamodb", "athena", "training", "evaluation", "endpoint", "firehose", "cloudwatch")


class CloudRig(Rig):
    """Its bucket, table and streams share its name."""

    def __init__(self, aws, folder, name):
        self.aws, self.name = aws, name
        self.section = {"image": "runtime:1", "role": ROLE, "poll": 1}
        aws.client("s3").create_bucket(Bucket=name)
        super().__init__(folder, name=name, store=f"s3://{name}/store", schedule=None, aws=self.section)

    def switch_on(self, *parts, **settings):
        """Create what these parts need, and name it in the YAML."""
        for part in parts:
            self.section[part] = getattr(self, f"_{part}", dict)()
        for key, value in settings.items():
            self.section[key] = self.section.get(key, {}) | value if isinstance(value, dict) else value
        return self.configure(aws=self.section)

    def jobs(self):
        return [job.outcome for job in self.state.jobs.values() if "/" in job.owner]

    def _dynamodb(self):
        self.aws.client("dynamodb").create_table(
            TableName=self.name,
            KeySchema=[{"AttributeName": name, "KeyType": key} for name, (key, _) in KEYS.items()],
            AttributeDefinitions=[
                {"AttributeName": name, "AttributeType": kind} for name, (_, kind) in KEYS.items()
            ],
            BillingMode="PAY_PER_REQUEST",
        )
        return {"table": self.name}

    def _athena(self):
        self.aws.client("glue").create_database(
            DatabaseInput={"Name": (database := self.name.replace("-", "_"))}
        )
        return {"database": database}

    def _endpoint(self):
        return {"name": self.name}

    def _firehose(self):
        streams = {role: f"{self.name}-{role}" for role in ("decisions", "rewards")}
        for role, stream in streams.items():
            self.aws.client("firehose").create_delivery_stream(
                DeliveryStreamName=stream,
                ExtendedS3DestinationConfiguration={
                    "RoleARN": ROLE,
                    "BucketARN": f"arn:aws:s3:::{self.name}",
                    "Prefix": f"store/{role}/",
                    "BufferingHints": {"IntervalInSeconds": 60, "SizeInMBs": 64},
                },
            )
        return streams


class TaskState(dict):
    def set(self, key, value):
        self[key] = json.loads(json.dumps(value))


class Instance:
    """Stands in for Airflow's task runner and triggerer. test_dag.py has the real ones."""

    def __init__(self, kind, rig, **arguments):
        self.arguments = arguments
        self._make = lambda: kind(task_id="step", config=rig.config, **self.arguments)
        self.state, self.xcom, self.max_tries, self.trigger = TaskState(), {}, 3, None
        self._file = str(rig.config)

    def execute(self, method="execute", *event):
        """One stretch on a worker. Gives the task's result, or None if it deferred."""
        self.operator, self.trigger = self._make(), None
        instance = SimpleNamespace(
            dag_id="dag",
            run_id="run",
            task_id="step",
            max_tries=self.max_tries,
            xcom_push=self.xcom.__setitem__,
        )
        self.operator.skip = lambda *_: None
        context = {
            "task": self.operator,
            "ti": instance,
            "task_state_store": self.state,
            "dag": SimpleNamespace(fileloc=self._file),
            "dag_run": SimpleNamespace(
                run_type="manual", run_after=now(), dag_id="dag", run_id="run", triggering_user_name=None
            ),
            "outlet_events": Events(),
        }
        try:
            return getattr(self.operator, method)(context, *event)
        except TaskDeferred as deferred:
            arguments = json.loads(json.dumps(deferred.trigger.serialize()[1]))
            self.trigger = type(deferred.trigger)(**arguments)
            return None

    def await_trigger(self, seconds=120):
        async def first_event():
            return await asyncio.wait_for(anext(self.trigger.run()), seconds)

        return asyncio.run(first_event()).payload

    def finish(self):
        """The rest of one try."""
        while (result := self.execute()) is None:
            self.await_trigger()
        return result

    def clear(self):
        self.max_tries += 1


class Events(dict):
    def __missing__(self, alias):
        return SimpleNamespace(add=lambda asset, extra: None)
