"""The version of the stored format, the base class of what is stored, and how it is read."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from banditflow.errors import DataError
from banditflow.storage.location import RESTORE, Location

FORMAT = 1
MANIFEST = "manifest.json"  # the file that publishes an output
_Stored = TypeVar("_Stored", bound=BaseModel)


class _Versioned(BaseModel):
    format: int


def parse_stored(kind: type[_Stored], raw: bytes, what: object) -> _Stored:
    """Parse a stored record. The format is checked first, since a newer one may look like damage."""
    if "format" in kind.model_fields and (version := _Versioned.model_validate_json(raw).format) > FORMAT:
        raise DataError(f"{what} has format {version}, but this banditflow reads up to {FORMAT}. Upgrade it.")
    return kind.model_validate_json(raw)


def read_stored(kind: type[_Stored], file: Location, advice: str = RESTORE) -> _Stored | None:
    """Return a JSON file's record, or None if it is missing. If it is damaged, raise DataError."""
    try:
        return None if (raw := file.read()) is None else parse_stored(kind, raw, file)
    except ValidationError:
        raise DataError(f"{file} is damaged. {advice}") from None


class Record(BaseModel):
    """Something that the store holds. A field named `text` has what a person or an old release wrote."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)
