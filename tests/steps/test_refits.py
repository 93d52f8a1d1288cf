"""Which candidates are trusted, what stops a bad one, and which rows are test rows."""

import random
import shutil

import pytest

from banditflow.steps import approve, deploy, evaluate
from banditflow.steps.options import SCRATCH
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.records import Deployment
from benchmarks.gate_refits import FAULTS, WORLDS, Loop, go_bad
from tests.histories import fit, history, imported, logged
from tests.rig import HOUR, Rig, hours, learn
from tests.serving.shop import by_colour, shop, stock

MAX_COST = 1.5  # windows' worth of a bad learner's loss
SMALL = [("dense rewards", "worst"), ("dense rewards", "memorises")]  # these run on fewer decisions
OTHER_SETTINGS = {"floor": 0.02}


def noisy(hour, count=100):
    """Rewards that are mostly luck, so that models differ and nothing is proved."""
    draws = random.Random(hour)
    return [row | {"reward": int(draws.random() < 0.3 + 0.1 * row["reward"])} for row in history(hour, count)]


def run(rig, hour=None, **order):
    if hour is not None:
        logged(rig, hour, noisy(hour))
    evaluation = evaluate.run(rig.store, fit(rig, **order).id, asked_for=bool(order))
    deploy.apply(rig.store, evaluation, "test")
    return evaluation


def splits(model):
    return [(span.span, span.split) for span in model.learned]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("refits"))
    assert [run(rig, hour).basis for hour in range(2)] == ["first_model", "refit"]
    return rig.folder / "store"


@pytest.fixture
def live(started, tmp_path):
    """An experiment whose live model is a refit that has learned hours 0 and 1."""
    shutil.copytree(started, tmp_path / "store")
    return Rig(tmp_path)


class TestKinds:
    def test_an_unproved_refit_goes_live_and_leaves_the_debt_alone(self, live):
        before = live.state.serving.model_copy(update={"debt": 0.015, "revision": 3})
        live.store.ledger.commit(
            lambda _: Deployment(serving=before, cause="unfreeze", reason="", owner="", at=live.clock.time)
        )
        evaluation = run(live, 2)
        comparison = live.store.outputs.get(evaluation.id).result["candidate"]["comparison"]
        assert (comparison["verdict"], evaluation.verdict) == ("not_enough_evidence", "promote")
        assert (evaluate.summarise(evaluation)["basis"], evaluation.replaces) == ("refit", before.live)
        assert (live.state.serving.shares, live.state.serving.debt) == ({evaluation.model_id: 1}, 0.015)

    @pytest.mark.parametrize(
        ("settings", "order", "basis"),
        [
            ({"gate": {"refits": "prove"}}, {}, "required"),
            ({"learner": OTHER_SETTINGS}, {}, "other_settings"),
            ({}, {"span": hours(1, 3)}, "chosen_range"),
            ({}, {"split": 0.8}, "chosen_split"),
            ({}, {"parent": SCRATCH}, "chosen_parent"),
        ],
    )
    def test_any_other_model_gets_a_canary(self, live, settings, order, basis):
        evaluation = run(live.configure(**settings), 2, **order)
        assert (evaluation.basis, live.state.serving.canary.model_id) == (basis, evaluation.model_id)

    def test_a_backfill_is_a_refit_only_for_the_newest_window(self, live):
        first = live.state.deployments[0].serving.live
        assert evaluate.run(live.store, first, asked_for=True).basis == "older_data"
        assert run(live, 2, span=hours(-9, 3)).basis == "refit"

    def test_the_first_model_after_a_rollback_or_over_a_rule_needs_proof(self, live):
        deploy.rollback(live.store, None, "", "a person")
        assert run(live, 2).basis == "rollback"
        deploy.force(live.store, None, "", "a person")
        assert run(live, 3).basis == "refit"
        ruled = Rig(live.folder / "ruled", baseline=True)
        assert (run(ruled, 0).basis, ruled.state.serving.live) == ("baseline", "baseline")

    def test_a_rebuild_on_healthy_data_and_a_sliding_range_are_refits(self, live):
        deploy.exclude(live.store, hours(1), "bots")
        rebuilt = run(live)
        assert (rebuilt.basis, live.state.serving.live) == ("refit", rebuilt.model_id)
        sliding = Rig(live.folder / "sliding", train={"max_windows": 1})
        for hour, basis in enumerate(["first_model", "refit"]):
            logged(sliding, hour, history(hour, 100))
            assert run(sliding).basis == basis

    def test_a_refit_waits_for_the_trial_of_other_settings(self, live):
        run(live.configure(learner=OTHER_SETTINGS), 2)
        trial = live.state.serving
        evaluation = run(live.configure(learner={}), 3)
        assert (evaluation.basis, evaluation.proposal, live.state.serving) == ("refit", None, trial)

    def test_a_guardrail_that_cannot_be_judged_takes_a_canary(self, live):
        live.configure(guardrails={"left": {"max_increase": 0.1}}, split=1)
        live.log(
            "rewards",
            [{"event_id": "2-1", "reward": 1, "timestamp": noisy(2)[2]["timestamp"], "metric": "left"}],
            2,
        )
        assert (run(live, 2).basis, live.state.serving.canary.share) == ("guardrail", 0.1)

    @pytest.mark.parametrize("learner", ["default", "vw"])
    @pytest.mark.slow
    def test_a_refit_of_slates_needs_no_canary(self, rig, learner):
        stock(rig, learner=learner)
        for hour in range(2):
            shop(rig, hour, 200, lambda *shown: 0.1 + 0.4 * by_colour(*shown), slots=2 + hour)
            learn(rig.store, hours(hour))
        evaluation = list(rig.state.evaluations.values())[-1]
        assert (evaluation.basis, rig.state.serving.shares) == ("refit", {evaluation.model_id: 1})


class TestHoldingOut:
    def test_only_the_newest_window_is_split_and_released_rows_are_no_news(self, live):
        model = live.state.models[live.state.serving.live]
        assert (splits(model), model.rows) == ([(hours(0), 1), (hours(1), 0.8)], 180)
        assert fit(live) == model

    def test_proof_gets_the_earlier_rows_that_no_served_model_has_learned(self, live):
        logged(live.configure(learner=OTHER_SETTINGS), 2, noisy(2))
        model = fit(live)
        assert splits(model) == [(hours(0), 1), (hours(1, 3), 0.8)]
        deploy.force(live.store, model.id, "", "a person")
        assert fit(live) == model

    @pytest.mark.slow
    def test_a_learner_that_continues_learns_each_row_once(self, rig):
        imported(rig.configure(learner="vw"), noisy(-1))
        models = [rig.store.ledger.model(run(rig, hour).model_id) for hour in range(3)]
        assert [model.rows for model in models] == [160, 120, 100]
        assert [model.parent for model in models[1:]] == [model.id for model in models[:-1]]

    def test_units_that_keep_their_action_stay_unlearned(self, rig):
        for hour in range(2):
            users = [
                {"unit_id": f"user {n // 5}", "action": "abc"[n // 5 % 3], "sample_prob": None}
                for n in range(100)
            ]
            logged(rig, hour, [row | user for row, user in zip(noisy(hour), users, strict=True)])
            run(rig)
        assert splits(rig.state.newest_first()[0]) == [(hours(0, 2), 0.8)]

    def test_a_rolled_back_model_does_not_return_with_other_test_rows(self, live):
        deploy.rollback(live.store, None, "", "a person")
        assert run(live).verdict == "reject"


class TestBadRefits:
    @pytest.mark.slow
    @pytest.mark.parametrize("fault", FAULTS)
    @pytest.mark.parametrize("world", WORLDS)
    def test_eight_in_a_row_cost_little_and_trust_returns(self, tmp_path, world, fault):
        best, events = WORLDS[world]
        loop = Loop(tmp_path, best, 200 if (world, fault) in SMALL else events, seed=0)
        with loop.simulation:
            assert go_bad(loop, fault, mended_windows=2 if (world, fault) in SMALL else 4).cost <= MAX_COST
            assert list(loop.store.ledger.state().evaluations.values())[-1].basis == "refit"

    @pytest.mark.parametrize("wait", ["10m", pytest.param("2h", marks=pytest.mark.slow)])
    @pytest.mark.slow
    def test_one_that_did_worse_is_taken_out_with_its_descendants(self, tmp_path, wait):
        loop = Loop(tmp_path, 0.8, 200, seed=0, rewards={"wait": wait})
        with loop.simulation:
            while len(loop.store.ledger.state().deployments) < 2:
                loop.play()
            good = loop.store.ledger.state().serving.live
            loop.marker.write_text("memorises")
            for _ in range(2 if wait == "10m" else 4):
                loop.play()
            state = loop.store.ledger.state()
            assert state.serving.shares == {good: 1}
            assert state.rolled_back == set(list(state.models)[2:])

    @pytest.mark.slow
    def test_a_person_may_refuse_to_take_it_out(self, tmp_path):
        loop = Loop(tmp_path, 0.8, 200, seed=0)
        with loop.simulation:
            loop.play(), loop.marker.write_text("memorises"), loop.play()
            store = loop.store
            deploy.set_frozen(store, True, "", "a person"), loop.play()
            proposed = evaluate.run(store)
            assert proposed.withdrawn
            question = Approval(
                id="question",
                evaluation_id=proposed.id,
                model_id=proposed.model_id,
                serving=proposed.proposal,
                against_revision=proposed.against_revision,
                asked_by=Actor(kind="run"),
                task_id="approve",
                asked=store.clock(),
                deadline=store.clock() + HOUR,
            )
            approve.answer(
                store, approve.ask(store, question), approved=False, person="mei", at=store.clock()
            )
            assert not evaluate.run(store).withdrawn
