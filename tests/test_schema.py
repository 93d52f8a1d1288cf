"""Whatever reads or writes a decision agrees with the schema, and so with the others."""

import csv
import inspect
import json
import re

import pyarrow.parquet as pq
import pytest
from pydantic import RootModel

from banditflow import Client
from banditflow.importers import history
from banditflow.importers.reading import ImportOptions
from banditflow.schema import CARRIED, DECISION, FIELDS, OF_ROLE, REWARD
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.store.rows import SCHEMA
from tests.backends.aws.test_athena import both_joins
from tests.rig import decision, reward
from tests.serving.servers import in_thread, logged
from tests.test_docs import PAGES

EXAMPLES = {"name": "a", "integer": 3, "number": 0.25, "flag": True}
OF_THE_SERVER = {
    "timestamp",
    "action",
    "action_prob",
    "action_probs",
    "sample_prob",
    "model_id",
    "revision",
    "holdout",
    "catalogue_version",
    "slate",
    "random_actions",
}
WHOLE = decision(
    "whole",
    actions=["a", "b"],
    action_probs=[0.5, 0.5],
    action_features=[{"x": 1}, {"x": 2}],
    sample_prob=0.5,
    **{field.name: EXAMPLES[field.kind] for field in CARRIED}
    | {"catalogue_version": "catalogue-" + "0" * 16},
)
WRONG = {
    "action": {"action": "z"},
    "action_prob": {"action_prob": 9e-7},
    "actions": {"actions": ["a", "a"]},
    "action_probs": {"actions": ["a", "b"], "action_probs": [0.9, 0.1]},
    "action_features": {"action_features": [{}]},
    "sample_prob": {"sample_prob": 1.01},
    "slate": {"slate": [{"action": "a", "action_prob": 0.5}] * 2},
}
LINES = [
    WHOLE,
    decision("least", action_prob=1e-6),
    decision("with slots", slate=[{"action": item, "action_prob": 0.5} for item in "ac"]),
    *(decision(name, **wrong) for name, wrong in WRONG.items()),
]


def read(folder, faults, key):
    table = pq.read_table(folder / "rows.parquet")
    assert set(table.schema.names) - {"reward_delay_ms"} == set(SCHEMA.names)
    rows = table.select(SCHEMA.names).cast(SCHEMA).sort_by("event_id").to_pylist()
    reasons = [json.loads(line)[key].partition(":")[0] for line in (folder / faults).read_text().splitlines()]
    return rows, sorted(reasons)


def test_both_joins_a_table_and_an_import_make_the_same_of_the_same_lines(cloud, rig):
    cloud.switch_on("athena").log("decisions", LINES)
    both_joins(cloud)
    rows, faults = read(cloud.folder / "duckdb", "malformed.jsonl", "fault")
    assert {field.name: rows[1][field.name] for field in CARRIED} == {
        field.name: WHOLE[field.name] for field in CARRIED
    }
    assert faults == sorted(FIELDS[name].fault for name in WRONG)

    (table := rig.folder / "store/decisions/lines.csv").parent.mkdir(parents=True)
    with table.open("w", newline="") as file:
        sheet = csv.DictWriter(file, [*(field.name for field in DECISION), "reward"])
        sheet.writeheader()
        sheet.writerows(
            {key: value if isinstance(value, str) else json.dumps(value) for key, value in line.items()}
            for line in LINES
        )
    rig.store.outputs.fetch(rig.join(ignore_checks=["malformed"]).join.id, rig.folder / "joined")
    assert read(rig.folder / "joined", "malformed.jsonl", "fault") == (rows, faults)

    (rig.folder / "none").mkdir()
    rig.store.outputs.publish(WHOLE["catalogue_version"], rig.folder / "none", RootModel[dict]({}))
    [imported] = history.prepare(rig.store, rig.store.locate(str(table)), ImportOptions())
    rig.store.outputs.fetch(imported.entry.id, rig.folder / "imported")
    # Another system's revisions are not ours.
    assert read(rig.folder / "imported", "rejected.jsonl", "reason") == (
        [row | {"revision": None} for row in rows],
        faults,
    )


def test_a_field_that_applications_send_is_in_the_request_the_client_and_the_log(rig):
    sent = {field.name for field in DECISION} - OF_THE_SERVER
    assert sent == set(DecisionRequest.model_fields) - {"exclude", "slots"}
    assert sent == set(inspect.signature(Client.decide).parameters) - {"self", "exclude", "slots"}
    assert {field.name for field in REWARD} == set(RewardRequest.model_fields)
    with in_thread(rig.store) as server, Client(str(server.base_url), timeout=60) as client:
        client.decide(**{name: WHOLE[name] for name in sent})
    [line] = logged(rig, "decisions")
    assert line.keys() <= FIELDS.keys()
    assert {name: line[name] for name in sent} == {name: WHOLE[name] for name in sent}


@pytest.mark.parametrize(("amount", "taken"), [(1e15, True), (-1e15, True), (1.001e15, False)])
def test_the_server_takes_just_the_rewards_that_a_join_does(rig, amount, taken):
    with in_thread(rig.store) as server:
        assert server.post("/reward", json=reward("unknown", amount)).is_success == taken
    rig.log("decisions", [decision(1)]), rig.log("rewards", [reward(1, amount)])
    assert rig.join(ignore_checks=["malformed"]).join.matched == taken


@pytest.mark.parametrize("role", OF_ROLE)
def test_the_manual_lists_each_field(role):
    table = re.search(rf"\| {role[:-1].title()} field .*\n.*\n((?:\|.*\n)+)", PAGES["logs.md"].read_text())[1]
    rows = re.findall(r"^\|(.*?)\|(.*?)\|", table, re.M)
    listed = {name: "required" in need for names, need in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == {field.name: field.required for field in OF_ROLE[role]}
