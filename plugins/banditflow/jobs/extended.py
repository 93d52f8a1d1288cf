"""Fields that a spec has gained since a release."""

from typing import Any, ClassVar

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer


class Extended(BaseModel):
    """They are not written while empty, so that a retry finds an older release's spec under its old id."""

    added: ClassVar[set[str]]

    @model_serializer(mode="wrap")
    def _without_empty_additions(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value or name not in self.added}
