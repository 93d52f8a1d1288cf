"""The loop as a whole DAG, or as a task group inside one of your own."""

import traceback
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, CronDataIntervalTimetable, TaskGroup, TriggerRule, chain

from banditflow.airflow import run_slots
from banditflow.airflow.broken import broken_dag
from banditflow.airflow.form import form_params
from banditflow.airflow.operators.base import ExperimentTask
from banditflow.airflow.operators.deploy import DeployModelOperator, serving_asset
from banditflow.airflow.operators.evaluate import EvaluateModelOperator
from banditflow.airflow.operators.join import JoinRewardsOperator
from banditflow.airflow.operators.monitor import MonitorOperator, Notifiers
from banditflow.airflow.operators.prune import PruneOperator
from banditflow.airflow.operators.train import TrainModelOperator
from banditflow.airflow.operators.trials import trial_tasks
from banditflow.airflow.sensors import ModelLiveSensor, RewardWindowSensor
from banditflow.config.experiment import Config, Experiment, experiment_files, windows_of
from banditflow.errors import ConfigError

_DEFAULTS = {
    "start_date": datetime(2020, 1, 1, tzinfo=UTC),
    "catchup": False,  # one run joins all that was missed
    "tags": ["banditflow"],
}
_DOC = """\
Keeps the contextual bandit **{name}** learning: each run joins decisions to their rewards, trains a
candidate, judges it against the live model, and deploys it if the evidence allows.

A green run with skipped tasks had nothing new, or nothing that passed the gate: the log of its last
green task says which. **Trigger** the DAG to catch up now, roll back, freeze or exclude bad data.
"""


def continual_learning_dag(config: Config, *, on_alert: Notifiers = None, **dag_options: Any) -> DAG:
    """The DAG of one experiment.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param on_alert: An Airflow notifier, or a list, to call for each alert.
    :param dag_options: They go to `DAG`, and win over the defaults.
    """
    return _dag(*_open(config), on_alert, dag_options)


def _dag(
    config: str | Experiment, experiment: Experiment, on_alert: Notifiers, dag_options: dict[str, Any]
) -> DAG:
    defaults: dict[str, Any] = {
        "dag_id": experiment.name,
        "description": "Join, train, evaluate and deploy a contextual bandit",
        "doc_md": _DOC.format(name=experiment.name),
        "schedule": experiment.schedule
        and CronDataIntervalTimetable(experiment.schedule, experiment.timezone),
        **_DEFAULTS,
    }
    limits_runs = not dag_options.keys() & {"schedule", "max_active_runs"}
    if limits_runs:
        defaults["max_active_runs"] = run_slots.MAX_ACTIVE_RUNS
    with DAG(**defaults | dag_options) as dag:
        _add_loop(config, experiment, "", on_alert, reads_form=True, limits_runs=limits_runs)
    # Afterwards, or Airflow would check the form anew for each DAG, and copy it into each task.
    own = dict(dag.params.items())
    for name in own:
        del dag.params[name]
    dag.params.update(form_params() | own)
    return dag


def continual_learning_group(
    config: Config,
    *,
    group_id: str | None = None,
    form: bool = False,
    on_alert: Notifiers = None,
    **group_options: Any,
) -> TaskGroup:
    """The same tasks in the current DAG.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param group_id: By default, the experiment's name.
    :param form: Whether the DAG gets the trigger form, and these tasks heed it.
    :param on_alert: An Airflow notifier, or a list, to call for each alert.
    :param group_options: They go to `TaskGroup`.
    """
    config, experiment = _open(config)
    with TaskGroup(group_id or experiment.name.replace(".", "_"), **group_options) as group:
        _add_loop(config, experiment, group.child_id(""), on_alert, reads_form=form)
    if form:
        group.dag.params.update(
            {name: param for name, param in form_params().items() if name not in group.dag.params}
        )
    return group


def continual_learning_dags(
    folder: str | Path, *, on_alert: Notifiers = None, **dag_options: Any
) -> list[DAG]:
    """One DAG for each YAML file in a folder. A broken file's DAG fails with the reason, and is not returned.

    :param folder: Relative to the DAG file.
    :param on_alert: An Airflow notifier, or a list, to call for each alert.
    :param dag_options: They go to each `DAG`, and win over the defaults.
    """
    dags: dict[str, tuple[Path, DAG]] = {}
    faults: dict[Path, str] = {}
    for path in experiment_files(_beside_the_dag_file(folder)):
        try:
            if (name := (experiment := Experiment.load(path)).name) in dags:
                raise ConfigError(
                    f"{path}: name is {name!r}, as in {dags[name][0]}. Give it a name of its own."
                )
            dags[name] = path, _dag(str(path.resolve()), experiment, on_alert, dag_options)
        except ConfigError as error:
            if not _importing_folders():  # a script, where no DAG would show it
                raise
            faults[path] = str(error)
    taken = set(dags)
    for path, fault in faults.items():
        taken.add(broken_dag(path, fault, taken, _DEFAULTS | dag_options).dag_id)
    return [dag for _, dag in dags.values()]


def _open(config: Config) -> tuple[str | Experiment, Experiment]:
    if isinstance(config, Experiment):
        return config, config
    path = _beside_the_dag_file(config).resolve()
    return str(path), Experiment.load(path)


def _add_loop(
    config: str | Experiment,
    experiment: Experiment,
    prefix: str,
    on_alert: Notifiers,
    *,
    reads_form: bool,
    limits_runs: bool = False,
) -> None:
    # A task that this run has no use for skips itself, and those after it must still get their turn.
    options: dict[str, Any] = {"config": config, "trigger_rule": TriggerRule.NONE_FAILED}
    sensor = RewardWindowSensor(task_id="wait_for_window", config=config, timeout=_longest_wait(experiment))
    sensor.reads_form, sensor.limits_runs = reads_form, limits_runs
    tasks: list[Any] = [
        sensor,
        JoinRewardsOperator(task_id="join", **options),
        *(
            trial_tasks(config, experiment, prefix)
            if experiment.trials
            else [TrainModelOperator(task_id="train", **options)]
        ),
        EvaluateModelOperator(task_id="evaluate", **options),
    ]
    if experiment.deploy.approval:
        from banditflow.airflow.operators.approve import ApproveDeployOperator  # slow to import

        timeout = experiment.deploy.approval_timeout or windows_of(experiment).usual
        tasks.append(ApproveDeployOperator(task_id="approve", response_timeout=timeout, **options))
    tasks.append(
        deploy := DeployModelOperator(task_id="deploy", outlets=[serving_asset(experiment.name)], **options)
    )
    if experiment.serving.url or experiment.aws.endpoint:
        tasks.append(ModelLiveSensor(task_id="wait_until_live", config=config))
    if experiment.retention is not None:
        tasks.append(PruneOperator(task_id="prune", **options))
    # Beside the chain, so that it neither holds up learning nor hides a red run.
    monitor = MonitorOperator(task_id="monitor", config=config, on_alert=on_alert)
    chain(tasks[1], monitor)
    for task in (*tasks, monitor):
        if isinstance(task, ExperimentTask):  # a mapped task is told through its arguments
            task.loop = prefix
    chain(*tasks)
    run_slots.prioritise([sensor, deploy], among=[*tasks, monitor])


def _longest_wait(experiment: Experiment) -> float:
    return experiment.rewards.delay.total_seconds() + 7 * 86400


def _beside_the_dag_file(path: str | Path) -> Path:
    """In a script, the working folder stands in."""
    places = [folder / path for folder in (*_importing_folders(), Path.cwd())]
    return next(filter(Path.exists, places), places[0])


def _importing_folders() -> list[Path]:
    """Of the modules that are being imported, outermost first. Airflow imports a DAG file as one."""
    modules = (
        frame.f_globals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    )
    return [
        Path(module["__file__"]).resolve().parent
        for module in reversed(list(modules))
        if module.get("__name__") != "__main__" and "__file__" in module
    ]
