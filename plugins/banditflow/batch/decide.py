"""Decisions for a table of contexts, without HTTP.

1. `split` checks the table, stores its rows in partitions, and fixes the models that decide them.
2. `PlannedBatch` decides the partitions, and publishes them as an immutable output.
3. `StoredBatch` writes the user's output, and then the logs.

So a rerun finds the same decisions, whatever is served by then. `decide_table` takes all steps in one
process, and `airflow/operators/batch_shards.py` spreads the same steps over workers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from banditflow.batch import joint_draw
from banditflow.batch.attempt import Attempt, BatchPlan, Shard
from banditflow.batch.columns import requests_of
from banditflow.batch.output import SUFFIXES
from banditflow.batch.planned_batch import PlannedBatch, settings_digest, without_erased
from banditflow.batch.required_features import require_features
from banditflow.batch.rows import CheckedRows, RowSample, earlier_digests
from banditflow.batch.stored_batch import StoredBatch, require_known_store, sticky_decider
from banditflow.config.logs import SqlTable, parse_columns
from banditflow.errors import ConfigError, DataError
from banditflow.runtime import infrequent_gc
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.tables.mapping import MappedTable

BatchReport = dict[str, Any]


@dataclass(frozen=True)
class BatchOptions:
    """How a batch's contexts are read, and where its output goes."""

    output: Location | None = None
    output_table: SqlTable | None = None
    name: str | None = None  # without one, a batch is known by its contexts
    columns: Mapping[str, str] | None = None
    features: Sequence[str] = ()
    slots: int | None = None


@dataclass
class SplitResult:
    """The result of `split`. A batch that is stored already has no plan."""

    batch_id: str
    plan: BatchPlan | None = None
    decider: Decider | None = None  # which has loaded what the plan names
    notes: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)

    def report(self) -> BatchReport:
        """Return this step's part of the batch's report."""
        return {"repeated": not self.plan, "notes": self.notes, "unused_columns": self.unused_columns}


@infrequent_gc()
def decide_table(
    store: Store, contexts: Location | None, output: Location | None, **given: Any
) -> BatchReport:
    """Decide for each row of `contexts`, write the output, log the decisions, and return a report.

    The further arguments are those of BatchOptions. Without contexts, the batch must be decided already.
    """
    options = BatchOptions(output, **given)
    with TemporaryDirectory(prefix="banditflow-") as folder:
        attempt = Attempt(Location.of(folder), is_temporary=True)
        result = split(store, contexts, attempt, options)
        if result.plan:
            planned = PlannedBatch(store, attempt, result.decider)
            planned.score(Shard())
            planned.draw()
            planned.decide(Shard())
            require_same_contexts(planned.publish(), result.plan.contexts, options.name)
        batch = StoredBatch(store, store.outputs.get(result.batch_id), attempt)
        report = write_output(batch, options, result.report())
    # Log last, so that a failed write leaves no logged decisions that nobody can act on.
    batch.log(Shard())
    batch.mark_logged()
    return report


@infrequent_gc()
def split(store: Store, contexts: Location | None, attempt: Attempt, options: BatchOptions) -> SplitResult:
    """Check all rows. Unless the batch is stored, write them to `attempt` in partitions, with a plan."""
    _require_usable_output(options.output, contexts)
    require_known_store(store)
    name, experiment = options.name, store.experiment
    if not contexts:
        return SplitResult(batch_id_of(name))
    table = MappedTable(
        contexts,
        wanted=DecisionRequest.model_fields.keys() - (() if options.slots else {"slots"}),
        needed=(),
        columns={**(options.columns or {}), "slots": ""},
        features=options.features,
        feature_config=experiment.features,
        advice="Check the names given for columns and features.",
    )
    as_csv = bool(options.output and options.output.name.lower().endswith(".csv"))
    checked = CheckedRows(table, experiment, options.slots, as_csv=as_csv)
    is_stored = name and store.outputs.find(batch_id_of(name))
    erased, sample = Erased(store.root), RowSample(checked)
    partitions: list[int] = []
    for all_rows in checked.partitions():
        if not is_stored and len(rows := without_erased(all_rows, erased)):
            partitions.append(all_rows["number"][0].as_py() - 1)
            attempt.write(attempt.file("rows.parquet", partitions[-1]), rows)
            if experiment.max_share or len(partitions) == 1:
                sample.add(rows)
    result = SplitResult(batch_id_of(name, checked.digest), notes=[*table.notes(), *checked.summary.notes()])
    result.unused_columns = table.unused()
    if stored := _stored(store, table, checked.digest, options):
        result.batch_id = stored.id
        return result
    if checked.duplicate_unit:
        raise checked.duplicate_unit
    result.decider = decider = Decider(store)
    decider.refresh()
    prices = {}
    if partitions:
        resolve = partial(requests_of, batch_id=result.batch_id, decider=decider, limits=experiment.max_share)
        requests = resolve(sample.rows)
        for model_id in decider.serving.models:
            result.notes += require_features(store, model_id, attempt.rows(partitions), requests)
        if experiment.sticky:  # an assignment lasts, so no bad row may turn up after the first is made
            for rows in attempt.rows(partitions):
                resolve(rows)
            with sticky_decider(store) as sticky:
                sticky.log_abandoned()
        if experiment.max_share and decider.serving.models:
            decider.use_prices(prices := joint_draw.fit_prices(decider, requests))
    result.plan = BatchPlan(
        batch_id=result.batch_id,
        contexts=checked.digest,
        rows=checked.count,
        parts=partitions,
        decided_at=store.clock(),
        serving=decider.serving,
        catalogue=decider.items.version if decider.items else None,
        prices=prices,
        settings=settings_digest(experiment),
        erased=erased.version,
    )
    attempt.write(attempt.file("plan.json"), result.plan)
    return result


def write_output(batch: StoredBatch, options: BatchOptions, report: BatchReport) -> BatchReport:
    """Write the batch's file and table. Return the whole report, given that of `split`."""
    notes, output, table = [*report["notes"], *batch.result.notes()], options.output, options.output_table
    if output:
        notes += batch.write(output, has_slots=bool(options.slots))
    if table:
        batch.insert(table, has_slots=bool(options.slots))
    return report | {
        "notes": notes,
        "batch_id": batch.id,
        "rows": batch.rows(),
        "decided_at": batch.result.decided_at.isoformat(),
        "output": str(output or (table and table.table)),
    }


def batch_id_of(name: str | None, contexts: str = "") -> str:
    """Return the id of a batch with this name, or else with this digest of its contexts."""
    return f"batch-{digest(['name', name] if name else ['contexts', contexts])}"


def require_same_contexts(stored: Manifest, contexts: str, name: str | None) -> None:
    """Raise DataError unless a stored batch has this digest of contexts."""
    if stored.result["contexts"] != contexts:
        raise DataError(
            f"The batch {name!r} was decided before, for other contexts. Give this one a new name."
        )


def parse_batch_columns(columns: Mapping[str, str], name: str) -> dict[str, str]:
    """Check a mapping from fields to columns. A batch takes a log line's fields, and `exclude`."""
    parse_columns({field: column for field, column in columns.items() if field != "exclude"}, name)
    return dict(columns)


def _require_usable_output(output: Location | None, contexts: Location | None) -> None:
    if output and not output.name.lower().endswith(SUFFIXES):
        raise ConfigError(f"The output is {output}: end its name in {', '.join(SUFFIXES)}.")
    if output and contexts and f"{output}/".startswith(f"{str(contexts).rstrip('/')}/"):
        raise ConfigError(f"The output is {output}, where the contexts are read from. Choose another file.")


def _stored(store: Store, table: MappedTable, contexts: str, options: BatchOptions) -> Manifest | None:
    """Return the stored batch of these contexts, if there is one. Raise if its name is taken by others."""
    named = store.outputs.find(batch_id_of(options.name, contexts))
    if named and named.result["contexts"] == contexts:
        return named
    if options.name and not named:
        return None
    for earlier in earlier_digests(table, options.slots):
        stored = store.outputs.find(batch_id_of(options.name, earlier))
        if stored and stored.result["contexts"] == earlier:
            return stored
    if named:
        require_same_contexts(named, contexts, options.name)
    return None
