"""Train, evaluate and deploy over several windows."""

import json
import random
from pathlib import Path

import pytest

from banditflow.errors import ConfigError, DataError, HealthError
from banditflow.features.dense import Encoder
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.options import SCRATCH, TrainOptions
from banditflow.store.reading import read_rows
from tests.rig import START, by_sign, decision, hours, learn, reward
from tests.steps.fields import failure, first_ruling, messages_in


def upside_down(observation, action):
    return int(action == "c")


def fit(rig, **request):
    return train.run(rig.store, TrainOptions(**request))


def joined_hours(rig, *numbers, **traffic):
    for hour in numbers:
        rig.serve(hour, **traffic)
        rig.join(hours(hour))


def damage(rig, model_id):
    manifest = rig.store.outputs.get(model_id)
    for name in manifest.files:
        file = rig.store.root / manifest.path(name)
        file.replace(file.read()[:-9])


@pytest.mark.parametrize("learner", ["default", "vw"])
def test_the_loop_learns(rig, learner):
    rig.configure(learner=learner)
    assert rig.cycle(0)[0] == "promote"
    assert (first_ruling(rig).model_id, messages_in(first_ruling(rig))) == (
        rig.state.serving.live,
        {"nothing_live": {}},
    )
    rig.cycle(1), rig.cycle(2)
    first, *_, last = (window["reward"] for window in ExperimentSummary(rig.store).as_json()["windows"])
    assert first < 0.45 and last > 0.85


def test_a_slow_reward_inside_the_wait_beats_a_quick_small_one(rig):
    draws = random.Random(0)
    taken = {n: draws.choice("ab") for n in range(300)}
    rig.log("decisions", [decision(n, 3300 + n, action=action) for n, action in taken.items()])
    rig.log("rewards", [reward(n, 0.2, 3301 + n) for n, action in taken.items() if action == "a"])
    rig.log("rewards", [reward(n, 1, 3899 + n) for n, action in taken.items() if action == "b"], hour=1)
    learn(rig.store, hours(0))
    decider = Decider(rig.store)
    decider.refresh()
    [line] = decider.decide([DecisionRequest(observation=[1], actions=["a", "b"])])
    assert line["action_probs"][1] > 0.9


@pytest.mark.slow
def test_a_catalogue_that_turns_over_is_learned_from_its_features(rig):
    rig.configure(actions=None)
    draws, decider, earned = random.Random(0), Decider(rig.store), []
    for hour in range(7):
        if hour % 2 == 0:
            catalogue = {f"{hour}-{topic}": {"topic": topic, "age": draws.random()} for topic in "pqrstu"}
        decider.refresh()
        rig.clock.time = hours(hour).start
        people = [{"likes": draws.choice("pqrstu")} for _ in range(600)]
        requests = [
            DecisionRequest(observation=who, action_features=catalogue, event_id=f"{hour}/{n}")
            for n, who in enumerate(people)
        ]
        lines = decider.decide(requests)
        liked = [line for line in lines if line["action"].endswith(line["observation"]["likes"])]
        rig.log("decisions", lines, hour)
        rig.log("rewards", [reward(line["event_id"], second=hour * 3600) for line in liked], hour)
        earned.append(len(liked) / 600)
        rig.clock.time = hours(hour + 2).start
        learn(rig.store, hours(hour))
    assert earned[0] < 0.25
    assert min(earned[2], earned[4], earned[6]) > 0.8  # every item in these windows is new


class TestTraining:
    def test_repeating_finds_the_same_model(self, rig):
        joined_hours(rig, 0)
        assert fit(rig).id == fit(rig).id == fit(rig, parent=SCRATCH).id

    def test_a_child_learns_only_what_its_parent_has_not(self, rig):
        rig.configure(learner="vw")
        joined_hours(rig, 0)
        half = fit(rig, split=0.5)
        joined_hours(rig, 1)
        rest = fit(rig, split=1)
        assert (rest.parent, half.rows + rest.rows) == (half.id, 600)
        assert [(span.span, span.split) for span in rest.learned] == [(hours(0, 2), 1)]
        assert fit(rig, split=0.8).parent == half.id

    def test_a_backfill_does_not_learn_from_the_future(self, rig):
        joined_hours(rig, 0, 1)
        newest = fit(rig)
        early = fit(rig, span=hours(-100, 1))
        assert (early.parent, early.learned_until) == (None, hours(0).end)
        assert evaluate.newest_model(rig.store, rig.state) == newest

    def test_changed_rows_lead_to_a_rebuild_and_unchanged_ones_do_not(self, rig):
        rig.configure(learner="vw")
        joined_hours(rig, 0, pay=lambda *taken: by_sign(*taken) or None)
        first = fit(rig)
        rig.log("rewards", [reward("of no decision", second=5)])
        rig.join()
        assert fit(rig) == first
        rig.configure(rewards={"default": -1}).join()
        rebuilt = fit(rig)
        assert (rebuilt.parent, rebuilt.reward_range) == (None, (-1, 1))
        assert "joined again" in rebuilt.rebuilt_because

    def test_changed_settings_lead_to_a_recorded_rebuild_or_a_refusal(self, rig):
        rig.configure(learner="vw")
        joined_hours(rig, 0)
        first = fit(rig)
        rig.configure(learner={"type": "vw", "exploration": "bag"})
        with pytest.raises(ConfigError, match=f"{first.id} cannot be the parent: it has other learner"):
            fit(rig, parent=first.id)
        assert "settings" in fit(rig).rebuilt_because

    @pytest.mark.parametrize("learner", ["default", "vw"])
    def test_a_damaged_parent_fails_by_checksum(self, rig, learner):
        rig.configure(learner=learner)
        joined_hours(rig, 0)
        damage(rig, fit(rig).id)
        joined_hours(rig, 1)
        with pytest.raises(DataError, match="fails its checksum"):
            fit(rig)
        assert [job["outcome"] for job in ExperimentSummary(rig.store).as_json()["jobs"]] == ["failed"]

    def test_rows_are_bounded_and_come_from_all_windows(self, rig):
        rig.configure(train={"max_rows": 300})
        joined_hours(rig, 0, 1, 2)
        model = fit(rig)
        assert (model.rows, model.learned[0].span) == (300, hours(0, 3))

    def test_named_joins_and_files_from_elsewhere_are_learned_once(self, rig):
        joined_hours(rig, 0, 1, 2)
        first, _, last = (segment.join.id for segment in rig.state.timeline)
        copy = rig.store.root / "elsewhere/copy.parquet"
        copy.replace((rig.store.root / rig.store.outputs.get(first).path("rows.parquet")).read())
        assert fit(rig, data=[first, f"joins/{last}", "elsewhere"], split=1).rows == 600
        with pytest.raises(ConfigError, match="nowhere"):
            fit(rig, data=["nowhere"])


class TestGate:
    def test_evidence_is_rows_that_neither_model_learned(self, rig):
        rig.configure(split=0.9).cycle(0)
        joined_hours(rig, 1)
        spec = evaluate.plan(rig.store, fit(rig, split=0.5).id)
        rows = read_rows(rig.store, spec.evidence, 10**6).table.to_pylist()
        for hour, split in (("0-", 0.9), ("1-", 0.5)):
            assert (
                split
                < min(row["sample_prob"] for row in rows if row["event_id"].startswith(hour))
                < split + 0.05
            )

    def test_a_harmful_model_is_kept_out_and_force_lets_it_in(self, rig):
        joined_hours(rig, 0, pay=upside_down)
        harmful = fit(rig)
        joined_hours(rig, 1, events=1500)
        good = fit(rig, span=hours(1), split=0.3)
        deploy.force(rig.store, good.id, "", "test")
        evaluation = evaluate.run(rig.store, harmful.id, asked_for=True)
        assert (evaluation.verdict, evaluation.proposal) == ("reject", None)
        assert not deploy.apply(rig.store, evaluation, "test").changed
        assert deploy.force(rig.store, harmful.id, "because", "again").serving.live == harmful.id

    @pytest.mark.slow
    def test_a_change_in_the_world_is_followed_through_a_canary(self, rig):
        rig.configure(monitor={"recover": False})  # or recovery would end this canary and start another
        rig.configure(split=1, train={"max_windows": 1}, gate={"refits": "prove"})
        rig.cycle(0, events=1000)
        old = rig.state.serving.live
        assert rig.cycle(1, events=6000, pay=upside_down)[0] == "not_enough_evidence"
        assert rig.state.serving.canary.share == 0.1
        rig.cycle(2, events=1000, pay=upside_down)
        assert first_ruling(rig).action == "promote_canary"
        assert rig.state.serving.live != old

    @pytest.mark.slow
    def test_a_harmful_canary_is_dropped_for_good(self, rig):
        rig.configure(split=1, train={"max_windows": 1}, gate={"refits": "prove"})
        rig.cycle(0, events=1000)
        rig.cycle(1, events=6000, pay=upside_down)
        serving = rig.state.serving
        rig.cycle(2, events=1000)
        assert (first_ruling(rig).action, first_ruling(rig).canary_end) == ("end_canary", "trails")
        assert rig.state.serving.live == serving.live
        again = evaluate.run(rig.store, serving.canary.model_id, asked_for=True)
        assert again.proposal is None

    def test_too_little_evidence_says_how_much_is_missing(self, rig):
        rig.configure(gate={"refits": "prove"}).cycle(0, events=20)
        assert rig.cycle(1, events=20)[0] == "not_enough_evidence"
        assert first_ruling(rig).messages[0].values["conclusion"].values["events"] > 0

    @pytest.mark.slow
    def test_a_canary_waits_for_a_window_served_under_it(self, rig):
        rig.configure(split=1, gate={"refits": "prove", "canary": [0.2, 0.4]})  # only a canary can tell
        rig.cycle(0)
        for hour in (1, 2, 3):  # a long wait: these are all served before the first is judged
            rig.serve(hour)
        learn(rig.store, hours(1))
        started = rig.state.serving
        assert started.canary.share == 0.2
        for hour in (2, 3):
            learn(rig.store, hours(hour))
            assert (first_ruling(rig).action, first_ruling(rig).share) == ("keep_canary", 0.2)
        assert rig.state.serving == started
        rig.cycle(4)
        assert "canary_needs_window" not in messages_in(first_ruling(rig))

    def test_with_the_gate_off_every_model_is_promoted(self, rig):
        rig.configure(gate=False)
        assert [rig.cycle(hour, events=50)[0] for hour in range(3)] == ["promote"] * 3


class TestDeploying:
    def test_losing_the_race_changes_nothing(self, rig):
        joined_hours(rig, 0)
        rivals = [evaluate.run(rig.store, fit(rig, split=split).id) for split in (0.5, 0.8)]
        outcomes = [
            deploy.apply(rig.store, evaluation, f"run {n}") for n, evaluation in enumerate(rivals * 2)
        ]
        assert [outcome.changed for outcome in outcomes] == [True, False, False, False]
        assert deploy.apply(rig.store, rivals[0], "run 0").changed  # the winner's retry
        assert rig.state.serving.revision == 1

    def test_a_damaged_model_is_not_deployed(self, rig):
        joined_hours(rig, 0)
        evaluation = evaluate.run(rig.store, fit(rig).id)
        damage(rig, evaluation.model_id)
        with pytest.raises(DataError, match="checksum"):
            deploy.apply(rig.store, evaluation, "test")
        assert rig.state.serving.live is None

    def test_a_model_that_answers_its_probes_differently_is_not_deployed(self, rig, monkeypatch):
        joined_hours(rig, 0)
        model = fit(rig)
        encode = Encoder.encode
        monkeypatch.setattr(Encoder, "encode", lambda self, seen: -encode(self, seen))
        with pytest.raises(DataError, match="probe predictions"):
            deploy.force(rig.store, model.id, "", "test")

    def test_a_rollback_sticks(self, rig):
        rig.configure(gate=False)
        rig.cycle(0)
        good = rig.state.serving.live
        rig.cycle(1)
        bad = rig.state.serving.live
        joined_hours(rig, 2)
        child = fit(rig)
        pending = evaluate.run(rig.store, child.id)
        for _ in range(2):  # its retry goes back no further
            assert deploy.rollback(rig.store, None, "worse", "request").serving.live == good
        assert not deploy.apply(rig.store, pending, "late run").changed
        for model_id in (bad, child.id):
            assert evaluate.run(rig.store, model_id, asked_for=True).proposal is None
        assert fit(rig).parent == good
        with pytest.raises(ConfigError, match=r"No earlier model.*--to uniform"):
            deploy.rollback(rig.store, None, "", "another")
        assert deploy.force(rig.store, bad, "asked", "a person").serving.live == bad

    def test_a_rollback_ends_the_canary(self, rig):
        rig.configure(split=1, gate={"refits": "prove"})
        rig.cycle(0), rig.cycle(1)
        serving = rig.state.serving
        assert deploy.rollback(rig.store, serving.live, "", "request").serving.shares == {serving.live: 1}
        assert serving.canary.model_id in rig.state.rolled_back

    def test_a_freeze_holds_until_it_is_lifted(self, rig):
        rig.configure(gate=False).cycle(0)
        live = deploy.set_frozen(rig.store, True, "sale", "one").serving.live
        rig.cycle(1)
        assert rig.state.serving.live == live
        with pytest.raises(ConfigError, match="frozen"):
            deploy.force(rig.store, None, "", "two")
        deploy.set_frozen(rig.store, False, "", "three")
        rig.cycle(2)
        assert rig.state.serving.live != live

    @pytest.mark.slow
    def test_later_models_are_built_without_an_excluded_range(self, rig):
        rig.configure(learner="vw", gate=False)
        for hour in range(3):
            rig.cycle(hour)
        assert "is still served" in deploy.exclude(rig.store, hours(1), "bots").warning
        assert [span.span for span in fit(rig).learned] == [hours(0), hours(2)]
        deploy.exclude(rig.store, hours(1), "", undo=True)
        assert [span.span for span in fit(rig).learned] == [hours(0, 3)]


class TestHealth:
    def test_a_dead_reward_feed_stops_the_run_and_is_never_learned_unasked(self, rig):
        rig.cycle(0)
        assert rig.cycle(1, pay=lambda *_: None)[0] is None
        dead = failure(rig, "match_rate")
        assert (dead.code, dead.values["matched"], dead.values["rows"], dead.values["usual"]) == (
            "feed_dead",
            0,
            300,
            1,
        )
        rig.cycle(2)
        assert [span.span for span in fit(rig).learned] == [hours(0), hours(2)]
        rig.join(hours(1), ignore_checks=["match_rate"])
        assert [span.span for span in fit(rig).learned] == [hours(0, 2), hours(2)]

    def test_rewards_that_turn_up_later_heal_the_window(self, rig):
        rig.cycle(0), rig.cycle(1, pay=lambda *_: None)
        rig.log("rewards", [reward(f"1-{n}", second=5401) for n in range(300)], hour=2)
        rig.cycle(2)
        assert not ExperimentSummary(rig.store).as_json()["held_back"]

    def test_a_feed_that_never_worked(self, rig):
        joined_hours(rig, 0, pay=lambda *_: None)
        with pytest.raises(HealthError, match="0 of 300"):
            fit(rig)
        assert fit(rig, ignore_checks=["match_rate"]).rows

    def test_silence_adds_up_on_low_traffic(self, rig):
        joined_hours(rig, 0)
        joined_hours(rig, 1, 2, events=8, pay=lambda *_: None)
        with pytest.raises(HealthError):
            joined_hours(rig, 3, events=8, pay=lambda *_: None)
        assert failure(rig, "match_rate").values["rows"] == 24

    def test_late_rewards(self, rig):
        with pytest.raises(HealthError, match=r"\(100.0%\) came after.*max_late \(50.0%\)"):
            joined_hours(rig, 0, delay=700)

    def test_probabilities_that_the_logged_model_does_not_reproduce(self, rig):
        rig.cycle(0)
        rig.serve(1)
        [file] = Path(rig.store.root.path, f"decisions/{START:%Y/%m/%d}/01").iterdir()
        lines = [json.loads(text) for text in file.read_text().splitlines()]
        file.write_text(
            "\n".join(json.dumps(line | {"observation": [-line["observation"][0], 0]}) for line in lines)
        )
        with pytest.raises(HealthError):
            rig.join(hours(1))
        assert failure(rig, "probabilities").code == "wrong_probabilities"
