"""Join one window's decisions to their rewards, in DuckDB."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from operator import not_
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import duckdb
import pyarrow as pa
from pydantic import BaseModel, Field

from banditflow.config.features import FeatureConfig
from banditflow.config.health import Check
from banditflow.config.logs import LogFormat, Tables
from banditflow.jobs.join.amounts import SQL_VALUES, Amount, count_lines, sum_values, write_amounts
from banditflow.jobs.join.parsing import LineParser, unpacked_size
from banditflow.jobs.join.sql import fill, literal, script
from banditflow.jobs.spec import Spec
from banditflow.logs.from_tables import is_table
from banditflow.logs.lines import LogSource
from banditflow.logs.selection import LogFile
from banditflow.schema import CARRIED, CATALOGUE_VERSION
from banditflow.storage.duckdb_engine import database, one_thread
from banditflow.store.erased import Erased
from banditflow.store.ledger.profile import Profile
from banditflow.store.rows import MALFORMED_FILE, REPEATS_FILE, ROWS_FILE, SET_ASIDE_FILE
from banditflow.store.store import StoreFiles
from banditflow.times import ALL_TIME, FOREVER, Span, Zones, to_ms

SPEC_FILE = "spec.json"  # beside rows that Athena wrote, so that a later join need not read them
SINGLE_THREAD_BYTES = 8 * 2**20  # on fewer bytes of logs, more threads cost more than they save
LINE_STATUSES = (
    "decisions_used",
    "decisions_duplicate",
    "decisions_conflicting",
    "decisions_not_shown",
    "decisions_erased",
    "decisions_outside_window",
    "rewards_used",
    "rewards_duplicate",
    "rewards_conflicting",
    "rewards_late",
    "rewards_early",
    "rewards_unmatched",
    "rewards_set_aside",
    "rewards_unplaced",
    "rewards_ambiguous",
    "rewards_unprompted",
    "rewards_outside_window",
    "metrics_used",
    "metrics_late",
    "metrics_unnamed",
    "metrics_open",
    "not_shown_notices",
    "repeats",
    "malformed",
    "blank",
)
VALUED_STATUSES = (
    *(name for name in LINE_STATUSES if name.startswith(("rewards_", "metrics_"))),
    "malformed",
)
# Ties in time are broken by value, and values are sorted before summing, so
# that the order of files cannot matter.
_COMBINE = {
    "first": "min((time, reward))[2]",
    "last": "max((time, reward))[2]",
    "sum": "list_sum(list_sort(list(reward)))",
    "mean": "list_avg(list_sort(list(reward)))",
    "max": "max(reward)",
}
# The same rules for one place of a slate, whose `amounts` are oldest first.
_COMBINE_PLACE = {
    "first": "amounts[1]",
    "last": "amounts[-1]",
    "sum": "list_sum(list_sort(amounts))",
    "mean": "list_avg(list_sort(amounts))",
    "max": "list_max(amounts)",
}
_WRITE = """
COPY joined TO ? (
    FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, DICTIONARY_SIZE_LIMIT 2000,
    WRITE_BLOOM_FILTER false, ROW_GROUP_SIZE_BYTES '16MB')
"""
# These columns enter the digest only where they are set, so that adding a field rebuilds no model.
# The first five carried fields are always hashed, in _SUMMARY.
_OPTIONAL_COLUMNS = (
    *((name, f"{name} IS NOT {'FALSE' if kind == 'flag' else 'NULL'}") for name, kind, *_ in CARRIED[5:]),
    ("slate, slate_rewards", "slate IS NOT NULL"),
)
_OPTIONAL_HASH = "".join(
    f" + coalesce(sum(CASE WHEN {is_set} THEN hash(hash(event_id, {columns})) END), 0)"
    for columns, is_set in _OPTIONAL_COLUMNS
)
_SUMMARY = f"""
SELECT count(*), coalesce(sum((rewards > 0)::INTEGER), 0), coalesce(fsum(reward), 0),
    coalesce(min(reward), 0), coalesce(max(reward), 0),
    -- Hashed twice: DuckDB combines columns so simply that equal changes to two rows can cancel.
    hex(coalesce(sum(hash(hash(
        event_id, time_ms, observation, actions, action_features, action, action_prob, action_probs,
        reward, sample_prob, model_id, revision, baseline_action, unit_id, holdout))), 0){_OPTIONAL_HASH})
FROM read_parquet(?)
"""
_CATALOGUES = f"""
SELECT DISTINCT catalogue_version FROM read_parquet(?)
WHERE regexp_full_match(catalogue_version, '{CATALOGUE_VERSION}') ORDER BY 1
"""
_METRICS = """, map(getvariable('metrics'), [
    coalesce(list_sum(list_sort(list_filter(metric_amounts, lambda amount, n: metric_names[n] = name))), 0)
    FOR name IN getvariable('metrics')]) AS metrics"""
_SLATE_METRICS = """, CASE WHEN slate IS NOT NULL THEN map(getvariable('parts'), [[
    coalesce(list_sum(list_sort(list_filter(
        metric_amounts, lambda amount, n: metric_names[n] = name AND metric_items[n] = item))), 0)
    FOR item IN items_of(slate)] FOR name IN getvariable('parts')]) END AS slate_metrics"""
_METRIC_TOTALS = (
    "SELECT coalesce(fsum(metrics[$2]), 0), coalesce(fsum(metrics[$2] ** 2), 0) FROM read_parquet($1)"
)


class JoinResult(BaseModel):
    """The summary of a join, whichever engine made it. It is stored in the join's manifest."""

    rows: int
    matched: int
    reward_sum: float
    reward_range: tuple[float, float]
    rows_digest: str
    counts: dict[str, int]  # every line that was read, by its status
    values: dict[str, float] = {}  # what the rewards and metrics under each status add up to
    commonest_fault: str | None = None
    run_together: int = 0  # further decisions and rewards inside malformed lines
    # Of the malformed lines, those whose time could be read:
    malformed_inside: int = 0
    malformed_outside: int = 0
    metrics: dict[str, tuple[float, float]] = {}
    catalogues: tuple[str, ...] = ()  # the versions that its rows name
    orders: int | None = None  # how many rewards by unit its decisions might have earned
    profile: Profile | None = None  # if the engine has worked it out


class MalformedLine(NamedTuple):
    """A line that a join could not use, as either engine reports it."""

    file: str
    line: int | None
    fault: str
    raw: bytes
    in_window: bool | None  # None if its time cannot be read


def _write_rows(connection: duckdb.DuckDBPyConnection, folder: Path, spec: "JoinSpec") -> dict[str, Any]:
    """Write the view `joined` to Parquet, and return the fields of JoinResult that describe it."""
    rows_file = str(folder / ROWS_FILE)
    connection.execute(_WRITE, [rows_file])
    [(rows, matched, total, lowest, highest, digest)] = connection.execute(_SUMMARY, [rows_file]).fetchall()
    return {
        "rows": rows,
        "matched": matched,
        "reward_sum": total,
        "reward_range": (lowest, highest),
        "rows_digest": digest,  # without the metrics, so that it stays the same when one closes
        "metrics": {
            name: connection.execute(_METRIC_TOTALS, [rows_file, name]).fetchall()[0] for name in spec.metrics
        },
        "catalogues": [version for (version,) in connection.execute(_CATALOGUES, [rows_file]).fetchall()],
    }


def write_line_totals(
    amounts: Sequence[Amount], other_lines: Mapping[str, int], folder: Path
) -> dict[str, Any]:
    """Write the amounts, and return the fields `counts` and `values` of JoinResult."""
    write_amounts(amounts, folder)
    counts = count_lines(amounts) + Counter(other_lines)
    return {"counts": {name: counts[name] for name in LINE_STATUSES}, "values": sum_values(amounts)}


def _write_other_ids(connection: duckdb.DuckDBPyConnection, counts: Mapping[str, int], folder: Path) -> None:
    """Write the ids that have no row, so that later health checks do not take them for lost or unknown."""
    if any(counts.get(f"decisions_{reason}") for reason in ("duplicate", "conflicting", "not_shown")):
        connection.execute("COPY set_aside TO ? (FORMAT parquet)", [str(folder / SET_ASIDE_FILE)])
    if counts.get("repeats"):
        connection.execute("COPY window_repeats TO ? (FORMAT parquet)", [str(folder / REPEATS_FILE)])


class JoinSpec(Spec):
    """Everything that one window's joined rows depend on."""

    prefix: ClassVar[str] = "join"
    incidental: ClassVar[set[str]] = {"memory_mb", "rewards_from", "ignore_checks", "asked", "as_of"}
    version: int = 3
    window: Span
    files: tuple[LogFile, ...]
    actions: tuple[str, ...] | None
    wait_ms: int
    default: float
    combine: str
    memory_mb: int
    reach: Span = ALL_TIME  # the range in which two lines with one id are compared
    early_ms: int = to_ms(FOREVER)
    tables: Tables = Tables()
    features: FeatureConfig | None = Field(None, exclude_if=not_)  # how to read those of tables
    rewards_from: tuple[str, ...] = ()
    unquotable: tuple[str, ...] = ()  # places that the experiment does not name, whose text is never kept
    ignore_checks: tuple[Check, ...] = ()
    asked: bool = True  # the run is for this window, not just catching up on it
    as_of: int = 0  # the ledger's length when it was planned
    metrics: tuple[str, ...] = ()  # the named metrics that have closed
    # These three are stored only when set, so that the ids of joins without them stay the same.
    metric_waits_ms: dict[str, int] = Field(default_factory=dict, exclude_if=not_)  # those other than wait_ms
    open_metrics: tuple[str, ...] = Field((), exclude_if=not_)  # named, but unknown until they close
    parts: tuple[str, ...] = Field((), exclude_if=not_)  # those of `metrics` that add to the reward
    zones: Zones = ()
    credit: str | None = None  # which of a unit's decisions get its reward, if rewards go by unit
    erasures: int = 0  # how many the ledger had when it was planned

    def extends(self, other: "JoinSpec") -> bool:
        """Return whether this is the other join with more files."""
        return (
            set(other.files) <= set(self.files)
            and self.model_copy(update={"files": other.files}).id == other.id
        )

    def wait_of(self, metric: str | None) -> int:
        """Return for how many milliseconds after its decision a line with this metric counts."""
        return self.metric_waits_ms.get(metric or "", self.wait_ms)

    @property
    def metric_rules(self) -> dict[str, str]:
        """The expressions of the column `metric` that both engines' SQL takes."""
        waits = "".join(f"WHEN {literal(name)} THEN {wait} " for name, wait in self.metric_waits_ms.items())
        open_names = ", ".join(map(literal, self.open_metrics))
        return {
            "wait_of_metric": f"CASE metric {waits}ELSE {self.wait_ms} END" if waits else str(self.wait_ms),
            "metric_is_open": f"metric IN ({open_names})" if open_names else "false",
        }

    @property
    def bounds(self) -> dict[str, int]:
        """The numbers that both engines' SQL takes."""
        return {
            "start": to_ms(self.window.start),
            "end": to_ms(self.window.end),
            "reach_start": to_ms(self.reach.start),
            "reach_end": to_ms(self.reach.end),
            "wait": self.wait_ms,
            "early": self.early_ms,
        }

    def run(self, files: StoreFiles, folder: Path) -> JoinResult:
        """Join the files in DuckDB, write the output into `folder`, and return its summary."""
        sources = [
            LogSource(files.locate(file.name), file.size, file.role, self._may_quote(file.name))
            for file in self.files
        ]
        erased = Erased(files.root)
        size = sum(map(unpacked_size, sources))
        with (
            database(self.memory_mb) as connection,
            one_thread(connection) if size < SINGLE_THREAD_BYTES else nullcontext(),
        ):
            self._set_variables(connection)
            log_format = LogFormat(self.tables, self.zones, by_unit=bool(self.credit), features=self.features)
            LineParser(self.actions).create_lines(connection, sources, log_format)
            self._match(connection, erased)
            decision_counts = dict(connection.table("decision_counts").fetchall())
            amounts = connection.sql(fill(script("amounts.sql"), SQL_VALUES)).fetchall()
            _write_other_ids(connection, decision_counts, folder)
            malformed = self._malformed(connection)
            return JoinResult(
                **_write_rows(connection, folder, self),
                **write_line_totals([Amount(*row) for row in amounts], decision_counts, folder),
                **(self.write_malformed(malformed, folder, erased) if "malformed" in decision_counts else {}),
                orders=connection.table("orders_in_reach").fetchall()[0][0] if self.credit else None,
            )

    def _match(self, connection: duckdb.DuckDBPyConnection, erased: Erased) -> None:
        """Give each of `lines` its status, and create the view `joined`."""
        values = {
            "erased": "false",
            "combine": _COMBINE[self.combine],
            "combine_place": _COMBINE_PLACE[self.combine],
            "metrics": _METRICS if self.metrics else "",
            "slate_metrics": _SLATE_METRICS if self.parts else "",
            **self.metric_rules,
        }
        if erased:
            connection.register("erased", pa.table({"hashed_id": list(erased.units)}))
            values["erased"] = f"sha256({literal(erased.salt)} || unit_id) IN (FROM erased)"
        connection.execute(fill(script("join.sql"), values))
        if self.credit:
            connection.execute(fill(script("units.sql"), values))
        connection.execute(fill(script("credit.sql"), values))

    def write_malformed(self, lines: Iterable[MalformedLine], folder: Path, erased: Erased) -> dict[str, Any]:
        """Write the malformed lines to their file, and return the fields of JoinResult about them."""
        faults: Counter[str] = Counter()
        first_places: dict[str, str] = {}
        run_together, by_window = 0, Counter[bool | None]()
        with (folder / MALFORMED_FILE).open("w", encoding="utf-8") as output:
            for file, line, reason, raw, in_window in lines:
                text = raw.decode(errors="backslashreplace") if self._may_quote(file) else None
                if text and erased and erased.is_named_in(text):
                    text = None
                # A JSON line can supply its own fault text, which is withheld along with the line.
                fault_is_from_line = text is None and b"banditflow_fault" in raw and not is_table(file)
                fault = "the line cannot be used" if fault_is_from_line else reason
                print(json.dumps({"file": file, "line": line, "fault": fault, "text": text}), file=output)
                faults[fault] += 1
                by_window[in_window] += 1
                first_places.setdefault(fault, f"{file}, line {line}" if line else file)
                run_together += max(raw.count(b'"event_id"') - 1, 0)
        commonest = min(faults, key=lambda fault: (-faults[fault], fault))
        return {
            "commonest_fault": f"{commonest} (first in {first_places[commonest]})",
            "run_together": run_together,
            "malformed_inside": by_window[True],
            "malformed_outside": by_window[False],
        }

    def _may_quote(self, name: str) -> bool:
        return not any(f"{name}/".startswith(f"{place.rstrip('/')}/") for place in self.unquotable)

    def _set_variables(self, connection: duckdb.DuckDBPyConnection) -> None:
        """Set the variables that the SQL scripts read."""
        variables = {
            **{name: ("BIGINT", value) for name, value in self.bounds.items()},
            "default": ("DOUBLE", self.default),
            "actions": ("VARCHAR[]", self.actions and list(self.actions)),
            "credit": ("VARCHAR", self.credit),
            "metrics": ("VARCHAR[]", list(self.metrics) or None),
            "parts": ("VARCHAR[]", list(self.parts) or None),
        }
        for name, (kind, value) in variables.items():
            connection.execute(f'SET VARIABLE "{name}" = ?::{kind}', [value])

    def _malformed(self, connection: duckdb.DuckDBPyConnection) -> Iterator[MalformedLine]:
        # The low 40 bits of a line's id are its number in its file: see lines.sql.
        connection.execute(
            "SELECT rank, id % (1::BIGINT << 40), fault, raw, in_window(time)"
            " FROM lines JOIN ranks USING (file) WHERE fault <> 'blank' ORDER BY ALL"
        )
        while batch := connection.fetchmany(1000):
            yield from (MalformedLine(self.files[rank].name, *fields) for rank, *fields in batch)
