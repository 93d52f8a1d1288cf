"""A range that ends after the current window is refused, wherever a person gives it."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from banditflow import JoinRewardsOperator, RewardWindowSensor, TrainModelOperator
from banditflow.errors import ConfigError
from banditflow.monitoring.condition import check_condition
from banditflow.steps import deploy
from banditflow.steps.options import parse_range
from banditflow.store.ledger.records import Exclusion
from banditflow.times import FOREVER, MILLISECOND, Span, now
from tests.airflow.test_dag import planned
from tests.cli.conftest import command as command
from tests.rig import HOUR, START, hours

REFUSED = "is in the future"
NEXT_YEAR = now() + timedelta(days=365)


@pytest.mark.parametrize(
    ("settings", "latest"),
    [({}, 6), ({"schedule": None}, 6), ({"schedule": "@daily", "timezone": "Asia/Tokyo"}, 15)],
)
def test_a_range_may_end_with_the_current_window_and_no_later(rig, settings, latest):
    experiment, moment = rig.configure(**settings).store.experiment, START + 5.2 * HOUR
    assert parse_range(experiment, START, START + latest * HOUR, moment) == hours(0, latest)
    assert parse_range(experiment, START, None, moment).end == FOREVER
    with pytest.raises(ConfigError, match=REFUSED):
        parse_range(experiment, START, START + latest * HOUR + MILLISECOND, moment)


@pytest.mark.parametrize("name", ["join", "train", "exclude"])
def test_the_commands_refuse_it(rig, command, name):
    assert REFUSED in command(name, rig.config, "--start", START, "--end", NEXT_YEAR)
    assert rig.state.length == 0


@pytest.mark.parametrize("action", ["learn", "exclude"])
def test_the_form_refuses_it(rig, action):
    assert planned(rig, "manual", action=action, **hours(7, 101).model_dump(mode="json")).window.end
    with pytest.raises(ConfigError, match=REFUSED):
        planned(rig, "manual", action=action, **hours(7, 102).model_dump(mode="json"))


def test_a_typed_data_interval_is_refused_but_does_not_stop_a_rollback(rig):
    with pytest.raises(ConfigError, match=REFUSED):
        planned(rig, "manual", hours(7, 102), logical=100)
    assert planned(rig, "manual", hours(7, 102), logical=100, action="rollback").stages == ("deploy",)


@pytest.mark.parametrize("kind", [JoinRewardsOperator, TrainModelOperator, RewardWindowSensor])
def test_the_operators_refuse_it(rig, kind):
    task = kind(task_id="any", config=rig.config, end=NEXT_YEAR)
    context = {
        "task": task,
        "ti": SimpleNamespace(max_tries=3),
        "task_state_store": {},
        "dag": SimpleNamespace(fileloc=rig.config),
        "dag_run": SimpleNamespace(run_type="manual", run_after=now(), conf={}),
    }
    with pytest.raises(ConfigError, match=REFUSED):
        task.execute(context)


def test_one_that_is_stored_already_is_an_alarm_until_it_is_undone(rig, command):
    deploy.exclude(rig.store, hours(999, 1001), "up to the end of this window")
    assert check_condition(rig.store).findings == ()
    rig.store.ledger.add(Exclusion(start=hours(2).start, end=NEXT_YEAR, reason="mistyped"))
    assert [(finding.key, finding.level) for finding in check_condition(rig.store).findings] == [
        ("excluded_data/future", "alarm")
    ]
    rest = Span(start=hours(3).start, end=NEXT_YEAR)
    assert planned(rig, "manual", action="include", **rest.model_dump(mode="json")).window == rest
    command("exclude", rig.config, "--start", rest.start, "--end", rest.end, "--undo")
    assert ([exclusion.span for exclusion in rig.state.excluded], check_condition(rig.store).findings) == (
        [hours(2)],
        (),
    )
