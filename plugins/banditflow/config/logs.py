"""The `logs` and `join` sections."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from banditflow.config.section import Places, Section, as_list, nearest
from banditflow.errors import ConfigError
from banditflow.schema import FIELDS
from banditflow.times import Duration


def _known_fields(columns: dict[str, str]) -> dict[str, str]:
    for field in columns.keys() - set(FIELDS):
        raise ValueError(f"{field!r} is no field; {nearest(field, FIELDS)}")
    return columns


def parse_columns(columns: Mapping[str, str], name: str) -> dict[str, str]:
    try:
        return _known_fields(dict(columns))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


class Tables(Section):
    """How to read log files that are CSV or Parquet."""

    decisions: Annotated[dict[str, str], AfterValidator(_known_fields)] = Field(default_factory=dict)
    rewards: Annotated[dict[str, str], AfterValidator(_known_fields)] = Field(default_factory=dict)
    features: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()


class Logs(Section):
    decisions: Places = ()
    rewards: Places = ()
    tables: Tables = Tables()


class Joining(Section):
    horizon: Duration = timedelta(hours=24)
    lookback: Duration = timedelta(minutes=15)
    memory_mb: int = Field(1024, ge=256)
