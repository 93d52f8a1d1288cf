"""Work out from a sample what kind of value each field holds, and say so."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from banditflow.features.arrays import Features
from banditflow.features.dense import FEW_ROWS, MAX_COLUMNS, WORDS_KEY, flatten
from banditflow.features.paths import WHOLE, Values, by_path
from banditflow.features.text import clock_parts, is_wordy

SAMPLE_ROWS, SAMPLE_VALUES = 2000, 1_000_000
MAX_CATEGORIES = 100  # beyond these, values are ids
MIN_EMBEDDING, MAX_EMBEDDING = 16, 4096
MIN_FAMILY = 64  # numbers such as e0, e1, ... that are an embedding spread over columns
MAX_FIELDS = 256
RARE = 0.01  # a key in fewer rows is no field of its own
NAMED_SHARE, MAX_NAMED = 0.05, 12  # a rarer key may be somebody's id, so it is only counted
PLAIN = ("numbers", "categories")
UNUSED = "unused"


@dataclass(frozen=True)
class FieldType:
    kind: str  # a key of the `features` section, or categories, or unused
    share: float  # of the rows
    columns: int = 1  # that it would take in an Encoder; of an embedding, its length
    why: str = ""  # it is unused
    members: tuple[str, ...] = ()


@dataclass(frozen=True)
class InferredSchema:
    sample: Sequence[Features]
    guesses: dict[str, FieldType]  # by path, the commonest first
    is_plain: bool  # an Encoder reads all of it

    def has(self, kind: str) -> bool:
        return any(guess.kind == kind for guess in self.guesses.values())

    def fields(self) -> dict[str, FieldType]:
        own = ((path, each) for path, each in self.guesses.items() if each.share >= RARE)
        return dict(list(own)[:MAX_FIELDS])

    def readings(self, whose: str) -> Iterator[str]:
        kinds: dict[str, list[str]] = defaultdict(list)
        for path, guess in self.guesses.items():
            if guess.kind != UNUSED:
                kinds[guess.kind].append(path)
        if kinds:
            read = "; ".join(f"as {kind}: {self._some(paths)}" for kind, paths in sorted(kinds.items()))
            yield f"Read from {whose} {read}."

    def complaints(self, whose: str) -> Iterator[str]:
        reasons: dict[str, list[str]] = defaultdict(list)
        for path, guess in self.guesses.items():
            if guess.kind == UNUSED:
                reasons[guess.why].append(path)
        for why, paths in reasons.items():
            yield f"Not used from {whose}: {self._some(paths)}, {why}."

    def _some(self, paths: list[str]) -> str:
        fit = (each for each in paths if self.guesses[each].share >= NAMED_SHARE and "@" not in each)
        named = [self._name(path) for path in fit][:MAX_NAMED]
        more = len(paths) - len(named)
        return ", ".join(named) + (f"{' and ' * bool(named)}{more:,} more" if more else "")

    def _name(self, path: str) -> str:
        guess = self.guesses[path]
        name = "the whole array" if path == WHOLE else f"[{path}]" if path.isdigit() else path[:60]
        return f"{name} ({guess.columns:,} numbers)" if guess.kind == "embeddings" else name


def infer_schema(
    rows: Sequence[Features],
    told: Mapping[str, str],
    *,
    array_from: int = MAX_COLUMNS + 1,
    rows_recur: bool = False,
) -> InferredSchema:
    """A row that is one array of at least `array_from` numbers is an embedding.

    With `rows_recur`, each stands for many, so a value that no other has can still be learned.
    """
    widths = [sum(1 for _ in flatten(row)) for row in _spread(rows, FEW_ROWS)]
    sample = _spread(rows, min(SAMPLE_ROWS, SAMPLE_VALUES // max([1, *widths]) + FEW_ROWS))
    arrays = by_path(sample, lambda path, value: path != WHOLE or len(value) >= array_from)
    kept = {path for path, (_, values) in arrays.items() if path in told or _belong_together(path, values)}
    columns = by_path(sample, lambda path, _: path in kept)
    saw_all = len(sample) == len(rows) and not rows_recur
    guesses = {
        path: _guess(path, columns[path], told.get(path), len(sample), saw_all)
        for path in sorted(columns, key=lambda path: (-len(set(columns[path].rows)), len(path), path))
    }
    used = {path: guess for path, guess in guesses.items() if guess.kind != UNUSED}
    is_plain = sum(guess.columns for guess in used.values()) <= MAX_COLUMNS and all(
        guess.kind in PLAIN and path not in told for path, guess in used.items()
    )
    return InferredSchema(sample, guesses if is_plain else _with_families(guesses), is_plain)


def _spread(rows: Sequence[Features], most: int) -> list[Features]:
    return list(rows[:: math.ceil(len(rows) / most) or 1])


def _belong_together(path: str, values: list[Any]) -> bool:
    """Whether arrays are sets or embeddings, and not a few values that each have their own meaning."""
    if not (arrays := [value for value in values if isinstance(value, list | tuple)]):
        return False
    [(length, usual)] = Counter(map(len, arrays)).most_common(1)
    if _usually(arrays, {str}):
        return path != WHOLE
    if 2 * usual > len(arrays) and length >= MIN_EMBEDDING and _usually(arrays, {int, float, bool}):
        return True
    return path != WHOLE and _usually(arrays, {str, int}) and usual < 0.9 * len(arrays)


def _usually(arrays: list[Any], types: set[type]) -> bool:
    """Whether most hold only these types and null. A few faulty rows must not change a guess."""
    some = arrays[:: len(arrays) // 50 + 1]
    return sum(set(map(type, each)) <= {*types, type(None)} for each in some) > 0.8 * len(some)


def _guess(path: str, column: Values, told: str | None, rows: int, saw_all: bool) -> FieldType:
    values, share = column.values, len(set(column.rows)) / rows
    if not values:
        return FieldType(UNUSED, 1, why="always null")
    arrays = [value for value in values if isinstance(value, list | tuple)]
    if 2 * len(arrays) >= len(values) and told in (None, "embeddings", "numbers"):
        [(length, usual)] = Counter(map(len, arrays)).most_common(1)
        is_set = _usually(arrays, {str}) or length < MIN_EMBEDDING or 2 * usual <= len(arrays)
        if is_set and not told:
            return FieldType("text" if path.endswith(WORDS_KEY) else "tags", share)
        if length > MAX_EMBEDDING:
            return FieldType(
                UNUSED, share, why=f"over the {MAX_EMBEDDING:,} numbers that an embedding may have"
            )
        return FieldType("embeddings", share, length)
    if told == "embeddings":
        return FieldType(UNUSED, share, why="listed under features.embeddings, but no array")
    if told:
        return FieldType(told, share)
    if path.rpartition(".")[2] == WORDS_KEY:
        return FieldType("text", share)
    counts = Counter(value for value in values if not isinstance(value, list | tuple))
    kind = _kind(path, counts)
    if arrays and kind == "categories":  # a set of one, sent without its brackets
        return FieldType("tags", share)
    if len(counts) == 1 and share == 1 and rows >= FEW_ROWS and saw_all and not arrays:
        return FieldType(UNUSED, share, why="always the same")
    if kind == "ids" and len(counts) == len(values) and saw_all:
        return FieldType(UNUSED, share, why="different in every row")
    repeated = sum(count > 1 for count in counts.values()) if kind == "categories" else len(values) > 1
    return FieldType(kind, share, repeated)


def _kind(path: str, counts: Counter[Any]) -> str:
    texts = [value for value in counts if isinstance(value, str)]
    if 2 * sum(counts[text] for text in texts) < counts.total():
        named_so = re.search(r"(^|[\W_])(?i:id)$|[a-z]I[dD]$", path) and len(counts) > 2
        return "ids" if named_so and all(value % 1 == 0 for value in counts.keys() - texts) else "numbers"
    some = texts[:200]
    if sum(clock_parts(text) is not None for text in some) >= 0.9 * len(some) and len(texts) > 7:
        return "times"
    varied = len(texts) > MAX_CATEGORIES / 2 or len(texts) > max(counts.total() / 2, FEW_ROWS)
    if varied and sum(map(is_wordy, some)) >= 0.3 * len(some):
        return "text"
    return "ids" if len(texts) > MAX_CATEGORIES else "categories"


def _with_families(guesses: dict[str, FieldType]) -> dict[str, FieldType]:
    families: dict[str, list[str]] = defaultdict(list)
    for path, guess in guesses.items():
        if guess.kind == "numbers" and guess.share > 0.5 and path[-1:].isdigit():
            families[path.rstrip("0123456789")].append(path)
    found = {
        f"{stem}*": FieldType("embeddings", guesses[paths[0]].share, len(paths), members=tuple(paths))
        for stem, paths in families.items()
        if MIN_FAMILY <= len(paths) <= MAX_EMBEDDING
    }
    members = {path for guess in found.values() for path in guess.members}
    return found | {path: guess for path, guess in guesses.items() if path not in members}
