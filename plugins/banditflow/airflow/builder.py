"""The loop as a whole DAG, or as a task group inside one of your own."""

import inspect
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, CronDataIntervalTimetable, TaskGroup, TriggerRule, chain

from banditflow.airflow.approval import ApproveDeployOperator
from banditflow.airflow.base import Chained
from banditflow.airflow.form import form_params
from banditflow.airflow.operators import (
    DeployModelOperator,
    EvaluateModelOperator,
    JoinRewardsOperator,
    TrainModelOperator,
    serving_asset,
)
from banditflow.airflow.sensors import ModelLiveSensor, RewardWindowSensor
from banditflow.airflow.task import Config
from banditflow.airflow.trials import trial_tasks
from banditflow.errors import ConfigError
from banditflow.experiment import Experiment, windows_of

START_DATE = datetime(2020, 1, 1, tzinfo=UTC)
_DOC = """\
Keeps the contextual bandit **{name}** learning: each run joins decisions to their rewards, trains a
candidate, judges it against the live model, and deploys it if the evidence allows.

A green run with skipped tasks had nothing new, or nothing that passed the gate: the log of its last
green task says which. **Trigger** the DAG to catch up now, roll back, freeze or exclude bad data.
"""


def continual_learning_dag(config: Config, **dag_options: Any) -> DAG:
    """The DAG of one experiment. `dag_options` go to `DAG`, and win over the defaults."""
    config, experiment = _open(config)
    defaults: dict[str, Any] = {
        "dag_id": experiment.name,
        "description": "Join, train, evaluate and deploy a contextual bandit",
        "doc_md": _DOC.format(name=experiment.name),
        "schedule": experiment.schedule and CronDataIntervalTimetable(experiment.schedule, "UTC"),
        "start_date": START_DATE,
        "catchup": False,  # one run joins all that was missed
        "max_active_runs": 4,  # a rollback must not queue behind a run that waits
        "tags": ["banditflow"],
    }
    params = form_params() | dag_options.pop("params", {})
    with DAG(**defaults | dag_options, params=params) as dag:
        _add_loop(config, experiment, "", reads_form=True)
    return dag


def continual_learning_group(
    config: Config, *, group_id: str | None = None, form: bool = False, **group_options: Any
) -> TaskGroup:
    """The same tasks in the current DAG. With `form`, that DAG also gets the trigger form."""
    config, experiment = _open(config)
    with TaskGroup(group_id or experiment.name.replace(".", "_"), **group_options) as group:
        if form:
            group.dag.params.update(
                {name: param for name, param in form_params().items() if name not in group.dag.params}
            )
        _add_loop(config, experiment, group.child_id(""), reads_form=form)
    return group


def continual_learning_dags(folder: str | Path, **dag_options: Any) -> list[DAG]:
    """One DAG for each YAML file in a folder. A broken file is an import error of its own."""
    folder = _dag_folder() / folder
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give the one that holds your experiments' YAML files.")
    dags: dict[str, tuple[Path, DAG]] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith("."):
            try:
                if (name := Experiment.load(path).name) in dags:
                    raise ConfigError(
                        f"{path}: name is {name!r}, as in {dags[name][0]}. Give it a name of its own."
                    )
                dags[name] = path, continual_learning_dag(path, **dag_options)
            except ConfigError as error:
                _report_import_error(path, error)
    return [dag for _, dag in dags.values()]


def _open(config: Config) -> tuple[str | Experiment, Experiment]:
    if isinstance(config, Experiment):
        return config, config
    path = (_dag_folder() / config).resolve()
    return str(path), Experiment.load(path)


def _add_loop(config: str | Experiment, experiment: Experiment, prefix: str, *, reads_form: bool) -> None:
    # A task that this run has no use for skips itself, and those after it must still get their turn.
    options: dict[str, Any] = {"config": config, "trigger_rule": TriggerRule.NONE_FAILED}
    sensor = RewardWindowSensor(task_id="wait_for_window", config=config, timeout=_longest_wait(experiment))
    sensor.reads_form = reads_form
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
        timeout = experiment.deploy.approval_timeout or windows_of(experiment).usual
        tasks.append(ApproveDeployOperator(task_id="approve", response_timeout=timeout, **options))
    tasks.append(DeployModelOperator(task_id="deploy", outlets=[serving_asset(experiment.name)], **options))
    if experiment.serving.url or experiment.aws.endpoint:
        tasks.append(ModelLiveSensor(task_id="wait_until_live", config=config))
    for task in tasks:
        if isinstance(task, Chained):  # a mapped task is told through its arguments
            task.loop = prefix
    chain(*tasks)


def _longest_wait(experiment: Experiment) -> float:
    return experiment.rewards.delay.total_seconds() + 7 * 86400


def _dag_folder() -> Path:
    """The folder of the DAG file that Airflow is parsing; outside Airflow, the working one."""
    bag = _parsing_bag()
    return Path(bag.f_locals["filepath"]).resolve().parent if bag else Path.cwd()


def _parsing_bag() -> Any:
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "process_file" and hasattr(frame.f_locals.get("self"), "import_errors")
    ):
        frame = frame.f_back
    return frame


def _report_import_error(path: Path, error: ConfigError) -> None:
    """File it under the YAML's own name.

    Airflow switches off every DAG of a file that has an import error, and has no public way to report
    one for another file. So this writes to the DagBag that is parsing us.
    """
    if not (bag := _parsing_bag()):
        raise error
    bag.f_locals["self"].import_errors[str(path.resolve())] = str(error)
