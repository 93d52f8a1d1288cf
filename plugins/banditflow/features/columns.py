"""The observations of a table, held as columns."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from banditflow.features.arrays import Features

if TYPE_CHECKING:
    import pyarrow as pa


class FeatureColumns(Sequence[Features]):
    """Flat observations. The encoders read `columns`; any other reader gets a row parsed from its JSON.

    :param columns: By name, every row's number, text or None.
    :param texts: Every row as JSON, as it is logged.
    """

    def __init__(self, columns: dict[str, list[Any]], texts: "pa.StringArray") -> None:
        self.columns, self.texts = columns, texts

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            columns = {name: values[rows] for name, values in self.columns.items()}
            return FeatureColumns(columns, self.texts[rows])
        return from_json(self.texts[rows].as_py())

    def __iter__(self) -> Iterator[Features]:
        return map(from_json, self.texts.to_pylist())

    def has_any(self, paths: Collection[str]) -> bool:
        """Whether a column has one of these paths, or lies under one."""
        parents = tuple(f"{path.casefold()}." for path in paths)
        return any(f"{name.casefold()}.".startswith(parents) for name in self.columns)
