"""Build the loop as a whole DAG, or as a task group inside another DAG."""

import logging
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Context, CronDataIntervalTimetable, TaskGroup, TriggerRule, WeightRule, chain

from banditflow.airflow.experiment_file import (
    CONFIG_PARAM,
    DagExperiment,
    ExperimentFile,
    TaskConfig,
    is_importing,
    resolve_from_dag_file,
)
from banditflow.airflow.form import form_params
from banditflow.airflow.operators.base import ExperimentTask, task_doc
from banditflow.airflow.operators.steps import (
    DeployModelOperator,
    EvaluateModelOperator,
    JoinRewardsOperator,
    MonitorOperator,
    Notifiers,
    PruneOperator,
    TrainModelOperator,
)
from banditflow.airflow.operators.trials import trial_tasks
from banditflow.airflow.sensors import ModelLiveSensor, RewardWindowSensor
from banditflow.config.experiment import Config, Experiment, name_in, setting_in, windows_of
from banditflow.config.loading import experiment_files, require_unique
from banditflow.errors import ConfigError
from banditflow.storage.digests import digest

log = logging.getLogger(__name__)
# Airflow counts a run that only waits against max_active_runs, so a rollback could queue behind it. The limit
# is therefore set very high, and the sensor limits the scheduled runs instead.
MAX_ACTIVE_RUNS = 1000
URGENT_WEIGHT = 1000  # for the two tasks that a rollback or a freeze needs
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
    """Build the DAG of one experiment.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param on_alert: An Airflow notifier, or a list, to call for each alert.
    :param dag_options: They go to `DAG`, and win over the defaults.
    """
    return _build_dag(*_load_config(config), on_alert, dag_options)


def _build_dag(
    config: TaskConfig, experiment: Experiment, on_alert: Notifiers, dag_options: dict[str, Any]
) -> DAG:
    schedule = experiment.schedule
    defaults: dict[str, Any] = {
        "dag_id": experiment.name,
        "description": "Join, train, evaluate and deploy a contextual bandit",
        "doc_md": _DOC.format(name=experiment.name),
        "schedule": schedule and CronDataIntervalTimetable(schedule, experiment.timezone),
        **_DEFAULTS,
    }
    limits_runs = "schedule" not in dag_options and "max_active_runs" not in dag_options
    if limits_runs:
        defaults["max_active_runs"] = MAX_ACTIVE_RUNS
    with DAG(**defaults | dag_options) as dag:
        _add_loop(config, experiment, prefix="", on_alert=on_alert, reads_form=True, limits_runs=limits_runs)
    # The form is added last, or Airflow would validate it for each DAG and copy it into each task.
    user_params = dict(dag.params.items())
    for name in user_params:  # they are put back after the form's
        del dag.params[name]
    dag.params.update(form_params() | user_params)
    return dag


def continual_learning_group(
    config: Config,
    *,
    group_id: str | None = None,
    form: bool = False,
    on_alert: Notifiers = None,
    **group_options: Any,
) -> TaskGroup:
    """Add the loop's tasks to the current DAG, as a task group.

    :param config: An Experiment, or the path of its file, relative to the DAG file.
    :param group_id: By default, the experiment's name.
    :param form: Whether the DAG gets the trigger form, and these tasks follow it.
    :param on_alert: An Airflow notifier, or a list, to call for each alert.
    :param group_options: They go to `TaskGroup`.
    """
    task_config, experiment = _load_config(config)
    with TaskGroup(group_id or experiment.name.replace(".", "_"), **group_options) as group:
        _add_loop(task_config, experiment, prefix=group.child_id(""), on_alert=on_alert, reads_form=form)
    if form:
        params = group.dag.params
        params.update({name: param for name, param in form_params().items() if name not in params})
    return group


def continual_learning_dags(
    folder: str | Path, *, on_alert: Notifiers = None, **dag_options: Any
) -> list[DAG]:
    """Build a DAG for each YAML file in a folder. A broken file gets a failing DAG, which is not returned.

    :param folder: Relative to the DAG file.
    :param on_alert: An Airflow notifier, or a list, to call for each alert.
    :param dag_options: They go to each `DAG`, and win over the defaults.
    """
    dags: list[DAG] = []
    paths_by_name: dict[str, Path] = {}
    faults: dict[Path, str] = {}
    for path in experiment_files(resolve_from_dag_file(folder), may_be_empty=True):
        try:
            file = ExperimentFile(path)
            require_unique(path, "name", file.experiment.name, paths_by_name)
            dags.append(_build_dag(file, file.experiment, on_alert, dag_options))
            paths_by_name[file.experiment.name] = path
        except ConfigError as error:
            if not is_importing():  # in a script, no DAG would show the error
                raise
            faults[path] = str(error)
    taken_ids = set(paths_by_name)
    for path, fault in faults.items():
        broken = _broken_dag(path, fault, taken_ids, _DEFAULTS | dag_options)
        taken_ids.add(broken.dag_id)
    return dags


def _load_config(config: Config) -> tuple[TaskConfig, Experiment]:
    """Return the `config` to give the tasks, and the experiment itself."""
    if isinstance(config, Experiment):
        return config, config
    file = ExperimentFile(resolve_from_dag_file(config))
    return file, file.experiment


def _add_loop(
    config: TaskConfig,
    experiment: Experiment,
    prefix: str,
    on_alert: Notifiers,
    *,
    reads_form: bool,
    limits_runs: bool = False,
) -> None:
    # A task that this run has no use for skips itself, and those after it must still get their turn.
    options: dict[str, Any] = {"config": config, "trigger_rule": TriggerRule.NONE_FAILED}
    sensor_timeout = experiment.rewards.delay + timedelta(days=7)
    sensor = RewardWindowSensor(task_id="wait_for_window", config=config, timeout=sensor_timeout)
    sensor.reads_form, sensor.limits_runs = reads_form, limits_runs
    join = JoinRewardsOperator(task_id="join", **options)
    tasks: list[Any] = [sensor, join]
    if experiment.trials:
        tasks += trial_tasks(config, experiment, prefix)
    else:
        tasks.append(TrainModelOperator(task_id="train", **options))
    tasks.append(EvaluateModelOperator(task_id="evaluate", **options))
    if experiment.deploy.approval:
        from banditflow.airflow.operators.approve import ApproveDeployOperator  # slow to import

        timeout = experiment.deploy.approval_timeout or windows_of(experiment).median_length
        tasks.append(ApproveDeployOperator(task_id="approve", response_timeout=timeout, **options))
    deploy = DeployModelOperator(task_id="deploy", **options)
    tasks.append(deploy)
    if experiment.serving.url or experiment.aws.endpoint:
        tasks.append(ModelLiveSensor(task_id="wait_until_live", config=config))
    if experiment.retention is not None:
        tasks.append(PruneOperator(task_id="prune", **options))
    # `monitor` branches off after `join`, so that it neither holds up learning nor hides a failed run.
    monitor = MonitorOperator(task_id="monitor", config=config, on_alert=on_alert)
    chain(join, monitor)
    for task in (*tasks, monitor):
        if isinstance(task, ExperimentTask):  # a mapped task gets the prefix as an argument
            task.loop_prefix = prefix
            if task is not sensor:  # the Learning tab needs the settings only once
                task.params.pop(CONFIG_PARAM, None)
        task.weight_rule = WeightRule.ABSOLUTE  # by default a task would add the weights of those after it
    chain(*tasks)
    sensor.priority_weight += URGENT_WEIGHT
    deploy.priority_weight += URGENT_WEIGHT


class BrokenFileOperator(ExperimentTask):
    """Fails with the fault of an experiment's file. An import error would stop the folder's other DAGs."""

    default_doc = task_doc(
        "Stands in for the loop while the experiment's file is broken.",
        green="never. Once the file is fixed, the loop's tasks come back.",
        red="its log says what to fix. Nothing is joined or learned meanwhile.",
    )

    def __init__(self, *, name: str, fault: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fault = fault
        self.params[CONFIG_PARAM] = DagExperiment(name=name, fault=fault).model_dump_json()

    def execute(self, context: Context) -> None:
        raise ConfigError(self.fault)


def _broken_dag(path: Path, fault: str, taken_ids: Collection[str], dag_options: dict[str, Any]) -> DAG:
    """Build a broken file's DAG. It keeps the name and schedule if it can, so that the next run is red."""
    log.error("%s", fault)
    name, schedule = name_in(path), setting_in(path, "schedule", "@hourly")
    overrides: dict[str, Any] = {
        "dag_id": f"{name}-{digest(path.name)[:6]}" if name in taken_ids else name,
        "description": f"Broken: {fault}"[:1000],
        "doc_md": "The experiment's file is broken:\n\n    " + fault.replace("\n", " "),
        "auto_register": True,
    }
    defaults: dict[str, Any] = {
        "schedule": schedule and CronDataIntervalTimetable(schedule, setting_in(path, "timezone", "UTC"))
    }
    with DAG(**defaults | dag_options | overrides) as dag:
        BrokenFileOperator(task_id="read_experiment", config=path, name=name, fault=fault)
    return dag
