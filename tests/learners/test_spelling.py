"""A feature means the same whatever the letter case of its name, and whether or not a number is in quotes."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from banditflow import Contexts, Examples, Experiment
from banditflow.features.columns import FeatureColumns
from banditflow.features.dense import Encoder
from banditflow.features.digests import hash_text
from banditflow.features.hashed import HashingEncoder
from banditflow.features.paths import drop_paths
from banditflow.features.spelling import number_in
from banditflow.features.types import infer_schema
from banditflow.learners.policy import ModelPolicy
from tests.promises.test_stored_models import MODELS, visits

MENU = ("a", "b")


def contexts_of(observations):
    return Contexts(observations, [MENU] * len(observations), [None] * len(observations))


def trained(observations, best, folder, learner="default"):
    chosen = np.random.default_rng(0).integers(2, size=len(observations))
    policy = ModelPolicy(Experiment(name="x", store=".", learner=learner).learner, seed=0)
    rewards = (chosen == np.array(best)).astype(float)
    policy.learn(Examples(contexts_of(observations), chosen, np.full(len(chosen), 0.5), rewards))
    policy.save(folder)
    return ModelPolicy.load(folder)


def share_right(policy, observations, best):
    return (policy.probabilities(contexts_of(observations)).argmax(axis=1) == np.array(best)).mean()


def respelled(value, draw, case=None):
    """Return rows whose keys are in one case or another, with some numbers in quotes."""
    if isinstance(value, dict):
        case = case or draw([str.lower, str.upper, str.title])
        return {case(key): respelled(item, draw, case) for key, item in value.items()}
    if isinstance(value, list):
        return [respelled(item, draw, case) for item in value]
    return draw([value, str(value), str(float(value))]) if isinstance(value, int | float) else value


def customers(count, seed, is_rich):
    draws = random.Random(seed)
    return [
        {
            "age": draws.randint(18, 70),
            "score": round(draws.random(), 4),
            "home": {"tier": draws.choice(["gold", "tin"])},
            "cart": [{"price": draws.randint(1, 5)}, {"price": draws.randint(1, 5)}],
            **({"user_id": draws.randrange(150)} if is_rich else {}),
        }
        for _ in range(count)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["default", "vw"])
@pytest.mark.parametrize("is_rich", [False, True], ids=["dense", "hashed"])
@pytest.mark.parametrize("is_history_respelled", [False, True])
def test_a_model_answers_every_spelling_alike(tmp_path, learner, is_rich, is_history_respelled):
    draw, history, asked = random.Random(0).choice, customers(600, 1, is_rich), customers(60, 2, is_rich)
    best = [row["age"] > 44 for row in history]
    policy = trained(respelled(history, draw) if is_history_respelled else history, best, tmp_path, learner)
    expected, others = policy.probabilities(contexts_of(asked)), respelled(asked, draw)
    np.testing.assert_allclose(policy.probabilities(contexts_of(others)), expected, atol=1e-6)
    np.testing.assert_allclose(policy.probabilities(contexts_of(others[:1])), expected[:1], atol=1e-6)
    if learner == "default":  # its probabilities are too near the floor to show a small difference
        np.testing.assert_allclose(
            *(policy.rewards(contexts_of(rows)) for rows in (others, asked)), atol=1e-9
        )
    assert share_right(policy, others, [row["age"] > 44 for row in asked]) > 0.75


@pytest.mark.parametrize("codes", [40, 150])
def test_codes_in_quotes_are_still_told_apart(tmp_path, codes):
    draws = random.Random(0)
    best_of = {str(75000 + number): draws.randrange(2) for number in range(codes)}
    history = [{"postcode": code} for code in draws.choices(list(best_of), k=12 * codes)]
    policy = trained(history, [best_of[row["postcode"]] for row in history], tmp_path)
    assert share_right(policy, [{"postcode": int(code)} for code in best_of], list(best_of.values())) > 0.95


def test_many_decimals_in_quotes_take_one_column():
    rows = [{"price": f"{number % 500 / 100:.2f}"} for number in range(2000)]
    assert len(Encoder().extended(rows).columns) == 1
    assert infer_schema(rows, {}, array_is_embedding=False).dense_width == 1


def test_an_embedding_in_quotes_is_an_embedding():
    rows = [{"taste": list(map(str, row))} for row in np.random.default_rng(0).normal(size=(30, 16)).tolist()]
    assert infer_schema(rows, {}, array_is_embedding=False).types["taste"].kind == "embeddings"


@pytest.mark.parametrize("extra", [{}, {"_text": "hello"}], ids=["dense", "hashed"])
def test_two_keys_of_one_row_that_differ_in_case_stay_two_features(tmp_path, extra):
    rows = [{"x": x, "X": other} | extra for x, other in np.random.default_rng(1).random((400, 2)).tolist()]
    best = [row["x"] > row["X"] for row in rows]
    assert share_right(trained(rows, best, tmp_path), rows, best) > 0.9


@pytest.mark.parametrize("name", ["default", "vw"])
def test_a_released_model_still_goes_by_the_spelling_that_it_learned(name):
    policy, contexts = ModelPolicy.load(MODELS / "format-1" / name), visits(20, seed=1)

    def answers(change):
        observations = [row | change(row) for row in contexts.observations]
        return policy.probabilities(Contexts(observations, contexts.actions, contexts.action_features))

    without = answers(lambda _: {"day": None})
    assert np.abs(answers(lambda _: {}) - without).max() > 0.1
    np.testing.assert_array_equal(answers(lambda row: {"day": None, "DAY": row["day"]}), without)
    np.testing.assert_array_equal(answers(lambda _: {"day": {"hour": "23"}}), without)


@pytest.mark.parametrize(
    ("text", "number"),
    {
        **{"41": 41, "-0.5": -0.5, "1e-05": 1e-5, "15.00 USD": 15, "$1,299.50": 1299.5, "9,90 €": 9.9},
        **dict.fromkeys(["007", "+336", "1.299 €", "15 usd", "$5 EUR", "nan", "4 2", "", "1,200", "1e999"]),
    }.items(),
)
def test_the_number_in_a_text(text, number):
    assert number_in(text) == number


def test_a_list_of_keys_and_values_reads_as_an_object_and_can_be_dropped_from():
    def entries(source, seconds):
        return [
            {"key": "seconds", "value": {"string_value": None, "int_value": seconds}},
            {"key": "source", "value": {"string_value": source}},
        ]

    rows = [{"params": entries(source, number)} for number, source in enumerate("abab")]
    objects = [{"params": {"source": source, "seconds": number}} for number, source in enumerate("abab")]
    encoder = Encoder().extended(rows)
    assert encoder == Encoder().extended(objects)
    np.testing.assert_array_equal(encoder.encode(rows), encoder.encode(objects))
    assert drop_paths(rows[0], ["params.source"]) == {"params": entries("a", 0)[:1]}


@pytest.mark.parametrize("wrapped", [lambda user: user, lambda user: {"json_value": user}])
def test_a_field_inside_the_value_of_an_entry_can_be_dropped(wrapped):
    def row(**user):
        return {"params": [{"key": "User", "value": wrapped(user)}]}

    assert drop_paths(row(email="ann@example.com", age=41), ["params.user.email"]) == row(age=41)


@pytest.mark.parametrize("extra", [{}, {"_text": "red tent"}], ids=["dense", "hashed"])
def test_columns_are_read_as_their_rows_are(tmp_path, extra):
    draw = random.Random(0).choice
    rows = [
        {"Age": draw([20, 61.5, None]), "shop": draw(["7", "12", "web", None]), "new": draw([True, False])}
        | extra
        for _ in range(300)
    ]
    policy = trained(rows, [row["shop"] == "7" or row["Age"] == 20 for row in rows], tmp_path)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    table = FeatureColumns(columns, pa.array(map(json.dumps, rows)))
    assert list(table[5:9]) == rows[5:9]
    np.testing.assert_array_equal(*(policy.probabilities(contexts_of(given)) for given in (table, rows)))


def test_the_tokens_of_a_key_that_several_objects_have_weigh_as_much_as_one():
    rows = [{"_text": "tent", "cart": [{"colour": "red"}, {"colour": colour}]} for colour in "ab" * 9]
    schema = infer_schema(rows, {}, array_is_embedding=False)
    encoder = HashingEncoder.fit(schema)
    [group] = (field.group for field in encoder.fields if field.name == hash_text("cart.colour"))
    encoded = encoder.encode(rows[:1])
    np.testing.assert_allclose(encoded.values[encoded.groups == group], [0.5**0.5] * 2)


@pytest.mark.parametrize("extra", [{}, {"_text": "hello"}], ids=["dense", "hashed"])
def test_an_accent_may_be_a_character_of_its_own(extra):
    rows = [{"city": city} | extra for city in ("Z\u00fcrich", "Bern", "Zu\u0308rich") * 9]
    if extra:
        encoded = HashingEncoder.fit(infer_schema(rows, {}, array_is_embedding=False)).encode(rows[:3]).hashes
    else:
        encoded = Encoder().extended(rows).encode(rows[:3])
    composed, other, decomposed = encoded.reshape(3, -1).tolist()
    assert composed == decomposed != other


@pytest.mark.parametrize(("key", "spell"), [("Age", float), ("age", str)])
def test_the_probes_reach_a_feature_in_any_spelling(tmp_path, key, spell):
    ages = np.random.default_rng(1).uniform(18, 70, 300)
    policy = trained([{key: spell(age)} for age in ages], ages > 44, tmp_path)
    probes = json.loads((tmp_path / "policy.json").read_text())["probes"]
    assert np.ptp(policy.rewards(contexts_of([observation for observation, *_ in probes]))[:, 0]) > 0.1
