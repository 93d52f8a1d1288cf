"""The form, the operators and the commands take the same arguments, and refuse the same ones."""

import re

import pytest

from banditflow import JoinRewardsOperator, TrainModelOperator
from banditflow.airflow.form import Form
from banditflow.airflow.run_plan import RunPlan
from banditflow.errors import ConfigError
from banditflow.steps.options import SCRATCH, JoinArguments, JoinOptions, TrainArguments, TrainOptions
from tests.rig import START, banditflow, hours


def arguments_of(operator, model, form, in_loop, **fields):
    """Return what the operator goes by, in a run with this form."""
    task = operator(task_id="step", config="any.yaml", **fields)
    task.loop_prefix = "" if in_loop else None
    run = RunPlan(kind="manual", form=Form.filled(form), window=hours(0), catch_up=True, training=hours(0))
    return task._parse_arguments(model, run, form_defaults=["ignore_checks"])


@pytest.mark.parametrize(
    ("fields", "flags", "fault"),
    [
        ({"split": 80}, ["--split", 80], "split is 80"),
        ({"parent": 1, "from_scratch": True}, ["--parent", 1, "--from-scratch"], "either"),
        ({"ignore_checks": ["lat"]}, ["--ignore-check", "lat"], "is 'lat'.*'late'"),
    ],
)
def test_a_bad_argument_is_refused_wherever_it_is_given(rig, fields, flags, fault):
    with pytest.raises(ConfigError, match=f"The run's parameters: .*{fault}"):
        Form.filled(fields)
    with pytest.raises(ConfigError, match=f"The arguments of step: .*{fault}"):
        arguments_of(TrainModelOperator, TrainArguments, {}, False, **fields)
    done = banditflow("train", rig.config, *flags, check=False)
    assert done.returncode == 1
    assert re.search(f"The command's options: .*{fault}", done.stderr)


@pytest.mark.parametrize(
    ("in_loop", "fields", "ignored"),
    [(True, {}, ("late",)), (True, {"ignore_checks": "malformed"}, ("malformed",)), (False, {}, ())],
)
def test_the_form_fills_in_what_a_task_of_the_loop_leaves_open(in_loop, fields, ignored):
    arguments = arguments_of(
        JoinRewardsOperator, JoinArguments, {"ignore_checks": ["late"]}, in_loop, **fields
    )
    assert arguments.ignore_checks == ignored


def test_a_range_or_a_location_turns_off_catching_up(rig):
    def options(**fields):
        return JoinArguments(**fields).join_options(rig.store, rig.folder, hours(5))

    assert options() == JoinOptions(hours(5), catch_up=True, rewards_from=[])
    assert options(start=START) == JoinOptions(hours(0, 6), rewards_from=[])
    assert options(rewards_location="x") == JoinOptions(hours(5), rewards_from=[str(rig.folder / "x")])


def test_training_takes_join_ids_as_they_are_and_paths_from_the_folder(rig):
    arguments = TrainArguments(from_scratch=True, train_on=["join-1", "old"])
    expected = TrainOptions(parent=SCRATCH, data=["join-1", str(rig.folder / "old")])
    assert arguments.train_options(rig.store, rig.folder) == expected
