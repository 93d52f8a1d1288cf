"""Stores that released versions wrote must open whole, for good.

Never rewrite one. When a format changes, add another: python -m tests.promises.test_stored NAME
"""

import json
import shutil
import sys

import pytest

from banditflow.report.page import render
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, train, trial_states
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_model
from tests.rig import DATA, Rig, hours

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
    assert (len(rig.state.rolled_back), [each.reason for each in rig.state.excluded]) == (1, ["bots"])
    for manifest in tmp_path.glob("store/*/*/manifest.json"):
        rig.store.outputs.fetch(manifest.parent.name, tmp_path / "fetched" / manifest.parent.name)
    for model_id in rig.state.models:
        load_model(rig.store.outputs, model_id)
    for answer, stored in zip(answers(rig), expected["answers"], strict=True):
        assert answer == [*stored[:2], pytest.approx(stored[2], abs=1e-5)]
    assert rig.state.serving.live in render(rig.store, "plotly.js")
    assert [trial_states.details(rig.store, each)["checkpoints"] for each in rig.state.trials.values()] == [
        [1],
        [1],
    ]

    # Digests rest on DuckDB's hash. Were it to change, old windows would be joined again and models rebuilt.
    joined = rig.state.timeline[-1]
    rig.configure(join={"memory_mb": 512}), rig.join(hours(2))
    again = rig.state.timeline[-1]
    assert (again.since, again.join.rows_digest) == (joined.since, joined.join.rows_digest)

    canary = rig.state.serving.canary.model_id
    assert f"the canary {canary}" in rig.cycle(3)[1]
    assert train.run(rig.store, TrainOptions()).parent == canary


if __name__ == "__main__":
    write_store(STORES / sys.argv[1])
