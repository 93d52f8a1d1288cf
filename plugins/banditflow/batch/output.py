"""The rows of a batch's output, and the file formats that they are written in."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.serving.log_lines import LineColumns
from banditflow.storage.arrays import JSON, as_bytes, as_json, rows_where, to_json_objects, to_json_texts
from banditflow.tables.cells import as_number

SUFFIXES = (".csv", ".jsonl", ".parquet")
LINE_FIELDS = ("event_id", "unit_id", "action", "action_prob", "model_id", "slate")  # that the output needs
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
# A base64url id. Without brackets, quotes or bars, a spreadsheet can call nothing and reach no other file.
_HARMLESS = re.compile(r"-[\w.-]*=*", re.ASCII)
_SCHEMA = pa.schema(
    {
        "event_id": pa.string(),
        "unit_id": pa.string(),
        "slot": pa.int32(),
        "action": pa.string(),
        "action_prob": pa.float64(),
        "model_id": pa.string(),
        "is_number": pa.bool_(),  # whether the action is one, which only JSON can say
    }
)


def output_schema(*, has_slots: bool) -> pa.Schema:
    """Return the columns of a batch's output."""
    left_out = ("is_number",) if has_slots else ("is_number", "slot")
    return pa.schema(field for field in _SCHEMA if field.name not in left_out)


def output_rows(lines: LineColumns) -> pa.Table:
    """Return a row for each line, or for each place of its slate."""
    rows, actions, probabilities = np.arange(len(lines["event_id"])), lines["action"], lines["action_prob"]
    if any(lines["slate"]):
        slates = [
            slate or [{"action": action, "action_prob": probability}]
            for slate, action, probability in zip(lines["slate"], actions, probabilities, strict=True)
        ]
        rows = rows.repeat(list(map(len, slates)))
        actions, probabilities = (
            [place[field] for slate in slates for place in slate] for field in ("action", "action_prob")
        )
    positions = {action: position for position, action in enumerate(set(actions))}
    codes = np.fromiter(map(positions.get, actions), np.intp, len(actions))
    columns = {field: _as_texts(lines[field]).take(rows) for field in ("event_id", "unit_id", "model_id")}
    columns |= {
        "slot": 1 + np.arange(len(rows)) - rows.searchsorted(rows),
        "action": _as_texts(list(positions)).take(codes),
        "action_prob": probabilities,
        "is_number": np.array([type(action) is int for action in positions], bool)[codes],
    }
    return pa.table(columns, _SCHEMA)


def write_rows(partitions: Iterable[pa.Table], schema: pa.Schema, file: Path) -> list[str]:
    """Write a file in the format of its suffix. Return a note for each field that had to be escaped."""
    escaped = Counter[str]()
    if file.suffix == ".parquet":
        with pq.ParquetWriter(file, schema, use_dictionary=["slot", "action", "model_id"]) as writer:
            for rows in partitions:
                writer.write_table(rows.select(schema.names))
        return []
    with file.open("wb") as output:
        if file.suffix == ".csv":
            output.write(",".join(schema.names).encode() + b"\r\n")
        for rows in filter(len, partitions):
            columns = {name: rows[name].combine_chunks() for name in schema.names}
            if file.suffix == ".csv":
                cells = [_csv_cells(name, values, escaped) for name, values in columns.items()]
                output.write(as_bytes(pc.binary_join_element_wise(*cells, ","), "\r\n"))
            else:
                is_number, actions = rows["is_number"].combine_chunks(), columns["action"]
                columns["action"] = JSON.wrap_array(pc.if_else(is_number, actions, to_json_texts(actions)))
                output.write(as_bytes(to_json_objects(columns, len(rows)), "\n"))
    return [
        f"In {count:,} rows, {field} has a leading ', or a spreadsheet would run it as a formula. "
        "A .jsonl or .parquet output has it unchanged."
        for field, count in escaped.items()
    ]


def formula_rows(texts: pa.Array) -> list[int]:
    """Return the rows that a spreadsheet would take for a formula that can do something."""
    rows = rows_where(pc.match_substring_regex(texts, "^[^A-Za-z0-9]"))
    return [
        row
        for row, text in zip(rows.tolist(), texts.take(rows).to_pylist(), strict=True)
        if _FORMULA.match(text) and as_number(text, ",") is None and not _HARMLESS.fullmatch(text)
    ]


def _as_texts(names: Iterable[int | str | None]) -> pa.Array:
    try:
        return pa.array(names, pa.string())
    except pa.ArrowTypeError:
        return pa.array([name if name is None else str(name) for name in names], pa.string())


def _csv_cells(name: str, values: pa.Array, escaped: Counter[str]) -> pa.Array:
    if values.type != pa.string():
        return as_json(values).storage.fill_null("")
    if formulas := formula_rows(values):
        escaped[name] += len(formulas)
        is_formula = np.isin(np.arange(len(values)), formulas)
        values = pc.if_else(is_formula, pc.binary_join_element_wise("'", values, ""), values)
    if (needs_quotes := pc.match_substring_regex(values, '[,"\r\n]')).true_count:
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
        values = pc.if_else(needs_quotes, quoted, values)
    return values.fill_null("")
