"""Remember a store's id and length in Airflow's Variables, so that any worker notices if it is lost."""

from contextlib import suppress
from typing import TYPE_CHECKING

from airflow.sdk import Variable
from pydantic import BaseModel, ValidationError

from banditflow.runtime import cached_property
from banditflow.storage.digests import digest

if TYPE_CHECKING:
    from banditflow.store.store import Store


class _Entry(BaseModel):
    value: str
    accepted_at: int  # when `accept-store` had last run, as of this entry's writing


class VariableMemory:
    """The store's Memory in a task. Files would not do, since a worker's home may last for one task only."""

    holder = "Airflow"

    def __init__(self, store: "Store", *, read_only: bool = False) -> None:
        self._store, self._read_only = store, read_only
        self._prefix = f"banditflow.{store.experiment.name}.{digest(store.experiment.store)[:8]}."

    def read(self, key: str) -> str | None:
        """Return a value, unless `accept-store` has run since. Reading `alerts` does not touch the store."""
        if text := Variable.get(self._prefix + key, None):
            with suppress(ValidationError):  # someone has overwritten it
                entry = _Entry.model_validate_json(text)
                return entry.value if key == "alerts" or entry.accepted_at >= self._accepted_at else None
        return None

    def write(self, key: str, value: str) -> None:
        """Keep a value for later tasks."""
        if not self._read_only:
            entry = _Entry(value=value, accepted_at=0 if key == "alerts" else self._accepted_at)
            about = f"What banditflow knows of {self._store.root}, to notice if that store is lost."
            Variable.set(self._prefix + key, entry.model_dump_json(), about)

    @cached_property
    def _accepted_at(self) -> int:
        from banditflow.store.machine import accepted_at

        return accepted_at(self._store)
