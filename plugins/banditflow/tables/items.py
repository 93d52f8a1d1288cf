"""Read a catalogue's table of items: a column `id`, and each item's features."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic_core import to_json

from banditflow.config.features import FeatureConfig
from banditflow.errors import DataError
from banditflow.features.paths import drop_paths
from banditflow.schema import MAX_DEPTH
from banditflow.storage.location import Location
from banditflow.tables.cells import Times
from banditflow.tables.files import TableFile
from banditflow.tables.header import plain
from banditflow.tables.mapping import MappedTable
from banditflow.values import too_deep

MAX_ITEMS = 100_000
MAX_BYTES = 512 * 2**20  # of all features, as JSON
_DATE = re.compile(r"(\d\d?[/. -](\d\d?|[A-Za-z]{3,9})[/. -]\d{4}|\d{4}/\d\d?/\d\d?)( \d\d?:\d\d.{0,9})?")


def read_items(location: Location, config: FeatureConfig) -> dict[str, str]:
    """Return each item's features as JSON, by id. The order of rows and columns makes no difference."""
    advice = "Call the column with the items' ids `id`."
    table = MappedTable(location, wanted=("id", "observation"), needed=["id"], reserved=["id"], advice=advice)
    normalize = _normalizer(location, config) if table.file.format == "csv" else dict
    items: dict[str, tuple[str, int]] = {}  # the features and the line of each
    size = 0
    for row, fields, _ in table.valid_rows():
        features = drop_paths(normalize(fields["observation"]), config.drop)
        if too_deep(features, MAX_DEPTH):
            raise table.file.error_at(row.line, f"features are nested over {MAX_DEPTH} deep. Flatten them.")
        filled = {name: value for name, value in sorted(features.items()) if value is not None}
        text = to_json(filled, inf_nan_mode="null").decode()
        first_text, first_line = items.setdefault(fields["id"], (text, row.line))
        if first_text != text:
            raise table.file.error_at(
                row.line,
                f"the id {fields['id'][:80]!r} is in line {first_line} too, with other features. Keep one.",
            )
        size += len(text)
        if len(items) > MAX_ITEMS or size > MAX_BYTES:
            raise DataError(
                f"{location} has over {MAX_ITEMS:,} items, or over {MAX_BYTES // 2**20} MiB of features. "
                "Leave out the items that are never offered, or shorten the embeddings."
            )
    if not items:
        raise DataError(f"{location} has no items. Give it a row for each.")
    # A column of floats writes the id 7 as 7.0, so strip that ending if every id has it.
    suffix = ".0" if all(re.fullmatch(r"\d+\.0", name) for name in items) else ""
    return dict(sorted((name.removesuffix(suffix), text) for name, (text, _) in items.items()))


def _normalizer(location: Location, config: FeatureConfig) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Return a function that spells names and dates in one way, since a spreadsheet may respell them."""
    configured_paths = {plain(path): path for path in (*config.kinds, *config.drop)}

    @cache
    def column(name: str) -> tuple[str, Times]:
        times = Times(lambda: (row.cells.get(name) for row in TableFile(location, ["id"]).rows()), location)
        return configured_paths.get(plain(name), "_".join(name.lower().split())), times

    def respell(name: str, value: Any) -> tuple[str, Any]:
        feature, times = column(name)
        if isinstance(value, str) and _DATE.fullmatch(value):
            with suppress(ValueError, OverflowError):
                value = times.parse_text(value).replace(tzinfo=None).isoformat().removesuffix("T00:00:00")
        return feature, value

    return lambda features: dict(map(respell, features, features.values()))
