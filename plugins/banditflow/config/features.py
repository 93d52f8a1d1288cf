"""The `features` section."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from banditflow.config.section import Section, as_list

Paths = Annotated[
    tuple[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)], ...], BeforeValidator(as_list)
]


class FeatureConfig(Section):
    """How to read fields, by their dotted paths, where the inferred type is wrong."""

    text: Paths = ()
    """Fields to read as free text."""
    ids: Paths = ()
    """Fields to read as ids."""
    tags: Paths = ()
    """Fields to read as sets of tags."""
    numbers: Paths = ()
    """Fields to read as numbers."""
    embeddings: Paths = ()
    """Fields to read as embeddings."""
    times: Paths = ()
    """Fields to read as times."""
    drop: Paths = ()
    """Fields that are taken out before anything is logged, imported or learned. If your application writes
    logs itself, they and their joins keep what it wrote."""

    @property
    def kinds(self) -> dict[str, str]:
        """The declared kind of each path."""
        return {path: kind for kind, paths in self if kind != "drop" for path in paths}

    @property
    def given(self) -> Self | None:
        """This section, or None if it is empty."""
        return self if self.kinds or self.drop else None

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        kinds: dict[str, str] = {}
        for kind, paths in self:
            for path in paths:
                if kinds.setdefault(path, kind) != kind:
                    raise ValueError(f"{path!r} is under both {kinds[path]} and {kind}: keep one")
        return self
