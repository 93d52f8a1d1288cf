"""What all sections share: unknown keys are refused, paths are resolved, and faults are explained."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from banditflow.errors import ConfigError

Share = Annotated[float, Field(ge=0, le=1)]


class SectionError(ValueError):
    """A fault that is shown without the section's values, which may be long or secret."""


class FileSettings(dict[str, Any]):
    """A file's content. `as_written` has its texts with `${NAME}` unfilled, so that errors show no secret."""

    def __init__(self, content: Mapping[str, Any], as_written: Mapping[str, str]) -> None:
        super().__init__(content)
        self.as_written = as_written


def resolve_location(location: str, base: Path) -> str:
    """Return a bucket's address, or a path made absolute from `base`. Raise ValueError if it is neither."""
    if not location.strip():
        raise ValueError("give a folder, or an address like s3://bucket/prefix")
    if re.search(r"^\$|\$\{|\{\{", location):
        raise ValueError("this is a placeholder, not a location; an experiment's file fills in only ${NAME}")
    if "://" in location and not location.startswith("file://"):
        if not re.match(r"(s3|gs|az)://[^/@?]+(/|$)", location) or "?sig=" in location or "&sig=" in location:
            raise ValueError("give a folder, or s3://, gs:// or az://bucket/prefix, without credentials")
        return location.rstrip("/")
    try:
        return str((base / Path(location.removeprefix("file://")).expanduser()).resolve())
    except RuntimeError:
        raise ValueError(
            "there is no such home folder; write ~/ for your own"
            if location.startswith("~")
            else "its links lead in a circle"
        ) from None


def parse_location(location: str, base: Path, name: str) -> str:
    """Resolve the location that a user gave as `name`, or raise a ConfigError."""
    try:
        return resolve_location(location, base)
    except ValueError as error:
        raise ConfigError(f"{name} is {location!r}: {error}.") from None


def nearest(word: object, known: Collection[str]) -> str:
    """Suggest the known word that is closest to a wrong one, or else list them all."""
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"


def _resolve_from_file(location: str, info: ValidationInfo) -> str:
    return resolve_location(location, (info.context or {}).get("base", Path.cwd()))


def _switch_section(value: object, info: ValidationInfo) -> object:
    """In a file, a bare heading switches its section on. In Python, None leaves it off."""
    if value is True or (value is None and info.context):  # only a file is validated with a context
        return {}
    return None if value is False else value


SWITCH = BeforeValidator(_switch_section)  # for a section that `true` and `false` turn on and off


def as_list(value: object) -> Sequence[object]:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple) else [value]


LocationText = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), AfterValidator(_resolve_from_file)
]


class Section(BaseModel):
    """A section of the file. `make docs` copies the text under each field into the docs and the schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    _main_key: ClassVar[str] = ""  # the key that a single value in place of the section stands for

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        if values is None:  # a heading with everything under it commented out
            return {}
        if not isinstance(values, dict):
            return {cls._main_key: values} if cls._main_key and not isinstance(values, cls) else values
        for key, value in values.items():
            if key not in cls.model_fields:
                advice = nearest(key, cls.model_fields)
                raise SectionError(f"unknown key {key!r} (set to {value!r}); {advice}")
        return values

    @classmethod
    def parse(cls, values: object, source: object, context: dict[str, Any] | None = None) -> Self:
        """Validate values, or raise a ConfigError that names their source and each fault."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            as_written = values.as_written if isinstance(values, FileSettings) else {}
            raise ConfigError(f"{source}: {explain(error, as_written)}") from None


def explain(error: ValidationError, as_written: Mapping[str, str] | None = None) -> str:
    """Describe each fault by its key, its value and what to do."""
    faults = error.errors(include_url=False)
    return "; ".join(_explain_fault(fault, as_written or {}) for fault in faults[:10])


def _explain_fault(fault: ErrorDetails, as_written: Mapping[str, str]) -> str:
    parts = [str(part) for part in fault["loc"] if not str(part).startswith("[")]  # pydantic adds those
    key, advice, value = ".".join(parts), fault["msg"].removeprefix("Value error, "), repr(fault["input"])
    for filled, written in as_written.items():
        advice, value = (text.replace(repr(filled), repr(written)) for text in (advice, value))
    if fault["type"] == "missing":
        return f"{key} is missing"
    if not key or isinstance(fault.get("ctx", {}).get("error"), SectionError):
        return f"{key}: {advice}" if key else advice
    if fault["type"] == "model_type":
        advice = "this is a section, with keys of its own"
    if fault["type"] == "string_type" and isinstance(fault["input"], int | float):
        advice = "this is a text, so put it in quotes"
    if not advice[:2].isupper():  # as "YAML" is
        advice = advice[0].lower() + advice[1:]
    return f"{key} is {value[:80]}: {advice}"
