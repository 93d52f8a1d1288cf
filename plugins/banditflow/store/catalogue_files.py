"""The files of a catalogue's version: all its items, or only how it differs from a version that has all."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from banditflow.learners.items import CatalogueItems, ItemRules
from banditflow.storage.location import Location

ITEMS_FILE, CHANGES_FILE = "items.parquet", "changes.parquet"
GROUP_ROWS = 10_000
_METADATA_KEY = b"banditflow"  # the key of a file's metadata


class ChangedItems(CatalogueItems):
    """A version that is stored as `changes` to `base`. Both share the text of every unchanged item."""

    def __init__(self, base: CatalogueItems, changes: bytes) -> None:
        patches = read_file(pq.ParquetFile(pa.BufferReader(changes)))
        items = with_changes(base, patches)
        super().__init__(patches.version, items.ids, items.texts, items.rules)
        self.base, self.changes = base, changes


def version_of(items: CatalogueItems) -> str:
    """Return the name of a version, which is a hash of its items and of the rules' results for them."""
    content = hashlib.sha256()
    for name, text in zip(items.ids, items.texts, strict=True):
        content.update(f"{len(name)} {name}{text}".encode())
    if (rules := items.rules).settings:
        content.update(json.dumps(rules.settings, sort_keys=True).encode())
        content.update(rules.eligible.tobytes() + rules.codes.astype("<u4").tobytes())
    return f"catalogue-{content.hexdigest()[:16]}"


def as_parquet(items: CatalogueItems, base: str | None = None) -> bytes:
    """Return the content of a file of items, or of changes to the version `base`."""
    rules, sink = items.rules, pa.BufferOutputStream()
    columns = {"id": pa.array(items.ids, pa.string()), "features": pa.array(items.texts, pa.string())}
    if rules.settings:
        columns["eligible"] = rules.eligible
        columns |= {f"value_{number}": codes for number, codes in enumerate(rules.codes)}
    metadata = to_json({"version": items.version, "rules": rules.settings, "base": base})
    table = pa.table(columns, metadata={_METADATA_KEY: metadata})
    pq.write_table(table, sink, compression="zstd", row_group_size=GROUP_ROWS, write_statistics=False)
    return bytes(sink.getvalue())


def read_file(file: Path | pq.ParquetFile, ids: Collection[str] | None = None) -> CatalogueItems:
    """Read a file of items or of changes. With `ids`, read only those, in bounded memory."""
    parquet = pq.ParquetFile(file) if isinstance(file, Path) else file
    metadata, wanted = _metadata(parquet), pa.array(list(ids or ()), pa.string())
    items = CatalogueItems(metadata.get("version", ""), [], [])
    rule_batches = [parquet.schema_arrow.empty_table().drop_columns(["id", "features"])]
    for whole in parquet.iter_batches(GROUP_ROWS, use_threads=False):
        batch = pa.table(whole if ids is None else whole.filter(pc.is_in(whole["id"], wanted)))
        items.ids += batch["id"].to_pylist()
        items.texts += batch["features"].to_pylist()
        rule_batches.append(batch.drop_columns(["id", "features"]))
    items.rules = ItemRules.none(len(items))
    if metadata.get("rules"):
        eligible, *codes = (column.to_numpy() for column in pa.concat_tables(rule_batches).columns)
        by_column = np.array(codes, np.uint32).reshape(len(codes), len(items))
        items.rules = ItemRules(metadata["rules"], eligible, by_column)
    if ids is None and not items.version:  # an older file does not name its version
        items.version = version_of(items)
    return items


def changes_from(base: CatalogueItems, items: CatalogueItems) -> bytes:
    """Return the content of a file of changes. Both versions must have the same settings of the rules.

    For an item, the file has a JSON merge patch of its top-level fields, or `null` if the item is removed.
    """
    rows, is_same = items.rows_in(base)
    before, rules = base.rules.take(rows), items.rules
    is_same &= (before.eligible == rules.eligible) & (before.codes == rules.codes).all(axis=0)
    changed, removed = np.flatnonzero(~is_same), np.setdiff1d(np.arange(len(base)), rows)
    patches = [
        _patch(base.texts[earlier], items.texts[row]) if earlier >= 0 else items.texts[row]
        for row, earlier in zip(changed.tolist(), rows[changed].tolist(), strict=True)
    ]
    ids = [items.ids[row] for row in changed.tolist()] + [base.ids[row] for row in removed.tolist()]
    rules = rules.take(changed).followed_by(base.rules.take(removed))
    return as_parquet(
        CatalogueItems(items.version, ids, patches + ["null"] * len(removed), rules), base.version
    )


def with_changes(base: CatalogueItems, patches: CatalogueItems) -> CatalogueItems:
    """Return the items of `base` after the changes that `read_file` has read."""
    texts, added, removed = base.texts.copy(), [], set()
    rule_rows = np.arange(len(base) + len(patches))  # for every item, its row among both sets of rules
    for number, (name, patch) in enumerate(zip(patches.ids, patches.texts, strict=True), len(base)):
        if (row := base.rows.get(name)) is None:
            row = len(texts)
            added.append(name)
            texts.append(patch)
        elif patch == "null":
            removed.add(row)
        elif patch != "{}":
            texts[row] = _patched(texts[row], patch)
        rule_rows[row] = number
    rules = base.rules.followed_by(patches.rules).take(rule_rows[: len(texts)])
    items = CatalogueItems(patches.version, base.ids + added if added else base.ids, texts, rules)
    if added or removed:
        return items.take(sorted(set(range(len(items))) - removed, key=items.ids.__getitem__))
    return items


class LocalCopy:
    """The version in use, in a folder of this machine. A change writes only the changes."""

    def __init__(self, folder: Path) -> None:
        self._items_file = folder / "catalogue.parquet"
        self._changes_file = folder / "catalogue-changes.parquet"
        self._saved_version = ""

    def load(self, rules: Mapping[str, Any]) -> CatalogueItems | None:
        """Return the saved items, if there are any that were checked by these rules."""
        if not self._items_file.exists() or (base := read_file(self._items_file)).rules.settings != rules:
            return None
        changes = Location.of(str(self._changes_file)).read()
        fits = changes and _metadata(pq.ParquetFile(pa.BufferReader(changes)))["base"] == base.version
        return ChangedItems(base, changes) if changes and fits else base

    def save(self, items: CatalogueItems) -> None:
        """Save the items, unless this version is saved already."""
        if items.version == self._saved_version:
            return
        base, changes = (items.base, items.changes) if isinstance(items, ChangedItems) else (items, b"")
        if self._base_version() != base.version:
            Location.of(str(self._items_file)).replace(as_parquet(base))
        Location.of(str(self._changes_file)).replace(changes)
        self._saved_version = items.version

    def _base_version(self) -> str | None:
        try:
            return _metadata(pq.ParquetFile(self._items_file)).get("version")
        except (OSError, pa.ArrowInvalid):
            return None


def _metadata(parquet: pq.ParquetFile) -> dict[str, Any]:
    return dict(from_json((parquet.schema_arrow.metadata or {}).get(_METADATA_KEY, b"{}")))


def _patch(old_text: str, new_text: str) -> str:
    if old_text == new_text:
        return "{}"
    old, new = from_json(old_text), from_json(new_text)
    # Compared as JSON, since Python takes 1, 1.0 and True for equal.
    changed = {name: value for name, value in new.items() if to_json(value) != to_json(old.get(name))}
    return to_json(changed | dict.fromkeys(sorted(old.keys() - new.keys()))).decode()


def _patched(text: str, patch: str) -> str:
    features = from_json(text) | from_json(patch)
    return to_json({name: value for name, value in sorted(features.items()) if value is not None}).decode()
