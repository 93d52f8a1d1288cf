"""A batch's memory as its table grows, and how much of its work shards can share."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from banditflow.batch.attempt import Attempt, Shard
from banditflow.batch.decide import BatchOptions, batch_id_of, split, write_output
from banditflow.batch.planned_batch import PlannedBatch
from banditflow.batch.stored_batch import StoredBatch
from banditflow.config.experiment import Experiment
from banditflow.store.store import Store
from benchmarks import report
from benchmarks.batch import customers, with_model
from benchmarks.campaign import COMMAND, measured

CUSTOMERS, SHARDED = (500_000, 2_000_000, 20_000_000), 1_000_000


def memory(folder: Path, config: Path) -> None:
    report.heading("The memory of `decide`, with max_share and an event_id in each row")
    for count in CUSTOMERS:
        source = customers(folder / "customers.parquet", count, "*, 'mail-' || unit_id AS event_id")
        ours = measured(COMMAND, ["decide", str(config), source, "out.parquet"], str(folder))
        each_row = f"{1e6 * ours.processor / count:.1f} µs of the processor a row"
        report.figure(f"{count:,} customers", ours.gigabytes, peer=each_row, form="{:.2f} GB")


def steps(folder: Path, config: Path) -> None:
    store, source = Store(Experiment.load(config)), customers(folder / "customers.parquet", SHARDED)
    options = BatchOptions(store.locate(str(folder / "out.parquet")), name="sharded")
    attempt = Attempt.in_store(store.root, batch_id := batch_id_of(options.name))
    planned = partial(PlannedBatch, store, attempt)
    report.heading(f"The tasks of a batch in shards: processor time a row, for {SHARDED:,} with max_share")
    for task, work in {
        "split, in one task": lambda: split(store, store.locate(source), attempt, options),
        "score, in shards": lambda: planned().score(Shard()),
        "draw, in one task": lambda: planned().draw(),
        "decide, in shards": lambda: planned().decide(Shard()),
        "write, in one task": lambda: write_output(
            StoredBatch(store, planned().publish(), attempt), options, {"notes": []}
        ),
        "log, in shards": lambda: StoredBatch(store, store.outputs.get(batch_id)).log(Shard()),
    }.items():
        report.figure(task, 1e6 * report.cpu_seconds(work) / SHARDED, form="{:.1f} µs")


def main() -> None:
    with TemporaryDirectory() as name:
        config = with_model(Path(name, "limited"), is_limited=True)
        steps(Path(name), config)
        memory(Path(name), config)


if __name__ == "__main__":
    main()
