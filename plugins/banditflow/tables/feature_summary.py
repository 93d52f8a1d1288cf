"""Say how a file's features were read, since a number that is read as a category teaches little."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.formatting import MAX_LISTED, truncated_list

_LIKE_JSON = re.compile(r"""^(\{|\[["'])""")


class FeatureSummary:
    """Counts the JSON types of the top-level fields in a file's observations, and notes suspect lines."""

    def __init__(self) -> None:
        self._numbers: Counter[str] = Counter()
        self._texts: Counter[str] = Counter()
        self._nested: Counter[str] = Counter()
        self._like_json: dict[str, tuple[int, str]] = {}
        self._first_text: dict[str, tuple[int, str]] = {}

    def add(self, observation: Any, line: int) -> None:
        """Count the observation in this line of the file."""
        for name, value in observation.items() if isinstance(observation, dict) else ():
            if isinstance(value, str):
                self._texts[name] += 1
                self._first_text.setdefault(name, (line, value))
                if _LIKE_JSON.match(value):
                    self._like_json.setdefault(name, (line, value))
            elif isinstance(value, (int, float)):
                self._numbers[name] += 1
            elif value is not None:
                self._nested[name] += 1

    def add_column(self, name: str, values: pa.Array, lines: np.ndarray) -> None:
        """Count a feature whose values are all numbers or all texts, given the line of each."""
        if not (filled := len(values) - values.null_count):
            return
        if values.type != pa.string():
            self._numbers[name] += filled
            return
        self._texts[name] += filled
        like_json = pc.match_substring_regex(values, _LIKE_JSON.pattern)
        for firsts, is_wanted in ((self._first_text, values.is_valid()), (self._like_json, like_json)):
            if (row := pc.index(is_wanted, True).as_py()) >= 0:
                firsts.setdefault(name, (int(lines[row]), values[row].as_py()))

    def notes(self) -> Iterator[str]:
        """Yield sentences on the types, and on fields that may have been misread."""
        kinds = {"numbers": self._numbers, "categories": self._texts, "nested JSON": self._nested}
        for kind, names in kinds.items():
            if names:
                yield f"Features read as {kind}: {truncated_list(list(names))}."
        for name, (line, text) in list(self._like_json.items())[:MAX_LISTED]:
            yield (
                f"{name} has text that looks like JSON but counts as one category, such as {text[:80]!r} in "
                f"line {line}. To learn from its parts, write it as valid JSON, unquoted in JSON lines."
            )
        for name in [name for name in self._texts if name in self._numbers][:MAX_LISTED]:
            line, text = self._first_text[name]
            yield (
                f"{name} has {self._numbers[name]:,} numbers and {self._texts[name]:,} texts, such as "
                f"{text[:80]!r} in line {line}. If those are meant as numbers, write them like 1234.5."
            )
