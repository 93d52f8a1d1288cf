"""The base classes of a step's plans and of a job's spec, and their storage."""

import re
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict

from banditflow.errors import DataError
from banditflow.storage.digests import digest
from banditflow.store.ledger.format import read_stored
from banditflow.store.outputs import OUTPUT_ID
from banditflow.store.store import StoreFiles


class Plan(BaseModel):
    """What a step has decided to do. It is named by its content, so a retry can use the same plan."""

    model_config = ConfigDict(frozen=True)
    prefix: ClassVar[str]
    incidental: ClassVar[set[str]] = set()  # fields that do not change the output
    version: int = 1  # raise it when the same inputs come to give another output

    @property
    def id(self) -> str:
        """The prefix and a digest of the fields that are not incidental."""
        return f"{self.prefix}-{digest(self.model_dump(mode='json', exclude=self.incidental))}"


class Spec(Plan):
    """Everything that a job's output depends on."""

    @property
    def inputs(self) -> list[str]:
        """The ids of outputs that the spec names. A job may read these, and a remote one gets no others."""
        ids = re.findall(f'"({OUTPUT_ID})"', self.model_dump_json(exclude=self.incidental))
        return sorted(set(ids))

    @abstractmethod
    def run(self, files: StoreFiles, folder: Path) -> BaseModel:
        """Write the output's files into `folder`, and return its summary."""


AnyPlan = TypeVar("AnyPlan", bound=Plan)


def save_spec(files: StoreFiles, spec: Plan) -> str:
    """Store a spec, and return its path. A spec can be too large for task state or a job's arguments."""
    content = spec.model_dump_json()
    path = f"specs/{spec.prefix}-{digest(content)}.json"
    (files.root / path).create(content.encode())
    return path


def load_spec(files: StoreFiles, kind: type[AnyPlan], path: str) -> AnyPlan:
    """Read a spec that `save_spec` stored."""
    advice = "Clear the run's first task, which plans anew."
    if (spec := read_stored(kind, files.root / path, f"Delete it. {advice}")) is None:
        raise DataError(f"{files.root / path} is missing. {advice}")
    return spec
