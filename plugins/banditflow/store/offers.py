"""The catalogue's features of logged menus, as each decision saw them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from banditflow.learners.items import Items, Offered
from banditflow.schema import CATALOGUE_VERSION
from banditflow.store.catalogues import some_items
from banditflow.store.store import StoreFiles

_Menu = tuple[str, ...]


def offers(files: StoreFiles, versions: Sequence[str | None], menus: Sequence[_Menu]) -> list[Offered | None]:
    """Versions differ in few items, so all share one list, which holds each item that differs once."""
    by_version: dict[str, dict[_Menu, Offered | None]] = defaultdict(dict)
    ours = {each for each in set(versions) if each and re.fullmatch(CATALOGUE_VERSION, each)}
    if not ours:
        return [None] * len(menus)
    for version, menu in zip(versions, menus, strict=True):
        if version in ours:
            by_version[version][menu] = None
    merged, places = Items("", [], []), dict[tuple[str, str], int]()
    for version, offered in by_version.items():
        ids = sorted(set[str]().union(*offered))
        texts = some_items(files, version, ids)
        rows = {name: places.setdefault((name, texts.get(name, "{}")), len(places)) for name in ids}
        for menu in offered:
            offered[menu] = Offered(merged, [rows[name] for name in menu])
    merged.ids, merged.texts = [name for name, _ in places], [text for _, text in places]
    return [
        by_version[each][menu] if each in ours else None for each, menu in zip(versions, menus, strict=True)
    ]
