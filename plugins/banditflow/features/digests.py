"""Digests, which a stored model holds in place of users' keys and categories."""

import hashlib
from collections.abc import Mapping
from typing import TypeVar

CACHE_SIZE, CACHED_LENGTH = 10_000, 200  # bounds on what is cached of requests, whose keys may be anything
_MARK, _LENGTH = "#blake2:", 32
_Field = TypeVar("_Field")


def hash_text(text: str) -> str:
    """Return a digest to store in place of a user's text. A digest is returned as it is."""
    if len(text) == _LENGTH and text.startswith(_MARK):
        return text
    return (_MARK + hashlib.blake2s(text.encode(errors="surrogatepass")).hexdigest())[:_LENGTH]


class FieldsByPath(dict[str, _Field]):
    """Finds an encoder's fields by their paths, as spelled or else in lower case. It caches the answers."""

    def __init__(self, by_digest: Mapping[str, _Field], unknown: _Field, ignores_case: bool) -> None:
        self.by_digest, self._unknown, self._ignores_case = by_digest, unknown, ignores_case

    def __missing__(self, path: str) -> _Field:
        field = self.by_digest.get(hash_text(path), self._unknown)
        if field is self._unknown and self._ignores_case:
            field = self.by_digest.get(hash_text(path.casefold()), field)
        if len(self) < CACHE_SIZE and len(path) <= CACHED_LENGTH:
            self[path] = field
        return field
