"""Stores that released versions wrote must open whole, for good.

Never rewrite one. When a format changes, add another: python -m tests.promises.test_stored NAME
"""

import json
import shutil
import sys
from itertools import chain

import pytest
import yaml

from banditflow.report.page import render
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, train, trial_states
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_model
from tests.promises import traffic
from tests.rig import DATA, Rig, banditflow, decision, hours, learn

STORES = DATA / "stores"


def answers(rig):
    decider = Decider(rig.store)
    decider.refresh()
    asked = [DecisionRequest(observation=[n / 5 - 1, 0.5], event_id=n) for n in range(11)]
    return [[line["action"], line["model_id"], line["action_prob"]] for line in decider.decide(asked)]


def write_store(folder):
    rig = Rig(folder, learner="vw", gate=False)
    rig.cycle(0, events=60), rig.cycle(1, events=60)
    deploy.rollback(rig.store, None, "worse", "a test")
    deploy.exclude(rig.store, hours(1), "bots")
    candidates = ["default", {"name": "aimless", "learner": {"floor": 1}}]
    rig.configure(learner="default", gate=True, split=0.9, trials={"candidates": candidates}).cycle(
        2, events=200
    )
    assert rig.state.serving.canary
    expected = {"entries": rig.state.length, "serving": str(rig.state.serving), "answers": answers(rig)}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))
    shutil.rmtree(folder / "store" / "cache")


@pytest.mark.parametrize("name", ["format-1"])
def test_a_released_store_opens_whole_serves_the_same_and_goes_on(name, tmp_path):
    shutil.copytree(STORES / name, tmp_path, dirs_exist_ok=True)
    rig, expected = Rig(tmp_path, split=0.9), json.loads((tmp_path / "expected.json").read_text())
    assert len(list(rig.store.ledger.history())) == expected["entries"]
    assert str(rig.state.serving) == expected["serving"]
    assert (len(rig.state.rolled_back), [range_.reason for range_ in rig.state.excluded]) == (1, ["bots"])
    for manifest in tmp_path.glob("store/*/*/manifest.json"):
        rig.store.outputs.fetch(manifest.parent.name, tmp_path / "fetched" / manifest.parent.name)
    for model_id in rig.state.models:
        load_model(rig.store.outputs, model_id)
    for answer, stored in zip(answers(rig), expected["answers"], strict=True):
        assert answer == [*stored[:2], pytest.approx(stored[2], abs=1e-5)]
    assert rig.state.serving.live in render(rig.store, "plotly.js")
    trials = [trial_states.details(rig.store, trial) for trial in rig.state.trials.values()]
    assert [trial["checkpoints"] for trial in trials] == [[1], [1]]

    # Digests rest on DuckDB's hash. Were it to change, old windows would be joined again and models rebuilt.
    joined = rig.state.timeline[-1]
    rig.configure(join={"memory_mb": 512}), rig.join(hours(2))
    again = rig.state.timeline[-1]
    assert (again.since, again.join.rows_digest) == (joined.since, joined.join.rows_digest)

    canary = rig.state.serving.canary.model_id
    assert f"the canary {canary}" in rig.cycle(3)[1]
    assert train.run(rig.store, TrainOptions()).parent == canary


def open_store(name, folder):
    """Copy a store that bf302b8 wrote. Return its rig, and what that release reported of it."""
    shutil.copytree(STORES / f"bf302b8-{name}", folder, dirs_exist_ok=True)
    settings = yaml.safe_load((folder / "experiment.yaml").read_text())
    return Rig(folder, **settings), json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["text", "slates", "campaign"])
def test_a_store_of_each_kind_opens_answers_the_same_and_goes_on_learning(name, tmp_path):
    rig, expected = open_store(name, tmp_path)
    before = rig.state
    assert len(list(rig.store.ledger.history())) == expected["entries"]
    assert before.serving.live == expected["live_model_id"]
    erased = 2 if name == "campaign" else 0
    assert sum(len(rig.rows(joined)) for joined in before.timeline) == sum(expected["rows"]) - erased
    assert banditflow("status", rig.config)["live_model_id"] == expected["live_model_id"]
    assert expected["live_model_id"] in render(rig.store, "plotly.js")

    visit = getattr(traffic, name)
    lines, paid_before = traffic.serve(rig, visit, hour=3, events=200)
    for line, stored in zip(lines, expected["answers"], strict=False):
        slots = [(slot["action"], slot["action_prob"]) for slot in line.get("slate", [line])]
        assert [line["model_id"], *chain(*slots)] == pytest.approx(stored, abs=1e-6)

    for hour in (4, 5):
        learn(rig.store, hours(hour - 1))
        lines, paid = traffic.serve(rig, visit, hour, events=200)
    assert {line["model_id"] for line in lines} - before.models.keys()
    assert paid > max(0.8, paid_before - 0.1)


def test_a_stored_campaign_keeps_its_batch_and_its_erasures(tmp_path):
    rig, _ = open_store("campaign", tmp_path)
    again = banditflow(
        "decide", rig.config, tmp_path / "customers.csv", tmp_path / "again.csv", "--batch", "spring"
    )
    assert again["repeated"]
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "sends.csv").read_text()

    units = ["customer-0-7", "customer-1-9", "customer-1-10"]
    rig.log(
        "decisions", [decision(unit, 4.5 * 3600, unit_id=unit, action="coupon") for unit in units], hour=4
    )
    assert set(rig.rows(rig.join(hours(4)))) == {"customer-1-10"}


if __name__ == "__main__":
    write_store(STORES / sys.argv[1])
