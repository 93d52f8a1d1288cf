"""The `sticky` section."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from banditflow.config.aws import TableName
from banditflow.config.section import Section, SectionError
from banditflow.times import Duration, show_duration


class Sticky(Section):
    """For how long a unit keeps its action, and where. By default, in a SQLite file in the store's folder."""

    _main_key = "duration"

    duration: Annotated[Duration, Field(ge=timedelta(seconds=1))]
    """For how long after its decision a unit keeps its action. A change also applies to earlier decisions."""
    postgres: str | None = None
    """The id of Airflow's connection to PostgreSQL. Outside Airflow, give its address in the environment
    variable `AIRFLOW_CONN_` plus that id in capitals."""
    dynamodb: TableName | None = None
    """The name of [a DynamoDB table](price-test.md#several-machines) in which to keep the actions."""

    @field_validator("duration", mode="before")
    @classmethod
    def _has_a_unit(cls, duration: object) -> object:
        if str(duration).strip().replace(".", "", 1).isdigit():  # elsewhere, that means seconds
            raise ValueError(f"say in which unit, as in {duration}d for days")
        return duration

    @field_serializer("duration", when_used="json")
    def _with_its_unit(self, duration: timedelta) -> str:
        return show_duration(duration)

    @model_validator(mode="after")
    def _one_database_without_secrets(self) -> Self:
        if self.postgres is not None and not self.postgres.replace("-", "_").replace(".", "_").isidentifier():
            raise SectionError("postgres must be the id of a connection. Keep its address out of this file")
        if self.postgres and self.dynamodb:
            raise SectionError("postgres and dynamodb both say where to keep the actions: keep one")
        return self

    @property
    def is_remote(self) -> bool:
        """Whether the database is one that several machines share."""
        return bool(self.postgres or self.dynamodb)

    def check(self, store: str, retention: timedelta | None, *, has_endpoint: bool) -> None:
        """Raise ValueError if the section does not fit these settings of its experiment."""
        duration = show_duration(self.duration)
        if has_endpoint and not self.dynamodb:
            raise ValueError(
                f"with aws.endpoint, sticky needs DynamoDB: write {{duration: {duration}, dynamodb: TABLE}}"
            )
        if "://" in store and not self.is_remote:
            raise ValueError(
                "store is a bucket, so sticky needs a database that all machines share: "
                f"write {{duration: {duration}, postgres: CONNECTION}}, or dynamodb: TABLE"
            )
        if retention is not None and retention < self.duration:
            raise ValueError(
                f"retention is {show_duration(retention)}, but sticky keeps actions for {duration}. Raise it"
            )
