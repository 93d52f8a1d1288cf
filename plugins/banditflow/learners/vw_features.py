"""Text, ids, embeddings and times in Vowpal Wabbit's syntax. Only hashes and numbers are written."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, repeat
from pathlib import Path
from typing import Self

import numpy as np

from banditflow.features.dense import Matrix
from banditflow.features.hashed import CONSTANT, DIRECTIONS, LEAST_HASH, HashingEncoder
from banditflow.features.sparse import SparseFeatures
from banditflow.learners.base import Contexts
from banditflow.learners.feature_types import InferredSchemas
from banditflow.learners.items import distinct

CELLS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class RichFeatures:
    reader: HashingEncoder
    action_reader: HashingEncoder

    @classmethod
    def fit(cls, surveys: InferredSchemas, known: Self | None) -> Self:
        reader, action_reader = HashingEncoder.fit(surveys.seen), HashingEncoder.fit(surveys.described)
        if known:
            return cls(known.reader.extended(reader), known.action_reader.extended(action_reader))
        return cls(reader, action_reader)

    def texts(self, contexts: Contexts) -> Iterator[list[str]]:
        """For each context: how its shared line goes on, and then how each action's does.

        Namespace e has long embeddings in full, to cross with the action's name alone; s and f have their
        main directions. Namespace m says how well an action matches the context.
        """
        width = len(self.reader.centre) + len(self.action_reader.centre) + 100
        step = CELLS_AT_ONCE // (width * max(map(len, contexts.actions))) + 1
        for start in range(0, len(contexts), step):
            yield from self._texts(contexts[start : start + step])

    def save(self, folder: Path) -> None:
        self.reader.save(folder / "fields")
        self.action_reader.save(folder / "action_fields")

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (folder / "fields.json").exists():
            return None
        return cls(HashingEncoder.load(folder / "fields"), HashingEncoder.load(folder / "action_fields"))

    def _texts(self, contexts: Contexts) -> Iterator[list[str]]:
        _, features, places = distinct(
            pair
            for menu, own in zip(contexts.actions, contexts.action_features, strict=True)
            for pair in zip(menu, own or repeat(None), strict=False)
        )
        seen = self.reader.read(contexts.observations)
        actions = self.action_reader.read([own or () for own in features])
        own, own_words = list(_written(self.action_reader, actions)), list(_words(actions))
        long = [field for field in self.reader.embeddings if field.width > DIRECTIONS]
        names = [f"e{field.group}_{place}" for field in long for place in range(field.width)]
        whole = np.hstack([seen.dense[:, :0], *(seen.dense[:, field.columns] for field in long)])
        meeting = self.reader.meeting(self.action_reader)
        menus = np.split(places, np.cumsum(list(map(len, contexts.actions)))[:-1])
        rows = zip(_written(self.reader, seen), _numbers(names, whole), _words(seen), menus, strict=True)
        for dense, (shared, embedded, words, menu) in zip(seen.dense.astype(float), rows, strict=True):
            matches = {"same": np.sqrt([len(words & own_words[item]) for item in menu.tolist()])}
            for ours, theirs in meeting:
                dots = actions.dense[menu, theirs.columns] @ dense[ours.columns]
                matches[f"d{ours.group}_{theirs.group}"] = dots * ours.width**0.5
            pairs = zip(
                menu.tolist(), _numbers(list(matches), np.column_stack([*matches.values()])), strict=True
            )
            yield [f"{shared} |e {embedded}", *(f"{own[item]} |m {match}" for item, match in pairs)]


def _written(reader: HashingEncoder, read: SparseFeatures) -> Iterator[str]:
    """Numbers go by their field's group, which stays when fields are added."""
    names = [
        f"n{field.group}_{place}" for field in reader.fields for place in range(min(field.width, DIRECTIONS))
    ]
    tokens = zip(read.groups.tolist(), read.keys.tolist(), read.values.tolist(), strict=True)
    texts = ["" if group == CONSTANT else f"t{key:x}:{value:.3g}" for group, key, value in tokens]
    numbers = _numbers(names, reader.narrow(read.dense))
    for (start, end), own in zip(pairwise(read.starts.tolist()), numbers, strict=True):
        yield " ".join([*texts[start:end], own])


def _numbers(names: list[str], matrix: Matrix) -> Iterator[str]:
    for row in matrix:
        yield " ".join(
            [f"{name}:{value:.4g}" for name, value in zip(names, row.tolist(), strict=True) if value]
        )


def _words(read: SparseFeatures) -> Iterator[set[int]]:
    hashes = read.hashes.tolist()
    return ({each for each in hashes[a:b] if each >= LEAST_HASH} for a, b in pairwise(read.starts.tolist()))
