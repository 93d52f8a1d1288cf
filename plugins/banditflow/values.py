"""Convert Python's, NumPy's and pandas' values to JSON's, without importing either library.

The client and the readers of tables share this, so that a value is the same feature wherever it comes from.
"""

import json
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from banditflow.errors import BanditflowError

SCALARS = frozenset({str, int, float, bool, type(None)})
_KEY_TYPES, _NAME_TYPES = frozenset({str}), frozenset({str, int})
MAX_NESTING = 100
EXACT_FLOATS = 2**53  # a float holds every integer below this


class BadValueError(BanditflowError, ValueError):
    """A value cannot be sent or logged as JSON."""


def as_plain(value: Any, depth: int = 0) -> Any:
    """Return a value as JSON holds it: times as ISO 8601, durations as seconds, bytes as hexadecimal."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    depth += 1
    if depth > MAX_NESTING:
        raise BadValueError(
            f"A value is nested over {MAX_NESTING} deep, or holds itself. Send a flatter one."
        )
    if type(value) is dict and _KEY_TYPES.issuperset(map(type, value)) and are_scalars(value.values()):
        return value.copy()
    if type(value) is list and are_scalars(value):
        return value.copy()
    if isinstance(value, Mapping):
        return _as_object(value.items(), depth)
    if _is_from_pandas(value):
        return _from_pandas(value, depth)
    if isinstance(value, list | tuple):
        return [item if type(item) in SCALARS else as_plain(item, depth) for item in value]
    if hasattr(value, "tolist"):
        return as_plain(_in_python_units(value).tolist(), depth)
    return _as_scalar(value)


def as_name(value: Any) -> Any:
    """Return an id or an action, mending what pandas does to them: 7.0 becomes 7, and NaN None."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, Enum):
        return as_name(value.value)
    if isinstance(value, Decimal) and value.is_finite() and value == value.to_integral_value():
        return int(value)  # as a float, a long id would be rounded
    value = as_plain(value)
    if isinstance(value, float) and value.is_integer():
        if abs(value) >= EXACT_FLOATS:
            raise BadValueError(f"The id {value} has been rounded. Keep long ids as text or integers.")
        return int(value)
    return None if value != value else value  # only NaN differs from itself


def as_names(values: Any) -> Any:
    """Return ids or actions as a list. A pandas column counts by its values, whatever its index."""
    if values is None:
        return None
    if type(values) is list and _NAME_TYPES.issuperset(map(type, values)):
        return values.copy()
    if isinstance(values, Set) and not hasattr(values, "mapping"):  # a dictionary's keys have an order
        values = sorted(values, key=str)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return as_plain(values)
    return list(map(as_name, values))


def as_unit(unit_id: object) -> str:
    """Return a `unit_id` in the one spelling under which it holds a sticky action."""
    # An accent has two forms, and a table's cells are read without the spaces around them.
    return unicodedata.normalize("NFC", str(unit_id)).strip()


def as_observation(value: Any) -> Any:
    """Return an observation as JSON holds it. A table of one row stands for that row."""
    if not _is_frame(value):
        return as_plain(value)
    if len(value) != 1:
        raise BadValueError(f"observation is a table of {len(value):,} rows. Give one row.")
    return as_plain(value)[0]


def as_action_features(value: Any) -> Any:
    """Return the features of actions. A pandas index that has a name, or holds text, names the actions."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return _as_object(((as_name(action), features) for action, features in value.items()), depth=1)
    if not (_is_from_pandas(value) and hasattr(value, "iloc")):
        return as_plain(value)
    rows = as_plain(value if _is_frame(value) else value.tolist())
    if value.index.name is None and not all(isinstance(label, str) for label in value.index):
        return rows
    return _as_object(zip(map(as_name, value.index), rows, strict=True), depth=1)


def are_scalars(values: Iterable[Any]) -> bool:
    """Return whether all values are text, numbers, booleans or None."""
    return SCALARS.issuperset(map(type, values))


def _as_scalar(value: Any) -> Any:
    if isinstance(value, datetime):
        return datetime.isoformat(value).replace("+00:00", "Z")  # pandas' method would add nanoseconds
    if isinstance(value, date | time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return timedelta.total_seconds(value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, UUID):
        return str(value)
    raise BadValueError(f"{reprlib.repr(value)} cannot be sent: use numbers, text, lists and dictionaries.")


def _as_object(pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[str, Any]:
    by_name = {}
    for key, value in pairs:
        if not isinstance(name := as_plain(key, depth), str):
            if isinstance(name, list | dict):
                raise BadValueError(f"{reprlib.repr(key)} cannot be a name: use text or a number.")
            name = json.dumps(name)
        if name in by_name:
            raise BadValueError(f"Two values are named {name[:80]!r}. Rename one.")
        by_name[name] = value if type(value) in SCALARS else as_plain(value, depth)
    return by_name


def _in_python_units(value: Any) -> Any:
    """Cast the NumPy types that `tolist` mishandles: nanosecond times, and long doubles."""
    dtype = str(getattr(value, "dtype", ""))
    if dtype.endswith("64[ns]"):
        return value.astype(dtype.replace("[ns]", "[us]"))
    return value.astype(float) if dtype == "float128" else value


def _is_from_pandas(value: Any) -> bool:
    return any(cls.__module__.partition(".")[0] == "pandas" for cls in type(value).__mro__)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "itertuples")


def _from_pandas(value: Any, depth: int) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if _is_frame(value):
        return [_as_row(list(value.columns), row, depth) for row in value.itertuples(index=False, name=None)]
    if isinstance(value, tuple):
        return _from_itertuples(value, depth)
    if hasattr(value, "iloc"):
        return _as_row(list(value.index), value.tolist(), depth)
    if hasattr(value, "tolist"):
        return as_plain(value.tolist(), depth)
    # Periods and intervals, as pandas writes them into a CSV file.
    return _as_scalar(value) if isinstance(value, datetime | timedelta) else str(value)


def _as_row(names: list[Any], values: Iterable[Any], depth: int) -> Any:
    if names == list(range(len(names))):
        return as_plain(list(values), depth)
    return _as_object(zip(names, values, strict=True), depth)


def _from_itertuples(row: Any, depth: int) -> Any:
    by_column = row._asdict()
    if row._fields[:1] == ("Index",):  # the row's label, which is no feature
        del by_column["Index"]
    renamed = [name for name in by_column if name.startswith("_")]
    if renamed and len(renamed) < len(by_column):
        raise BadValueError(
            f"itertuples has renamed a column to {renamed[0]}, so its feature would not be recognised. "
            'Take the rows from to_dict("records").'
        )
    return as_plain(list(by_column.values()) if renamed else by_column, depth)


def too_deep(container: Any, depth: int) -> bool:
    """Return whether a list or a dictionary is nested more than `depth` levels deep."""
    values = container.values() if isinstance(container, dict) else container
    return any(
        depth == 1 or too_deep(value, depth - 1) for value in values if isinstance(value, (list, dict))
    )
