"""Report the keys of requests that mean nothing. They are accepted, but never silently."""

import difflib
import logging
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from prometheus_client import Counter

from banditflow.serving.requests import OTHER_SPELLINGS, DecisionRequest, RewardRequest, keys_of
from banditflow.tables.header import plain
from banditflow.tables.repeated_keys import repeated_keys

log = logging.getLogger(__name__)
MAX_NAMED = 20  # in one answer
MAX_LOGGED = 1000  # by one worker
LONGEST_NAME = 100


class UnknownKeys:
    """Finds unknown keys in one kind of request. `also` lists the keys that its route reads itself."""

    def __init__(
        self, shape: type[DecisionRequest | RewardRequest], counter: Counter, also: Collection[str] = ()
    ) -> None:
        self._known, self._counter = keys_of(shape).union(also), counter
        self._kind = "reward" if shape is RewardRequest else "decision"
        self._logged: set[str] = set()

    def report(self, bodies: Iterable[dict[str, Any]]) -> dict[str, list[str]]:
        """Log and count the bodies' unknown keys, and return the field to add to the answer."""
        keys = [
            key
            for body in bodies
            if type(body) is not dict or not self._known.issuperset(body)
            for key in self._unread(body)
        ]
        return self._log_and_count(keys) if keys else {}

    def _unread(self, body: dict[str, Any]) -> list[str]:
        repeated = set(repeated_keys(body))
        return [key for key in body if key not in self._known or key in repeated]

    def _log_and_count(self, keys: list[str]) -> dict[str, list[str]]:
        self._counter.inc(len(keys))
        named = list(islice(dict.fromkeys(key[:LONGEST_NAME] for key in keys), MAX_NAMED))
        for key in named:
            if key not in self._logged and len(self._logged) < MAX_LOGGED:
                self._logged.add(key)
                log.warning("A %s request has the key %r, %s", self._kind, key, self._advice(key))
        return {"ignored": named}

    def _advice(self, key: str) -> str:
        if key in self._known:
            return "more than once. Only its last value counts."
        fields = {plain(name): OTHER_SPELLINGS.get(name, name) for name in sorted(self._known)}
        if nearest := difflib.get_close_matches(plain(key), fields, n=1):
            return f"which is ignored. Did you mean {fields[nearest[0]]!r}?"
        return f"which is ignored. The known keys are {', '.join(sorted(set(fields.values())))}."
