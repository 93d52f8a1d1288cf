"""Choosing from a whole catalogue, under `where` and `max_per`."""

import random
import re
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow import ExportedModel, LocalClient
from banditflow.backends.transfer import input_paths
from banditflow.config.learner import DefaultLearnerConfig
from banditflow.errors import BanditflowError, DataError
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.items import SlateRules
from banditflow.learners.policy import ModelPolicy
from banditflow.retention import prune
from banditflow.serving import slates
from banditflow.serving.decider import Decider
from banditflow.serving.export import export
from banditflow.serving.requests import DecisionRequest
from banditflow.store.catalogues import (
    Catalogue,
    items_in_use,
    logged_menu_features,
    old_read_results,
)
from banditflow.store.ledger.records import Canary, Serving
from banditflow.store.models import load_model
from tests.rig import banditflow, hours, learn
from tests.serving.servers import eventually, in_thread, logged
from tests.serving.shop import COLOURS, shop
from tests.serving.test_slates import softmax_of
from tests.test_docs import examples

RED = {"observation": {"likes": "red"}}
RULES = {"where": "stock > 0", "max_per": {"brand": 1}}


def table(count, brands=5):
    """Every fourth item is sold out."""
    return {
        f"i{n}": {"colour": COLOURS[n % 3], "brand": f"b{n % brands}", "stock": n % 4} for n in range(count)
    }


def put(rig, items, rules=RULES, **settings):
    rig.folder.mkdir(parents=True, exist_ok=True)
    rows = [{"id": name} | item for name, item in items.items()]
    pq.write_table(pa.Table.from_pylist(rows), draft := rig.folder / "draft")
    draft.replace(rig.folder / "items.parquet")
    return rig.configure(actions=None, catalogue={"file": "items.parquet", **rules}, **settings)


def decide(rig, count=1, **request):
    (decider := Decider(rig.store)).refresh()
    return decider.decide([DecisionRequest(**RED, event_id=n, **request) for n in range(count)])


def shown(line):
    return [place["action"] for place in line.get("slate", [line])]


def suits(likes, item, _place):
    return float(COLOURS[int(item[1:]) % 3] == likes)


def trained(rig, items, **settings):
    shop(put(rig, items, **settings), 0, 200, suits, slots=3)
    learn(rig.store, hours(0))
    return rig.state.serving.live


def test_slates_under_limits_come_with_their_logged_probabilities_and_may_end_early():
    random, rows = np.random.default_rng(0), 40_000
    codes = np.array([[1, 1, 2, 2, 0], [3, 4, 3, 5, 5]], np.uint32)  # two columns of five items
    rules = SlateRules(np.ones((rows, 5), bool), codes[:, None].repeat(rows, axis=1), [1, 1])
    policies = [softmax_of(random.random(5) + 0.2) for _ in range(2)]
    filled = slates.fill(policies, np.array([0.3, 0.7]), rules, random.random((rows, 4)))
    drawn = [tuple(row[:length]) for row, length in zip(filled.columns.tolist(), filled.lengths, strict=True)]
    claimed, seen = dict(zip(drawn, filled.probabilities.prod(axis=1), strict=True)), Counter(drawn)
    assert {frozenset(slate) for slate in seen} == set(map(frozenset, [(0, 3), (0, 4), (1, 3), (1, 2, 4)]))
    assert sum(claimed.values()) == pytest.approx(1)
    for slate, chance in claimed.items():
        assert abs(seen[slate] - rows * chance) < 4.5 * (rows * chance) ** 0.5
    for (a, b, *rest), orders in dict(zip(drawn, filled.orders, strict=True)).items():
        chance = claimed[a, b, *rest]
        assert orders[0] == pytest.approx(chance / (chance + claimed[b, a, *rest]))


@pytest.mark.parametrize(("count", "menu"), [(40, None), (1200, None), (1200, [f"i{n}" for n in range(40)])])
def test_no_slate_breaks_a_rule_and_none_is_short_without_need(rig, count, menu):
    items = table(count, brands=3) | {"i1": {"colour": "red", "brand": "rare", "stock": 1}}
    for line in decide(put(rig, items), 20, slots=5, actions=menu, exclude=["i2", "i3"]):
        assert sorted(items[name]["brand"] for name in shown(line)) == ["b0", "b1", "b2", "rare"]
        assert all(items[name]["stock"] and name not in ("i2", "i3") for name in line["actions"])


def test_items_are_passed_over_and_named_and_only_a_request_without_a_known_id_is_refused(rig):
    with in_thread(put(rig, table(12)).store) as server:

        def ask(*actions, route="/decide", **more):
            return server.post(route, json=RED | {"actions": actions, "slots": 3} | more)

        for route in ("/decide", "/invocations"):
            answer = ask("gone", "i0", "i1", "i2", "i3", exclude=["i3"], route=route).json()
            assert (sorted(shown(answer)), answer["passed_over"]) == (["i1", "i2"], ["gone", "i0", "i3"])
            empty = ask("gone", "i0", route=route).json()
            assert (empty["action"], empty["slate"], empty["passed_over"]) == (None, [], ["gone", "i0"])
        assert shown(ask("i1", "i6").json()) in (["i1"], ["i6"])  # of one brand
        assert ask("gone", "lost").status_code == 422
    assert len(logged(rig, "decisions")) == 3
    with LocalClient(rig.config) as client:
        decision = client.decide(**RED, actions=["i0", "gone"], slots=2)
    assert (decision.action, decision.slate, decision.passed_over) == (None, (), ("i0", "gone"))


@pytest.mark.parametrize("count", [12, 1200])
@pytest.mark.parametrize("settings", [{}, {"baseline": {"explore": 0.1}}])
def test_an_item_of_the_rule_that_is_in_the_cart_is_passed_over(rig, count, settings):
    with LocalClient(put(rig, table(count), **settings).config) as client:
        decision = client.decide(**RED, slots=3, baseline_action=["i1", "i2", "i3"], exclude=["i1"])
    [line] = logged(rig, "decisions")
    assert (len(decision.slate), line["baseline_action"]) == (3, "i2")
    assert "i1" not in line["actions"] and decision.passed_over == (("i1",) if settings else ())


@pytest.mark.parametrize("count", [12, 1200])
def test_a_catalogue_that_is_sold_out_gives_an_empty_slate(rig, count):
    put(rig, table(count), {"where": "id IN ('i1', 'i2')"})
    assert sorted(shown(decide(rig, slots=3)[0])) == ["i1", "i2"]
    assert decide(rig, slots=3, exclude=["i1", "i2", "i3"])[0]["action"] is None


@pytest.mark.parametrize("count", [12, 1200])
def test_the_holdout_gets_the_rule_as_far_as_the_catalogue_allows(rig, count):
    put(rig, table(count), baseline={"holdout": 0.5})
    unit = next(n for n in range(99) if Decider(rig.store).sampler.holdout_rows([n]))
    [line] = decide(rig, slots=3, unit_id=unit, baseline_action=["i0", "i1", "i6", "gone", "i2"])
    assert (shown(line), line["baseline_action"], line["passed_over"]) == (["i1", "i2"], "i1", ("i0", "gone"))
    [line] = decide(rig, unit_id=unit, baseline_action="gone")
    assert line["holdout"] and line["action"] == line["baseline_action"] == line["actions"][0]


@pytest.mark.slow
def test_a_change_of_stock_reaches_a_server_and_only_the_change_is_stored(rig):
    draws = random.Random(0)
    items = {
        name: item | {"vector": [draws.random() for _ in range(16)]} for name, item in table(400).items()
    }
    body = RED | {"actions": ["i1", "i4"]}
    with in_thread(put(rig, items, serving={"spool": "spool"}).store) as server:
        assert server.post("/decide", json=body).json()["action"] == "i1"
        items["i1"]["stock"], items["i4"]["stock"] = 0, 7
        put(rig, items)
        eventually(lambda: server.post("/decide", json=body).json()["action"] == "i4")
    for folder in ("store/catalogues", "spool"):
        small, large = sorted(file.stat().st_size for file in (rig.folder / folder).rglob("*.parquet"))
        assert small < large / 20
    shutil.rmtree(rig.folder / "store"), (rig.folder / "items.parquet").unlink()
    with LocalClient(rig.config) as restarted:
        assert restarted.decide(**body).action == "i4"


@pytest.mark.slow
def test_every_version_reads_back_as_its_file_was(rig):
    draws, items, versions = random.Random(0), table(300), {}
    for item in items.values():
        item["title"] = draws.randbytes(30).hex()
    for step in range(12):
        first, second, third = draws.sample(sorted(items), 3)
        items[f"i{draws.randrange(320)}"] = items[first] | {"stock": step}
        items[second] = items[second] | {"brand": None, "stock": 0}
        del items[third]
        version = Catalogue(put(rig, items).store).version()
        versions[version] = {
            name: {key: value for key, value in item.items() if value is not None}
            for name, item in sorted(items.items())
        }
    bases = [rig.store.outputs.get(version).result["base"] for version in versions]
    assert bases[0] is None and bases[1] == next(iter(versions))
    offers = logged_menu_features(rig.store, list(versions), list(map(tuple, versions.values())))
    for (version, expected), offer in zip(versions.items(), offers, strict=True):
        stored = Catalogue(rig.store).items(version)
        assert stored.ids == list(expected) and list(stored) == list(offer) == list(expected.values())
        assert stored.rules.eligible.tolist() == [item["stock"] > 0 for item in expected.values()]
        assert (stored.rules.codes[0] > 0).tolist() == ["brand" in item for item in expected.values()]
        assert (offer.items.rules.codes[:, offer.rows] == stored.rules.codes).all()


def test_jobs_and_pruning_keep_the_version_that_changes_rest_on(rig):
    items = {
        name: item | {"title": random.Random(name).randbytes(30).hex()} for name, item in table(300).items()
    }
    base = Catalogue(put(rig, items).store).version()
    shop(put(rig, items | {"i1": items["i0"]}), 0, 5, suits)
    join = rig.join(hours(0), ignore_checks=["match_rate"]).join
    assert any(base in path for path in input_paths(rig.store, [join.id]))
    rig.clock.time = rig.clock.time.replace(year=2100)
    assert len(old_read_results(rig.store, rig.clock.time)) == 1  # of two
    shutil.rmtree(rig.folder / "store/catalogues/seen")
    prune.run(rig.store)
    assert not items_in_use(rig.store).allows("i1")


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ({"where": "Stock > 0 -- not a feature"}, ["a", "c"]),
        ({"where": "list_contains(tags, 'x') AND \"first sold\" < '2026-02-01'"}, ["a"]),
        ({"where": "id <> 'a' AND price < 5"}, ["c"]),  # b has no price
    ],
)
def test_where_sees_every_column_as_the_file_has_it(rig, rules, allowed):
    (rig.folder / "items.csv").write_text(
        'id,Stock,tags,First Sold,price\na,1,"[""x""]",25/01/2026,1\n'
        'b,0,"[""y""]",,\nc,2,"[""x""]",25/03/2026,2.5\n'
    )
    rig.configure(catalogue={"file": "items.csv", **rules}, features={"drop": ["stock"]})
    items = items_in_use(rig.store)
    assert list(filter(items.allows, items.ids)) == allowed and "stock" not in items[0]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"where": "stok > 0"}, "stok.*The columns of .* are id, colour, brand, stock"),
        ({"where": "stock >"}, "Write one SQL condition"),
        ({"where": "true) AS BOOLEAN), false) FROM items; SELECT (((1"}, "catalogue.where"),
        ({"where": "id IN (SELECT id FROM 'other.csv')"}, "subquery"),
        ({"where": "random() < 0.5"}, "random changes by itself"),
        ({"where": "brand > 0"}, "brand is 'b0' for the item 'i0'.*TRY_CAST"),
        ({"max_per": {"brnd": 1}}, "max_per names 'brnd'.*brand"),
    ],
)
def test_a_wrong_rule_stops_with_its_cause_and_the_version_without_it_is_not_served(rig, rules, message):
    with LocalClient(put(rig, table(4), {}).config):
        pass
    with pytest.raises(DataError, match=message):
        LocalClient(put(rig, table(4), rules).config)


@pytest.mark.parametrize(("where", "read_as"), [("country = 'NA'", "missing"), ("model <> '1.10'", "1.1")])
def test_a_code_that_the_file_does_not_keep_as_text_is_refused_in_where(rig, where, read_as):
    (rig.folder / "items.csv").write_text("id,country,model\na,NA,1.10\nb,FR,2b\n")
    with pytest.raises(DataError, match=f"read as .*{read_as}"):
        LocalClient(rig.configure(catalogue={"file": "items.csv", "where": where}).config)


def test_what_a_shortlist_cannot_do_is_refused(rig):
    with pytest.raises(BanditflowError, match="action_features must be an object"):
        decide(put(rig, table(1200)), action_features=[{"distance": 1}])
    with pytest.raises(BanditflowError, match="max_share needs a menu"):
        decide(rig.configure(max_share={"i1": 0.1}))


def test_all_items_get_the_scores_that_they_would_get_on_a_menu(rig):
    random, items = np.random.default_rng(0), table(1200)
    for item in items.values():
        item |= {"vector": random.normal(size=70).round(2).tolist(), "tags": [item["colour"], "new"]}
    observations = [
        {"likes": COLOURS[n % 3], "age": n % 50, "taste": random.normal(size=70).tolist()} for n in range(300)
    ]
    catalogue, policy = items_in_use(put(rig, items).store), ModelPolicy(DefaultLearnerConfig(), seed=0)
    menus = [(f"i{n}",) for n in random.integers(1200, size=300)]
    contexts = Contexts(observations, menus, list(map(catalogue.features_of, menus)))
    rewards = np.array(
        [
            suits(seen["likes"], name, 0) + np.dot(seen["taste"], items[name]["vector"]) / 8
            for seen, (name,) in zip(observations, menus, strict=True)
        ]
    )
    policy.learn(Examples(contexts, np.zeros(300, np.intp), np.ones(300), rewards))
    for version in (catalogue, items_in_use(put(rig, items | {"i5": items["i6"], "a": items["i1"]}).store)):
        scores, _ = policy.score_catalogue(observations[0], version)
        on_a_menu = policy.score_items(observations[0], version, np.arange(len(version)))
        assert scores == pytest.approx(on_a_menu, abs=1e-4) and scores.std() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["default", "vw", {"type": "tests.serving.shop:ByColour"}])
def test_any_learner_shortlists_what_suits_and_can_be_explained_and_exported(rig, learner):
    model_id = trained(rig, table(1500), learner=learner)
    lines = decide(rig, 10, slots=3)
    assert np.mean([suits("red", name, 0) for line in lines for name in shown(line)]) > 0.7
    assert all(len(line["actions"]) <= 16 and line["random_actions"] == 6 for line in lines)
    assert decide(rig, 1, slots=3) == lines[:1]
    best = banditflow("explain", rig.config, "--observation", '{"likes": "red"}')["actions"][0]
    assert suits("red", best["action"], 0)
    export(rig.store, rig.state.models[model_id], rig.store.locate(str(rig.folder / "m.tar.gz")))
    exported = ExportedModel(rig.folder / "m.tar.gz")
    assert best["probability"] == pytest.approx(exported.probabilities(**RED)[best["action"]])
    assert exported.probabilities(**RED, actions=["i0", "i1"]) == {"i0": 0, "i1": pytest.approx(1)}


@pytest.mark.slow
def test_a_canary_shortlists_for_its_share_and_the_probabilities_hold_given_the_shortlist(rig):
    model_id, decider = trained(rig, table(1500)), Decider(rig.store)
    canary = Canary(
        model_id=model_id, share=0.3, stage=0, first_revision=1, stage_revision=1, after=hours(0).end
    )
    decider.load(Serving(revision=1, canary=canary), rig.store.outputs)
    lines = decider.decide([DecisionRequest(**RED, event_id=n) for n in range(1500)])
    assert np.mean([line["model_id"] == model_id for line in lines]) == pytest.approx(0.3, abs=0.04)
    policy, items = load_model(rig.store.outputs, model_id), decider.items
    for line in lines[:30]:
        menu = tuple(line["actions"])
        [expected] = policy.probabilities(Contexts([RED["observation"]], [menu], [items.features_of(menu)]))
        assert line["action_probs"] == pytest.approx(
            expected if line["model_id"] else [1 / len(menu)] * len(menu), abs=1e-7
        )
    drawn = Counter(int(name[1:]) % 3 for line in lines for name in line["actions"][: line["random_actions"]])
    assert list(drawn.values()) == pytest.approx([3000] * 3, rel=0.06)


@pytest.mark.slow
def test_a_window_with_a_canary_on_shortlists_passes_the_check_of_its_probabilities(rig):
    trained(rig, table(1500), gate={"refits": "prove", "canary": [0.5]})
    shop(rig, 1, 100, suits, slots=3), learn(rig.store, hours(1))
    assert len({line["model_id"] for line in shop(rig, 2, 100, suits, slots=3)}) == 2
    assert not rig.join(hours(2)).join.held_back


@pytest.mark.slow
def test_an_erased_visitor_leaves_the_shortlisted_rows_and_the_model_is_rebuilt(rig):
    shop(put(rig, table(1500)), 0, 20, suits, slots=3, unit_id="forget-me")
    shop(rig, 1, 200, suits, slots=3)
    learn(rig.store, hours(0)), learn(rig.store, hours(1))
    before = rig.state.serving.live
    banditflow("erase", rig.config, "--unit", "forget-me")
    shop(rig, 2, 200, suits, slots=3), learn(rig.store, hours(2))
    assert rig.state.serving.live != before
    assert not any(
        b"forget-me" in file.read_bytes() for file in rig.folder.glob("store/decisions/**/*.jsonl")
    )
    assert all(suits("red", line["action"], 0) for line in decide(rig, 3))


@pytest.mark.slow
def test_the_recipe_for_a_shop_runs_and_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.yaml").write_text(examples("yaml", "shop.md")[0])
    exec("\n".join(examples("python", "shop.md")), {})
    first, _, third = map(int, re.findall(r"(\d+)% of the slots", capsys.readouterr().out))
    assert first < 20 and third > 80
