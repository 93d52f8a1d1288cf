"""The join beside a bare DuckDB left join and pandas, and at ten times the size."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from banditflow.config.experiment import Experiment
from banditflow.steps import join
from banditflow.steps.orders import JoinOrder
from banditflow.store.store import Store
from banditflow.times import Span
from benchmarks.report import figure, heading

START = datetime(2025, 1, 1, tzinfo=UTC)
DECISIONS = 2_000_000
ROWS_A_FILE = 100_000


def write_logs(folder: Path, decisions: int) -> None:
    """Nine features; every other decision gets a reward; one line in a thousand is repeated."""
    for role in ("decisions", "rewards"):
        (folder / role / "2025/01/01/00").mkdir(parents=True)
    features = ", ".join(f"round(hash(n, {place}) % 100000 / 100, 2)" for place in range(9))
    for first in range(0, decisions, ROWS_A_FILE):
        last = first + ROWS_A_FILE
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


def ours(folder: Path) -> int:
    """From cold: listing, indexing, the join, its health checks and the ledger."""
    store = Store(Experiment(name="benchmark", store=str(folder), actions=7))
    window = Span(start=START, end=START + timedelta(hours=1))
    return join.run(store, JoinOrder(window, by_window=False))[0].join.rows


def bare_duckdb(folder: Path) -> int:
    decisions, rewards = (f"read_ndjson('{folder}/{role}/**/*.json')" for role in ("decisions", "rewards"))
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


def main() -> None:
    heading("Join")
    with TemporaryDirectory() as name:
        write_logs(Path(name), DECISIONS)
        small, bare, pandas = (
            measure(work, Path(name), DECISIONS)[0] for work in (ours, bare_duckdb, with_pandas)
        )
    figure(
        f"2 million decisions in {small:.1f} s: times bare DuckDB",
        small / bare,
        peer=f"{bare:.1f} s",
        at_most=2.5,
    )
    figure("Times faster than pandas", pandas / small, peer=f"{pandas:.1f} s", at_least=6)
    with TemporaryDirectory() as name:
        write_logs(Path(name), 10 * DECISIONS)
        large, peak = measure(ours, Path(name), 10 * DECISIONS)
    figure(f"20 million in {large:.0f} s: times 2 million", large / small, at_most=12)
    figure("Peak memory for 20 million", peak, at_most=2, form="{:.2f} GB")


if __name__ == "__main__":
    main()
