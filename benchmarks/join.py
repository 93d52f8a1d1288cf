"""The join beside a bare DuckDB left join and pandas."""

import gzip
import multiprocessing
import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.steps import join
from banditflow.steps.options import JoinOptions
from banditflow.store.store import Store
from banditflow.times import Span
from benchmarks.report import figure, heading

START = datetime(2025, 1, 1, tzinfo=UTC)
DECISIONS = 2_000_000
ROWS_A_FILE = 100_000
PACKED_FILES, BAD_EVERY = 2000, 10_000
ROUNDS = 3


def write_logs(folder: Path, decisions: int) -> None:
    """Nine features; every other decision gets a reward; one line in a thousand is repeated."""
    for role in ("decisions", "rewards"):
        (folder / role / "2025/01/01/00").mkdir(parents=True)
    features = ", ".join(f"round(hash(n, {place}) % 100000 / 100, 2)" for place in range(9))
    for first in range(0, decisions, ROWS_A_FILE):
        last = min(first + ROWS_A_FILE, decisions)
        events = (
            f"""(SELECT range AS n FROM range({first}, {last}) UNION ALL FROM range({first}, {last}, 1000))"""
        )
        shared = f"md5(n::TEXT) AS event_id, round({START.timestamp()}::DOUBLE + n * 3000 / {decisions}, 3)"
        lines = {
            "decisions": f"""{shared} AS timestamp, [{features}] AS observation, n % 7 + 1 AS action,
                0.25 AS action_prob FROM {events}""",
            "rewards": f"{shared} + 5 AS timestamp, 1 AS reward FROM {events} WHERE n % 2 = 0",
        }
        for role, query in lines.items():
            duckdb.sql(f"COPY (SELECT {query}) TO '{folder}/{role}/2025/01/01/00/{first}.json'")


def pack(folder: Path) -> None:
    """The same lines in many gzip files, with a line that was cut off now and then."""
    files = sorted(folder.rglob("*.json"))
    for file in files:
        lines = file.read_bytes().splitlines(keepends=True)
        lines[::BAD_EVERY] = [line[:50] + b"\n" + line for line in lines[::BAD_EVERY]]
        step = -(-len(lines) * len(files) // PACKED_FILES)
        for first in range(0, len(lines), step):
            packed = gzip.compress(b"".join(lines[first : first + step]), 6)
            file.with_suffix(f".{first}.json.gz").write_bytes(packed)
        file.unlink()


def ours(folder: Path) -> int:
    """From cold: listing, indexing, the join, its health checks and the ledger."""
    for made in ("cache", "joins", "ledger"):
        shutil.rmtree(folder / made, ignore_errors=True)
    store = Store(Experiment(name="benchmark", store=str(folder), actions=7))
    window = Span(start=START, end=START + timedelta(hours=1))
    return join.run(store, JoinOptions(window, by_window=False))[0].join.rows


def bare_duckdb(folder: Path) -> int:
    duckdb.execute("SET enable_progress_bar = false")
    options = ", ignore_errors = true" if any(folder.rglob("*.gz")) else ""
    decisions, rewards = (
        f"(FROM read_ndjson('{folder}/{role}/**/*.json*'{options}))" for role in ("decisions", "rewards")
    )
    joined = (
        f"SELECT d.*, coalesce(r.reward, 0) AS reward FROM {decisions} d "
        f"LEFT JOIN {rewards} r USING (event_id)"
    )
    return int(duckdb.execute(f"COPY ({joined}) TO '{folder}/bare.parquet'").fetchall()[0][0])


def with_pandas(folder: Path) -> int:
    import pandas

    decisions, rewards = (
        pandas.concat(
            pandas.read_json(file, lines=True) for file in (folder / role).rglob("*.json")
        ).drop_duplicates("event_id")
        for role in ("decisions", "rewards")
    )
    joined = decisions.merge(rewards[["event_id", "reward"]], how="left").fillna({"reward": 0})
    joined.to_parquet(folder / "pandas.parquet")
    return len(joined)


def _timed(work: Callable[[Path], int], folder: Path) -> tuple[int, float, float]:
    start = time.perf_counter()
    rows = work(folder)
    return rows, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(work: Callable[[Path], int], folder: Path, decisions: int) -> tuple[float, float]:
    """Seconds and peak gigabytes, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows, seconds, peak = pool.submit(_timed, work, folder).result()
    assert decisions <= rows <= 1.01 * decisions, rows
    return seconds, peak


def beside_duckdb(case: str, folder: Path) -> float:
    rounds = [[measure(work, folder, DECISIONS)[0] for work in (ours, bare_duckdb)] for _ in range(ROUNDS)]
    our_seconds, bare = np.median(rounds, axis=0)
    figure(f"{case} in {our_seconds:.1f} s: times bare DuckDB", our_seconds / bare, peer=f"{bare:.1f} s")
    return float(our_seconds)


def main() -> None:
    heading("Join")
    with TemporaryDirectory() as name:
        write_logs(folder := Path(name), DECISIONS)
        small = beside_duckdb("2 million decisions", folder)
        pandas = measure(with_pandas, folder, DECISIONS)[0]
        figure("Times faster than pandas", pandas / small, peer=f"{pandas:.1f} s")
        pack(folder)
        beside_duckdb("As gzip, with bad lines,", folder)


def large() -> None:
    """Time a join of ten times the decisions, which spills to disk."""
    with TemporaryDirectory() as name:
        write_logs(Path(name), DECISIONS)
        small = np.median([measure(ours, Path(name), DECISIONS)[0] for _ in range(ROUNDS)])
    with TemporaryDirectory() as name:
        write_logs(Path(name), 10 * DECISIONS)
        seconds, peak = measure(ours, Path(name), 10 * DECISIONS)
    heading(f"A join of {10 * DECISIONS:,} decisions")
    figure(f"In {seconds:.0f} s: times a join of a tenth as many", seconds / small, peer=f"{small:.1f} s")
    figure("Peak memory", peak, form="{:.2f} GB")


if __name__ == "__main__":
    main()
