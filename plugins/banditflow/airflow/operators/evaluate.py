"""The operator is in steps.py."""

from banditflow.airflow.operators.steps import EvaluateModelOperator as EvaluateModelOperator
