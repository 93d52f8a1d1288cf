"""The `catalogue` section."""

from typing import Any

from pydantic import model_validator

from banditflow.config.section import Place, Section


class CatalogueConfig(Section):
    """The table of items to choose from."""

    file: Place
    """The table, with a column `id` and the items' features."""

    @model_validator(mode="before")
    @classmethod
    def _from_plain_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"file": value}
