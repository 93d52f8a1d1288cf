"""Athena's SQL on DuckDB, through sqlglot. Functions that the two read differently are defined here."""

import gzip
import io
import json
import re
from datetime import UTC, datetime

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import sqlglot
from sqlglot import exp

_MACROS = r"""
CREATE MACRO to_utf8(text VARCHAR) AS encode(text), (bytes BLOB) AS bytes;
CREATE MACRO normalize(text) AS nfc_normalize(text);
CREATE MACRO size_of(text VARCHAR) AS length(text), (bytes BLOB) AS octet_length(bytes);
CREATE MACRO scalar_at(doc, path) AS
    CASE WHEN json_type(doc, path) NOT IN ('ARRAY', 'OBJECT') THEN json_extract_string(doc, path) END;
CREATE MACRO checksum(value) AS encode(sum(hash(value))::VARCHAR);
CREATE MACRO total(amounts) AS CASE WHEN len(amounts) = 0 THEN 0 ELSE list_sum(amounts) END;
CREATE MACRO from_hex_digits(digits) AS ('0x' || digits)::BIGINT;
"""


def _json_parse(text):
    """As strict as Athena's, and like it sorts keys. It gives NULL where that fails."""
    try:
        return json.dumps(json.loads(text, parse_constant=int), sort_keys=True)
    except ValueError:
        return None


def _seconds(text):
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return moment.replace(
        tzinfo=moment.tzinfo or UTC, microsecond=moment.microsecond // 1000 * 1000
    ).timestamp()


def _call(name, *arguments):
    return exp.Anonymous(this=name, expressions=list(arguments))


def _adapted(node):
    match node:
        case exp.Encode():
            return _call("to_utf8", node.this)
        case exp.Decode():
            return _call("from_utf8", node.this)
        case exp.Length():
            return _call("size_of", node.this)
        case exp.ParseJSON():
            return exp.cast(_call("json_parse", node.this), "JSON")
        case exp.JSONExtractScalar():
            return _call("scalar_at", node.this, node.expression)
        case exp.TimeToUnix():
            return _call("seconds", node.this.this)
        case exp.Reduce():
            return _call("total", node.this)
        case exp.Struct():
            return _call("row", *node.expressions)
        case exp.FromBase():
            return _call("from_hex_digits", node.this)
        case exp.Cast() if node.to.this == exp.DataType.Type.JSON and not isinstance(
            node.this, exp.Anonymous
        ):
            return _call("to_json", node.this)
        case exp.Literal() if node.is_string and node.this.startswith("$1"):
            return exp.Literal.string(node.this.replace("$", "\\"))
    return node


def run_on_duckdb(select, job, files):
    tree = sqlglot.parse_one(select, "athena")
    for node in reversed(list(tree.walk())):  # children first
        if (adapted := _adapted(node)) is not node:
            node.replace(adapted)
    rows = [
        {"$path": address, "job": job, "place": place, "line": line}
        for place, address, content in files
        for line in (gzip.decompress(content) if address.endswith(".gz") else content)
        .removeprefix(b"\xef\xbb\xbf")
        .splitlines()
    ]
    schema = pa.schema({"$path": pa.string(), "job": pa.string(), "place": pa.string(), "line": pa.binary()})
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.execute(_MACROS)
        for name, function, argument_type, result_type in (
            ("from_utf8", lambda raw: raw.decode(errors="replace"), "BLOB", "VARCHAR"),
            ("json_parse", _json_parse, "VARCHAR", "VARCHAR"),
            ("seconds", _seconds, "VARCHAR", "DOUBLE"),
        ):
            connection.create_function(
                name,
                _passing_null(function),
                [argument_type],
                result_type,
                null_handling="special",
                side_effects=False,
            )
        connection.register("log_lines", pa.Table.from_pylist(rows, schema))
        sql = tree.sql("duckdb").replace("COALESCE(line, '\\N')", "line")
        sql = re.sub(r"SELECT\s+line FROM", "SELECT decode(line) FROM", sql)  # a line is bytes here
        result = connection.sql(sql).to_arrow_table()
    parts = []
    for half in filter(len, (result[: len(result) // 2], result[len(result) // 2 :])):
        pq.write_table(half, packed := io.BytesIO())
        parts.append(packed.getvalue())
    return parts


def _passing_null(function):
    return lambda value: None if value is None else function(value)
