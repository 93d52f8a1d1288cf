"""What a rollback or an exclusion takes out stays out, and holds nothing else up."""

import pyarrow as pa
import pytest

from banditflow.errors import ConfigError, DataError
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.eligibility import why_barred
from banditflow.steps.options import DeployArguments, DeployOptions, TrainOptions
from banditflow.store.ledger.records import Canary, Deployment, Serving
from banditflow.store.rows import Rows
from tests.rig import HOUR, START, Rig, decision, hours, reward
from tests.steps.fields import first_ruling, messages_in


@pytest.fixture
def models(rig):
    """Three models, each live in its turn."""
    for hour in range(3):
        rig.configure(gate=False).cycle(hour, events=100)
    return [deployment.serving.live for deployment in rig.configure(gate=True).state.deployments]


@pytest.mark.parametrize("gate", [True, False])
def test_a_canary_that_learned_excluded_data_ends(rig, models, gate):
    canary = Canary(model_id=models[2], share=0.1, stage=0, first_revision=4, stage_revision=4, after=START)
    trial = Serving(revision=4, live=models[1], canary=canary)
    rig.store.ledger.add(Deployment(serving=trial, cause="gate", reason="", owner="", at=START))
    deploy.exclude(rig.configure(gate=gate).store, hours(2), "bots")
    assert evaluate.newest_model(rig.store, rig.state).id == models[1]
    evaluation = evaluate.run(rig.store, models[2])
    assert evaluation.verdict == "reject"
    assert deploy.apply(rig.store, evaluation, "me").serving.shares == {models[1]: 1}


def test_the_same_data_does_not_bring_a_rolled_back_model_back(rig, models):
    deploy.rollback(rig.store, models[0], "", "me")
    twin = train.run(rig.store, TrainOptions())
    evaluation = evaluate.run(rig.store, twin.id)
    assert twin.id not in models
    assert (evaluation.verdict, evaluation.proposal) == ("reject", None)
    assert messages_in(evaluation) == {"barred_same_data": {"model_id": models[2]}}

    rig.log("rewards", [reward("2-0", 5, second=2 * 3600)], hour=2)
    rig.join(hours(2))
    assert why_barred(rig.state, train.run(rig.store, TrainOptions())) is None


def test_after_a_rollback_to_uniform_a_model_must_beat_uniform(rig, models):
    deploy.rollback(rig.store, "uniform", "", "me")
    rig.cycle(3)
    assert first_ruling(rig).messages[0].values["rival"] is None


def test_a_stored_row_that_cannot_be_read_is_named(rig):
    rig.log("decisions", [decision("fine"), decision("odd", 5)])
    rows = list(rig.rows(rig.join()).values())
    table = pa.Table.from_pylist(
        [row | {"observation": "[1,"} if row["event_id"] == "odd" else row for row in rows]
    )
    with pytest.raises(DataError, match=r"event 'odd', at 2025-03-01T00:00:05.*exclude"):
        Rows(table, rig.store).examples()


@pytest.mark.parametrize(
    "tried",
    [{"learner": {"floor": 0.02}}, {"train": {"seed": 1}}, {"rewards": {"cap": 0.5}}, {"split": 0.9}],
    ids=str,
)
def test_a_model_of_another_file_is_deployed_only_by_name(rig, tried):
    rig.configure(gate=False).serve(0, events=50), rig.join()
    what_if = Rig(rig.folder / "what-if", store=rig.store.experiment.store, **tried).store
    first = train.run(what_if, TrainOptions())
    with pytest.raises(ConfigError, match=f"{first.id}, was trained with other settings"):
        deploy.force(rig.store, None, "", "me")

    rig.serve(1, events=50), rig.join(hours(1))
    model, other = train.run(rig.store, TrainOptions()), train.run(what_if, TrainOptions())
    assert evaluate.run(rig.store).proposal.live == model.id
    assert deploy.force(rig.store, None, "", "me").serving.live == model.id
    assert deploy.force(rig.store, other.id, "", "you").serving.live == other.id


def test_two_people_who_roll_back_the_same_model_go_back_one_step(rig, models):
    first, second = (
        deploy.rollback(rig.store, None, "", who, rollback_from=models[2]) for who in ("me", "you")
    )
    assert (first.changed, second.changed, rig.state.serving.live) == (True, False, models[1])
    with pytest.raises(ConfigError, match="no model 'model-typo'"):
        DeployArguments(action="rollback", rollback_from="model-typo").deploy_options(rig.store, None)


@pytest.mark.parametrize("action", ["rollback", "freeze"])
def test_a_persons_word_takes_effect_although_a_promotion_wins_the_race(rig, action, monkeypatch):
    rig.configure(gate=False, learner="vw")
    rig.cycle(0, events=30), rig.cycle(1, events=30), rig.serve(2, events=30), rig.join(hours(2))
    evaluation = evaluate.run(rig.store, train.run(rig.store, TrainOptions()).id)
    first, second, third = rig.state.models
    other, journal, triggered = Rig(rig.folder), rig.store.ledger._journal, rig.clock.time
    rig.clock.time = other.clock.time = triggered + HOUR
    write = journal.write

    def lose_once(number, raw):
        monkeypatch.undo()
        assert deploy.apply(other.store, evaluation, "a run").serving.live == third
        return write(number, raw)

    monkeypatch.setattr(journal, "write", lose_once)
    outcome = deploy.run(rig.store, DeployOptions(action, rollback_from=triggered), "a person")
    assert (outcome.changed, outcome.serving.revision) == (True, 4)
    if action == "rollback":
        assert (outcome.serving.live, rig.state.rolled_back) == (first, {second, third})
    else:
        assert (outcome.serving.frozen, outcome.serving.live) == (True, third)
        assert second in outcome.warning
