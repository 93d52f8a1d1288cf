"""How Airflow discovers the package as a plugin."""

from airflow.plugins_manager import AirflowPlugin


class BanditflowPlugin(AirflowPlugin):
    name = "banditflow"
