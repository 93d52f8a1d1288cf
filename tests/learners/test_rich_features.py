"""Text, tags, ids, embeddings and times, in both learners that read them."""

import zipfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from random import Random

import numpy as np
import pytest

from banditflow import Contexts, Examples
from banditflow.config.features import FeatureConfig
from banditflow.config.learner import DefaultLearnerConfig, VowpalWabbitConfig
from banditflow.learners.encoding import InferredSchemas
from banditflow.learners.items import CatalogueItems, MenuFeatures
from banditflow.learners.policy import ModelPolicy

MENU = ("a", "b", "c")
ASKED = 60
both = pytest.mark.parametrize(
    "learner", [DefaultLearnerConfig(), VowpalWabbitConfig()], ids=lambda settings: settings.type
)


def played(make, rows, seed=0):
    """Uniform play, and the best columns. `make` gives an observation for which that column is the best."""
    random, (best, chosen) = Random(seed), np.random.default_rng(seed).integers(3, size=(2, rows))
    played_rows = [make(random, column) for column in best.tolist()]
    observations, described = (
        zip(*played_rows, strict=True) if type(played_rows[0]) is tuple else (played_rows, [None] * rows)
    )
    menus = [
        MENU if menu is None else tuple(f"{seed}-{n}-{a}" for a in MENU) for n, menu in enumerate(described)
    ]
    return Examples(
        Contexts(observations, menus, described), chosen, np.full(rows, 1 / 3), 1.0 * (chosen == best)
    ), best


def trained(learner, make, rows=600, **features):
    policy = ModelPolicy(learner, seed=0, features=FeatureConfig(**features))
    policy.learn(played(make, rows)[0])
    return policy


def share_right(policy, make):
    """On new rows, whose described actions are new too."""
    examples, best = played(make, ASKED, seed=1)
    return np.mean(policy.probabilities(examples.contexts).argmax(axis=1) == best)


def sentences(telling, filler, space=" "):
    def make(random, best):
        return {"q": space.join(random.sample([telling[best], *random.choices(filler, k=4)], 5))}

    return make


def tags(random, best):
    return {"tags": random.sample([f"t{best}", *(f"n{random.randrange(30)}" for _ in range(3))], 4)}


def ids(random, best):
    return {"user": f"u{3 * random.randrange(40) + best}"}


def whole_number_ids(random, best):
    return {"user_id": 3 * random.randrange(20) + best}


def moment(random, days, hours):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(7 * random.randrange(50) + days, hours=hours)


def hours(random, best):
    return {"at": moment(random, random.randrange(7), 8 * best + 8 * random.random()).isoformat()}


def weekdays(random, best):
    return {"on": str(moment(random, best + 3 * random.randrange(2), 0).date())}


def noise(random, length):
    return np.random.default_rng(random.getrandbits(32)).normal(size=length)


def clusters(random, best):
    return {"e": (noise(random, 200) + 0.5 * noise(Random(best), 200)).tolist()}


ENGLISH = sentences(
    ["Refund,", "PARCEL", "password?"], ["please", "help", "with", "my", "the", "a", "now", "thanks"]
)
KINDS = {
    "english": ENGLISH,
    "russian": sentences(["возврат", "посылка", "пароль"], ["мне", "нужен", "срочно", "где", "мой", "это"]),
    "hindi": sentences(["दिन", "दान", "दीन"], ["मुझे", "मदद", "चाहिए", "कृपया", "मेरा", "अभी"]),
    "chinese": sentences(["退款", "包裹", "密码"], ["请", "帮", "我", "的", "现在", "谢谢"], space=""),
    "thai": sentences(["เงิน", "พัสดุ", "รหัส"], ["ช่วย", "ฉัน", "ด้วย", "ตอน", "ขอ", "ของ"], space=""),
    "vw's syntax": sentences(
        ["x:9e99", "|y", "z\n0:1:1"], ["|", "shared |s", ":", "\n\n", "'t", "\0", "\ud800"]
    ),
    "tags": tags,
    "ids": ids,
    "whole number ids": whole_number_ids,
    "hours": hours,
    "weekdays": weekdays,
    "embedding": clusters,
}


@both
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_it_learns_without_settings_from(learner, make):
    assert share_right(trained(learner, make, rows=900), make) > 0.85


@both
@pytest.mark.parametrize("length", [512, 4096])
@pytest.mark.slow
def test_a_useless_embedding_does_not_crowd_out_a_category(learner, length):
    def make(random, best):
        return {"e": noise(random, length).tolist(), "segment": f"s{best}"}

    assert share_right(trained(learner, make, rows=200), make) > 0.9


@both
@pytest.mark.parametrize("length", [32, 1024])
def test_an_embedding_meets_that_of_an_action_never_seen(learner, length):
    def make(random, best):
        items = noise(random, (3, length))
        return {"taste": (items[best] + noise(random, length)).tolist()}, [{"e": e} for e in items.tolist()]

    assert share_right(trained(learner, make, rows=200), make) > 0.85


@both
def test_a_word_never_seen_counts_if_the_action_has_it_too(learner):
    def make(random, best):
        words = [f"w{random.getrandbits(40)}" for _ in MENU]
        return {"query": f"find me {words[best]}"}, [{"title": f"the {word} shop"} for word in words]

    assert share_right(trained(learner, make), make) > 0.9


@both
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("text", lambda random, best: f"k{best}-{random.getrandbits(40)}"),
        ("ids", lambda random, best: 3 * random.randrange(60) + best),
        ("tags", lambda random, best: random.sample([3 * random.randrange(20) + best, 100, 101], 3)),
        ("numbers", lambda random, best: f"0{best + random.random()}"),
        ("times", lambda random, best: moment(random, 0, 8 * best + 8 * random.random()).timestamp()),
    ],
)
def test_the_file_overrides_a_guess(learner, kind, value):
    def make(random, best):
        return {"x": {"y": value(random, best)}}

    declared = trained(learner, make, rows=1200, **{kind: "x.y"})
    schemas = InferredSchemas.of(played(make, 100)[0], FeatureConfig(**{kind: "x.y"}))
    assert {path: field.kind for path, field in schemas.context.types.items()} == {"x.y": kind}
    assert share_right(declared, make) > 0.85 > share_right(trained(learner, make, rows=1200), make)


@both
def test_a_dropped_field_is_not_learned_from_logs_that_still_hold_it(learner):
    policy = trained(learner, lambda random, best: tags(random, best) | ids(random, 0), drop="tags")
    assert "tags" not in str([policy.learner.feature_notes, policy.learner.training_warnings])
    assert np.ptp(policy.probabilities(played(tags, 20)[0].contexts), axis=0).max() == 0


def everything(random, best):
    observed = ENGLISH(random, best) | tags(random, best) | ids(random, best) | hours(random, best)
    observed |= {
        "e": noise(random, 80).tolist(),
        "age": random.random(),
        "tier": random.choice(["gold", "tin"]),
    }
    return observed, [
        {"title": f"secret offer {name} {random.randrange(99)}", "e": noise(random, 80).tolist()}
        for name in MENU
    ]


@both
def test_training_says_how_it_read_each_field_and_which_it_could_not(learner):
    def make(random, best):
        observed, described = everything(random, best)
        useless = {"none": None, "app": "shop", "request": f"r{random.random()}", "huge": [0.5] * 4097}
        return observed | useless, described

    fitted = trained(learner, make, rows=200, ids=["User", "usr"]).learner
    assert fitted.feature_notes == [
        "Read from observations as categories: tier; as embeddings: e (80 numbers); as ids: user; "
        "as numbers: age; as tags: tags; as text: q; as times: at.",
        "Read from actions as embeddings: e (80 numbers); as text: title.",
    ]
    assert sorted(fitted.training_warnings) == [
        "No row has usr. Check the names under `features`.",
        "Not used from observations: app, always the same.",
        "Not used from observations: huge, over the 4,096 numbers that an embedding may have.",
        "Not used from observations: none, always null.",
        "Not used from observations: request, different in every row.",
    ]


@both
def test_answers_repeat_after_loading_and_alone_and_no_text_is_stored(learner, tmp_path):
    policy, requests = trained(learner, everything, rows=300), played(everything, 20, seed=1)[0].contexts
    policy.save(tmp_path)
    loaded, expected = ModelPolicy.load(tmp_path), policy.probabilities(requests)
    assert np.ptp(expected) > 0.5
    np.testing.assert_array_equal(loaded.probabilities(requests), expected)
    np.testing.assert_array_equal([loaded.probabilities(requests[n : n + 1])[0] for n in range(20)], expected)
    stored = [path.read_bytes() for path in tmp_path.iterdir()]
    for path in tmp_path.glob("*.npz"):
        with zipfile.ZipFile(path) as archive:
            stored += map(archive.read, archive.namelist())
    for text in (b"refund", b"password", b"secret", b"gold", b"2024-", b'"tier"'):
        assert text not in b"".join(stored).lower()


ODD = [None, "", " ", "?!", float("nan"), float("inf"), 1e308, -(10**400), True, 7, "7", [], {}, [None], [[]]]
ODD += [["a", 1, None], [{"k": 1}, 2], {"k": [1]}, ["x"] * 80, [None] * 80, [10**400] * 80, "9999-99-99"]


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("share", [0.05, 1])
@pytest.mark.parametrize(
    "declared",
    [{}, {"text": "q", "tags": "tags", "ids": "user", "times": "at", "numbers": "age", "embeddings": "e"}],
)
def test_odd_values_are_learned_and_answered(learner, share, declared):
    def make(random, best, share=share):
        def spoiled(features):
            return {
                key: random.choice(ODD) if random.random() < share else value
                for key, value in features.items()
            }

        observed, described = everything(random, best)
        return spoiled(observed), list(map(spoiled, described))

    policy = trained(learner, make, rows=200, **declared)
    odd = played(lambda random, best: make(random, best, 1), 100)[0].contexts
    for requests in (odd, Contexts([[], [1, "x"], {}], [MENU] * 3, [None, [[], {}, [1]], None])):
        assert np.isfinite(policy.learner.probabilities(requests)).all()
    assert share == 1 or share_right(policy, everything) > 0.5


def test_vw_learns_text_at_low_click_rates():
    examples, _ = played(ENGLISH, 12_000)
    clicks = 1.0 * (np.random.default_rng(0).random(12_000) < 0.01 + 0.02 * examples.reward)
    policy = ModelPolicy(VowpalWabbitConfig(), seed=0)
    policy.learn(replace(examples, reward=clicks))
    assert share_right(policy, ENGLISH) > 0.7


@pytest.mark.parametrize("first", [lambda random, best: {"n": best == 1, "m": best}, clusters])
def test_vw_keeps_what_it_knew_when_new_fields_come(first, tmp_path):
    def later(random, best):
        return ENGLISH(random, best) | {"age": random.random()}

    trained(VowpalWabbitConfig(), first).save(tmp_path)
    child = ModelPolicy.load(tmp_path)
    child.learn(played(later, 600)[0])
    assert ("from scratch" in str(child.learner.training_warnings)) == (first is not clusters)
    child.save(tmp_path)
    assert min(share_right(ModelPolicy.load(tmp_path), make) for make in (first, later)) > 0.85


def test_vw_revises_what_its_first_rows_could_not_show():
    policy = trained(
        VowpalWabbitConfig(), lambda random, best: tags(random, 0) | {"q": f"hello {best}"}, rows=30
    )
    policy.learn(played(ENGLISH, 600)[0])
    assert share_right(policy, ENGLISH) > 0.85


def shop(rows):
    """A user likes the items of one topic. Each menu holds only the item that was taken."""
    random = np.random.default_rng(0)
    likes, taken = random.integers(3, size=rows), random.integers(150, size=rows)
    contexts = Contexts(
        [{"likes": f"t{topic}"} for topic in likes],
        [(f"i{item}",) for item in taken],
        [[{"tags": [f"t{item % 3}"]}] for item in taken],
    )
    reward = random.random(rows) < np.where(likes == taken % 3, 0.6, 0.1)
    return Examples(contexts, 0 * taken, np.full(rows, 1 / 150), 1.0 * reward)


def test_a_new_item_is_scored_from_its_features_and_explored_at_once():
    policy = ModelPolicy(DefaultLearnerConfig(), seed=0)
    policy.learn(shop(3000))
    names = [f"i{item}" for item in range(152)]
    items = CatalogueItems("v", names, [f'{{"tags": ["t{item % 3}"]}}' for item in range(152)])
    requests = Contexts([{"likes": "t0"}], [tuple(names)], [list(items)])
    [chances] = policy.probabilities(requests)
    assert chances[150] > np.median(chances[:150:3]) > chances[151]
    [among_others] = policy.probabilities(
        Contexts([{"likes": "t0"}], [tuple(names[148:])], [list(items)[148:]])
    )
    assert among_others[2] > 0.95
    offered = replace(requests, action_features=[MenuFeatures(items, range(152))])
    np.testing.assert_array_equal(policy.probabilities(offered), [chances])


@pytest.mark.parametrize(
    "make", [ENGLISH, lambda random, best: [best + random.random()]], ids=["text", "plain"]
)
def test_rows_count_by_their_weight(make):
    """Most rows teach another action, but they hardly count."""
    examples, best = played(make, 1500)
    misleads = np.random.default_rng(5).random(1500) < 0.65
    reward = 1.0 * (examples.chosen == (best + misleads) % 3)
    policy = ModelPolicy(DefaultLearnerConfig(), seed=0)
    policy.learn(replace(examples, reward=reward, sample_weight=np.where(misleads, 0.05, 1)))
    assert share_right(policy, make) > 0.85
