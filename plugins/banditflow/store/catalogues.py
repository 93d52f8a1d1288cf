"""The catalogue's versions. Each is stored once, under a hash of its content, before a decision names it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.learners.items import CatalogueItems, ItemRules, MenuFeatures
from banditflow.schema import CATALOGUE_VERSION
from banditflow.storage.caches import memoized, read_cache
from banditflow.storage.digests import digest
from banditflow.storage.location import ListedFile, Location
from banditflow.storage.parquet import open_parquet
from banditflow.store.catalogue_files import (
    CHANGES_FILE,
    ITEMS_FILE,
    ChangedItems,
    as_parquet,
    changes_from,
    read_file,
    version_of,
    with_changes,
)
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store, StoreFiles
from banditflow.tables.items import read_items

# All items are stored again once one file of changes, or all of them, exceed these multiples of the base.
MAX_CHANGES, MAX_ALL_CHANGES = 0.5, 4
_Menu = tuple[str, ...]


class _ReadResult(BaseModel):
    """The result of reading the user's file. It is stored, so that only one process reads each change."""

    version: str | None = None
    fault: str | None = None
    rules: dict[str, Any] = {}


class _Summary(BaseModel):
    """The result in a version's manifest."""

    items: int
    base: str | None = None  # the whole version, if this one has only the changes to it
    base_bytes: int = 0
    changes_bytes: int = 0  # of all versions so far that have this base


class Catalogue:
    """The experiment's file of items, which may change at any time."""

    def __init__(self, store: Store) -> None:
        assert store.experiment.catalogue
        self._store, self._features = store, store.experiment.features
        self._config = store.experiment.catalogue
        self._file, self._folder = store.locate(self._config.file), store.root / "catalogues"
        self._cached: tuple[str, _ReadResult] | None = None  # with the fingerprint that it is for
        self._base: CatalogueItems | None = None  # the whole version that was needed last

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
        """Return the version that was last read without a fault, unless other rules held for it."""
        latest = _load_result(self._folder / "latest.json")
        return latest.version if latest.rules == self._config.rules else None

    def items(self, version: str) -> CatalogueItems:
        """Return the items of a stored version."""
        if not (base_version := _base_of(self._store.outputs.get(version))):
            base = self._whole(version)
            # Another object, since a model keeps what it has encoded for as long as the object lives.
            return CatalogueItems(version, base.ids, base.texts, base.rules)
        with self._store.outputs.fetched(version) as folder:
            return ChangedItems(self._whole(base_version), (folder / CHANGES_FILE).read_bytes())

    def fault(self) -> str | None:
        """Return why the file cannot be used, or None. This writes nothing."""
        try:
            fingerprint = self._fingerprint()
        except DataError as error:
            return str(error)
        result = _load_result(self._folder / "seen" / f"{fingerprint}.json")
        if result.version or result.fault:
            return result.fault
        return memoized(fingerprint, lambda: self._items_or_fault(self._file)[1])  # no server has read it yet

    def _fingerprint(self) -> str:
        """Return a digest that changes when the file or the settings for reading it do."""
        entries = self._file.entries()
        if [entry.location.path for entry in entries] != [self._file.path]:
            raise DataError(
                f"{self._file} is {'a folder' if entries else 'not there'}. Put one table of items there."
            )
        # A build may set a fixed mtime, so the ctime counts too.
        ctime = self._file.is_local and Path(self._file.path).stat().st_ctime_ns
        settings = self._features.model_dump(exclude_defaults=True) | self._config.rules
        return digest([str(self._file), settings, entries[0].size, entries[0].version, ctime])

    def _items_or_fault(self, file: Location) -> tuple[CatalogueItems | None, str | None]:
        try:
            return read_items(file, self._features, self._config), None
        except DataError as error:
            return None, str(error).replace(str(file), str(self._file))

    def _read(self, fingerprint: str, result_file: Location) -> _ReadResult:
        # Read a copy, since a large file may be replaced more often than it can be read.
        with TemporaryDirectory(prefix="banditflow-") as folder:
            copy = Path(folder, self._file.name)
            with suppress(FileNotFoundError):
                self._file.download(copy)
            if self._fingerprint() != fingerprint:
                raise DataError(
                    f"{self._file} changed while it was read. Write a copy, and then rename that."
                )
            items, fault = self._items_or_fault(Location.of(str(copy)))
        result = _ReadResult(version=self._publish(items) if items else None, fault=fault)
        result.rules = self._config.rules
        result_file.replace(result.model_dump_json().encode())
        return result

    def _publish(self, items: CatalogueItems) -> str:
        items.version = version_of(items)
        if not self._store.outputs.find(items.version):
            name, content, summary = self._as_changes(items) or self._as_whole(items)
            with TemporaryDirectory(prefix="banditflow-") as folder:
                Path(folder, name).write_bytes(content)
                self._store.outputs.publish(items.version, Path(folder), summary)
        return items.version

    def _as_whole(self, items: CatalogueItems) -> tuple[str, bytes, _Summary]:
        self._base, content = items, as_parquet(items)
        return ITEMS_FILE, content, _Summary(items=len(items), base_bytes=len(content))

    def _as_changes(self, items: CatalogueItems) -> tuple[str, bytes, _Summary] | None:
        """Return the changes to the last whole version, unless it is time to store all items again."""
        if not (previous := self.last_good()) or not (manifest := self._store.outputs.find(previous)):
            return None
        summary = _Summary.model_validate(manifest.result)
        summary.items, summary.base = len(items), summary.base or previous
        if not self._store.outputs.find(summary.base):
            return None
        content = changes_from(self._whole(summary.base), items)
        summary.changes_bytes += len(content)
        is_small = len(content) <= MAX_CHANGES * summary.base_bytes
        if is_small and summary.changes_bytes <= MAX_ALL_CHANGES * summary.base_bytes:
            return CHANGES_FILE, content, summary
        return None

    def _whole(self, version: str) -> CatalogueItems:
        if not self._base or self._base.version != version:
            with self._store.outputs.fetched(version) as folder:
                self._base = read_file(folder / ITEMS_FILE)
        return self._base


def versions_in_use(files: StoreFiles, since: datetime) -> set[str]:
    """Return the versions that a server may have used since this time."""
    recent = [entry.location for entry in _split_read_results(files, since)[1]]
    results = map(_load_result, (*recent, files.root / "catalogues" / "latest.json"))
    return {result.version for result in results if result.version}


def old_read_results(files: StoreFiles, since: datetime) -> list[ListedFile]:
    """Return the stored results of reading the file that `versions_in_use` no longer needs."""
    return _split_read_results(files, since)[0]


def _split_read_results(files: StoreFiles, since: datetime) -> tuple[list[ListedFile], list[ListedFile]]:
    """Split the results of reading the file at the last good one before `since`, which was in use then."""
    entries = sorted((files.root / "catalogues" / "seen").entries(), key=lambda entry: entry.modified)
    earlier = reversed(range(sum(entry.modified < since.timestamp() for entry in entries)))
    first = next((number for number in earlier if _load_result(entries[number].location).version), 0)
    return entries[:first], entries[first:]


def with_bases(files: StoreFiles, versions: Iterable[str]) -> set[str]:
    """Return these versions, and the whole versions that they hold changes to."""
    names = set(filter(None, versions))
    return names.union(filter(None, map(_base_of, filter(None, map(files.outputs.find, names)))))


def items_in_use(store: Store) -> CatalogueItems | None:
    """Return the items that are offered, or None if the experiment has no catalogue."""
    catalogue = Catalogue(store) if store.experiment.catalogue else None
    return catalogue.items(catalogue.in_use()) if catalogue else None


def logged_menu_features(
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
    by_version: dict[str, dict[_Menu, MenuFeatures | None]] = defaultdict(dict)
    for version, menu in logged:
        if version in stored:
            by_version[version][menu] = None
    ids = {version: set[str]().union(*logged_menus) for version, logged_menus in by_version.items()}
    merged = CatalogueItems("", [], [])  # filled in below, once every variant is known
    # From an item's id, features and codes to its row in `merged`.
    variants: dict[tuple[str, str, tuple[int, ...]], int] = {}
    settings: Mapping[str, Any] = {}  # the first `max_per` that is met, which is seldom changed
    for items in _stored_items(files, ids):
        settings = settings or ({"max_per": items.rules.max_per} if items.rules.max_per else {})
        has_codes = items.rules.max_per == settings.get("max_per")
        codes = list(map(tuple, items.rules.codes.T.tolist())) if has_codes else [()] * len(items)
        known = dict(zip(items.ids, zip(items.texts, codes, strict=True), strict=True))
        rows = {
            name: variants.setdefault((name, *known.get(name, ("{}", ()))), len(variants))
            for name in sorted(ids[items.version])
        }
        for menu in by_version[items.version]:
            by_version[items.version][menu] = MenuFeatures(merged, [rows[name] for name in menu])
    merged.ids, merged.texts, code_rows = map(list, zip(*variants, strict=True))
    no_codes = (0,) * len(settings.get("max_per", ()))
    all_codes = np.array([row or no_codes for row in code_rows], np.uint32).T
    merged.rules = ItemRules(settings, np.ones(len(merged), bool), all_codes)
    return [by_version[version][menu] if version in stored else None for version, menu in logged]


def _stored_items(files: StoreFiles, ids: Mapping[str, set[str]]) -> Iterator[CatalogueItems]:
    """Yield some items of each version. A whole version is read once for all that hold changes to it."""
    by_base: dict[str, list[Manifest]] = defaultdict(list)
    for manifest in map(files.outputs.get, ids):
        by_base[_base_of(manifest) or manifest.id].append(manifest)
    for base_version, manifests in by_base.items():
        all_ids = set[str]().union(*(ids[manifest.id] for manifest in manifests))
        base = _read_some(files, files.outputs.get(base_version), ITEMS_FILE, all_ids)
        for manifest in manifests:
            items = base.take([base.rows[name] for name in ids[manifest.id] if name in base.rows])
            if manifest.id != base_version:
                items = with_changes(items, _read_some(files, manifest, CHANGES_FILE, ids[manifest.id]))
            yield items


def _read_some(files: StoreFiles, manifest: Manifest, name: str, ids: Collection[str]) -> CatalogueItems:
    with open_parquet(files.root / manifest.path(name)) as parquet:
        items = read_file(parquet, ids)
    items.version = manifest.id
    return items


def _base_of(manifest: Manifest) -> str | None:
    return manifest.result.get("base")


def _load_result(result_file: Location) -> _ReadResult:
    """Return an empty result if its file is missing or damaged, so that the catalogue is read again."""
    return read_cache(result_file, _ReadResult.model_validate_json) or _ReadResult()
