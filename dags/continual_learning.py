"""One Airflow DAG for each experiment in include/experiments."""

from pathlib import Path

from banditflow import continual_learning_dags

continual_learning_dags(Path(__file__).parents[1] / "include" / "experiments")
