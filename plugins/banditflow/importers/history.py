"""`banditflow import`: store a file of already-joined decisions as a data set of its own."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from io import BufferedReader
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel
from pydantic_core import to_json

from banditflow.errors import ConfigError, DataError
from banditflow.features.paths import drop_paths
from banditflow.importers import dsjson
from banditflow.importers.normalize import REWARD_WITHOUT_ITEM, Normalizer
from banditflow.importers.probability_checks import require_no_leak, require_shares, tested_among
from banditflow.importers.vw import examples
from banditflow.logs.database import one_engine
from banditflow.schema import FIELDS, MAX_ACTIONS, MIN_PROBABILITY
from banditflow.storage.location import Location
from banditflow.store.catalogues import items_in_use
from banditflow.store.erased import Erased
from banditflow.store.ledger.records import Import
from banditflow.store.ledger.state import State
from banditflow.store.rows import ROWS_FILE, SCHEMA
from banditflow.store.store import Store
from banditflow.tables.feature_summary import FeatureSummary, truncated_list
from banditflow.tables.files import TableFile
from banditflow.tables.header import plain
from banditflow.tables.mapping import Fault, MappedRow, MappedTable
from banditflow.times import from_ms

MAX_ROWS = 2_000_000
REJECTED_FILE = "rejected.jsonl"
LINE_STATUSES = ("used", "duplicate", "conflicting", "not_shown", "erased", "malformed", "blank")
IMPORTED_FIELDS = tuple(name for name in FIELDS if name not in ("reward_id", "metric", "revision"))
_Source = MappedTable | dsjson.DsjsonReader | examples.VwDecisionReader


@dataclass(frozen=True)
class Options:
    """How to read a file: the options of `banditflow import`."""

    columns: Mapping[str, str] = field(default_factory=dict)
    features: Sequence[str] = ()
    without_probabilities: bool = False
    probability: float | None = None  # of every row's action

    def __post_init__(self) -> None:
        if self.probability is not None and not MIN_PROBABILITY <= self.probability <= 1:
            raise ConfigError(
                f"--probability is {self.probability:g}: give each arm's share, from 1e-6 to 1, such as 0.5."
            )
        if self.probability is not None and self.without_probabilities:
            raise ConfigError("Give --probability or --without-probabilities, not both.")


class Rejection(BaseModel):
    """The rows that were left out for one reason."""

    reason: str
    rows: int = 0
    first_line: int
    first_value: str | None


class Report(BaseModel):
    """What was read from one file. It is stored in the import's manifest."""

    file: str
    import_id: str
    rows: int
    reward_sum: float
    counts: dict[str, int]  # every row of the file, by its status
    rejected: list[Rejection]
    notes: list[str]
    unused_columns: list[str] = []
    catalogues: list[str] = []  # the versions that its rows name


@dataclass(frozen=True)
class Prepared:
    """A file that has been read and stored, and that counts once `record` has run."""

    report: Report
    entry: Import


def prepare(store: Store, location: Location, options: Options) -> Prepared:
    """Read and check a file, and store its rows. Nothing learns from them until `record` has run."""
    experiment, catalogue = store.experiment, items_in_use(store)
    actions, default = tuple(map(str, experiment.actions or ())), experiment.rewards.default
    source = _source(location, options, actions, experiment.timezone)
    normalizer = Normalizer(
        actions,
        default,
        needs_probability=not options.without_probabilities,
        drop=experiment.features.drop,
        catalogue=catalogue.version if catalogue else None,
    )
    with TemporaryDirectory(prefix="banditflow-") as name:
        folder = Path(name)
        with (
            (folder / REJECTED_FILE).open("w", encoding="utf-8") as rejected,
            one_engine(experiment.join.memory_mb),
        ):
            collector = _RowCollector(normalizer, rejected, Erased(store.root))
            table = collector.read(_with_probability(source, options.probability), location)
        if unknown := [
            version for version in sorted(normalizer.catalogues) if not store.outputs.find(version)
        ]:
            raise DataError(
                f"{location} names {unknown[0]}, which this store does not have. Copy `catalogues/` "
                "from the store that logged it, or take out catalogue_version to use today's features."
            )
        notes = [*collector.feature_summary.notes(), *source.notes()]
        if options.probability is not None:
            require_shares(table, options.probability, location)
            if tested := tested_among(actions, table, options.probability):
                table = _with_menu(table, pa.nulls(table.num_rows, pa.string()), tested)
                collector.digest.update(to_json(tested))
                notes.append(
                    f"Only {truncated_list(tested)} were in this test, so it says nothing of other actions."
                )
        require_no_leak(table, location)
        entry = _entry(table, location, collector.digest.hexdigest())
        if without_reward := entry.rows - entry.matched:
            notes.append(
                f"{without_reward:,} rows have no reward, and count as rewards.default ({default:g})."
            )
        if catalogue and catalogue.version in normalizer.catalogues:
            notes += _catalogue_notes(table, catalogue.version, catalogue.rows.keys())
        if repeats := normalizer.repeats_kept:
            notes.append(f"{repeats:,} rows repeat an event id. They are kept, as the old trainer did.")
        if entry.with_probability < entry.rows and options.without_probabilities:
            lacking = entry.rows - entry.with_probability
            notes.append(f"{lacking:,} rows are used for training, but not for evaluation.")
        report = Report(
            file=str(location),
            import_id=entry.id,
            rows=entry.rows,
            reward_sum=entry.reward_sum,
            counts=collector.counts
            | {
                "used": entry.rows,
                "blank": source.blank if isinstance(source, MappedTable) else source.file.blank,
            },
            rejected=collector.rejections(),
            notes=notes,
            unused_columns=source.unused() if isinstance(source, MappedTable) else [],
            catalogues=sorted(normalizer.catalogues),
        )
        if not store.outputs.find(entry.id):
            pq.write_table(table, folder / ROWS_FILE, compression="zstd", store_schema=False)
            store.outputs.publish(entry.id, folder, report)
    return Prepared(report, entry)


def record(store: Store, prepared: Prepared) -> bool:
    """Put the import in the ledger, and return whether its rows are new.

    The same file, read with other options, replaces its earlier import.
    """
    entry, added = prepared.entry, False

    def unless_known(state: State) -> Import | None:
        nonlocal added
        if added := entry.id not in state.imports:
            return entry
        # These rows are imported already. If this file has an earlier import with other rows, remove that.
        earlier = (old for old in state.imports.values() if old.checksum == entry.checksum)
        return next((old.model_copy(update={"removed": True}) for old in earlier if old.id != entry.id), None)

    store.ledger.commit(unless_known)
    return added


def remove(store: Store, import_id: str) -> Import:
    """Mark an import as removed, so that later models are built without it, and return it."""
    imports = store.ledger.state().imports
    if import_id not in imports:
        raise ConfigError(f"There is no import {import_id!r}. `banditflow status` lists them.")
    store.ledger.add(imports[import_id].model_copy(update={"removed": True}))
    return imports[import_id]


def describe(rejection: Rejection) -> str:
    """Return a phrase such as "3 where action is missing (first in line 7)"."""
    value = f", {rejection.first_value}" if rejection.first_value else ""
    return f"{rejection.rows:,} where {rejection.reason} (first in line {rejection.first_line}{value})"


def _catalogue_notes(table: pa.Table, version: str, items: Iterable[str]) -> Iterator[str]:
    yield f"Items have the features that the catalogue gives them now, in {version}."
    if lacking := sorted(set(table["action"].unique().to_pylist()).difference(items)):
        yield f"It lacks {len(lacking):,} of the actions taken, which have none: {truncated_list(lacking)}."


def _source(location: Location, options: Options, actions: Sequence[str], zone: str) -> _Source:
    """Return the reader for the file's format: DSJSON, Vowpal Wabbit's, or a table."""
    file, columns = TableFile(location), options.columns
    first_rows = [row.cells for row in islice(file.rows(), 20)] if file.format == "jsonl" else []
    if any(map(dsjson.is_dsjson, first_rows)):
        if options.features or columns.keys() - {"reward"}:
            raise ConfigError(f"{file} is DSJSON, whose fields are fixed. Leave out --column and --features.")
        return dsjson.DsjsonReader(file, columns.get("reward", dsjson.LABEL), actions, zone)
    table_columns = [columns.get(name) or name for name in ("action_prob", "reward")]
    is_text = file.format == "csv" and examples.is_vw_text(file, table_columns)
    is_table = any(plain(key) in map(plain, table_columns) for row in first_rows for key in row)
    if is_text or (any(map(examples.is_vw_json, first_rows)) and not is_table):
        if options.features or columns:
            raise ConfigError(
                f"{file} is a Vowpal Wabbit log, whose fields are fixed. Leave out --column and --features."
            )
        return examples.VwDecisionReader(
            file, examples.VwTextReader(file) if is_text else file.rows(), actions
        )
    logged = not options.without_probabilities and options.probability is None
    return MappedTable(
        location,
        wanted=IMPORTED_FIELDS,
        needed=["action", "reward", *(["action_prob"] if logged else [])],
        columns=columns,
        features=options.features,
        zone=zone,
        advice="Name yours with --column FIELD=NAME and --features. If no probability was logged, give an "
        "A/B test's with --probability, or train on the rows all the same with --without-probabilities.",
    )


def _with_probability(source: _Source, probability: float | None) -> Iterator[MappedRow]:
    for mapped in source:
        if probability is not None:
            logged = mapped.fields.setdefault("action_prob", probability)
            if abs(logged - probability) > 1e-6:
                raise DataError(
                    f"{source.file}, line {mapped.row.line}: the probability {logged:g} was logged, but "
                    f"--probability is {probability:g}. Leave the option out."
                )
        yield mapped


class _RowCollector:
    """One pass over a file, which uses each row or counts it under one status."""

    def __init__(self, normalizer: Normalizer, rejected: TextIO, erased: Erased) -> None:
        self._normalizer, self._rejected, self._erased = normalizer, rejected, erased
        self._reasons: dict[str, Rejection] = {}
        self._seen: dict[str, tuple[bytes, int]] = {}  # each id's content and first line
        self._conflicting: set[str] = set()
        self.counts = dict.fromkeys(LINE_STATUSES, 0)
        self.digest, self.feature_summary = hashlib.sha256(), FeatureSummary()

    def read(self, source: Iterable[MappedRow], location: Location) -> pa.Table:
        """Return the usable rows. Raise if there are none."""
        rows, batches = self._usable(source, location), []
        while batch := list(islice(rows, 10_000)):
            batches.append(pa.RecordBatch.from_pylist(batch, SCHEMA))
            if len(self._seen) > MAX_ROWS:
                raise DataError(f"{location} has over {MAX_ROWS:,} rows. Import it as several files.")
        table = pa.Table.from_batches(batches, SCHEMA)
        for event_id in sorted(self._conflicting):
            self._reject("conflicting", self._seen[event_id][1], _conflict(event_id))
        table = table.filter(~pc.field("event_id").isin(pa.array(list(self._conflicting), pa.string())))
        if not table.num_rows:
            why = "; ".join(map(describe, self.rejections()[:3])) or "it has no rows"
            raise DataError(f"{location} has no row that can be used: {why}.")
        return _with_all_actions(table, location)

    def rejections(self) -> list[Rejection]:
        """Return why rows were left out, the commonest reason first."""
        return sorted(self._reasons.values(), key=lambda rejection: -rejection.rows)

    def _usable(self, source: Iterable[MappedRow], location: Location) -> Iterator[dict[str, Any]]:
        for mapped in self._normalizer.checked(source):
            if self._erased.has_unit(mapped.fields.get("unit_id")):
                self._reject("erased", mapped.row.line, Fault("the unit has been erased"))
                continue
            row, line = self._normalizer.shape(mapped), mapped.row.line
            if isinstance(row, Fault):
                if (
                    row.reason == REWARD_WITHOUT_ITEM
                ):  # skipping such rows would keep only the slates that earned nothing
                    raise DataError(f"{location}, line {line}: {REWARD_WITHOUT_ITEM}.")
                self._reject("malformed", line, row)
            elif mapped.fields.get("shown") is False:
                self._reject("not_shown", line, Fault("the action was never shown"))
            elif self._is_new(row, line, named="event_id" in mapped.fields):
                self.feature_summary.add(
                    drop_paths(mapped.fields["observation"], self._normalizer.drop), line
                )
                yield row

    def _is_new(self, row: dict[str, Any], line: int, *, named: bool) -> bool:
        event_id = row["event_id"]
        # A generated id is blanked, so that the same rows in another format are the same data set.
        # Without a unit_id, sample_prob derives from that id, so it is blanked too.
        blanked = {"event_id": 0} if row["unit_id"] else {"event_id": 0, "sample_prob": 0}
        content = hashlib.sha256(to_json(row if named else row | blanked)).digest()
        if event_id not in self._seen:
            self._seen[event_id] = (content, line)
            self.digest.update(content)
            return True
        if self._seen[event_id][0] == content:
            self._reject("duplicate", line, Fault("the row repeats an earlier one", event_id))
        else:
            self._conflicting.add(event_id)
            self.digest.update(content)
            self._reject("conflicting", line, _conflict(event_id))
        return False

    def _reject(self, status: str, line: int, fault: Fault) -> None:
        value = None if fault.value is None else repr(fault.value)[:80]
        first = Rejection(reason=fault.reason, first_line=line, first_value=value)
        self._reasons.setdefault(fault.reason, first).rows += 1
        self.counts[status] += 1
        print(to_json({"line": line, "fate": status, "reason": str(fault)}).decode(), file=self._rejected)


def _conflict(event_id: str) -> Fault:
    return Fault("different rows share an event_id", event_id)


def _with_all_actions(table: pa.Table, location: Location) -> pa.Table:
    """Where neither a row nor the experiment lists the actions, they are all that the file names."""
    if not table["actions"].null_count:
        return table
    actions = sorted(pc.unique(table["action"]).to_pylist(), key=lambda action: (len(action), action))
    if len(actions) > MAX_ACTIONS:
        raise DataError(
            f"{location} names {len(actions):,} actions, and a decision may have {MAX_ACTIONS}. "
            "List those that were eligible in each row, in a column `actions`."
        )
    return _with_menu(table, table["actions"].combine_chunks(), actions)


def _with_menu(table: pa.Table, listed_menus: pa.Array, actions: list[str]) -> pa.Table:
    """Fill the column `actions` from `listed_menus`, and with `actions` where that is null."""
    # As a dictionary, since a long list in every row would fill the memory.
    encoded = listed_menus.dictionary_encode()
    menus = pa.concat_arrays([encoded.dictionary, pa.array([to_json(actions).decode()])])
    column = pa.DictionaryArray.from_arrays(encoded.indices.fill_null(len(menus) - 1), menus)
    return table.set_column(SCHEMA.get_field_index("actions"), "actions", column)


def _entry(table: pa.Table, location: Location, digest: str) -> Import:
    times, rewards = table["time_ms"].to_numpy(), table["reward"].to_numpy()
    with location.open() as file:
        checksum = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
    return Import(
        id=f"import-{digest[:16]}",
        start=from_ms(int(times.min())),
        end=from_ms(int(times.max()) + 1),
        file=location.name,
        checksum=checksum,
        rows=table.num_rows,
        matched=np.count_nonzero(table["rewards"].to_numpy()),
        with_probability=table.num_rows - table["action_prob"].null_count,
        rewarded=np.count_nonzero(rewards),
        reward_sum=rewards.sum(),
    )
