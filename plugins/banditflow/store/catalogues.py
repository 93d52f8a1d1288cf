"""The catalogue's versions. Each is stored once, under a hash of its content, before a decision names it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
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
from banditflow.learners.items import CatalogueItems, MenuFeatures
from banditflow.schema import CATALOGUE_VERSION
from banditflow.storage.digests import digest
from banditflow.storage.location import Location
from banditflow.store.store import Store, StoreFiles
from banditflow.tables.items import read_items

ITEMS_FILE = "items.parquet"
_Menu = tuple[str, ...]


class _ReadResult(BaseModel):
    """The result of reading the user's file. It is stored, so that only one process reads each change."""

    version: str | None = None
    fault: str | None = None


class Catalogue:
    """The experiment's file of items, which may change at any time."""

    def __init__(self, store: Store) -> None:
        assert store.experiment.catalogue
        self._store, self._features = store, store.experiment.features
        self._file, self._folder = store.locate(store.experiment.catalogue.file), store.root / "catalogues"
        self._cached: tuple[str, _ReadResult] | None = None  # with the fingerprint that it is for

    def version(self) -> str:
        """Return the version of the file, and store it if it is new. Raise DataError if it is broken."""
        fingerprint = self._fingerprint()
        if not self._cached or self._cached[0] != fingerprint:
            result_file = self._folder / "seen" / f"{fingerprint}.json"
            result = _load_result(result_file)
            is_usable = result.fault or (result.version and self._store.outputs.find(result.version))
            if not is_usable:
                result = self._read(fingerprint, result_file)
            if result.version and result.version != self.last_good():
                (self._folder / "latest.json").replace(result.model_dump_json().encode())
            self._cached = fingerprint, result
        if not (version := self._cached[1].version):
            raise DataError(self._cached[1].fault)
        return version

    def in_use(self) -> str:
        """Return the file's version, or the last good version while the file is broken."""
        try:
            return self.version()
        except DataError:
            if version := self.last_good():
                return version
            raise

    def last_good(self) -> str | None:
        """Return the version that was last read without a fault."""
        return _load_result(self._folder / "latest.json").version

    def fault(self) -> str | None:
        """Return why the file cannot be used, or None. This writes nothing."""
        try:
            fingerprint = self._fingerprint()
        except DataError as error:
            return str(error)
        result = _load_result(self._folder / "seen" / f"{fingerprint}.json")
        if result.version:
            return None
        return result.fault or _fault_of(self._file, self._features, fingerprint)

    def _fingerprint(self) -> str:
        """Return a digest that changes when the file or the settings for reading it do."""
        entries = self._file.entries()
        if [entry.location.path for entry in entries] != [self._file.path]:
            raise DataError(
                f"{self._file} is {'a folder' if entries else 'not there'}. Put one table of items there."
            )
        # A build may set a fixed mtime, so the ctime counts too.
        ctime = self._file.is_local and Path(self._file.path).stat().st_ctime_ns
        settings = self._features.model_dump(exclude_defaults=True)
        return digest([str(self._file), settings, entries[0].size, entries[0].version, ctime])

    def _read(self, fingerprint: str, result_file: Location) -> _ReadResult:
        try:
            features, fault = read_items(self._file, self._features), None
        except DataError as error:
            features, fault = {}, str(error)
        if self._fingerprint() != fingerprint:
            raise DataError(f"{self._file} changed while it was read. Write a copy, and then rename that.")
        result = _ReadResult(fault=fault) if fault else _ReadResult(version=self._publish(features))
        result_file.replace(result.model_dump_json().encode())
        return result

    def _publish(self, features: dict[str, str]) -> str:
        items = _items_of(list(features), list(features.values()))
        if not self._store.outputs.find(items.version):
            with TemporaryDirectory(prefix="banditflow-") as folder:
                Path(folder, ITEMS_FILE).write_bytes(as_parquet(items))
                summary = RootModel[dict[str, int]]({"items": len(items)})
                self._store.outputs.publish(items.version, Path(folder), summary)
        return items.version


def versions_in_use(files: StoreFiles, since: datetime) -> set[str]:
    """Return the versions that a server may have used since this time."""
    folder = files.root / "catalogues"
    entries = sorted((folder / "seen").entries(), key=lambda entry: entry.modified)
    seen = [
        (entry.modified, version) for entry in entries if (version := _load_result(entry.location).version)
    ]
    earlier = sum(at < since.timestamp() for at, _ in seen)
    latest = _load_result(folder / "latest.json").version
    first = max(earlier - 1, 0)  # the last version from before `since` was still in use then
    return {version for _, version in seen[first:]} | {latest or ""}


def items_in_use(store: Store) -> CatalogueItems | None:
    """Return the items that are offered, or None if the experiment has no catalogue."""
    return load_items(store, Catalogue(store).in_use()) if store.experiment.catalogue else None


def load_items(files: StoreFiles, version: str) -> CatalogueItems:
    """Return the items of a stored version."""
    with TemporaryDirectory(prefix="banditflow-") as folder:
        files.outputs.fetch(version, Path(folder))
        return from_parquet(Path(folder, ITEMS_FILE))


def logged_offers(
    files: StoreFiles, versions: Sequence[str | None], menus: Sequence[_Menu]
) -> list[MenuFeatures | None]:
    """Return the catalogue's features of each logged menu, in the version that its decision saw.

    Versions differ in few items, so all menus share one list, which has each variant of an item once.
    """
    # A log may have a `catalogue_version` that is the application's, and names no stored version.
    stored = {version for version in set(versions) if version and re.fullmatch(CATALOGUE_VERSION, version)}
    if not stored:
        return [None] * len(menus)
    logged = list(zip(versions, menus, strict=True))
    menus_by_version: dict[str, dict[_Menu, MenuFeatures | None]] = defaultdict(dict)
    for version, menu in logged:
        if version in stored:
            menus_by_version[version][menu] = None
    merged = CatalogueItems("", [], [])  # filled in below, once every variant is known
    positions: dict[tuple[str, str], int] = {}  # from an item's id and features to its row in `merged`
    for version, offers in menus_by_version.items():
        ids = sorted(set[str]().union(*offers))
        texts = _features_of(files, version, ids)
        rows = {name: positions.setdefault((name, texts.get(name, "{}")), len(positions)) for name in ids}
        for menu in offers:
            offers[menu] = MenuFeatures(merged, [rows[name] for name in menu])
    merged.ids, merged.texts = [name for name, _ in positions], [text for _, text in positions]
    return [menus_by_version[version][menu] if version in stored else None for version, menu in logged]


def _features_of(files: StoreFiles, version: str, ids: Collection[str]) -> dict[str, str]:
    """Return the features of these items as JSON, without loading the whole version."""
    location = files.root / files.outputs.get(version).path(ITEMS_FILE)
    wanted = pc.field("id").isin(pa.array(ids, pa.string()))
    features: dict[str, str] = {}
    try:
        with location.open() as file:
            for batch in pq.ParquetFile(file).iter_batches(10_000):
                features |= dict(zip(*batch.filter(wanted).to_pydict().values(), strict=True))
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise DataError(f"{location} cannot be read ({error}). Restore it from a backup.") from None
    return features


def as_parquet(items: CatalogueItems) -> bytes:
    """Return the content of an items file."""
    sink, table = pa.BufferOutputStream(), pa.table({"id": items.ids, "features": items.texts})
    pq.write_table(table, sink, compression="zstd", row_group_size=10_000)
    return bytes(sink.getvalue())


def from_parquet(file: Path) -> CatalogueItems:
    """Read an items file."""
    return _items_of(*pq.ParquetFile(file).read().to_pydict().values())


def _items_of(ids: list[str], texts: list[str]) -> CatalogueItems:
    content = hashlib.sha256()
    for name, text in zip(ids, texts, strict=True):
        content.update(f"{len(name)} {name}{text}".encode())
    return CatalogueItems(f"catalogue-{content.hexdigest()[:16]}", ids, texts)


def _load_result(result_file: Location) -> _ReadResult:
    """Return an empty result if its file is missing or damaged, so that the catalogue is read again."""
    try:
        return _ReadResult.model_validate_json(result_file.read() or b"{}")
    except ValidationError:
        return _ReadResult()


@lru_cache(maxsize=16)
def _fault_of(file: Location, settings: FeatureConfig, fingerprint: str) -> str | None:
    """Return why the file cannot be read, or None. `fingerprint` is only part of the cache's key."""
    try:
        read_items(file, settings)
    except DataError as error:
        return str(error)
    return None
