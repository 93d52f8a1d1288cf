"""Where a rollback leads when what is served has changed since the person looked."""

import pytest

from banditflow.errors import ConfigError
from banditflow.steps import rollback
from banditflow.store.ledger.records import Canary, Deployment, Model, Serving
from banditflow.store.ledger.state import State
from tests.rig import HOUR, START

PARENTS = {"a": None, "b": "a", "c": "b", "d": "c", "stranger": None}


def history(*lives):
    """A state in which each of these went live in turn, one an hour."""
    state = State()
    for name, parent in PARENTS.items():
        figures = {"learned": (), "as_of": 0, "rows": 1, "reward_range": (0, 1)}
        state.apply(Model(id=name, learner="vw", settings_digest="", parent=parent, **figures))
    for live in lives:
        serve(state, live)
    return state


def serve(state, live, taken_out=(), canary=None):
    revision = state.serving.revision + 1
    stage = {"share": 0.1, "stage": 0, "first_revision": revision, "stage_revision": revision}
    trial = canary and Canary(model_id=canary, after=START, **stage)
    state.apply(
        Deployment(
            serving=Serving(revision=revision, live=live, canary=trial),
            cause="rollback" if taken_out else "gate",
            reason="",
            owner="",
            at=START + revision * HOUR,
            rolled_back=taken_out,
        )
    )
    return state


def after(revision):
    return START + (revision + 0.5) * HOUR


@pytest.mark.parametrize("seen", ["b", after(2)])
@pytest.mark.parametrize("since", [(), ("c",), ("c", "d")])
def test_promotions_since_change_nothing_about_where_a_rollback_leads(seen, since):
    assert rollback.plan(history("a", "b", *since), None, seen) == ("a", ("b", "c", "d"))


@pytest.mark.parametrize("since", [(), ("c",)])
def test_a_second_person_with_the_same_complaint_goes_no_further(since):
    state = history("stranger", "a", "b", *since)
    serve(state, *rollback.plan(state, None, after(3)))
    assert state.serving.live == "a"
    assert [type(rollback.plan(state, None, seen)) for seen in (after(3), "b", "c")] == [str] * 3


@pytest.mark.parametrize("seen", ["b", after(2), "uniform"])
def test_a_live_model_that_is_no_descendant_is_an_error(seen):
    with pytest.raises(rollback.NotLiveError):
        rollback.plan(history("a", "b", "stranger"), None, seen)


@pytest.mark.parametrize("since", ["stranger", "c"])
def test_a_complaint_about_a_model_that_went_before_the_live_one_came_is_an_error(since):
    state = serve(serve(history("a", "b"), "a", ("b", "c", "d")), since)
    with pytest.raises(rollback.NotLiveError):
        rollback.plan(state, None, "b")


def test_a_named_target_holds_whatever_went_live_unless_someone_took_it_out():
    state = history("a", "b", "stranger")
    assert rollback.plan(state, "a", after(2)) == ("a", ("b", "c", "d", "stranger"))
    serve(state, "a", ("b", "c", "d", "stranger"))
    assert rollback.plan(state, "uniform", after(3)).target is None
    assert isinstance(rollback.plan(state, "a", after(3)), str)
    with pytest.raises(rollback.NotLiveError):
        rollback.plan(state, "b", after(3))
    assert rollback.plan(state, "b", after(4)).target == "b"


def test_a_rollback_from_the_canary_ends_it_or_undoes_its_promotion():
    state = serve(history("a", "b"), "b", canary="c")
    assert rollback.plan(state, None, "c") == ("b", ("c", "d"))
    assert rollback.plan(serve(state, "c"), None, "c") == ("b", ("c", "d"))


def test_a_descendant_is_never_the_model_to_go_back_to():
    with pytest.raises(ConfigError, match="--to uniform"):
        rollback.plan(history("a", "b", "c"), None, "a")
