"""The `serving` and `baseline` sections."""

from datetime import timedelta
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
)

from banditflow.config.section import Place, Section
from banditflow.times import Duration


class Baseline(Section):
    explore: float = Field(0.1, ge=0.002, le=1)
    holdout: float = Field(0, ge=0, lt=1)


def _plain_address(url: str) -> str:
    if not url.startswith(("http://", "https://")) or "@" in url or urlsplit(url).port == 0:
        raise ValueError("give an address like http://127.0.0.1:8080, without credentials")
    return url.rstrip("/")


class Server(Section):
    url: Annotated[str, AfterValidator(_plain_address)] | None = None
    flush: Duration = timedelta(seconds=5)
    spool: Place | None = None
    spool_mb: int = Field(1024, ge=1)
