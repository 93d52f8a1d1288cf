import json
import random

import pytest

from banditflow.errors import DataError
from banditflow.features.flatten import flatten
from banditflow.learners.base import Contexts
from banditflow.serving.requests import DecisionRequest, parse_json, validated
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_policy
from tests.importers.bring import bring, rows_of

EVENT = {
    "_label_cost": -2,
    "_label_probability": 0.1,
    "_label_Action": 3,
    "_labelIndex": 2,
    "a": [3, 1, 2],
    "p": [0.1, 0.7, 0.2],
    "c": {
        "user": [{"city": "San José", "_secret": 1}, {"age": 4}],
        "_multi": [{"_tag": "tea", "j": [{"hot": 1}]}, {"i": {"id": "ice"}}, {"_tag": "pie"}],
    },
}


def events(*changes):
    return "\n".join(json.dumps(EVENT | change) for change in changes)


def test_actions_and_probabilities_are_put_in_one_order(rig):
    [row] = rows_of(rig, bring(rig, events({}))[0])
    assert (row["action"], row["action_prob"], row["reward"]) == ("pie", 0.1, 2)
    assert dict(zip(json.loads(row["actions"]), row["action_probs"], strict=True)) == {
        "tea": 0.7,
        "ice": 0.2,
        "pie": 0.1,
    }
    assert json.loads(row["observation"]) == {"user": [{"city": "San José"}, {"age": 4}]}
    assert json.loads(row["action_features"]) == [{"j": [{"hot": 1}]}, {}, {}]


def test_a_context_has_the_features_that_it_has_when_sent(rig):
    sent = (
        '{"u": [{"tag": "a", "tag": "b", "_ip": "x"}, {"tag": "c"}], "q": {"_text": "red hat"}, "q": {"n": 1}'
    )
    content = events({"c": "C"}).replace('"C"', sent + ', "_multi": [{}, {}, {}]}')
    report, _ = bring(rig, content)
    [row] = rows_of(rig, report)
    request = validated(DecisionRequest, parse_json(f'{{"observation": {sent}}}}}'.encode()))
    imported, served = dict(flatten(json.loads(row["observation"]))), dict(flatten(request.observation))
    assert imported == {key: value for key, value in served.items() if "_ip" not in key[0]}
    assert {("u.tag", "a"), ("u.tag", "b"), ("u.tag", "c"), ("q._text", "hat"), ("q.n", None)} <= set(
        imported
    )
    assert "Left out as metadata, as Vowpal Wabbit does: _ip." in report.notes


def test_a_model_of_the_import_knows_the_actions_by_their_names_alone(rig):
    draws, changes = random.Random(0), []
    for _ in range(400):
        weather, menu = draws.choice("ab"), draws.sample("ab", 2)
        multi = [{"_tag": tag, "i": {"constant": 1, "id": tag}, "j": [{"kind": tag * 2}]} for tag in menu]
        label = {
            "_label_Action": 1,
            "_labelIndex": 0,
            "_label_probability": 0.5,
            "a": [1, 2],
            "p": [0.5, 0.5],
        }
        context = {"day": [{"weather": weather}, {"screen": "small"}], "_multi": multi}
        changes.append(label | {"_label_cost": -(menu[0] == weather), "c": context})
    bring(rig, events(*changes))
    model = load_policy(rig.store.outputs, train.run(rig.store, TrainOptions()).id, None)
    observations = [{"day": [{"screen": "small"}, {"weather": weather}]} for weather in "ab"]
    assert model.probabilities(Contexts(observations, [("a", "b")] * 2, [None] * 2)).diagonal().min() > 0.9


def test_an_action_that_is_listed_twice_does_not_cost_the_others_their_names(rig):
    [row] = rows_of(rig, bring(rig, events({"c": {"_multi": [{"_tag": tag} for tag in "xyx"]}}))[0])
    assert json.loads(row["actions"]) == ["x", "y", "x#2"]


def test_events_that_break_the_format_are_counted(rig):
    broken = [{"a": [2, 0, 1]}, {"_labelIndex": 0}, {"p": [1]}, {"_label_probability": 0.7}, {"c": 1}]
    report, _ = bring(rig, events({}, {"_skipLearn": True}, *broken))
    assert (report.rows, report.counts["not_shown"], report.counts["malformed"]) == (1, 1, 5)
    assert [rejection.first_line for rejection in report.rejected] == [2, 3, 4, 5, 6, 7]


def multi_slot(*outcomes):
    slots = [{"_id": f"slot-{number}"} for number in range(len(outcomes))]
    return json.dumps({"c": EVENT["c"] | {"_slots": slots}, "_outcomes": outcomes})


def test_a_multi_slot_event_is_a_slate_whose_actions_count_from_0(rig):
    first = {"_label_cost": 0, "_a": [2, 0, 1], "_p": [0.1, 0.7, 0.2]}
    second = {"_label_cost": -3, "_a": [1, 0], "_p": [0.25, 0.75]}
    report, _ = bring(rig, "\n".join([multi_slot(first, second), multi_slot(first, first), multi_slot()]))
    [row] = rows_of(rig, report)
    assert json.loads(row["slate"]) == [
        {"action": "pie", "action_prob": 0.1},
        {"action": "ice", "action_prob": 0.25},
    ]
    assert (row["action"], row["reward"], row["slate_rewards"]) == ("pie", 3, [0, 3])
    assert rig.state.imports[report.import_id].matched == 1  # rows, not places
    assert (json.loads(row["actions"]), row["action_probs"]) == (["tea", "ice", "pie"], [0.7, 0.2, 0.1])
    assert [rejection.reason[:12] for rejection in report.rejected] == ["slate is not", "_outcomes is"]
    assert train.run(rig.configure(split=1).store, TrainOptions()).rows == 1


def test_slots_with_actions_of_their_own_are_refused_by_name(rig):
    with pytest.raises(DataError, match="line 2: each slot has actions of its own"):
        bring(rig, events({}, {"c": {"_multi": [{"_slot_id": 0}], "_slots": [{}]}}))


def test_apprentice_mode_is_pointed_out_and_its_real_reward_can_be_chosen(rig):
    content = events({"_original_label_cost": -5})
    assert "--column reward=_original_label_cost" in bring(rig, content)[0].notes[-1]
    assert bring(rig, content, columns={"reward": "_original_label_cost"})[0].reward_sum == 5
    assert [entry.reward_sum for entry in rig.state.imports.values()] == [5]


def test_the_reference_files_give_their_documented_counts(rig, reference):
    documented = {
        "decisionservice": (3, 12, 0.6667),
        "dsjson_cb": (23, 4, 0.5217),
        "no_shared_features": (1, 3, 0),
        "cb_simple_pdrop": (1, 2, 1),
        "average_reward_100_interactions": (100, 2, 2.703),
        "cb_deferred_actions_w_activations_and_apprentice_10": (7, 2, 0.4286),
    }
    for name, expected in documented.items():
        report, _ = bring(rig, reference / f"dsjson/{name}.json")
        actions = max(len(json.loads(row["actions"])) for row in rows_of(rig, report))
        assert (report.rows, actions, report.reward_sum / report.rows) == pytest.approx(expected, abs=5e-4)
    assert train.run(rig.store, TrainOptions(split=1)).rows > 125
