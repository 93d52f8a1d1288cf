"""The `logs` and `join` sections, and the format in which logs are read."""

import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, PrivateAttr, Tag

from banditflow.config.features import FeatureConfig
from banditflow.config.loading import read_sql
from banditflow.config.section import LocationText, Section, as_list, nearest
from banditflow.errors import ConfigError
from banditflow.schema import FIELDS, Role
from banditflow.times import Duration, Zones

_UNBOUNDED = "bound the rows by time, as in: where at >= :start and at < :end"


def _known_fields(columns: dict[str, str]) -> dict[str, str]:
    if unknown := columns.keys() - set(FIELDS):
        field = unknown.pop()
        raise ValueError(f"{field!r} is no field; {nearest(field, FIELDS)}")
    return columns


def parse_columns(columns: Mapping[str, str], name: str) -> dict[str, str]:
    """Return a mapping from fields to columns, or raise, naming the option `name`, if a field is unknown."""
    try:
        return _known_fields(dict(columns))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


class Tables(Section):
    """How to read log files that are tables with your own column names."""

    decisions: Annotated[dict[str, str], AfterValidator(_known_fields)] = Field(default_factory=dict)
    """Your column for each field of a decision, in [logs that are
    tables](importing.md#tables-as-log-locations)."""
    rewards: Annotated[dict[str, str], AfterValidator(_known_fields)] = Field(default_factory=dict)
    """Your column for each field of a reward. `reward: -cost` reads a cost."""
    features: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The feature columns; `*` is a wildcard. By default, all other columns."""


class Query(Section):
    """A SQL query whose rows are log lines."""

    connection: str = Field(min_length=1)
    """For a query: the id of Airflow's connection to the database."""
    sql: str = Field(min_length=1)
    """For a query: a `select` whose rows are bounded by `:start` and `:end`, or the path of a `.sql` file."""
    # Apart from `sql`, which names the folder of the stored rows and must not change with the checkout.
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    def model_post_init(self, context: Any, /) -> None:
        self._folder = (context or {}).get("base", self._folder)

    @property
    def file(self) -> Path | None:
        """The file that holds the query, if `sql` names one."""
        return self._folder / self.sql if re.fullmatch(r"[^\n]*\.sql", self.sql) else None

    def text(self) -> str:
        """Return the query, from its file if it has one."""
        return read_sql(self.file) if self.file else self.sql


class SqlTable(Section):
    """A table in a SQL database, and Airflow's connection to it."""

    connection: str = Field(min_length=1)
    table: str = Field(pattern=r"^[^.\x00]+(\.[^.\x00]+){0,2}$")


def _has_time_bounds(sql: str) -> bool:
    return bool(re.search(r":start\b", sql) and re.search(r":end\b", sql))


def _require_time_bounds(query: Query) -> Query:
    if not query.file and not _has_time_bounds(query.sql):  # parsing a DAG reads no file but the YAML
        raise ValueError(_UNBOUNDED)
    return query


def log_sql(query: Query) -> str:
    """Return the text of a query of logs. Raise if its file cannot be used."""
    if not _has_time_bounds(sql := query.text()):
        raise ConfigError(f"{query.file}: {_UNBOUNDED}")
    return sql


_Source = Annotated[
    Annotated[LocationText, Tag("[location]")]
    | Annotated[Query, AfterValidator(_require_time_bounds), Tag("[query]")],
    Discriminator(lambda source: "[query]" if isinstance(source, dict | Query) else "[location]"),
]
_Sources = Annotated[tuple[_Source, ...], BeforeValidator(as_list)]


class LogsConfig(Section):
    """Where the decisions and rewards lie."""

    decisions: _Sources = ()
    """A location or a [query](warehouses.md), or a list. The server writes to the first location. By
    default, `decisions` in the store."""
    rewards: _Sources = ()
    """As `logs.decisions`. By default, `rewards` in the store."""
    tables: Tables = Tables()
    """How to read log files that are tables with your own column names."""

    def locations(self, role: Role) -> list[str]:
        """Return the folders and bucket prefixes that are given for the decisions or the rewards."""
        return [source for source in getattr(self, role) if isinstance(source, str)]

    def queries(self, role: Role) -> list[Query]:
        """Return the queries that are given for the decisions or the rewards."""
        return [source for source in getattr(self, role) if isinstance(source, Query)]


class JoinConfig(Section):
    """How far a join looks, and how much memory it may use."""

    horizon: Duration = timedelta(hours=24)
    """For how long a log file that arrives late still causes its window to be joined again."""
    lookback: Duration = timedelta(minutes=15)
    """How far beyond a window decisions are read, to recognise a retry across its edge. It also allows for
    [slow clocks](logs.md#rules)."""
    memory_mb: int = Field(1024, ge=256)
    """DuckDB's memory in MB, beyond which it spills to the temporary folder."""


class LogFormat(NamedTuple):
    """How to read log files: the columns of tables, the zones of their clocks, and what a reward names."""

    tables: Tables = Tables()
    zones: Zones = ()
    by_unit: bool = False  # a reward may name a unit in place of a decision
    features: FeatureConfig | None = None  # its `ids` and `times`, if it has any

    @property
    def key(self) -> list[Any]:
        """The settings as plain values, to name a cache by."""
        features = [self.features.ids, self.features.times] if self.features else []
        return [self.tables.model_dump(), self.zones, self.by_unit, *features]
