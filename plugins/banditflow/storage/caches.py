"""Caches in files and in memory. Whatever they lack is worked out again."""

import logging
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar, cast

from banditflow.storage.compression import GZIP_ERRORS
from banditflow.storage.location import Location

log = logging.getLogger(__name__)
_Value = TypeVar("_Value")


def read_cache(file: Location, parse: Callable[[bytes], _Value]) -> _Value | None:
    """Return a file's parsed content, or None if it is missing or damaged."""
    if (content := file.read()) is None:
        return None
    try:
        return parse(content)
    except (ValueError, *GZIP_ERRORS):
        log.warning("%s is damaged, so it is ignored. It is only a cache, and may be deleted.", file)
        return None


def memoized(key: Hashable, compute: Callable[[], _Value]) -> _Value:
    """Return `compute()`, or its earlier result for this key in this process. An error is not kept."""
    if not (results := _results_of(key)):
        results.append(compute())
    return cast(_Value, results[0])


@lru_cache(maxsize=1000)
def _results_of(key: Hashable) -> list[Any]:
    return []
