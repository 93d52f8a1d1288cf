"""Read a whole column: its usual cells with Arrow's kernels, and the others one by one.

Each kernel gives what `cells.py` and `dates.py` would, or null for a cell that it leaves to them. Kernels are
several times quicker, and tests/tables/test_cells.py holds the two ways to the same results.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.schema import MAX_NAME, MAX_REWARD
from banditflow.storage.arrays import JSON, Values, only_where, replace_rows, rows_where, to_array, to_values
from banditflow.tables.cells import ERROR_VALUES, MISSING

_MARKERS = "|".join(map(re.escape, sorted(MISSING)))
_KEYWORDS = "|".join(map(re.escape, sorted({*MISSING, *ERROR_VALUES, "true", "false"})))
_ISO_TIME = r"^\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?"
_OFFSET = r"(Z|[+-](0\d|1[0-4])(:?[0-5]\d)?)"
_USUAL_SECONDS = (1e9, 4e9)  # 2001 to 2096
_QUARTER_HOUR_MICROSECONDS = 900 * 10**6


class ReadColumn(NamedTuple):
    """A column's values, and by row, why a cell could not be read and what it held."""

    array: pa.Array
    errors: dict[int, tuple[str, Any]]


def read_column(
    cells: Values,
    read: Callable[[Any], Any],
    read_vectorized: Callable[[pa.Array], pa.Array | None] = lambda _: None,
) -> ReadColumn:
    """Apply `read`, which may raise ValueError, to each filled cell.

    `read_vectorized` is a quicker way to the same result for the usual cells, and gives null for the rest.
    """
    if isinstance(cells, list):
        return _read_values(cells, read)
    try:
        encoded = cells.dictionary_encode()
        distinct, codes = encoded.dictionary, encoded.indices
    except pa.ArrowNotImplementedError:  # nested values have no hash
        distinct, codes = cells, pa.array(np.arange(len(cells)))
    usual = read_vectorized(distinct)
    usual = pa.nulls(len(distinct), pa.float64()) if usual is None else usual
    rest = rows_where(usual.is_null())
    others, errors = _read_values(to_values(distinct.take(rest)), read)
    array = replace_rows(usual, rest, others).take(codes)
    if not errors:
        return ReadColumn(array, {})
    by_code = {int(rest[position]): error for position, error in errors.items()}
    return ReadColumn(
        array, {row: by_code[code] for row, code in enumerate(codes.to_pylist()) if code in by_code}
    )


def _read_values(values: list[Any], read: Callable[[Any], Any]) -> ReadColumn:
    results, errors = [], {}
    for row, value in enumerate(values):
        try:
            results.append(None if value is None else read(value))
        except ValueError as error:
            results.append(None)
            errors[row] = str(error), value
    return ReadColumn(to_array(results), errors)


def names(cells: pa.Array) -> pa.Array | None:
    """Read ids and actions."""
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.string())
    if cells.type != pa.string():
        return None
    needs_check = pc.match_substring_regex(cells, rf"(?i)^(?:(?:{_MARKERS})$|-?\d+[.,]\d)")
    return only_where(pc.and_not(pc.less_equal(pc.binary_length(cells), MAX_NAME), needs_check), cells)


def numbers(cells: pa.Array, separator: str) -> pa.Array | None:
    """Read numbers within the limit for rewards."""
    if cells.type == pa.string():
        is_simple = pc.match_substring_regex(cells, r"^-?(0|[1-9]\d{0,13})(\.\d+)?$")
        if separator != ",":  # 1.200 may be over a thousand
            is_simple = pc.and_not(is_simple, pc.match_substring_regex(cells, r"^-?[1-9]\d{0,2}\.\d{3}$"))
        return only_where(is_simple, cells).cast(pa.float64())
    if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        return None
    floats = cells.cast(pa.float64(), safe=False)
    return only_where(pc.less_equal(pc.abs(floats), MAX_REWARD), floats)


def text_features(cells: pa.Array, separator: str) -> pa.Array | None:
    """Read a CSV column's numbers, or its categories if most cells are no numbers."""
    floats = numbers(cells, separator)
    if floats is not None and 2 * floats.null_count <= len(cells):
        return floats
    is_no_number = pc.match_substring_regex(cells, r"^([A-Za-z]|\d.*[A-DF-Za-df-z:]|\d+-)")
    return only_where(
        pc.and_not(is_no_number, pc.match_substring_regex(cells, f"(?i)^({_KEYWORDS})$")), cells
    )


def typed_features(cells: pa.Array) -> pa.Array | None:
    """Read a Parquet column's text that is no JSON, or its lists of numbers."""
    if cells.type == pa.string():
        return only_where(pc.match_substring_regex(cells, r"^(\w|[^\[{]*$)"), cells)
    is_list = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and cells.type.value_type in (pa.float32(), pa.float64(), pa.int32(), pa.int64()):
        is_full = not cells.null_count and not cells.flatten().null_count  # NumPy is far quicker for these
        arrays = cells.to_numpy(zero_copy_only=False) if is_full else ()
        lists = to_array([array.tolist() for array in arrays] or cells.to_pylist())
        return lists if lists.type == JSON else None
    return None


def times(cells: pa.Array, zone: str | None) -> pa.Array | None:
    """Read times as epoch seconds. Without a `zone`, a time that names none stays ISO text."""
    moments = cells if pa.types.is_timestamp(cells.type) else _as_timestamps(cells)
    if moments is None or not (moments.type.tz or zone in (None, "UTC")):
        return None
    moments = moments.cast(pa.timestamp("us", moments.type.tz), safe=False)
    microseconds = moments.cast(pa.int64()).fill_null(0).to_numpy()
    seconds = microseconds / 1e6
    # A full quarter of an hour may be midnight in some zone, and so stand for a date.
    is_usual = (microseconds % _QUARTER_HOUR_MICROSECONDS != 0) & (seconds == seconds.clip(*_USUAL_SECONDS))
    if moments.type.tz or zone:
        return pa.array(np.round(seconds * 1000) / 1000, mask=~is_usual)
    texts = only_where(pa.array(is_usual), moments).cast(pa.string())
    return pc.replace_substring(pc.replace_substring(texts, " ", "T"), ".000000", "")


def _as_timestamps(cells: pa.Array) -> pa.Array | None:
    """Parse ISO 8601, Unix seconds or Unix milliseconds."""
    for ending, zone in ((f"{_OFFSET}$", "UTC"), ("$", None)) if cells.type == pa.string() else ():
        is_iso = pc.match_substring_regex(cells, _ISO_TIME + ending)
        if 2 * is_iso.true_count > len(cells):
            try:
                return only_where(is_iso, cells).cast(pa.timestamp("us", zone))
            except pa.ArrowInvalid:  # a day that the calendar lacks
                return None
    if (floats := numbers(cells, ",")) is None:
        return None
    counts = floats.fill_null(0).to_numpy()
    milliseconds = np.round(np.where(counts < _USUAL_SECONDS[1], counts * 1000, counts)).clip(0, 1e13)
    return pa.array(milliseconds.astype(np.int64) * 1000, pa.timestamp("us", "UTC"))
