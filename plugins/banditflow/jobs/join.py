"""Join one window's decisions to their rewards, in DuckDB."""

import json
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any, ClassVar

import duckdb
from pydantic import BaseModel

from banditflow.errors import ConfigError
from banditflow.jobs.spec import Spec
from banditflow.settings import MAX_ACTIONS, Check, Tables
from banditflow.store.lines import MAX_LINE_BYTES, database, log_lines
from banditflow.store.logs import LogFile
from banditflow.store.rows import ROWS_FILE
from banditflow.store.store import Files
from banditflow.times import Span, to_ms

MALFORMED_FILE = "malformed.jsonl"
FATES = (
    "decisions_used",
    "decisions_duplicate",
    "decisions_conflicting",
    "decisions_not_shown",
    "decisions_outside_window",
    "rewards_used",
    "rewards_duplicate",
    "rewards_late",
    "rewards_unmatched",
    "rewards_set_aside",
    "rewards_outside_window",
    "not_shown_notices",
    "malformed",
    "blank",
)
# Equal times break by value, and sums go in order, so that the order of files cannot matter.
_COMBINE = {
    "first": "min((time, reward))[2]",
    "last": "max((time, reward))[2]",
    "sum": "list_sum(list_sort(list(reward)))",
    "mean": "list_avg(list_sort(list(reward)))",
    "max": "max(reward)",
}
_WRITE = """
COPY joined TO ? (
    FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, DICTIONARY_SIZE_LIMIT 2000,
    WRITE_BLOOM_FILTER false)
"""
_SUMMARY = """
SELECT count(*), count(*) FILTER (rewards > 0), coalesce(fsum(reward), 0), coalesce(min(reward), 0),
    coalesce(max(reward), 0),
    -- Hashed twice: DuckDB combines columns so simply that equal changes to two rows can cancel.
    hex(coalesce(sum(hash(hash(
        event_id, time_ms, observation, actions, action_features, action, action_prob, action_probs,
        reward, sample_prob, model_id, revision, baseline_action, unit_id, holdout))), 0))
FROM read_parquet(?)
"""


class JoinResult(BaseModel):
    rows: int
    matched: int
    reward_sum: float
    reward_range: tuple[float, float]
    rows_digest: str
    counts: dict[str, int]  # every line that was read, by its fate
    commonest_fault: str | None
    # Of the malformed lines, those whose time could be read:
    malformed_inside: int = 0
    malformed_outside: int = 0


def write_rows(connection: duckdb.DuckDBPyConnection, folder: Path) -> dict[str, Any]:
    """Write the view `joined`, and give the fields of JoinResult that describe it."""
    rows_file = str(folder / ROWS_FILE)
    connection.execute(_WRITE, [rows_file])
    [(rows, matched, total, lowest, highest, digest)] = connection.execute(_SUMMARY, [rows_file]).fetchall()
    return {
        "rows": rows,
        "matched": matched,
        "reward_sum": total,
        "reward_range": (lowest, highest),
        "rows_digest": digest,
    }


class JoinSpec(Spec):
    prefix: ClassVar[str] = "join"
    incidental: ClassVar[set[str]] = {"memory_mb", "rewards_from", "ignore_checks", "asked"}
    window: Span
    files: tuple[LogFile, ...]
    actions: tuple[str, ...] | None
    wait_ms: int
    default: float
    combine: str
    memory_mb: int
    tables: Tables = Tables()
    rewards_from: tuple[str, ...] = ()
    ignore_checks: tuple[Check, ...] = ()
    asked: bool = True  # the run is for this window, not just catching up on it

    def run(self, files: Files, folder: Path) -> JoinResult:
        script = package_files(__package__).joinpath("join.sql").read_text(encoding="utf-8")
        sources = [(files.locate(file.name), file.size, file.role) for file in self.files]
        with database(self.memory_mb) as connection:
            self._set_variables(connection)
            try:
                with log_lines(connection, sources, self.tables):
                    connection.execute(script.replace("COMBINE", _COMBINE[self.combine]))
                written = write_rows(connection, folder)
            except duckdb.OutOfMemoryException as error:
                raise ConfigError(f"join.memory_mb is {self.memory_mb}; raise it. {error}") from None
            counted = dict(connection.table("counts").fetchall())
            [(inside, outside)] = connection.sql(
                "SELECT count(*) FILTER (in_window(time)), count(*) FILTER (NOT in_window(time))"
                " FROM lines WHERE kind = 'faulty'"
            ).fetchall()
            return JoinResult(
                malformed_inside=inside,
                malformed_outside=outside,
                **written,
                counts={fate: counted.get(fate, 0) for fate in FATES},
                commonest_fault=self._keep_malformed(connection, folder) if "malformed" in counted else None,
            )

    def _set_variables(self, connection: duckdb.DuckDBPyConnection) -> None:
        variables = {
            "start": ("BIGINT", to_ms(self.window.start)),
            "end": ("BIGINT", to_ms(self.window.end)),
            "wait": ("BIGINT", self.wait_ms),
            "default": ("DOUBLE", self.default),
            "actions": ("VARCHAR[]", self.actions and list(self.actions)),
            "max_line": ("BIGINT", MAX_LINE_BYTES),
            "max_actions": ("BIGINT", MAX_ACTIONS),
        }
        for name, (kind, value) in variables.items():
            connection.execute(f'SET VARIABLE "{name}" = ?::{kind}', [value])

    def _keep_malformed(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> str:
        """Write the malformed lines out, and name their commonest fault with its first place."""
        connection.execute("SELECT file, line, fault, raw FROM lines WHERE fault <> 'blank' ORDER BY ALL")
        with (folder / MALFORMED_FILE).open("w", encoding="utf-8") as kept:
            while batch := connection.fetchmany(1000):
                for file, line, fault, raw in batch:
                    text = raw.decode(errors="backslashreplace")
                    print(
                        json.dumps(
                            {"file": self.files[file].name, "line": line, "fault": fault, "text": text}
                        ),
                        file=kept,
                    )
        [(fault, (file, line))] = connection.sql(
            "SELECT fault, min((file, line)) FROM lines WHERE fault <> 'blank'"
            " GROUP BY fault ORDER BY count(*) DESC, fault LIMIT 1"
        ).fetchall()
        return f"{fault} (first in {self.files[file].name}, line {line})"
