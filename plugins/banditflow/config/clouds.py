"""The `gcp` and `azure` sections, for a store or logs in gs:// or az://."""

from banditflow.config.section import Section


class Cloud(Section):
    connection: str | None = (
        None  # in Airflow; without one, and outside Airflow, the environment's credentials
    )
