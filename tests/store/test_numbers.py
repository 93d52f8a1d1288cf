"""Each model has a short number, which stands for its id wherever a person reads or writes one."""

import shlex

import pytest

from banditflow.errors import ConfigError
from banditflow.storage.digests import digest
from banditflow.store.ledger.ledger import PAGE
from banditflow.store.ledger.records import Model, Pruning, Trial
from banditflow.store.ledger.state import KEPT_RECORDS
from tests.rig import START, Rig


def model(n):
    about = {"learner": "default", "settings_digest": "", "parent": None, "learned": (), "as_of": 0}
    return Model(id=f"model-{digest(n)}", rows=1, reward_range=(0, 1), **about)


@pytest.fixture
def ledger(rig):
    for n in range(1, 6):
        rig.store.ledger.add(model(n))
    return rig.store.ledger


def test_a_number_lasts_through_a_second_record_pruning_trimming_and_a_snapshot(rig, ledger):
    ledger.add(model(2))
    ledger.add(Pruning(before=START, models=(model(1).id,), files=0, bytes=0))
    for n in range(6, KEPT_RECORDS + PAGE):
        ledger.add(model(n))
    fresh = Rig(rig.folder).store.ledger
    assert model(2).id not in fresh.state().models
    assert [fresh.model(named) for named in ("#2", " 2 ", 2, model(2).id)] == [model(2)] * 4
    assert fresh.numbered(f"{model(1).id} and {model(250).id}.") == "#1 and #250."
    with pytest.raises(ConfigError, match=r"It has been pruned.* Nearest: #2, #3, #4\."):
        fresh.model("1")


def test_a_trial_has_the_number_of_its_model_from_the_start(ledger):
    ledger.add(Trial(id=model(9).id, cycle="", label="", settings={}, resources={}))
    ledger.add(model(6)), ledger.add(model(9))
    assert (ledger.model(6), ledger.model(7)) == (model(9), model(6))


def test_paths_names_and_unknown_ids_stay_and_a_command_is_safe_to_paste(ledger):
    known = model(3).id
    text = f"models/{known} {known}/x {known}.tar.gz {known}-a1b2c3 (id {known}) {model(77).id}"
    assert ledger.numbered(text) == text
    advice = ledger.numbered(f"banditflow rollback --to {known} --reason x")
    assert shlex.split(advice, comments=True)[-4:] == ["--to", "3", "--reason", "x"]


@pytest.mark.parametrize(
    ("named", "advice"),
    [
        ("#41", "Nearest: #5, #4, #3."),
        ("0", "Nearest: #1, #2, #3."),
        (model(2).id[:-1] + "x", f"Nearest: #2 (id {model(2).id})."),
        (model(2).id[6:13], f"Nearest: #2 (id {model(2).id})."),
        ("the best", "Newest: #5, #4, #3."),
        ("9" * 5000, "Newest: #5, #4, #3."),
    ],
    ids=lambda value: value[:20],
)
def test_an_unknown_model_gets_its_field_and_the_nearest(ledger, named, advice):
    with pytest.raises(ConfigError) as refusal:
        ledger.model(named, "--model")
    assert str(refusal.value) == f"--model: test has no model {named!r}. {advice}"
