"""A server puts the range of a log file's times into its name, so that nobody need read it to find out."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

_HINT = re.compile(r"\.(?:decisions|rewards)\.([0-9]{1,12})-([0-9]{1,12})-([0-9]{1,18})\.jsonl\Z")
_LATEST = 1e11  # a join takes no later time, and none before 0
_SURE_TO_SHRINK = 1000  # bytes; gzip may leave a smaller file at exactly the size it had


class Hint:
    """Tracks the times and the size of the lines that are written to one file."""

    def __init__(self) -> None:
        self._first, self._last, self.size, self._is_sure = math.inf, -math.inf, 0, True

    def add(self, lines: Iterable[Mapping[str, Any]], size: int) -> None:
        """Take in the times of some lines, which add `size` bytes to the file."""
        self.size += size
        for line in lines:
            if (moment := line.get("timestamp")) is None and "observation" not in line:
                moment = line.get("received_at")
            if isinstance(moment, (float, int)) and 0 <= moment <= _LATEST:
                self._first, self._last = min(self._first, moment), max(self._last, moment)
            else:
                self._is_sure = False

    def __str__(self) -> str:
        """Return the part of the name before the extension, which is empty unless every time is known."""
        if not (self._is_sure and self.size):
            return ""
        return f".{math.floor(self._first)}-{math.ceil(self._last)}-{self.size}"


def named_range(name: str, size: int) -> tuple[int, int] | None:
    """Return the first and last Unix second in a file's name, unless the file's size has changed since."""
    hint = _HINT.search(name)
    return (int(hint[1]), int(hint[2])) if hint and int(hint[3]) == size else None


def is_surely_plain(name: str, size: int) -> bool:
    """Return whether a file is as a server wrote it, and so cannot be gzip."""
    return size >= _SURE_TO_SHRINK and named_range(name, size) is not None
