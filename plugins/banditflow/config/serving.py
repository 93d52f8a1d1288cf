"""The `serving` and `baseline` sections."""

from datetime import timedelta
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from banditflow.config.section import LocationText, Section
from banditflow.times import Duration


class Baseline(Section):
    """The `baseline` section: how to start from the application's own rule."""

    explore: float = Field(0.1, ge=0.002, le=1)
    """While the rule is live, the share of decisions that is spread evenly over the eligible actions."""
    holdout: float = Field(0, ge=0, lt=1)
    """The share of `unit_id`s that always get the rule, without exploration."""


def _plain_address(url: str) -> str:
    if not url.startswith(("http://", "https://")) or "@" in url or urlsplit(url).port == 0:
        raise ValueError("give an address like http://127.0.0.1:8080, without credentials")
    return url.rstrip("/")


class ServingConfig(Section):
    """The `serving` section."""

    url: Annotated[str, AfterValidator(_plain_address)] | None = None
    """Where the server listens. With it, the DAG waits until a deploy is being served."""
    flush: Duration = timedelta(seconds=5)
    """How often the server writes its buffered log lines to the logs; at least twice in `rewards.grace`."""
    spool: LocationText | None = None
    """A local folder outside the store, for buffered log lines and the last good model. By default one in
    `BANDITFLOW_SPOOLS`, or else in `~/.banditflow/spool`."""
    spool_mb: int = Field(1024, ge=1)
    """The spool's limit in MiB, for all workers together."""
