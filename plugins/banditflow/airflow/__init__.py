"""Operators, sensors and the DAG builder. They connect the steps to Airflow, and add no logic of their own.

Anything heavy is imported when a task runs, so that parsing a DAG stays quick.
"""
