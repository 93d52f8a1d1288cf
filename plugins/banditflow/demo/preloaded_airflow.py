"""The `airflow` command, with what our tasks need imported first.

The scheduler forks a process for each task, which would otherwise spend most of its time importing.
"""

from importlib import import_module

from airflow.__main__ import main

MODULES = (
    "airflow.dag_processing.dagbag",
    "pyarrow.acero",
    "banditflow.airflow.dag",
    "banditflow.airflow.task_runner",
    "banditflow.learners.default.learner",
    *(f"banditflow.steps.{step}" for step in ("join", "monitor", "train", "evaluate", "deploy")),
)

if __name__ == "__main__":
    for module in MODULES:
        import_module(module)
    main()
