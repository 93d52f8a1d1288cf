"""Reads text, tags, ids, embeddings and times, beside numbers and categories. See docs/features.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self
from zlib import crc32

import numpy as np
from pydantic import BaseModel, TypeAdapter

from banditflow.caching import cached_property
from banditflow.features.arrays import Features, Floats, Indices
from banditflow.features.dense import CLIP_DEVIATIONS, LARGEST, Column, Matrix, hash_text, with_scale
from banditflow.features.paths import WHOLE, Values, by_path
from banditflow.features.sparse import SparseFeatures
from banditflow.features.text import clock_parts, words
from banditflow.features.types import MAX_FIELDS, UNUSED, InferredSchema

CONSTANT, NAME, OTHER = range(3)  # groups of tokens: in every row; an action's name; keys that are no field
GROUPS = 4  # that one field may have
MAX_TOKENS = 200  # of one text or set
BINS, MAX_BINNED = 8, 32
LEAST_HASH = 2**15  # the tokens below stand for bins and parts of a time
DIRECTIONS = 64  # of an embedding, where all of it would be too much
WILD = 1000  # times the usual size
ROWS_AT_ONCE, CELLS_AT_ONCE = 10_000, 1_000_000
_digest = lru_cache(maxsize=20_000)(hash_text)
_Tokens = tuple[Any, int, Any, Any]  # rows, a group, hashes, and values


class EncodedField(BaseModel):
    name: str  # a digest
    kind: str
    group: int  # its first
    start: int = 0  # its columns
    width: int = 0
    members: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()  # between a number's bins, standardised

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)

    def refutes(self, earlier: "EncodedField") -> bool:
        """Whether an earlier guess came from too few rows, or from an embedding that has been replaced."""
        if self.kind == earlier.kind:
            return self.width != earlier.width or len(self.edges) > 1 >= len(earlier.edges)
        return earlier.kind == UNUSED or (
            earlier.kind in ("categories", "ids") and self.kind in ("text", "times")
        )


_FIELDS = TypeAdapter(tuple[EncodedField, ...])


@dataclass(frozen=True)
class HashingEncoder:
    fields: tuple[EncodedField, ...]
    centre: Floats
    scale: Floats
    basis: Matrix  # for each column of a long embedding, its part in that embedding's main directions

    @classmethod
    def fit(cls, survey: InferredSchema) -> Self:
        fields, width = [], 0
        in_order = sorted(survey.fields().items(), key=lambda pair: pair[1].kind == "embeddings")
        for number, (path, guess) in enumerate(in_order, 1):
            own = {"numbers": 1, "times": 3, "embeddings": guess.columns}.get(guess.kind, 0)
            named = {"name": hash_text(path), "members": tuple(map(hash_text, guess.members))}
            fields.append(
                EncodedField(**named, kind=guess.kind, group=GROUPS * number, start=width, width=own)
            )
            width += own
        reader = cls(
            tuple(fields), np.zeros(width), np.ones(width), np.zeros((width, DIRECTIONS), np.float32)
        )
        raw, _ = reader._parse(survey.sample)
        for column in range(reader.numbers):
            scaled = with_scale(Column(name=""), raw[:, column].astype(np.float32))
            reader.centre[column], reader.scale[column] = scaled.centre, scaled.scale
        for field in reader.embeddings:
            reader.centre[field.columns], reader.scale[field.columns] = _scaling(raw[:, field.columns])
        dense = reader._standardised(raw)
        for field in reader.embeddings:
            if field.width > DIRECTIONS:
                reader.basis[field.columns] = _main_directions(dense[:, field.columns])
        for field in [field for field in fields if field.kind in ("numbers", "times")][:MAX_BINNED]:
            if len(known := dense[~np.isnan(raw[:, field.start]), field.start].astype(float)):
                field.edges = tuple(
                    np.unique(np.quantile(known, np.arange(1, BINS) / BINS).round(3)).tolist()
                )
        return replace(reader)  # without what it has cached

    def extended(self, fresh: "HashingEncoder") -> "HashingEncoder":
        """With the fields of `fresh` too. One that is known stays as it is, since weights rest on it."""
        kept = {field.name: (self, field, field.group) for field in self.fields}
        for field in fresh.fields:
            if field.name not in kept and len(kept) < MAX_FIELDS:
                kept[field.name] = fresh, field, GROUPS * (len(kept) + 1)
            elif field.name in kept and field.refutes(known := kept[field.name][1]):
                kept[field.name] = fresh, field, known.group
        fields, width, parts = [], 0, [(self.centre[:0], self.scale[:0], self.basis[:0])]
        for reader, field, group in sorted(kept.values(), key=lambda each: each[1].kind == "embeddings"):
            fields.append(field.model_copy(update={"group": group, "start": width}))
            parts.append(
                (reader.centre[field.columns], reader.scale[field.columns], reader.basis[field.columns])
            )
            width += field.width
        return HashingEncoder(tuple(fields), *map(np.concatenate, zip(*parts, strict=True)))

    def meeting(self, other: "HashingEncoder") -> list[tuple[EncodedField, EncodedField]]:
        """Pairs of embeddings that have a dot product."""
        return [
            (ours, theirs)
            for ours in self.embeddings
            for theirs in other.embeddings
            if ours.width == theirs.width
        ]

    @cached_property
    def embeddings(self) -> list[EncodedField]:
        return [field for field in self.fields if field.kind == "embeddings"]

    @cached_property
    def numbers(self) -> int:
        """How many columns come before the embeddings."""
        return self.embeddings[0].start if self.embeddings else len(self.centre)

    @property
    def groups(self) -> int:
        return GROUPS * (len(self.fields) + 1)

    def read(self, rows: Sequence[Features], names: Sequence[str] = ()) -> SparseFeatures:
        step = min(ROWS_AT_ONCE, CELLS_AT_ONCE // (len(self.centre) + 1))
        batches = (slice(start, start + step) for start in range(0, len(rows), step))
        parts = [self._read(rows[some], names[some]) for some in batches]
        return parts[0] if len(parts) == 1 else SparseFeatures.joined(parts)

    def narrow(self, dense: Matrix) -> Matrix:
        """With each long embedding as its main directions alone."""
        if all(field.width <= DIRECTIONS for field in self.embeddings):
            return dense
        parts = [
            dense[:, each.columns] @ self._exact_basis[each.columns]
            if each.width > DIRECTIONS
            else dense[:, each.columns]
            for each in self.embeddings
        ]
        return np.hstack([dense[:, : self.numbers], *parts], dtype=np.float32)

    def column_groups(self, *, narrow: bool) -> Indices:
        """For each column, a number beyond the tokens' groups. The columns of an embedding share one."""
        widths = [min(each.width, DIRECTIONS) if narrow else each.width for each in self.embeddings]
        return self.groups + np.arange(self.numbers + len(widths)).repeat([1] * self.numbers + widths or 0)

    def save(self, stem: Path) -> None:
        stem.with_suffix(".json").write_bytes(_FIELDS.dump_json(self.fields))
        np.savez_compressed(stem.with_suffix(".npz"), centre=self.centre, scale=self.scale, basis=self.basis)

    @classmethod
    def load(cls, stem: Path) -> Self:
        with np.load(stem.with_suffix(".npz"), allow_pickle=False) as arrays:
            return cls(_FIELDS.validate_json(stem.with_suffix(".json").read_bytes()), **arrays)

    def _read(self, rows: Sequence[Features], names: Sequence[str]) -> SparseFeatures:
        (raw, tokens), every = self._parse(rows), np.arange(len(rows))
        dense, ones = self._standardised(raw), np.ones(len(rows))
        tokens.append((every, CONSTANT, np.zeros(len(rows)), ones))
        if names:
            tokens.append((every, NAME, _hashes(names), ones))
        for field, edges in self._binned:
            bins = np.where(np.isnan(raw[:, field.start]), 0, 1 + edges.searchsorted(dense[:, field.start]))
            tokens.append((every, field.group, BINS * 2 * field.group + bins, ones))
        owners, groups, hashes, values = zip(*tokens, strict=True)
        order = (owner := np.concatenate(owners, dtype=np.intp, casting="unsafe")).argsort(kind="stable")
        return SparseFeatures(
            np.bincount(owner),
            np.array(groups, np.uint16).repeat(list(map(len, owners)))[order],
            np.concatenate(hashes, dtype=np.uint32, casting="unsafe")[order],
            np.concatenate(values, dtype=np.float32)[order],
            raw[:, : self.numbers].astype(np.float32),
            dense,
        )

    def _parse(self, rows: Sequence[Features]) -> tuple[Floats, list[_Tokens]]:
        raw, others = np.full((len(rows), len(self.centre)), np.nan), Values([], [])
        tokens: list[_Tokens] = []
        for path, column in by_path(rows, self._keeps).items():
            if not (field := self._by_name.get(_digest(path))):
                others.rows.extend(column.rows)
                others.values.extend([f"{path}={each}" for each in _labels(value)] for value in column.values)
            elif field.kind == "numbers":
                raw[:, field.start] = _means(column, len(rows))
            elif field.kind == "embeddings":
                _fill(raw[:, field.columns], column)
            elif field.kind == "times":
                tokens += _times(raw[:, field.columns], field, column)
            elif field.kind == "text":
                tokens += _texts(field, column)
            elif field.kind != UNUSED:
                tokens.append(_tokens(column.rows, field.group, list(map(_labels, column.values))))
        return raw, [*tokens, _tokens(others.rows, OTHER, others.values)] if others.rows else tokens

    def _standardised(self, raw: Floats) -> Matrix:
        scaled = np.minimum(np.maximum((raw - self.centre) / self.scale, -CLIP_DEVIATIONS), CLIP_DEVIATIONS)
        scaled[np.isnan(scaled)] = 0
        return np.asarray(scaled, np.float32)

    def _keeps(self, path: str, array: Sequence[Any]) -> bool:
        return _digest(path) in self._by_name or (path != WHOLE and isinstance(array[0], str))

    @cached_property
    def _by_name(self) -> dict[str, EncodedField]:
        members = {
            name: EncodedField(name=name, kind="numbers", group=0, start=field.start + place, width=1)
            for field in self.embeddings
            for place, name in enumerate(field.members)
        }
        return {field.name: field for field in self.fields} | members

    @cached_property
    def _binned(self) -> list[tuple[EncodedField, Floats]]:
        # A little above, so that a value which an edge was rounded from lies on one side of it.
        return [(field, np.array(field.edges) + 6e-4) for field in self.fields if field.edges]

    @cached_property
    def _exact_basis(self) -> Floats:
        """In 64 bits, so that an answer does not depend on the batch."""
        return self.basis.astype(float)


def _hashes(texts: Any) -> list[int]:
    return [crc32(text.encode(errors="surrogatepass")) for text in texts]


def _labels(value: Any) -> Sequence[str]:
    """7, 7.0 and "7" are one id."""
    if isinstance(value, str):
        return (value,)
    items = value[:MAX_TOKENS] if isinstance(value, list | tuple) else [value]
    return [str(int(each) if type(each) is float and each.is_integer() else each) for each in items]


def _tokens(rows: list[int], group: int, labels: Sequence[Sequence[str]]) -> _Tokens:
    """A row's tokens of one group have a length of 1 together, however many they are."""
    labels = [each if len(each) < 2 else sorted(set(each[:MAX_TOKENS])) for each in labels]
    owners = np.array(rows, np.intp).repeat(list(map(len, labels)))
    return owners, group, _hashes(chain.from_iterable(labels)), np.bincount(owners)[owners] ** -0.5


def _texts(field: EncodedField, column: Values) -> Iterator[_Tokens]:
    split = [words(" ".join(_labels(value))) for value in column.values]
    yield _tokens(column.rows, field.group, split)
    yield _tokens(column.rows, field.group + 1, [list(map(" ".join, pairwise(each))) for each in split])


def _times(columns: Floats, field: EncodedField, column: Values) -> Iterator[_Tokens]:
    parts = np.array([clock_parts(value) or [np.nan] * 4 for value in column.values]).reshape(-1, 4)
    rows = np.array(column.rows, np.intp)
    columns[rows] = parts[:, :3]
    for part in (1, 2, 3):
        known = ~np.isnan(parts[:, part])
        yield rows[known], field.group + part, 32 * part + parts[known, part], np.ones(known.sum())


def _finite(values: Sequence[Any]) -> Floats:
    try:
        numbers = np.array(values, float)
    except (ValueError, TypeError, OverflowError):  # what is no number is missing
        if len(values) == 1:
            return np.full(np.shape(np.array(values, object)), np.nan)
        return np.concatenate([_finite([value]) for value in values])
    return np.where(np.isfinite(numbers), numbers, np.nan).clip(-LARGEST, LARGEST)


def _means(column: Values, rows: int) -> Floats:
    values = _finite([None if isinstance(value, list | tuple) else value for value in column.values])
    owners = np.array(column.rows, np.intp)
    counts = np.bincount(owners, minlength=rows)
    return np.asarray(np.bincount(owners, values, rows) / np.where(counts, counts, np.nan))


def _fill(columns: Floats, column: Values) -> None:
    """An array of another length is missing."""
    pairs = zip(*column, strict=True)
    fit = {
        row: each for row, each in pairs if isinstance(each, list | tuple) and len(each) == columns.shape[1]
    }
    if fit:
        columns[list(fit)] = _finite(list(fit.values()))


def _scaling(raw: Floats) -> tuple[Floats, Floats]:
    """To a length of about 1, and alike in all directions, unless they seem to have different units."""
    sizes = np.abs(np.nan_to_num(raw)).max(axis=1)
    # A few wild rows must not squeeze all the others together.
    known = np.ma.masked_invalid(raw[sizes <= WILD * np.median(sizes[sizes > 0])] if sizes.any() else raw)
    centre, spread = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    if spread.max() < 10 * np.median(spread):
        spread[:] = np.sqrt(np.mean(spread**2))
    return centre, np.where(spread > 0, spread, 1) * np.sqrt(raw.shape[1])


def _main_directions(dense: Matrix) -> Matrix:
    """By subspace iteration, which is near enough and far quicker than a whole decomposition."""
    basis = np.random.default_rng(0).normal(size=(dense.shape[1], DIRECTIONS)).astype(np.float32)
    for _ in range(4):
        basis = np.linalg.qr(dense.T @ (dense @ basis))[0]
    return basis
