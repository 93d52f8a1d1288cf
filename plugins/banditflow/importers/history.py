"""`banditflow import`: store a table of already-joined decisions.

Each file becomes a data set of its own, so that a folder which has grown adds only its new parts. The
checks see all parts together, since a folder may be partitioned by action.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import feather
from pydantic import BaseModel
from pydantic_core import to_json

from banditflow.errors import ConfigError, DataError
from banditflow.formatting import truncated_list
from banditflow.importers.normalize import Normalizer
from banditflow.importers.probability_checks import require_no_leak
from banditflow.importers.reading import (
    MAX_ROWS,
    ImportOptions,
    Rejection,
    RowCollector,
    reader_of,
    with_probabilities,
)
from banditflow.importers.shares import ArmShares
from banditflow.schema import MAX_ACTIONS
from banditflow.storage.duckdb_engine import one_engine
from banditflow.storage.location import Location
from banditflow.store.catalogues import items_in_use
from banditflow.store.erased import Erased
from banditflow.store.ledger.records import Import
from banditflow.store.ledger.state import State
from banditflow.store.rows import ROWS_FILE, SCHEMA
from banditflow.store.store import Store
from banditflow.tables.files import TableFile
from banditflow.tables.folders import TablePart, TableParts, parts_of
from banditflow.tables.mapping import MappedTable
from banditflow.times import from_ms

REJECTED_FILE = "rejected.jsonl"
MAX_SAMPLE_BYTES = 512 * 2**20  # of the rows of a folder that are checked together


class ImportReport(BaseModel):
    """What was read from one file. It is stored in the import's manifest."""

    file: str
    import_id: str = ""
    rows: int
    reward_sum: float
    counts: dict[str, int]  # every row of the file, by its status
    rejected: list[Rejection]
    notes: list[str]  # shown, but never stored, since they may quote rows that an erasure must remove
    unused_columns: list[str] = []
    catalogues: list[str] = []  # the versions that its rows name


@dataclass(frozen=True)
class PreparedImport:
    """A file that has been read and stored, and that counts once `record` has run."""

    report: ImportReport
    entry: Import | None  # None for a part of a folder that has no usable row


def prepare(store: Store, source: Location | TableParts, options: ImportOptions) -> list[PreparedImport]:
    """Read and check a file or a folder, and store its rows. Nothing learns from them before `record`."""
    parts = source if isinstance(source, TableParts) else parts_of(source)
    actions = store.experiment.action_names
    shares = None if options.probability is None else ArmShares(options.probability, actions)
    filled = [part for part in parts.files if len(parts.files) == 1 or not TableFile(part.location).is_empty]
    with TemporaryDirectory(prefix="banditflow-") as name:
        with one_engine(store.experiment.join.memory_mb):
            files = [
                _StagedFile(store, part, options, shares, Path(name, str(n))) for n, part in enumerate(filled)
            ]
        if not (used := [file for file in files if file.report.rows]):
            rejected = [rejection for file in files for rejection in file.report.rejected]
            why = "; ".join(map(describe, rejected[:3])) or "it has no rows"
            raise DataError(f"{parts.location} has no row that can be used: {why}.")
        chosen = sorted(
            set().union(*(file.chosen for file in used)), key=lambda action: (len(action), action)
        )
        sample = _with_all_actions(_sample(used), chosen, parts.location)
        if shares:
            shares.require_in(sample, parts.location)
        tested = shares.tested_arms(sample, chosen) if shares else None
        require_no_leak(sample, parts.location)
        del sample
        used[0].report.notes += parts.notes()
        checksums = set[str]()
        return [
            file.publish(chosen, tested, checksums) if file.report.rows else PreparedImport(file.report, None)
            for file in files
        ]


class _StagedFile:
    """One file that has been read. Its rows wait in a temporary folder until all parts are checked."""

    def __init__(
        self, store: Store, part: TablePart, options: ImportOptions, shares: ArmShares | None, folder: Path
    ) -> None:
        self._store, self._part, self._folder = store, part, folder
        self._unchecked = folder.with_name(f"{folder.name}.arrow")
        experiment, catalogue, location = store.experiment, items_in_use(store), part.location
        source, default = reader_of(part, options, experiment), experiment.rewards.default
        normalizer = Normalizer(
            experiment.action_names,
            default,
            needs_probability=not options.without_probabilities,
            drop=experiment.features.drop,
            catalogue=catalogue.version if catalogue else None,
        )
        folder.mkdir()
        with (folder / REJECTED_FILE).open("w", encoding="utf-8") as rejected:
            collector = RowCollector(normalizer, rejected, Erased(store.root))
            table = collector.read(
                with_probabilities(source, shares, location) if shares else source, location
            )
        for version in sorted(normalizer.catalogues):
            if not store.outputs.find(version):
                raise DataError(
                    f"{location} names {version}, which this store does not have. Copy `catalogues/` "
                    "from the store that logged it, or take out catalogue_version to use today's features."
                )
        feather.write_feather(table, self._unchecked)
        self._digest, self.size = collector.digest, table.nbytes
        self.chosen: set[str] = set(table["action"].unique().to_pylist())
        notes = [*collector.feature_summary.notes(), *source.notes()]
        if without_reward := len(table) - np.count_nonzero(table["rewards"].to_numpy()):
            notes.append(
                f"{without_reward:,} rows have no reward, and count as rewards.default ({default:g})."
            )
        if catalogue and catalogue.version in normalizer.catalogues:
            notes += _catalogue_notes(self.chosen, catalogue.version, catalogue.rows.keys())
        if repeats := normalizer.repeats_kept:
            notes.append(f"{repeats:,} rows repeat an event id. They are kept, as the old trainer did.")
        if (lacking := table["action_prob"].null_count) and options.without_probabilities:
            notes.append(f"{lacking:,} rows are used for training, but not for evaluation.")
        blank = source.blank if isinstance(source, MappedTable) else source.file.blank
        self.report = ImportReport(
            file=str(location),
            rows=len(table),
            reward_sum=table["reward"].to_numpy().sum(),
            counts=collector.counts | {"used": len(table), "blank": blank},
            rejected=collector.rejections(),
            notes=notes,
            unused_columns=source.unused() if isinstance(source, MappedTable) else [],
            catalogues=sorted(normalizer.catalogues),
        )

    def table(self) -> pa.Table:
        """Return the usable rows."""
        return feather.read_table(self._unchecked)

    def publish(self, chosen: list[str], tested: list[str] | None, checksums: set[str]) -> PreparedImport:
        """Store the rows. `chosen` and `tested` are the whole table's actions, and `checksums` its files'."""
        table = _with_all_actions(self.table(), chosen, self._part.location)
        if tested:
            table = _with_menu(table, pa.nulls(len(table), pa.string()), tested)
            self.report.notes.append(
                f"Only {truncated_list(tested)} were in this test, so it says nothing of other actions."
            )
        times = table["time_ms"].to_numpy()
        self._digest.update(to_json(tested) if tested else b"")
        entry = Import(
            id=f"import-{self._digest.hexdigest()[:16]}",
            start=from_ms(int(times.min())),
            end=from_ms(int(times.max()) + 1),
            file=self._part.location.name,
            checksum=self._checksum(checksums),
            rows=len(table),
            matched=np.count_nonzero(table["rewards"].to_numpy()),
            with_probability=len(table) - table["action_prob"].null_count,
            rewarded=np.count_nonzero(table["reward"].to_numpy()),
            reward_sum=self.report.reward_sum,
        )
        self.report.import_id = entry.id
        if not self._store.outputs.find(entry.id):
            pq.write_table(table, self._folder / ROWS_FILE, compression="zstd", store_schema=False)
            self._store.outputs.publish(entry.id, self._folder, self.report.model_copy(update={"notes": []}))
        return PreparedImport(self.report, entry)

    def _checksum(self, taken: set[str]) -> str:
        """Return what a later import knows this file by. Equal files in other partitions are other files."""
        with self._part.location.open() as file:
            checksum = hashlib.file_digest(cast(BufferedReader, file), "sha256")
        if checksum.hexdigest() in taken and self._part.partition:
            checksum.update(to_json(self._part.partition))
        taken.add(checksum.hexdigest())
        return checksum.hexdigest()


def _sample(files: Sequence[_StagedFile]) -> pa.Table:
    """Return all rows, or as many as one file may have, taken evenly from the parts and by whole units."""
    rows, size = sum(file.report.rows for file in files), sum(file.size for file in files)
    share = min(MAX_ROWS / rows, max(MAX_SAMPLE_BYTES, *(file.size for file in files)) / size)
    tables = (file.table() for file in files)
    return pa.concat_tables(
        table if share >= 1 else table.filter(pc.field("sample_prob") <= share) for table in tables
    )


def record(store: Store, prepared: PreparedImport) -> bool:
    """Put the import in the ledger, and return whether its rows are new.

    The same file, read with other options or by a later release, replaces its earlier import.
    """
    if (entry := prepared.entry) is None:
        return False
    added = False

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


def _catalogue_notes(chosen: Collection[str], version: str, items: Iterable[str]) -> Iterator[str]:
    yield f"Items have the features that the catalogue gives them now, in {version}."
    if lacking := sorted(set(chosen).difference(items)):
        yield f"It lacks {len(lacking):,} of the actions taken, which have none: {truncated_list(lacking)}."


def _with_all_actions(table: pa.Table, actions: list[str], location: Location) -> pa.Table:
    """Where neither a row nor the experiment lists the actions, they are all that the table names."""
    if not table["actions"].null_count:
        return table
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
