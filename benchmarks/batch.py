"""`banditflow decide` against DuckDB alone, and its memory as the table grows."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from banditflow.simulation import Simulation
from benchmarks import report
from benchmarks.campaign import ACTIONS, COMMAND, CUSTOMERS_QUERY, LIMIT, configured, measured, windows

CUSTOMERS, MANY_CUSTOMERS = 500_000, (2_000_000, 20_000_000)
# What any program must do. It asks no model, and draws with random().
_PEER = """
import sys, duckdb
source, actions = sys.argv[1], sys.argv[2].split(",")
duckdb.sql(f'''
    CREATE TABLE lines AS SELECT 'batch-0123456789abcdef-' || row_number() OVER () AS event_id,
        1767225600.123 AS timestamp, {actions}[1 + floor(random() * 3)::INT] AS action, p[1] AS action_prob,
        'model-0123456789abcdef' AS model_id, p AS action_probs,
        {{'segment': segment, 'thrift': thrift, 'days': days, 'country': country}} AS observation,
        {actions} AS actions, unit_id, random() AS sample_prob, 1 AS revision
    FROM (SELECT *, [round(random(), 11), round(random(), 11), round(random(), 11)] AS p FROM '{source}');
    COPY lines TO 'lines.jsonl.gz' (FORMAT json, COMPRESSION gzip);
    COPY (SELECT event_id, unit_id, action, action_prob, model_id FROM lines) TO 'peer.parquet';
''')
"""


def with_model(folder: Path, *, is_limited: bool) -> Path:
    """Make an experiment whose live model has learned one window, and return its file."""
    folder.mkdir()
    with Simulation(
        experiment := configured(str(folder), max_share={"coupon": LIMIT} if is_limited else {})
    ) as loop:
        windows(loop, 0, 1)
        shutil.copytree(loop.experiment.store, experiment.store)
    return folder / "campaign.yaml"


def customers(file: Path, count: int) -> str:
    table = duckdb.sql(CUSTOMERS_QUERY, params={"count": count})
    table.to_parquet(str(file)) if file.suffix == ".parquet" else table.to_csv(str(file))
    return str(file)


def main(*, with_many: bool = True) -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        configs = {"": with_model(folder / "free", is_limited=False)}
        configs[", with max_share"] = with_model(folder / "limited", is_limited=True)
        report.heading(f"A batch of {CUSTOMERS:,} customers: processor time, as a multiple of DuckDB's")
        for suffix in ("parquet", "csv"):
            source = customers(folder / f"customers.{suffix}", CUSTOMERS)
            peer = measured(_PEER, [source, ",".join(ACTIONS)], name)
            for case, config in configs.items():
                ours = measured(
                    COMMAND, ["decide", str(config), source, "out.parquet", "--batch", suffix], name
                )
                report.figure(
                    f"from {suffix}{case}",
                    ours.processor / peer.processor,
                    peer=f"{ours.processor:.1f} s against {peer.processor:.1f} s; "
                    f"by the clock {ours.seconds:.1f} s against {peer.seconds:.1f} s",
                    form="{:.2f}",
                )
        report.heading("The memory of a batch with max_share")
        config = configs[", with max_share"]
        for count in (CUSTOMERS, *(MANY_CUSTOMERS if with_many else ())):
            source = customers(folder / "many.parquet", count)
            ours = measured(COMMAND, ["decide", str(config), source, "out.parquet"], name)
            per_row = f"{1e6 * ours.processor / count:.1f} µs of the processor for each"
            report.figure(f"{count:,} customers", ours.gigabytes, peer=per_row, form="{:.2f} GB")


if __name__ == "__main__":
    main(with_many="--quick" not in sys.argv)
