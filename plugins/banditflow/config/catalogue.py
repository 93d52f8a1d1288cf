"""The `catalogue` section."""

from typing import Annotated, Any

from pydantic import Field, StrictInt

from banditflow.config.section import LocationText, Section

MAX_CONDITION, MAX_LIMITED_COLUMNS = 10_000, 4


class CatalogueConfig(Section):
    """The table of items to choose from."""

    _main_key = "file"

    file: LocationText
    """The table, with a column `id` and the items' features."""
    where: str | None = Field(None, min_length=1, max_length=MAX_CONDITION)
    """A SQL condition on the table's columns, such as `stock > 0`. Only items that meet it are chosen."""
    max_per: dict[str, Annotated[StrictInt, Field(ge=1)]] = Field(
        default_factory=dict, max_length=MAX_LIMITED_COLUMNS
    )
    """By column, how many items of one slate may share a value, such as `{category: 1}`."""

    @property
    def rules(self) -> dict[str, Any]:
        """The keys `where` and `max_per`, as far as they are set."""
        return self.model_dump(exclude={"file"}, exclude_defaults=True)
