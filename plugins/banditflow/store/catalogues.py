"""Versions of the catalogue. Each is stored once, named by its content, before a decision names it."""

import hashlib
from collections.abc import Collection
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, RootModel, ValidationError

from banditflow.config.features import FeatureConfig
from banditflow.errors import DataError
from banditflow.learners.items import Items
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.store import Store, StoreFiles
from banditflow.tables.items import read_items

ITEMS_FILE = "items.parquet"


class _Outcome(BaseModel):
    """What came of reading the user's file. It is kept, so that one process reads each change."""

    version: str | None = None
    fault: str | None = None


class Catalogue:
    """The experiment's file of items, which may change at any time."""

    def __init__(self, store: Store) -> None:
        assert store.experiment.catalogue
        self._store, self._told = store, store.experiment.features
        self._file, self._folder = store.locate(store.experiment.catalogue), store.root / "catalogues"
        self._known: tuple[str, _Outcome] | None = None

    def version(self) -> str:
        """That of the file as it is now, which is stored if it is new. Raises DataError if it is broken."""
        stamp = self._stamp()
        if not self._known or self._known[0] != stamp:
            outcome = _recalled(memo := self._folder / "seen" / f"{stamp}.json")
            if not outcome or (outcome.version and not self._store.outputs.find(outcome.version)):
                outcome = self._read(stamp, memo)
            if outcome.version and outcome.version != self.last_good():
                (self._folder / "latest.json").replace(outcome.model_dump_json().encode())
            self._known = stamp, outcome
        if not (version := self._known[1].version):
            raise DataError(self._known[1].fault)
        return version

    def in_use(self) -> str:
        """The file's version; or while that is broken, the last good one."""
        try:
            return self.version()
        except DataError:
            if version := self.last_good():
                return version
            raise

    def last_good(self) -> str | None:
        return (_recalled(self._folder / "latest.json") or _Outcome()).version

    def fault(self) -> str | None:
        """Why the file cannot be used. Nothing is written."""
        try:
            stamp = self._stamp()
        except DataError as error:
            return str(error)
        outcome = _recalled(self._folder / "seen" / f"{stamp}.json")
        return outcome.fault if outcome else _fault_of(self._file, self._told, stamp)

    def _stamp(self) -> str:
        entries = self._file.entries()
        if [entry.location.path for entry in entries] != [self._file.path]:
            raise DataError(
                f"{self._file} is {'a folder' if entries else 'not there'}. Put one table of items there."
            )
        replaced = (
            self._file.is_local and Path(self._file.path).stat().st_ctime_ns
        )  # a build may fix its mtime
        return digest(
            [
                str(self._file),
                self._told.model_dump(exclude_defaults=True),
                entries[0].size,
                entries[0].version,
                replaced,
            ]
        )

    def _read(self, stamp: str, memo: Location) -> _Outcome:
        try:
            found, fault = read_items(self._file, self._told), None
        except DataError as error:
            found, fault = {}, str(error)
        if self._stamp() != stamp:
            raise DataError(f"{self._file} changed while it was read. Write a copy, and then rename that.")
        outcome = _Outcome(fault=fault) if fault else _Outcome(version=self._publish(found))
        memo.replace(outcome.model_dump_json().encode())
        return outcome

    def _publish(self, found: dict[str, str]) -> str:
        items = _named(list(found), list(found.values()))
        if not self._store.outputs.find(items.version):
            with TemporaryDirectory(prefix="banditflow-") as folder:
                Path(folder, ITEMS_FILE).write_bytes(as_parquet(items))
                self._store.outputs.publish(
                    items.version, Path(folder), RootModel[dict[str, int]]({"items": len(items)})
                )
        return items.version


def versions_in_use(files: StoreFiles, since: datetime) -> set[str]:
    """Those that a server may have had at any time since."""
    folder = files.root / "catalogues"
    memos = sorted((folder / "seen").entries(), key=lambda each: each.modified)
    read = [
        (each.modified, found.version)
        for each in memos
        if (found := _recalled(each.location)) and found.version
    ]
    earlier = sum(at < since.timestamp() for at, _ in read)
    latest = _recalled(folder / "latest.json") or _Outcome()
    return {version for _, version in read[max(earlier - 1, 0) :]} | {latest.version or ""}


def items_in_use(store: Store) -> Items | None:
    return load_items(store, Catalogue(store).in_use()) if store.experiment.catalogue else None


def load_items(files: StoreFiles, version: str) -> Items:
    with TemporaryDirectory(prefix="banditflow-") as folder:
        files.outputs.fetch(version, Path(folder))
        return from_parquet(Path(folder, ITEMS_FILE))


def some_items(files: StoreFiles, version: str, ids: Collection[str]) -> dict[str, str]:
    """The features of these ids, as JSON."""
    location = files.root / files.outputs.get(version).path(ITEMS_FILE)
    wanted, found = pc.field("id").isin(pa.array(ids, pa.string())), dict[str, str]()
    try:
        with location.open() as file:
            for batch in pq.ParquetFile(file).iter_batches(10_000):
                found |= dict(zip(*batch.filter(wanted).to_pydict().values(), strict=True))
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise DataError(f"{location} cannot be read ({error}). Restore it from a backup.") from None
    return found


def as_parquet(items: Items) -> bytes:
    sink, table = pa.BufferOutputStream(), pa.table({"id": items.ids, "features": items.texts})
    pq.write_table(table, sink, compression="zstd", row_group_size=10_000)
    return bytes(sink.getvalue())


def from_parquet(file: Path) -> Items:
    return _named(*pq.ParquetFile(file).read().to_pydict().values())


def _named(ids: list[str], texts: list[str]) -> Items:
    content = hashlib.sha256()
    for name, text in zip(ids, texts, strict=True):
        content.update(f"{len(name)} {name}{text}".encode())
    return Items(f"catalogue-{content.hexdigest()[:16]}", ids, texts)


def _recalled(memo: Location) -> _Outcome | None:
    try:
        return _Outcome.model_validate_json(memo.read() or b"")
    except ValidationError:  # missing or damaged, and so made anew
        return None


@lru_cache(maxsize=16)
def _fault_of(file: Location, told: FeatureConfig, stamp: str) -> str | None:
    try:
        read_items(file, told)
    except DataError as error:
        return str(error)
    return None
