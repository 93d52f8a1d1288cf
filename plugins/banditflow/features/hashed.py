"""The hashed output: text, tags, ids and categories as hashed tokens, beside numbers and embeddings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self
from zlib import crc32

import numpy as np
from pydantic import BaseModel, TypeAdapter

from banditflow.features.arrays import Features, Floats, Indices, Matrix, batch_slices
from banditflow.features.digests import FieldsByPath, hash_text
from banditflow.features.paths import WHOLE, PathValues, by_path, merge_spellings
from banditflow.features.scaling import embedding_scaling, finite, number_scaling, standardise
from banditflow.features.sparse import CONSTANT, NAME, OTHER, SparseFeatures
from banditflow.features.spelling import number_in, unquoted
from banditflow.features.text import time_parts, words
from banditflow.features.types import UNUSED, InferredSchema
from banditflow.runtime import cached_property

GROUPS_PER_FIELD = 4  # text uses two (words and word pairs), and a time four
MAX_FIELDS = 256
RARE = 0.01  # a key in a smaller share of the rows gets no field
MAX_TOKENS = 200  # of one text or set
BINS, MAX_BINNED = 8, 32  # the first numbers also become a token for their quantile bin
MIN_HASH = 2**15  # smaller tokens stand for bins and for parts of a time
COMPONENTS = 64  # the principal components that stand in for a longer embedding
BATCH_ROWS, BATCH_CELLS = 10_000, 1_000_000
_Tokens = tuple[Any, int, Any, Any]  # the row of each token, their one group, their hashes and values


class EncodedField(BaseModel):
    """Where one field goes in SparseFeatures."""

    name: str  # the digest of its path
    kind: str
    group: int  # its first token group
    start: int = 0  # its first dense column
    width: int = 0
    members: tuple[str, ...] = ()  # the digests of an embedding's numbered keys
    edges: tuple[float, ...] = ()  # between a number's bins, standardised
    has_codes: bool = False  # its numbers came in quotes, so every value is also a token

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)

    def supersedes(self, earlier: "EncodedField") -> bool:
        """Whether the earlier type came from too few rows, or from an embedding that has been replaced."""
        if self.kind == earlier.kind:
            return self.width != earlier.width or len(self.edges) > 1 >= len(earlier.edges)
        was_labels = earlier.kind in ("categories", "ids")
        return earlier.kind == UNUSED or (was_labels and self.kind in ("text", "times"))


_FIELDS = TypeAdapter(tuple[EncodedField, ...])


@dataclass(frozen=True)
class HashingEncoder:
    """Turns observations, or the features of actions, into SparseFeatures."""

    fields: tuple[EncodedField, ...]  # the embeddings last
    centre: Floats  # (columns,)
    scale: Floats  # (columns,)
    basis: Matrix  # (columns, COMPONENTS) the principal components of every long embedding
    # Whether it reads all spellings of a feature alike. Older models did not, and must keep their answers.
    normalises: bool = False

    @classmethod
    def fit(cls, schema: InferredSchema) -> Self:
        """Return an encoder for the commonest fields of `schema`, scaled by its sample."""
        common = [(path, inferred) for path, inferred in schema.types.items() if inferred.share >= RARE]
        embeddings_last = sorted(common[:MAX_FIELDS], key=lambda pair: pair[1].kind == "embeddings")
        fields, end = [], 0
        for number, (path, inferred) in enumerate(embeddings_last, 1):
            width = {"numbers": 1, "times": 3, "embeddings": inferred.columns}.get(inferred.kind, 0)
            name, *members = (hash_text(schema.stored_name(key)) for key in (path, *inferred.members))
            fields.append(
                EncodedField(
                    name=name,
                    kind=inferred.kind,
                    group=GROUPS_PER_FIELD * number,
                    start=end,
                    width=width,
                    members=tuple(members),
                    has_codes=bool(inferred.codes),
                )
            )
            end += width
        centre, scale, basis = np.zeros(end), np.ones(end), np.zeros((end, COMPONENTS), np.float32)
        encoder = cls(tuple(fields), centre, scale, basis, normalises=True)  # the arrays are filled in below
        raw, _ = encoder._parse(schema.sample)
        for column in range(encoder.number_count):
            centre[column], scale[column], _ = number_scaling(raw[:, column].astype(np.float32))
        for field in encoder.embeddings:
            centre[field.columns], scale[field.columns] = embedding_scaling(raw[:, field.columns])
        dense = standardise(raw, centre, scale)
        for field in encoder.long_embeddings:
            basis[field.columns] = _principal_components(dense[:, field.columns])
        for field in [field for field in fields if field.kind in ("numbers", "times")][:MAX_BINNED]:
            if len(known := dense[~np.isnan(raw[:, field.start]), field.start].astype(float)):
                quantiles = np.quantile(known, np.arange(1, BINS) / BINS)
                field.edges = tuple(np.unique(quantiles.round(3)).tolist())
        return replace(encoder)  # without what it cached while it was unfinished

    def extended(self, fresh: "HashingEncoder") -> "HashingEncoder":
        """Return an encoder with the fields of `fresh` too. Known fields stay, since weights rest on them."""
        sources = {field.name: (self, field, field.group) for field in self.fields}
        for field in fresh.fields:
            if field.name not in sources and len(sources) < MAX_FIELDS:
                sources[field.name] = fresh, field, GROUPS_PER_FIELD * (len(sources) + 1)
            elif field.name in sources and field.supersedes(known := sources[field.name][1]):
                sources[field.name] = fresh, field, known.group
        fields, end, parts = [], 0, [(self.centre[:0], self.scale[:0], self.basis[:0])]
        embeddings_last = sorted(sources.values(), key=lambda source: source[1].kind == "embeddings")
        for encoder, field, group in embeddings_last:
            fields.append(field.model_copy(update={"group": group, "start": end}))
            columns = field.columns
            parts.append((encoder.centre[columns], encoder.scale[columns], encoder.basis[columns]))
            end += field.width
        centre, scale, basis = map(np.concatenate, zip(*parts, strict=True))
        return HashingEncoder(tuple(fields), centre, scale, basis, fresh.normalises)

    @cached_property
    def embeddings(self) -> list[EncodedField]:
        return [field for field in self.fields if field.kind == "embeddings"]

    @cached_property
    def long_embeddings(self) -> list[EncodedField]:
        return [field for field in self.embeddings if field.width > COMPONENTS]

    @cached_property
    def number_count(self) -> int:
        """How many dense columns come before the embeddings."""
        return self.embeddings[0].start if self.embeddings else len(self.centre)

    @cached_property
    def reduced_width(self) -> int:
        return len(self.column_groups(reduced=True))

    @property
    def group_count(self) -> int:
        return GROUPS_PER_FIELD * (len(self.fields) + 1)

    def encode(self, rows: Sequence[Features], names: Sequence[str] = ()) -> SparseFeatures:
        """Return the features of `rows`. For actions, `names` adds a token for the name of each."""
        size = min(BATCH_ROWS, BATCH_CELLS // (len(self.centre) + 1))
        parts = [self._encode_batch(rows[batch], names[batch]) for batch in batch_slices(len(rows), size)]
        return parts[0] if len(parts) == 1 else SparseFeatures.concatenate(parts)

    def reduced(self, dense: Matrix) -> Matrix:
        """Return `dense` with every long embedding replaced by its principal components."""
        if not self.long_embeddings:
            return dense
        parts: list[Any] = [dense[:, : self.number_count]]
        for field in self.embeddings:
            values = dense[:, field.columns]
            parts.append(values @ self._exact_basis[field.columns] if field.width > COMPONENTS else values)
        return np.hstack(parts, dtype=np.float32)

    def column_groups(self, *, reduced: bool) -> Indices:
        """Return each dense column's group, numbered after the token groups. An embedding is one group."""
        widths = [1] * self.number_count
        widths += [min(field.width, COMPONENTS) if reduced else field.width for field in self.embeddings]
        return self.group_count + np.arange(len(widths)).repeat(widths or 0)

    def save(self, stem: Path) -> None:
        """Write a .json and a .npz file with this stem."""
        stem.with_suffix(".json").write_bytes(_FIELDS.dump_json(self.fields))
        arrays: dict[str, Any] = {"centre": self.centre, "scale": self.scale, "basis": self.basis}
        np.savez_compressed(stem.with_suffix(".npz"), normalises=self.normalises, **arrays)

    @classmethod
    def load(cls, stem: Path) -> Self:
        """Read what `save` wrote."""
        fields = _FIELDS.validate_json(stem.with_suffix(".json").read_bytes())
        with np.load(stem.with_suffix(".npz"), allow_pickle=False) as arrays:
            return cls(
                fields, arrays["centre"], arrays["scale"], arrays["basis"], bool(arrays.get("normalises"))
            )

    def _encode_batch(self, rows: Sequence[Features], names: Sequence[str]) -> SparseFeatures:
        raw, tokens = self._parse(rows)
        dense = standardise(raw, self.centre, self.scale)
        all_rows, ones = np.arange(len(rows)), np.ones(len(rows))
        tokens.append((all_rows, CONSTANT, np.zeros(len(rows)), ones))
        if names:
            tokens.append((all_rows, NAME, _hashes(names), ones))
        for field, edges in self._bin_edges:
            bins = np.where(np.isnan(raw[:, field.start]), 0, 1 + edges.searchsorted(dense[:, field.start]))
            tokens.append((all_rows, field.group, BINS * 2 * field.group + bins, ones))
        row_lists, groups, hashes, values = zip(*tokens, strict=True)
        token_rows = np.concatenate(row_lists, dtype=np.intp, casting="unsafe")
        by_row = token_rows.argsort(kind="stable")
        return SparseFeatures(
            np.bincount(token_rows),
            np.array(groups, np.uint16).repeat(list(map(len, row_lists)))[by_row],
            np.concatenate(hashes, dtype=np.uint32, casting="unsafe")[by_row],
            np.concatenate(values, dtype=np.float32)[by_row],
            raw[:, : self.number_count].astype(np.float32),
            dense,
        )

    def _parse(self, rows: Sequence[Features]) -> tuple[Floats, list[_Tokens]]:
        """Return the dense columns, unscaled, and the tokens of all fields."""
        raw, rare = np.full((len(rows), len(self.centre)), np.nan), PathValues([], [])
        tokens: list[_Tokens] = []
        spelled, fields = by_path(rows, self._is_one_field, unpacks=self.normalises), self._by_path
        columns = merge_spellings(spelled, lambda path: field.name if (field := fields[path]) else path)
        for path, column in columns.items():
            if not (field := fields[path]):
                key = path.casefold() if self.normalises else path
                rare.rows.extend(column.rows)
                rare.values.extend([f"{key}={label}" for label in labels] for labels in self._labels(column))
            elif field.kind == "numbers":
                raw[:, field.start] = _row_means(self._converted(column, _number_or_text), len(rows))
                if field.has_codes:
                    tokens.append(_tokens(column.rows, field.group + 1, self._labels(column)))
            elif field.kind == "embeddings":
                _fill_embedding(raw[:, field.columns], column)
            elif field.kind == "times":
                tokens += _fill_times(raw[:, field.columns], field, self._converted(column, unquoted))
            elif field.kind == "text":
                tokens += _text_tokens(field, column)
            elif field.kind != UNUSED:
                tokens.append(_tokens(column.rows, field.group, self._labels(column)))
        if rare.rows:
            tokens.append(_tokens(rare.rows, OTHER, rare.values))
        return raw, tokens

    def _is_one_field(self, path: str, array: Sequence[Any]) -> bool:
        if self._by_path[path]:
            return True
        is_read_by_position = self.normalises and self._by_path[f"{path}.0"]
        return path != WHOLE and isinstance(array[0], str) and not is_read_by_position

    def _converted(self, column: PathValues, convert: Callable[[str], Any]) -> PathValues:
        if not self.normalises:
            return column
        return PathValues(
            column.rows, [convert(value) if type(value) is str else value for value in column.values]
        )

    def _labels(self, column: PathValues) -> list[Sequence[str]]:
        return [_labels(value, self.normalises) for value in column.values]

    @cached_property
    def _by_path(self) -> FieldsByPath[EncodedField | None]:
        members = {
            name: EncodedField(name=name, kind="numbers", group=0, start=field.start + position, width=1)
            for field in self.embeddings
            for position, name in enumerate(field.members)
        }
        return FieldsByPath({field.name: field for field in self.fields} | members, None, self.normalises)

    @cached_property
    def _bin_edges(self) -> list[tuple[EncodedField, Floats]]:
        # A little above, so that a value from which an edge was rounded always lies below it.
        return [(field, np.array(field.edges) + 6e-4) for field in self.fields if field.edges]

    @cached_property
    def _exact_basis(self) -> Floats:
        # In 64 bits, so that an answer does not depend on the batch.
        return self.basis.astype(float)


def _hashes(texts: Any) -> list[int]:
    return [crc32(text.encode(errors="surrogatepass")) for text in texts]


def _labels(value: Any, unquotes: bool = False) -> Sequence[str]:
    """Return a value, or the items of an array, as strings. 7, 7.0 and "7" give the same one.

    With `unquotes`, so does "7.0". Unlike `label_of`, this keeps true apart from 1: stored hashes rest on it.
    """
    if isinstance(value := unquoted(value) if unquotes else value, str):
        return (value,)
    items = value[:MAX_TOKENS] if isinstance(value, (list, tuple)) else [value]
    return [
        str(int(item) if type(item) is float and item.is_integer() else item)
        for item in (map(unquoted, items) if unquotes else items)
    ]


def _tokens(rows: list[int], group: int, label_lists: Sequence[Sequence[str]]) -> _Tokens:
    """Hash the labels of some rows. A row's tokens of one group form a vector of length 1."""
    if set(map(len, label_lists)) == {1} and len(set(rows)) == len(rows):  # one token in each row
        return rows, group, _hashes(chain.from_iterable(label_lists)), [1.0] * len(rows)
    sets = [labels if len(labels) < 2 else sorted(set(labels[:MAX_TOKENS])) for labels in label_lists]
    token_rows = np.array(rows, np.intp).repeat(list(map(len, sets)))
    return token_rows, group, _hashes(chain.from_iterable(sets)), np.bincount(token_rows)[token_rows] ** -0.5


def _text_tokens(field: EncodedField, column: PathValues) -> Iterator[_Tokens]:
    """Yield the tokens of the words, and those of the pairs of neighbouring words."""
    texts = [words(" ".join(_labels(value))) for value in column.values]
    yield _tokens(column.rows, field.group, texts)
    yield _tokens(column.rows, field.group + 1, [list(map(" ".join, pairwise(text))) for text in texts])


def _fill_times(raw: Floats, field: EncodedField, column: PathValues) -> Iterator[_Tokens]:
    """Write the day, hour and weekday into `raw`, and yield tokens for the hour, weekday and month."""
    parts = np.array([time_parts(value) or [np.nan] * 4 for value in column.values]).reshape(-1, 4)
    rows = np.array(column.rows, np.intp)
    raw[rows] = parts[:, :3]
    for part in (1, 2, 3):
        known = ~np.isnan(parts[:, part])
        yield rows[known], field.group + part, 32 * part + parts[known, part], np.ones(known.sum())


def _fill_embedding(raw: Floats, column: PathValues) -> None:
    """Write the arrays into `raw`. One of another length stays missing."""
    arrays = {
        row: value
        for row, value in zip(*column, strict=True)
        if isinstance(value, (list, tuple)) and len(value) == raw.shape[1]
    }
    if arrays:
        raw[list(arrays)] = _as_floats(list(arrays.values()))


def _number_or_text(text: str) -> Any:
    """Return the number in a text, or else the text, from which NumPy may still read one such as 007."""
    return text if (number := number_in(text)) is None else number


def _row_means(column: PathValues, row_count: int) -> Floats:
    values = _as_floats([None if isinstance(value, (list, tuple)) else value for value in column.values])
    if column.rows == list(range(row_count)):
        return values
    rows = np.array(column.rows, np.intp)
    counts = np.bincount(rows, minlength=row_count)
    return np.asarray(np.bincount(rows, values, row_count) / np.where(counts, counts, np.nan))


def _as_floats(values: Sequence[Any]) -> Floats:
    """Return numbers or arrays of numbers as floats, with NaN for whatever is no number."""
    try:
        return finite(np.array(values, float))
    except (ValueError, TypeError, OverflowError):
        if len(values) == 1:
            return np.full(np.shape(np.array(values, object)), np.nan)
        return np.concatenate([_as_floats([value]) for value in values])


def _principal_components(dense: Matrix) -> Matrix:
    """Approximate them by subspace iteration, which is far quicker than a whole decomposition."""
    basis = np.random.default_rng(0).normal(size=(dense.shape[1], COMPONENTS)).astype(np.float32)
    for _ in range(4):
        basis = np.linalg.qr(dense.T @ (dense @ basis))[0]
    return basis
