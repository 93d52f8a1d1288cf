"""This module has been merged into airflow.operators.steps."""

from banditflow.airflow.operators.steps import MonitorOperator as MonitorOperator
