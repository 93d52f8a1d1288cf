"""Apply a catalogue's `where` and `max_per` to its columns.

`where` is the user's SQL. It runs in a DuckDB of its own, which can reach no file, network or extension.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np
import pyarrow as pa

from banditflow.config.catalogue import CatalogueConfig
from banditflow.config.section import nearest
from banditflow.errors import DataError
from banditflow.features.arrays import Mask
from banditflow.learners.items import ItemRules, ValueCodes
from banditflow.tables.cells import MISSING, as_number
from banditflow.tables.names import name_key

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SANDBOX: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "1GB",
    "threads": 1,
    "lock_configuration": True,
}
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_VOLATILE_FUNCTIONS = """
SELECT function_name FROM duckdb_functions()
WHERE stability <> 'CONSISTENT'
    OR function_name IN ('current_localtime', 'current_localtimestamp', 'ago', 'age')
"""


class RuleChecker:
    """Checks the rules of one catalogue. `columns` has the name_key of each column that they need."""

    def __init__(self, config: CatalogueConfig) -> None:
        self._config = config
        nodes = self._condition_nodes() if config.where else []
        self._in_condition = _columns(nodes)
        self._texts_in_condition = {node["text"] for node in nodes if node.get("kind") == "STRING"} - {""}
        self.columns = {name_key(name) for name in (*self._in_condition, *config.max_per)}

    def apply(self, values: Mapping[str, list[Any]], header: list[str]) -> ItemRules:
        """Return what the rules say of every item. `values` has the columns by name_key, with `id`."""
        count = len(values["id"])
        eligible = self._eligible(values, header) if self._config.where else np.ones(count, bool)
        codes = np.zeros((len(self._config.max_per), count), np.uint32)
        for row, name in enumerate(sorted(self._config.max_per)):
            if name_key(name) not in values:
                raise DataError(
                    f"catalogue.max_per names {name!r}, which is no column of {self._config.file}; "
                    f"{nearest(name, header[:50])}"
                )
            codes[row] = self._codes(name, values[name_key(name)])
        return ItemRules(self._config.rules, eligible, codes)

    def _condition_nodes(self) -> list[dict[str, Any]]:
        """Return the parsed condition. Refuse what is more than a condition on an item's columns."""
        import duckdb

        with duckdb.connect(config=_SANDBOX) as database:
            try:
                duckdb.SQLExpression(self._config.where or "")  # one expression, and nothing after it
                nodes = list(_nodes(self._parsed(database)))
            except (duckdb.Error, RecursionError) as error:
                raise self._error(_reason(error), "Write one SQL condition, such as stock > 0.") from None
        if any(node.get("class") in ("SUBQUERY", "STAR") for node in nodes):
            raise self._error("it has a subquery or a *", "Name the catalogue's columns alone.")
        functions = {node["function_name"].lower() for node in nodes if "function_name" in node}
        if volatile := (functions and functions & _volatile_functions()) | (_columns(nodes) & _CLOCKS):
            raise self._error(
                f"{min(volatile)} changes by itself, but the condition is checked only when the file changes",
                "Write the result into a column of the file.",
            )
        return nodes

    def _parsed(self, database: "DuckDBPyConnection") -> Any:
        [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [self._query]).fetchall()
        if (parsed := json.loads(tree))["error"] or len(parsed["statements"]) != 1:
            raise self._error("it is more than a condition", "Write one, such as stock > 0.")
        return parsed

    @property
    def _query(self) -> str:
        return f"SELECT coalesce(CAST((\n{self._config.where}\n) AS BOOLEAN), false) FROM items"

    def _eligible(self, values: Mapping[str, list[Any]], header: list[str]) -> Mask:
        import duckdb

        self._require_comparable(values)
        names = [name for name in {"id", *self._in_condition} if name_key(name) in values]
        with duckdb.connect(config=_SANDBOX) as database:
            database.register("items", pa.table({name: _as_array(values[name_key(name)]) for name in names}))
            try:
                [eligible] = database.execute(self._query).fetchnumpy().values()
            except duckdb.Error as error:
                advice = f"The columns of {self._config.file} are {', '.join(header)[:300]}."
                is_about_text = isinstance(error, duckdb.ConversionException) or "VARCHAR" in _reason(error)
                if is_about_text and (examples := ", ".join(self._first_texts(values))):
                    advice = (
                        f"A column that has any text is text, as are ids and dates: {examples}. "
                        "Correct the file, or convert the column, as in TRY_CAST(stock AS DOUBLE)."
                    )
                raise self._error(_reason(error), advice) from None
        if len(eligible) != len(values["id"]):
            raise self._error("it does not give one answer for every item", "Write one like stock > 0.")
        return np.asarray(eligible, bool)

    def _require_comparable(self, values: Mapping[str, list[Any]]) -> None:
        """Refuse a quoted text that would match no cell, since such cells were read as something else."""
        columns = [values.get(name_key(name), []) for name in self._in_condition]
        for text in sorted(self._texts_in_condition):
            number = as_number(text, ",")
            is_respelled = number is not None and _as_text(number) != text
            if not (is_respelled or text.lower() in MISSING) or any(text in cells for cells in columns):
                continue
            advice = "Spell the code otherwise in the file, or use Parquet, which keeps text as it is."
            if number is None and any(None in cells for cells in columns):
                raise self._error(f"a cell with {text!r} is read as missing", f"Test IS NULL. {advice}")
            is_mixed = (number in cells and str in map(type, cells) for cells in columns)
            if is_respelled and any(is_mixed):
                raise self._error(f"a cell with {text!r} is read as the number {_as_text(number)}", advice)

    def _first_texts(self, values: Mapping[str, list[Any]]) -> Iterator[str]:
        """Describe the first text in each of the condition's columns, so that a stray one can be found."""
        for name in sorted(self._in_condition):
            for item, value in zip(values["id"], values.get(name_key(name), ()), strict=False):
                if isinstance(value, str):
                    yield f"{name} is {value[:80]!r} for the item {item[:80]!r}"
                    break

    def _codes(self, name: str, values: list[Any]) -> ValueCodes:
        try:
            distinct = set(values) - {None, ""}
        except TypeError:
            raise DataError(
                f"catalogue.max_per names {name!r}, which holds arrays or objects in {self._config.file}. "
                "Name a column with one value for an item."
            ) from None
        codes = {value: crc32(_as_text(value).encode()) or 1 for value in distinct}
        return np.array([codes.get(value, 0) for value in values], np.uint32)

    def _error(self, problem: str, advice: str) -> DataError:
        return DataError(f"catalogue.where is {(self._config.where or '')[:200]!r}: {problem}. {advice}")


@cache
def _volatile_functions() -> set[str]:
    import duckdb

    with duckdb.connect(config=_SANDBOX) as database:
        return _CLOCKS | {name for (name,) in database.execute(_VOLATILE_FUNCTIONS).fetchall()}


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in a parsed query."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _nodes(child)


def _columns(nodes: list[dict[str, Any]]) -> set[str]:
    return {node["column_names"][0].lower() for node in nodes if node.get("class") == "COLUMN_REF"}


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".!")


def _as_array(values: list[Any]) -> pa.Array:
    """Return a column for SQL. One that mixes types is text."""
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array([None if value is None else _as_text(value) for value in values], pa.string())


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
