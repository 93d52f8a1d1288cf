"""Build the text of Athena's two queries: the times that log files hold, and the join."""

import json
from collections.abc import Callable, Mapping, Sequence

from banditflow.jobs.join.amounts import SQL_VALUES
from banditflow.jobs.join.spec import JoinSpec
from banditflow.jobs.join.sql import fill, literal, script
from banditflow.logs.time_sql import with_times
from banditflow.schema import CARRIED
from banditflow.store.erased import Erased
from banditflow.store.ledger.profile import DELAY_EDGES
from banditflow.times import Zones

_MARK = "~banditflow~"  # wraps NaN and Infinity while they are strings: see sql/lines.sql
_SUM = "reduce(array_sort({0}), 0e0, (total, amount) -> total + amount, total -> total)"
_COMBINE = {
    "first": "element_at({0}, 1)",
    "last": "element_at({0}, -1)",
    "sum": _SUM,
    "mean": f"{_SUM} / cardinality({{0}})",
    "max": "array_max({0})",
}
# Round to the nearest millisecond, as DuckDB does. Athena alone would truncate.
_ISO_MS = (
    "try(to_unixtime(from_iso8601_timestamp(iso))) * 1000"
    r" + CASE WHEN regexp_like(iso, '\.\d{3}[5-9]') THEN 1 ELSE 0 END"
)
_JSON = "nullif(json_format(json_extract(doc, '$.{0}')), 'null')"
_TEXT = f"replace(coalesce(json_extract_scalar(doc, '$.{{0}}'), {_JSON}), '{_MARK}', '')"
_NUMBER = f"try_cast(replace(replace({_TEXT}, 'true', '1'), 'false', '0') AS double)"
# Athena has no macros: in the scripts, @text action@ stands for the expression `text` of the field `action`.
_MACROS = {
    "json": _JSON,
    "text": _TEXT,
    "texts": "transform(try(CAST(json_extract(doc, '$.{0}') AS array(json))), "
    "item -> coalesce(json_extract_scalar(item, '$'), nullif(json_format(item), 'null')))",
    "number": _NUMBER,
    "flag": f"CASE WHEN lower({_TEXT}) IN ('true', 't', 'yes', 'y') THEN true "
    f"WHEN lower({_TEXT}) IN ('false', 'f', 'no', 'n') THEN false ELSE try_cast({_TEXT} AS double) <> 0 END",
    "unreadable": r"(NOT regexp_like({0}, '^[\[{{]') OR regexp_like("
    r"""regexp_replace({0}, '"(?:[^"\\]|\\.)*"', ''), '\d{{400}}|([\[{{][^\[\]{{}}]*){{32}}'))""",
    "of_places": "transform(try(CAST(json_parse(slate) AS array(json))), "
    "place -> json_extract_scalar(place, '$.{0}'))",
    "of_decision": "arbitrary({0}) FILTER (WHERE fate = 'used' AND kind = 'decision') AS {0}",
    # A repeat keeps its unit_id, by which an erasure finds it.
    "of_request": "arbitrary({0}) FILTER (WHERE fate IN ('used', 'repeats') AND "
    "kind IN ('decision', 'repeat')) AS {0}",
    "of_row": "arbitrary({0}) FILTER (WHERE topic IN ('row', 'repeat')) AS {0}",
    "amounts_of": "transform(filter(coalesce({0}, CAST(ARRAY[] AS array(array(varchar)))), "
    "one -> element_at(one, 1) = item), one -> CAST(element_at(one, 2) AS double))",
    "sum": _SUM,
    "draw_of": "from_base(substr(to_hex(md5(to_utf8({0}))), 1, 8), 16) / 4294967296e0",
    "unmarked": f"regexp_replace({{0}}, '\"{_MARK}([^~]*){_MARK}\"', '$1')",
}
_READERS = {"name": _TEXT, "integer": f"try_cast(round({_NUMBER}) AS bigint)", **_MACROS}


def times_query(zones: Zones, table: str, job: str) -> str:
    """Return the query that finds the times in a job's log files."""
    values = {"actions": "'null'", "by_unit": "false"}
    return _query(["lines", "times"], zones, table, job, values, macros={})


def join_query(spec: JoinSpec, table: str, job: str, erased: Erased) -> str:
    """Return the query that joins a window."""
    bounds = spec.bounds
    metric_columns = {"metrics": spec.metrics, "slate_metrics": spec.parts}
    is_erased = "false"
    if erased:
        erased_ids = f"SELECT line FROM {table} WHERE job = {literal(job)} AND place = 'erased'"
        hashed_id = f"lower(to_hex(sha256(to_utf8({literal(erased.salt)} || unit_id))))"
        is_erased = f"{hashed_id} IN ({erased_ids})"
    values = {
        "actions": literal(json.dumps(spec.actions)),
        "metric_names": _array(spec.metrics),
        "part_names": _array(spec.parts),
        "metric_columns": "".join(f"{column}, " for column, names in metric_columns.items() if names),
        "by_unit": "true" if spec.credit else "false",
        "credit": literal(spec.credit or ""),
        "erased": is_erased,
        "delay_edges": ", ".join(map(str, DELAY_EDGES)),
        "last_order": bounds["end"] + bounds["wait"],
        **{
            f"carried_{macro}": ", ".join(_MACROS[macro].format(field.name) for field in CARRIED)
            for macro in ("of_request", "of_row")
        },
        **bounds,
        **spec.metric_rules,
        **SQL_VALUES,
    }
    combine = f"CASE WHEN cardinality({{0}}) > 0 THEN {_COMBINE[spec.combine]} ELSE {spec.default:.17e} END"
    scripts = ["lines", "classify", "units" if spec.credit else "events", "rows"]
    return _query(scripts, spec.zones, table, job, values, {"combine": combine.format})


def _array(names: Sequence[str]) -> str:
    return f"CAST(json_parse({literal(json.dumps(names))}) AS array(varchar))"


def _query(
    scripts: Sequence[str],
    zones: Zones,
    table: str,
    job: str,
    values: Mapping[str, object],
    macros: Mapping[str, Callable[[str], str]],
) -> str:
    shared = {
        "table": table,
        "job": literal(job),
        "mark": _MARK,
        "timed": with_times("stamped", zones, number="try_cast(stamp AS double)", iso_ms=_ISO_MS),
        "carried_fields": ", ".join(
            f"{_READERS[field.kind].format(field.name)} AS {field.name}" for field in CARRIED
        ),
    }
    text = "".join(script(f"sql/{name}.sql", __package__) for name in scripts)
    shared_macros = {name: template.format for name, template in _MACROS.items()}
    return fill(text, {**shared, **values}, {**shared_macros, **macros})
