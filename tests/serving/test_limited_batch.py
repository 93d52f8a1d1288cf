"""A batch keeps to max_share whatever is served, and logs the probabilities that it drew with."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest

from banditflow.errors import DataError, HealthError
from banditflow.retention import erase
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.batch_limits import batch_limits_at
from banditflow.store.ledger.records import BASELINE, Canary, Deployment, Serving
from tests.rig import HOUR, START, Rig, hours
from tests.serving.servers import logged
from tests.serving.shop import shop, stock
from tests.serving.test_batch import decide

LIMITS = {"c": 0.15}


def gain(seen, action):
    return {"a": 0, "b": 0.1, "c": seen[1] - 0.3}[action]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two models, whose prices suit a second feature that is spread evenly from 0 to 1."""
    rig, models = Rig(tmp_path_factory.mktemp("trained"), max_share=LIMITS), []
    for hour in range(2):
        rig.serve(hour, 400, gain), rig.join(hours(hour))
        models.append(train.run(rig.store, TrainOptions()).id)
    return rig.folder / "store", models


@pytest.fixture
def models(rig, trained, monkeypatch):
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", 130)
    shutil.copytree(trained[0], rig.folder / "store", ignore=shutil.ignore_patterns("decisions", "rewards"))
    rig.configure(max_share=LIMITS)
    return trained[1]


def put_live(rig, live, canary=None, explore=0):
    trying = canary and Canary(
        model_id=canary, share=0.3, stage=0, first_revision=1, stage_revision=1, after=START
    )
    serving = Serving(revision=1, live=live, canary=trying, explore=explore)
    rig.store.ledger.add(Deployment(serving=serving, cause="force", reason="", owner="", at=START))


def keen(count=600, **fields):
    """Customers who all gain more from c than most did in training, the keenest last."""
    return [
        {"observation": [0.7, 0.6 + 0.4 * row / count], "unit_id": f"u{row}", "event_id": f"e{row}"}
        | {name: value_of(row) for name, value_of in fields.items()}
        for row in range(count)
    ]


def decided(rig, rows):
    (rig.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rig.clock.time = START + 5.5 * HOUR
    decide(rig, contexts="rows.jsonl")
    rig.clock.time += 3 * HOUR
    return logged(rig, "decisions")


def chance(line, action):
    return dict(zip(line["actions"], line["action_probs"], strict=True)).get(action, 0)


def join(rig):
    return rig.join(hours(5), ignore_checks=["match_rate"])


RULE = {"baseline_action": lambda row: "c" if row % 3 else "a"}
CASES = {
    "no model": ({"live": None}, {}, {}),
    "a model": ({"live": 0}, {}, {}),
    "a canary and exploration": ({"live": 0, "canary": 1, "explore": 0.2}, {}, {}),
    "a rule": ({"live": BASELINE}, {"baseline": True}, RULE),
    "a rule and a canary": ({"live": BASELINE, "canary": 1}, {"baseline": True}, RULE),
    "a holdout": ({"live": 1}, {"baseline": {"holdout": 0.3}}, RULE),
    "exclusions": ({"live": 1}, {}, {"exclude": lambda row: [["a", "b"], ["c"], ["b"], *[[]] * 9][row % 12]}),
    "exclusions and no model": ({"live": None}, {}, {"exclude": lambda row: [] if row % 12 else ["a", "b"]}),
    "a changed limit": ({"live": 0}, {"max_share": {"c": 0.05}}, {}),
    "two limits": ({"live": 0, "canary": 1}, {"max_share": {"b": 0.25, "c": 0.1}}, {}),
}


@pytest.mark.parametrize(("served", "settings", "fields"), CASES.values(), ids=CASES)
def test_the_limit_is_used_and_holds_and_the_join_takes_the_rows(rig, models, served, settings, fields):
    named = {key: models[value] if type(value) is int else value for key, value in served.items()}
    put_live(rig.configure(**settings), **named)
    lines = decided(rig, keen(**fields))
    limited, limits = [line for line in lines if not line.get("holdout")], rig.store.experiment.max_share
    for action, share in limits.items():
        expected = sum(chance(line, action) for line in limited)
        assert 0.8 * share * len(limited) < expected < share * len(limited) + 1e-4
        assert abs(sum(line["action"] == action for line in limited) - expected) < len(limits)
    assert all(min(line["action_probs"]) > 0 for line in limited)
    assert all(math.isclose(sum(line["action_probs"]), 1) for line in lines)
    assert all(line["action"] == line["baseline_action"] for line in lines if line.get("holdout"))
    assert join(rig).counts["decisions_used"] == 600


def test_the_action_goes_to_those_who_gain_most_although_the_batch_is_sorted(rig, models):
    put_live(rig, models[1])
    keenness = [line["observation"][1] for line in decided(rig, keen()) if line["action"] == "c"]
    assert np.mean(keenness) > 0.9  # at random, 0.8


@pytest.mark.parametrize("harm", ["probabilities", "observations", "record"])
def test_the_join_still_finds_rows_that_the_models_do_not_reproduce(rig, models, harm):
    put_live(rig, *models)
    lines = decided(rig, keen())
    shutil.rmtree(rig.folder / "store" / ("limits" if harm == "record" else "decisions"))
    if harm == "probabilities":
        rig.log("decisions", [line | {"action_prob": 0.31, "action_probs": None} for line in lines], 5)
    elif harm == "observations":
        rig.log(
            "decisions", [line | {"observation": [0.7, 1.6 - line["observation"][1]]} for line in lines], 5
        )
    with pytest.raises(HealthError, match="max_wrong_probabilities"):
        join(rig)


def test_the_same_rows_get_the_same_answers_in_a_rerun_and_under_another_name(rig, models):
    put_live(rig, *models)
    decided(rig, keen())
    first = (rig.folder / "out.jsonl").read_text()
    for name, repeated in ((None, True), ("again", False)):
        assert decide(rig, contexts="rows.jsonl", name=name)["repeated"] == repeated
        assert (rig.folder / "out.jsonl").read_text() == first


def test_a_batch_that_cannot_keep_to_the_limit_is_refused(rig):
    with pytest.raises(DataError, match=r"'c' 15\.0%.* 25\.0%"):
        decided(rig.configure(max_share=LIMITS), keen(exclude=lambda row: [] if row % 4 else ["a", "b"]))
    assert not logged(rig, "decisions") and not (rig.folder / "out.jsonl").exists()


def test_a_bad_row_is_named_by_its_line(rig, models):
    put_live(rig, models[0])
    with pytest.raises(DataError, match="line 401: exclude takes out every"):
        decided(rig, keen(exclude=lambda row: list("abc") if row == 400 else []))


@pytest.mark.slow
def test_each_row_is_drawn_with_the_probabilities_that_it_logs(rig, monkeypatch):
    """Rows of unlike menus and rules, many times over."""
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", 500)
    rig.configure(actions=list("abcd"), max_share={"b": 0.2, "c": 0.3}, baseline={"explore": 0.5})
    kinds = [("b", []), ("c", []), ("c", ["a"]), ("a", ["c"]), ("b", ["a", "d"]), ("d", []), ("c", ["b"])]
    runs = 1000
    rows = [{"baseline_action": rule, "exclude": barred} for rule, barred in kinds] * runs
    lines = decided(rig, rows)
    [limits] = batch_limits_at(rig.store.root, round(lines[0]["timestamp"] * 1000))
    assert limits.scales.keys() == {"b", "c"}
    counts = Counter((row % len(kinds), line["action"]) for row, line in enumerate(lines))
    for row, line in enumerate(lines[: len(kinds)]):
        for action, logged_chance in zip(line["actions"], line["action_probs"], strict=True):
            error = math.sqrt(logged_chance * (1 - logged_chance) / runs)
            assert abs(counts[row, action] / runs - logged_chance) < 3.5 * error
    assert abs(sum(line["action"] == "b" for line in lines) - 0.2 * len(rows)) < 2


@pytest.mark.slow
def test_an_item_of_a_catalogue_is_held_to_its_limit_without_the_erased(rig):
    shop(stock(rig, max_share={"i0": 0.05}), 0), rig.join()
    put_live(rig, train.run(rig.store, TrainOptions()).id)
    erase.run(rig.store, [f"u{row}" for row in range(100)])
    rows = keen(300, observation=lambda _: {"likes": "red"}, actions=lambda _: ["i0", "i1", "i2"])
    lines = decided(rig, rows)[300:]
    assert (len(lines), sum(line["action"] == "i0" for line in lines)) == (200, 10)
    assert join(rig).counts["decisions_used"] == 200
