"""Digests, which a stored model holds in place of users' keys and categories."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

CACHE_SIZE, CACHED_LENGTH = 10_000, 200  # bounds on what is cached of requests, whose keys may be anything
_MARK, _LENGTH = "#blake2:", 32
_Field = TypeVar("_Field")


def hash_text(text: str) -> str:
    """Return a digest to store in place of a user's text. A digest is returned as it is."""
    if len(text) == _LENGTH and text.startswith(_MARK):
        return text
    return (_MARK + hashlib.blake2s(text.encode(errors="surrogatepass")).hexdigest())[:_LENGTH]


_cached_hash = lru_cache(maxsize=2 * CACHE_SIZE)(hash_text)


def find_field(by_digest: Mapping[str, _Field], path: str, ignores_case: bool) -> _Field | None:
    """Return the field at this path, as it is spelled or else in lower case."""
    digest = _cached_hash if len(path) <= CACHED_LENGTH else hash_text
    field = by_digest.get(digest(path))
    return by_digest.get(digest(path.casefold())) if ignores_case and field is None else field
