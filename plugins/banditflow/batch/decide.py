"""Decisions for a table of contexts, without HTTP.

1. `split` checks the table, stores its rows in parts, and plans what they are decided by.
2. `PlannedBatch` decides the parts, and publishes them as an immutable output.
3. `StoredBatch` writes the user's output, and then the logs.

So a rerun finds the same decisions, whatever is served by then. `decide_table` takes all steps in one
process, and `airflow/operators/batch_shards.py` spreads the same steps over workers.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from banditflow.batch import share_limits
from banditflow.batch.answers import SUFFIXES
from banditflow.batch.draft import Draft, Plan, Shard
from banditflow.batch.output import StoredBatch, require_known_store, sticky_decider
from banditflow.batch.parts import PlannedBatch, settings_digest, without_erased
from banditflow.batch.requests import requests_of
from banditflow.batch.required_features import require_features
from banditflow.batch.rows import CheckedRows, RowSample, earlier_digests
from banditflow.config.logs import SqlTable, parse_columns
from banditflow.errors import ConfigError, DataError
from banditflow.learners.base import Contexts
from banditflow.learners.share_limits import Prices
from banditflow.runtime import infrequent_gc
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.tables.mapping import MappedTable

Report = dict[str, Any]
COMPARED_ROWS = 100  # on which a model is asked whether the letter case of a name counts


@dataclass(frozen=True)
class BatchOptions:
    """How a batch's contexts are read, and where its answers go."""

    output: Location | None = None
    output_table: SqlTable | None = None
    name: str | None = None  # without one, a batch is known by its contexts
    columns: Mapping[str, str] | None = None
    features: Sequence[str] = ()
    slots: int | None = None


@dataclass
class Split:
    """The result of `split`. A batch that is stored already has no plan."""

    batch_id: str
    plan: Plan | None = None
    decider: Decider | None = None  # which has loaded what the plan names
    notes: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)

    def report(self) -> Report:
        """Return this step's part of the batch's report."""
        return {"repeated": not self.plan, "notes": self.notes, "unused_columns": self.unused_columns}


@infrequent_gc()
def decide_table(store: Store, contexts: Location | None, output: Location | None, **given: Any) -> Report:
    """Decide for each row of `contexts`, write the output, log the decisions, and return a report.

    The further arguments are those of BatchOptions. Without contexts, the batch must be decided already.
    """
    options = BatchOptions(output, **given)
    with TemporaryDirectory(prefix="banditflow-") as folder:
        draft = Draft(Location.of(folder), new_attempt(), is_temporary=True)
        done = split(store, contexts, draft, options)
        if done.plan:
            planned = PlannedBatch(store, draft, done.decider)
            planned.score(Shard())
            planned.draw()
            planned.decide(Shard())
            require_same_contexts(planned.publish(), done.plan.contexts, options.name)
        batch = StoredBatch(store, store.outputs.get(done.batch_id), draft)
        report = write_output(batch, options, done.report())
    # Log last, so that a failed write leaves no logged decisions that nobody can act on.
    batch.log(Shard())
    batch.mark_logged()
    return report


@infrequent_gc()
def split(store: Store, contexts: Location | None, draft: Draft, options: BatchOptions) -> Split:
    """Check all rows. Unless the batch is stored, write them to `draft` in parts, with a plan."""
    _require_usable_output(options.output, contexts)
    require_known_store(store)
    name, experiment = options.name, store.experiment
    if not contexts:
        return Split(batch_id_of(name))
    table = MappedTable(
        contexts,
        wanted=DecisionRequest.model_fields.keys() - (() if options.slots else {"slots"}),
        needed=(),
        columns={**(options.columns or {}), "slots": ""},
        features=options.features,
        ids=experiment.features.ids,
        advice="Check the names given for columns and features.",
    )
    as_csv = bool(options.output and options.output.name.lower().endswith(".csv"))
    checked = CheckedRows(table, experiment, options.slots, as_csv=as_csv)
    is_stored = name and store.outputs.find(batch_id_of(name))
    erased, sample = Erased(store.root), RowSample(checked)
    parts: list[int] = []
    for all_rows in checked.parts():
        if not is_stored and len(rows := without_erased(all_rows, erased)):
            parts.append(all_rows["number"][0].as_py() - 1)
            draft.write(draft.file("rows.parquet", parts[-1]), rows)
            if experiment.max_share or len(parts) == 1:
                sample.add(rows)
    done = Split(batch_id_of(name, checked.digest), notes=[*table.notes(), *checked.summary.notes()])
    done.unused_columns = table.unused()
    if stored := _stored(store, table, checked.digest, options):
        done.batch_id = stored.id
        return done
    if checked.duplicate_unit:
        raise checked.duplicate_unit
    done.decider = decider = Decider(store)
    decider.refresh()
    prices = _check_and_price(store, decider, done, draft, parts, sample.rows) if parts else {}
    decider.use_prices(prices)
    done.plan = Plan(
        batch_id=done.batch_id,
        contexts=checked.digest,
        rows=checked.count,
        parts=parts,
        decided_at=store.clock(),
        serving=decider.serving,
        catalogue=decider.items.version if decider.items else None,
        prices=prices,
        settings=settings_digest(experiment),
        erased=erased.version,
    )
    draft.write(draft.file("plan.json"), done.plan)
    return done


def write_output(batch: StoredBatch, options: BatchOptions, report: Report) -> Report:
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


def new_attempt() -> str:
    """Return a name for an attempt's folder."""
    return uuid.uuid4().hex[:12]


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
    if named.result["contexts"] == contexts if named else options.name:
        return named
    for earlier in earlier_digests(table, options.slots):
        stored = store.outputs.find(batch_id_of(options.name, earlier))
        if stored and stored.result["contexts"] == earlier:
            return stored
    if named:
        require_same_contexts(named, contexts, options.name)
    return None


def _check_and_price(
    store: Store, decider: Decider, done: Split, draft: Draft, parts: list[int], sample: pa.Table
) -> dict[str, Prices]:
    """Check that the rows suit what is served, and return the prices that hold them to `max_share`."""
    is_limited = bool(store.experiment.max_share)
    resolve = partial(requests_of, batch_id=done.batch_id, decider=decider, is_limited=is_limited)

    def all_rows() -> Iterator[pa.Table]:
        return (draft.table(draft.file("rows.parquet", part)) for part in parts)

    requests = resolve(sample)
    with_menus = [row for row, request in enumerate(requests.resolved) if request.menu][:COMPARED_ROWS]
    compared = requests.take(with_menus).contexts() if with_menus else Contexts([], [], [])
    for model_id in decider.serving.models:
        done.notes += require_features(store, model_id, all_rows(), compared)
    if store.experiment.sticky:  # an assignment lasts, so no bad row may turn up after the first is made
        for rows in all_rows():
            resolve(rows)
        with sticky_decider(store) as sticky:
            sticky.log_abandoned()
    return share_limits.prices_on(decider, requests) if is_limited and decider.serving.models else {}
