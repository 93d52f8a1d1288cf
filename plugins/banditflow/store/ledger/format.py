"""The version of the stored format, and the base class of what is stored."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from banditflow.errors import DataError

FORMAT = 1
MANIFEST = "manifest.json"  # the file that publishes an output
_Stored = TypeVar("_Stored", bound=BaseModel)


class _Versioned(BaseModel):
    format: int


def parse_stored(kind: type[_Stored], raw: bytes, what: object) -> _Stored:
    """Parse a stored record. The format is checked first, since a newer one may look like damage."""
    if (version := _Versioned.model_validate_json(raw).format) > FORMAT:
        raise DataError(f"{what} has format {version}, but this banditflow reads up to {FORMAT}. Upgrade it.")
    return kind.model_validate_json(raw)


class Record(BaseModel):
    """Something that the store holds. A field named `text` has what a person or an old release wrote."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)
