import numpy as np
import pytest
import yaml

from banditflow.learners.base import Contexts
from banditflow.learners.explain import explain, permutation_importance
from banditflow.learners.policy import UniformPolicy
from banditflow.report import page
from banditflow.steps import explain as step
from tests.histories import history, imported, logged
from tests.rig import banditflow, hours, learn
from tests.serving.shop import shop, stock


def named(observed):
    return {
        "account": {"balance": observed[0]},
        "noise": observed[1],
        "kind": "x" if observed[1] > 0.5 else "y",
    }


@pytest.mark.parametrize("learner", ["default", "vw"])
def test_the_feature_that_decides_ranks_first_for_any_learner(rig, learner):
    rig.configure(learner=learner).cycle(0, events=600, sent=named)
    result = step.explain(
        rig.store, None, lambda _: Contexts([named([-0.9, 0.2])], [("a", "b", "c")], [None])
    )
    assert sum(result["importances"].values()) == pytest.approx(1)
    assert result["importances"]["account.balance"] > 0.7
    best = result["actions"][0]
    assert (best["action"], best["reasons"][0]["feature"], best["reasons"][0]["value"]) == (
        "b",
        "account.balance",
        -0.9,
    )
    assert best["reasons"][0]["effect"] > 0.3
    assert learner == "vw" or best["expected_reward"] == pytest.approx(1, abs=0.1)
    low, _, high = result["audiences"][1:4]
    assert (next(iter(low["actions"])), next(iter(high["actions"]))) == ("b", "a")
    assert (
        "account.balance under" in page.render(rig.store, "plotly.js").partition("Who gets which action")[2]
    )


def test_features_of_items_are_ranked_too(rig):
    shop(stock(rig), 0), learn(rig.store, hours(0))
    assert list(step.explain(rig.store, None)["importances"]) in (
        ["likes", "action.colour"],
        ["action.colour", "likes"],
    )


class ByBalance(UniformPolicy):
    def probabilities(self, contexts):
        return np.eye(2)[[row["accounts"][0].get("balance", 0) for row in contexts.observations]]


def test_importance_is_the_share_of_choices_that_a_donor_changes():
    rows = [{"accounts": [account], "age": 7} for account in ({"balance": 1}, {"balance": 1}, {}, {})]
    contexts, donors = Contexts(rows, [("a", "b")] * 4, [None] * 4), [*rows[1:], rows[0]]
    probabilities = ByBalance().probabilities(contexts)
    for keys, share in ((("accounts", 0, "balance"), 0.5), (("age",), 0)):
        assert permutation_importance(ByBalance(), contexts, probabilities, [keys], donors) == share


class ByAddress(UniformPolicy):
    def probabilities(self, contexts):
        return np.eye(2)[[int("ann@" in str(row)) for row in contexts.observations]]


def test_an_explanation_names_no_email_address_however_common():
    rows = [{"@id": "ann@example.com"}, {"@id": "guest"}, {"@id": "guest", "ann@example.com": 1}] * 40
    explanation = explain(ByAddress(), Contexts(rows, [("a", "b")] * 120, [None] * 120), 1000)
    assert list(explanation.importances) == ["@id"]
    assert [audience.who for audience in explanation.audiences] == ["all", "@id is guest"]


def test_a_policy_that_heeds_nothing_has_no_ranking():
    assert explain(UniformPolicy(), Contexts([[1], [2]], [("a", "b")] * 2, [None] * 2), 100).importances == {}


def test_compare_leaves_out_test_rows_that_were_learned_as_an_import(rig):
    logged(rig, 0, rows := history(0, 300))
    imported(rig, [row | {"sample_prob": 0.1} for row in rows[:100]])
    [entry] = step.compare(rig.store, {"same": rig.store.experiment})
    assert entry["rows"] == 40  # every fifth of the other 200


@pytest.mark.slow
def test_compare_tells_worse_settings_and_leaves_nothing_behind(rig):
    rig.cycle(0, events=1500, sent=named)
    blind = yaml.safe_load(rig.config.read_text()) | {"features": {"drop": "account"}}
    (other := rig.folder / "blind.yaml").write_text(yaml.safe_dump(blind))
    before = rig.store.root.files()
    gain = banditflow("compare", rig.config, other)["gain"]
    assert gain["low"] < -0.5 < gain["high"] < 0 and gain["value"] == pytest.approx(-0.5, abs=0.15)
    assert step.compare(rig.store, {"it": rig.state.serving.live})[0]["gain"]["value"] == 0
    assert rig.store.root.files() == before
    refused = banditflow("explain", rig.config, "--observation", "{balance: 1}", check=False)
    assert refused.returncode and "--observation: It is not JSON" in refused.stderr
