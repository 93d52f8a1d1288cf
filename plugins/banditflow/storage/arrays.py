"""Convert between Arrow columns, Python values and JSON text.

A column that is made here holds float64, int64, bool or string, or else each cell's JSON text.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

JSON = pa.json_()
Values: TypeAlias = pa.Array | list[Any]  # a column's cells; a list where they may be of any type
_ARROW_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}


def rows_where(mask: pa.Array) -> np.ndarray:
    """Return the numbers of the rows in which a mask is true."""
    return np.flatnonzero(mask.fill_null(False).to_numpy(zero_copy_only=False))


def only_where(mask: pa.Array, array: pa.Array) -> pa.Array:
    """Return the array with null wherever the mask is not true."""
    return pc.if_else(mask, array, pa.scalar(None, array.type))


def replace_rows(array: pa.Array, rows: np.ndarray, values: pa.Array) -> pa.Array:
    """Return the array with `values` in these rows. If the types differ, the result holds JSON."""
    if not len(rows):
        return array
    if array.null_count == len(array):
        array = pa.nulls(len(array), values.type)
    elif values.null_count == len(values):
        values = pa.nulls(len(values), array.type)
    elif array.type != values.type:
        array, values = as_json(array), as_json(values)
    positions = np.arange(len(array))
    positions[rows] = len(array) + np.arange(len(rows))
    return pa.concat_arrays([array, values]).take(positions)


def to_array(values: Sequence[Any]) -> pa.Array:
    """Return JSON's values as a column. NaN and infinity become null."""
    kinds = set(map(type, values)) - {type(None)} or {float}
    if len(kinds) == 1 and (arrow_type := _ARROW_TYPES.get(kinds.pop())):
        with suppress(OverflowError):  # an integer of over 64 bits
            array = pa.array(values, arrow_type)
            return only_where(pc.is_finite(array), array) if arrow_type == pa.float64() else array
    texts = pa.array([to_json(value, inf_nan_mode="null") for value in values], pa.string())
    return JSON.wrap_array(only_where(pc.not_equal(texts, "null"), texts))


def objects_to_columns(objects: Sequence[dict[str, Any] | None]) -> dict[str, pa.Array]:
    """Return a column for each key that any of the objects has."""
    filled = [members or {} for members in objects]
    names = dict.fromkeys(name for members in filled for name in members)
    return {name: to_array([members.get(name) for members in filled]) for name in names}


def append_values(
    columns: dict[str, list[Any]], length: int, more: Mapping[str, pa.Array], rows: int
) -> None:
    """Add `rows` rows to lists of this `length`. Where either side lacks a column, it is filled with None."""
    for name, array in more.items():
        columns.setdefault(name, [None] * length).extend(to_values(array))
    for name in columns.keys() - more.keys():
        columns[name] += [None] * rows


def to_values(array: Values) -> list[Any]:
    """Return a column as Python's values, with None for null."""
    if isinstance(array, list):
        return array
    if array.type == JSON:
        return [None if text is None else from_json(text) for text in array.storage.to_pylist()]
    return list(array.to_pylist(maps_as_pydicts="lossy" if "map<" in str(array.type) else None))


def as_json(array: pa.Array) -> pa.Array:
    """Return a column as one of JSON, whose nulls stay null."""
    return JSON.wrap_array(only_where(array.is_valid(), to_json_texts(array)))


def as_bytes(texts: pa.Array, ending: str = "") -> memoryview:
    """Return texts end to end, each followed by `ending`."""
    if ending:
        texts = pc.binary_join_element_wise(texts, "", ending)
    if not len(texts):
        return memoryview(b"")
    _, offsets, content = texts.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]]
    return memoryview(content or b"")[start:end]


def to_json_texts(array: pa.Array) -> pa.Array:
    """Return each value's JSON text, exactly as pydantic writes it."""
    if array.type == JSON:
        texts = array.storage
    elif array.type == pa.string():
        texts = pc.binary_join_element_wise('"', array, '"', "")
        codes = np.frombuffer(as_bytes(array), np.uint8)  # a look at all bytes is far quicker than the regex
        if ((codes < ord(" ")) | (codes == ord('"')) | (codes == ord("\\"))).any():
            escaped = rows_where(pc.match_substring_regex(array, r'["\\\x00-\x1f]'))
            quoted = [to_json(text) for text in array.take(escaped).to_pylist()]
            texts = replace_rows(texts, escaped, pa.array(quoted, pa.string()))
    elif array.type == pa.float64():  # Arrow spells floats otherwise
        encoded = array.dictionary_encode()
        listed = to_json(encoded.dictionary.to_numpy().tolist(), inf_nan_mode="null")[1:-1]
        texts = pc.split_pattern(pa.array([listed], pa.string()), ",").values.take(encoded.indices)
    else:
        texts = array.cast(pa.string())
    return texts.fill_null("null")


def to_json_objects(
    columns: Mapping[str, pa.Array], rows: int, *, with_nulls: bool | Collection[str] = True
) -> pa.Array:
    """Return each row as the text of a JSON object. `with_nulls` may name the keys that keep their nulls.

    A column of one value stands for that value in every row.
    """
    pieces: list[Any] = [""]  # texts for all rows, and between them columns
    for name, array in columns.items():
        keeps_nulls = with_nulls if isinstance(with_nulls, bool) else name in with_nulls
        key, is_empty = f",{to_json(name).decode()}:", array.null_count == len(array)
        if is_empty or len(array) == 1:
            if keeps_nulls or not is_empty:
                pieces[-1] += key + ("null" if is_empty else to_json_texts(array)[0].as_py())
        elif keeps_nulls or not array.null_count:
            pieces[-1] += key
            pieces += [to_json_texts(array), ""]
        else:
            member = pc.binary_join_element_wise(key, to_json_texts(array), "")
            pieces += [pc.if_else(array.is_valid(), member, ""), ""]
    if len(pieces) == 1:
        return pa.repeat("{" + pieces[0][1:] + "}", rows)
    if pieces[0]:
        return pc.binary_join_element_wise("{" + pieces[0][1:], *pieces[1:-1], pieces[-1] + "}", "")
    members = pc.utf8_ltrim(pc.binary_join_element_wise(*pieces, ""), ",")
    return pc.binary_join_element_wise("{", members, "}", "")
