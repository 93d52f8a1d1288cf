"""Read a catalogue's table of items: a column `id`, and each item's features."""

from functools import partial
from itertools import islice, pairwise
from operator import eq
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.config.catalogue import CatalogueConfig
from banditflow.config.features import FeatureConfig
from banditflow.errors import DataError
from banditflow.features.paths import drop_paths
from banditflow.learners.items import CatalogueItems
from banditflow.schema import MAX_DEPTH
from banditflow.storage.arrays import JSON, append_values, rows_where, to_array, to_json_objects, to_values
from banditflow.storage.location import Location
from banditflow.tables.chunks import Chunk
from banditflow.tables.item_rules import RuleChecker
from banditflow.tables.mapping import MappedTable
from banditflow.tables.names import name_key, snake_case
from banditflow.tables.raw_chunks import LineError
from banditflow.values import too_deep

MAX_ITEMS = 1_000_000
MAX_BYTES = 2 * 2**30  # of all features, as JSON
_Columns = dict[str, pa.Array]


def read_items(location: Location, features: FeatureConfig, config: CatalogueConfig) -> CatalogueItems:
    """Return the items, sorted by id and with no version yet. The order of columns does not count."""
    table = MappedTable(
        location,
        wanted=("id", "observation"),
        needed=["id"],
        reserved=["id"],
        feature_config=features,
        respell_dates=True,
        advice="Call the column with the items' ids `id`.",
    )
    checker, size = RuleChecker(config), 0
    ids, texts, lines, header = list[str](), list[str](), list[int](), {"id": None}
    for_rules: dict[str, list[Any]] = {}  # the columns that the rules name, which may be dropped as features
    for chunk in table.valid_chunks():
        columns = _feature_columns(chunk, features)
        header |= dict.fromkeys(map(snake_case, columns))  # as a condition can write them
        # Reversed, so that of two spellings of one name the first counts.
        named = {
            key: columns[name] for name in reversed(columns) if (key := name_key(name)) in checker.columns
        }
        append_values(for_rules, len(ids), named, len(chunk))
        objects = to_json_objects(_kept(columns, features.drop), len(chunk), with_nulls=False)
        _require_shallow(chunk, objects)
        ids += chunk.fields["id"].to_pylist()
        texts += objects.to_pylist()
        lines += chunk.lines.tolist()
        size += objects.nbytes
        if len(ids) > MAX_ITEMS or size > MAX_BYTES:
            raise DataError(
                f"{location} has over {MAX_ITEMS:,} items, or over {MAX_BYTES // 2**30} GiB of features. "
                "Leave out the items that are never offered, or shorten the embeddings."
            )
    if not ids:
        raise DataError(f"{location} has no items. Give it a row for each.")
    items = CatalogueItems("", ids, texts, checker.apply(for_rules | {"id": ids}, list(header)))
    return _sorted_without_repeats(items, lines, location)


def _sorted_without_repeats(items: CatalogueItems, lines: list[int], location: Location) -> CatalogueItems:
    order = sorted(range(len(items)), key=items.ids.__getitem__)
    items = items.take(order)
    if not any(map(eq, items.ids, islice(items.ids, 1, None))):
        return items
    kept, rules = [0], np.vstack([items.rules.eligible, items.rules.codes]).T
    for earlier, row in pairwise(range(len(items))):
        if items.ids[row] != items.ids[earlier]:
            kept.append(row)
        elif items.texts[row] != items.texts[earlier] or (rules[row] != rules[earlier]).any():
            problem = f"the id {items.ids[row][:80]!r} is in line {lines[order[earlier]]} too"
            raise LineError(location, lines[order[row]], f"{problem}, with other features. Keep one.")
    return items.take(kept)


def _feature_columns(chunk: Chunk, config: FeatureConfig) -> _Columns:
    """Return a chunk's features. A CSV header is read in lower case, or as `config` spells it."""
    if chunk.file.format != "csv":
        return chunk.feature_columns(str)
    configured = {name_key(path): path for path in (*config.kinds, *config.drop)}
    return chunk.feature_columns(lambda name: configured.get(name_key(name), snake_case(name)))


def _kept(columns: _Columns, drop: tuple[str, ...]) -> _Columns:
    """Return the columns in the order of their names, without the dropped paths."""
    kept = {}
    for name in sorted(drop_paths(dict.fromkeys(columns), drop)):
        kept[name] = column = columns[name]
        if column.type == JSON and any(path.casefold().startswith(f"{name.casefold()}.") for path in drop):
            kept[name] = to_array(list(map(partial(_without, name, drop), to_values(column))))
    return kept


def _without(name: str, drop: tuple[str, ...], value: Any) -> Any:
    return drop_paths({name: value}, drop)[name]


def _require_shallow(chunk: Chunk, objects: pa.Array) -> None:
    brackets = pc.add(pc.count_substring(objects, "["), pc.count_substring(objects, "{"))
    rows = rows_where(pc.greater(brackets, MAX_DEPTH))
    for row, features in zip(rows, to_values(JSON.wrap_array(objects.take(rows))), strict=True):
        if too_deep(features, MAX_DEPTH):
            raise chunk.error_at(row, f"features are nested over {MAX_DEPTH} deep. Flatten them.")
