"""Says how a file's features were read, since a number read as a category would teach little."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

SHOWN = 12


class Survey:
    def __init__(self) -> None:
        self._numbers: Counter[str] = Counter()
        self._texts: Counter[str] = Counter()
        self._first_text: dict[str, tuple[int, str]] = {}

    def add(self, observation: Any, line: int) -> None:
        for name, value in observation.items() if isinstance(observation, dict) else ():
            if isinstance(value, str):
                self._texts[name] += 1
                self._first_text.setdefault(name, (line, value))
            elif isinstance(value, (int, float)):
                self._numbers[name] += 1

    def notes(self) -> Iterator[str]:
        for kind, names in (("numbers", list(self._numbers)), ("categories", list(self._texts))):
            if names:
                more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
                yield f"Features read as {kind}: {', '.join(names[:SHOWN])}{more}."
        for name in [name for name in self._texts if name in self._numbers][:SHOWN]:
            line, text = self._first_text[name]
            yield (
                f"{name} has {self._numbers[name]:,} numbers and {self._texts[name]:,} texts, such as "
                f"{text[:80]!r} in line {line}. If those are meant as numbers, write them like 1234.5."
            )
