"""Infer what kind of value each field holds. See docs/features.md."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from banditflow.features.arrays import Features, even_sample
from banditflow.features.dense import MAX_COLUMNS
from banditflow.features.flatten import WORDS_KEY, flatten
from banditflow.features.paths import WHOLE, PathValues, by_path, case_sensitive_paths, merge_spellings
from banditflow.features.scaling import FEW_ROWS
from banditflow.features.spelling import MAX_CATEGORIES, may_be_codes, number_in, unquoted
from banditflow.features.text import has_several_words, time_parts

SAMPLE_ROWS, SAMPLE_VALUES = 2000, 1_000_000
MIN_EMBEDDING, MAX_EMBEDDING = 16, 4096
MIN_NUMBERED_KEYS = 64  # so many keys such as e0, e1, ... are one embedding
UNUSED = "unused"
_ID_NAME = re.compile(r"(^|[\W_])(?i:id)$|[a-z]I[dD]$")


@dataclass(frozen=True)
class FieldType:
    """What one field holds."""

    kind: str  # a key of the `features` section, or "categories", or UNUSED
    share: float  # of the rows that have the field
    columns: int = 1  # that it would take in an Encoder; for an embedding, its length
    why_unused: str = ""
    members: tuple[str, ...] = ()  # the paths of an embedding that is spread over numbered keys
    codes: int = 0  # how many different numbers in quotes it has, if these are also read as categories


@dataclass(frozen=True)
class InferredSchema:
    """The types of all fields in a sample of rows."""

    sample: Sequence[Features]
    types: dict[str, FieldType]  # by path, the commonest first
    is_dense: bool  # an Encoder can read all of it
    dense_width: int  # the columns that it would take
    case_sensitive: set[str]  # the paths that differ from another field's only in their letter case

    @property
    def paths(self) -> set[str]:
        """The paths that the sample has, in lower case."""
        return {key.casefold() for path, field in self.types.items() for key in (path, *field.members)}

    def stored_name(self, path: str) -> str:
        """Return the name by which a model knows a field."""
        return path if path in self.case_sensitive else path.casefold()


def infer_schema(
    rows: Sequence[Features],
    declared: Mapping[str, str],
    *,
    array_is_embedding: bool,
    rows_recur: bool = False,
) -> InferredSchema:
    """Return the types of the fields of `rows`.

    :param declared: The kinds that the experiment's file gives, by path.
    :param array_is_embedding: Whether a row that is one array is an embedding from 16 numbers on.
    :param rows_recur: Whether a row stands for many, so that a value which no other row has can be learned.
    """
    widths = [sum(1 for _ in flatten(row)) for row in even_sample(rows, FEW_ROWS)]
    sample = list(even_sample(rows, min(SAMPLE_ROWS, SAMPLE_VALUES // max([1, *widths]) + FEW_ROWS)))
    min_length = MIN_EMBEDDING if array_is_embedding else MAX_COLUMNS + 1
    declared = {path.casefold(): kind for path, kind in declared.items()}
    arrays, _ = _columns(sample, lambda path, array: path != WHOLE or len(array) >= min_length)
    whole = {
        path.casefold() for path in arrays if _are_one_field(path, arrays[path].values)
    } | declared.keys()
    columns, case_sensitive = _columns(sample, lambda path, _: path.casefold() in whole)
    saw_all = len(sample) == len(rows) and not rows_recur
    types = {
        path: _field_type(path, columns[path], declared.get(path.casefold()), len(sample), saw_all)
        for path in sorted(columns, key=lambda path: (-len(set(columns[path].rows)), len(path), path))
    }
    used = {path: field for path, field in types.items() if field.kind != UNUSED}
    width, kinds = sum(field.columns for field in used.values()), {field.kind for field in used.values()}
    is_dense = (
        width <= MAX_COLUMNS
        and kinds <= {"numbers", "categories"}
        and not any(
            field.codes > MAX_CATEGORIES or path.casefold() in declared for path, field in used.items()
        )
    )
    types = types if is_dense else _with_numbered_keys_merged(types)
    return InferredSchema(sample, types, is_dense, width, case_sensitive)


def _columns(
    sample: Sequence[Features], keeps: Callable[[str, Any], bool]
) -> tuple[dict[str, PathValues], set[str]]:
    """Return the values of every field, under its first spelling; and the paths whose letter case counts."""
    spelled = by_path(sample, keeps, unpacks=True)
    case_sensitive = case_sensitive_paths(spelled)
    columns = merge_spellings(spelled, lambda path: path if path in case_sensitive else path.casefold())
    for _, values in columns.values():
        values[:] = map(_with_decimals_unquoted, values)
    return columns, case_sensitive


def _with_decimals_unquoted(value: Any) -> Any:
    """Return an array such as ["0.5", "1"] as numbers. Whole numbers alone may be tags, so they stay text."""
    if not isinstance(value, list) or not isinstance(value[0], str):
        return value
    numbers = list(map(unquoted, value))
    types = set(map(type, numbers))
    return numbers if float in types and str not in types else value


def _are_one_field(path: str, values: list[Any]) -> bool:
    """Whether arrays are sets or embeddings, and not a few values whose meaning depends on their position."""
    if not (arrays := [value for value in values if isinstance(value, list | tuple)]):
        return False
    [(length, count)] = Counter(map(len, arrays)).most_common(1)
    if _mostly_hold(arrays, {str}):
        return path != WHOLE
    if 2 * count > len(arrays) and length >= MIN_EMBEDDING and _mostly_hold(arrays, {int, float, bool}):
        return True
    return path != WHOLE and _mostly_hold(arrays, {str, int}) and count < 0.9 * len(arrays)


def _mostly_hold(arrays: list[Any], types: set[type]) -> bool:
    """Whether most arrays hold only these types and null. A few faulty rows must not change a type."""
    sample = even_sample(arrays, 50)
    return sum(set(map(type, array)) <= {*types, type(None)} for array in sample) > 0.8 * len(sample)


def _field_type(path: str, column: PathValues, declared: str | None, rows: int, saw_all: bool) -> FieldType:
    values, share = column.values, len(set(column.rows)) / rows

    def unused(why: str) -> FieldType:
        return FieldType(UNUSED, share, why_unused=why)

    if not values:
        return FieldType(UNUSED, 1, why_unused="always null")
    arrays = [value for value in values if isinstance(value, list | tuple)]
    if 2 * len(arrays) >= len(values) and declared in (None, "embeddings", "numbers"):
        [(length, count)] = Counter(map(len, arrays)).most_common(1)
        is_set = _mostly_hold(arrays, {str}) or length < MIN_EMBEDDING or 2 * count <= len(arrays)
        if is_set and not declared:
            return FieldType("text" if path.endswith(WORDS_KEY) else "tags", share)
        if length > MAX_EMBEDDING:
            return unused(f"over the {MAX_EMBEDDING:,} numbers that an embedding may have")
        return FieldType("embeddings", share, length)
    if declared == "embeddings":
        return unused("listed under features.embeddings, but no array")
    if declared:
        return FieldType(declared, share)
    if path.rpartition(".")[2] == WORDS_KEY:
        return FieldType("text", share)
    counts = Counter(value for value in values if not isinstance(value, list | tuple))
    kind = _scalar_kind(path, counts)
    if arrays and kind == "categories":  # a set of one, sent without its brackets
        return FieldType("tags", share)
    if len(counts) == 1 and share == 1 and rows >= FEW_ROWS and saw_all and not arrays:
        return unused("always the same")
    repeated = sum(count > 1 for count in counts.values())
    if kind != "numbers" and not _ID_NAME.search(path) and (quoted := _quoted_numbers(counts)):
        if may_be_codes(quoted) and (repeated or not saw_all):
            return FieldType("numbers", share, 1 + repeated, codes=len(quoted))
        return FieldType("numbers", share)
    if kind == "ids" and len(counts) == len(values) and saw_all:
        return unused("different in every row")
    return FieldType(kind, share, repeated if kind == "categories" else len(values) > 1)


def _quoted_numbers(counts: Counter[Any]) -> list[str]:
    """Return the different numbers in quotes, if most of a field's values are numbers of some spelling."""
    numbers = [value for value in counts if number_in(value) is not None]
    are_most = 2 * sum(counts[value] for value in numbers) > counts.total()
    return [value for value in numbers if are_most and isinstance(value, str)]


def _scalar_kind(path: str, counts: Counter[Any]) -> str:
    texts = [value for value in counts if isinstance(value, str)]
    if 2 * sum(counts[text] for text in texts) < counts.total():
        named_as_id = _ID_NAME.search(path) and len(counts) > 2
        return "ids" if named_as_id and all(value % 1 == 0 for value in counts.keys() - texts) else "numbers"
    sample = texts[:200]
    if sum(time_parts(text) is not None for text in sample) >= 0.9 * len(sample) and len(texts) > 7:
        return "times"
    is_varied = len(texts) > MAX_CATEGORIES / 2 or len(texts) > max(counts.total() / 2, FEW_ROWS)
    if is_varied and sum(map(has_several_words, sample)) >= 0.3 * len(sample):
        return "text"
    return "ids" if len(texts) > MAX_CATEGORIES else "categories"


def _with_numbered_keys_merged(types: dict[str, FieldType]) -> dict[str, FieldType]:
    """Replace many numbers such as e0, e1, ... by one embedding, named e*."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path, field in types.items():
        if field.kind == "numbers" and field.share > 0.5 and path[-1:].isdigit():
            by_stem[path.rstrip("0123456789")].append(path)
    embeddings = {
        f"{stem}*": FieldType("embeddings", types[paths[0]].share, len(paths), members=tuple(paths))
        for stem, paths in by_stem.items()
        if MIN_NUMBERED_KEYS <= len(paths) <= MAX_EMBEDDING
    }
    members = {path for embedding in embeddings.values() for path in embedding.members}
    return embeddings | {path: field for path, field in types.items() if path not in members}
