"""Prepare to encode both sides of some examples: the observations, and the features of the actions."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from banditflow.config.features import FeatureConfig
from banditflow.features.arrays import Features, Indices
from banditflow.features.hashed import EncodedField, HashingEncoder
from banditflow.features.paths import WHOLE, WHOLE_NAME, may_be_named
from banditflow.features.types import UNUSED, FieldType, InferredSchema, infer_schema
from banditflow.formatting import truncated_list
from banditflow.learners.base import Contexts, Examples


@dataclass(frozen=True)
class InferredSchemas:
    """The types of the fields on both sides of some examples."""

    context: InferredSchema
    action: InferredSchema
    absent: list[str]  # paths that the experiment's file declares, and that no row has

    @classmethod
    def of(cls, examples: Examples, config: FeatureConfig) -> Self:
        """Infer the types from `examples`, except where `config` declares them."""
        # Every action counts once, or the most used ones would hide the others.
        declared, actions = config.kinds, distinct_taken(examples).rows
        action = infer_schema(actions, declared, array_is_embedding=True, rows_recur=True)
        has_embedding = any(field.kind == "embeddings" for field in action.types.values())
        context = infer_schema(examples.contexts.observations, declared, array_is_embedding=has_embedding)
        present = context.paths | action.paths
        return cls(context, action, sorted(path for path in declared if path.casefold() not in present))

    @property
    def is_dense(self) -> bool:
        """Whether dense Encoders can read both sides in full."""
        return self.context.is_dense and self.action.is_dense

    def report(self) -> tuple[list[str], list[str]]:
        """Return sentences on how the fields are read, and warnings about unused or absent fields."""
        notes, warnings = [], []
        for side, schema in (("observations", self.context), ("actions", self.action)):
            groups: dict[tuple[str, str], dict[str, FieldType]] = defaultdict(dict)
            for path, field in schema.types.items():
                groups[field.kind, field.why_unused][path] = field
            kinds = []
            for (kind, why), fields in groups.items():
                if kind == UNUSED:
                    warnings.append(f"Not used from {side}: {_listed(fields)}, {why}.")
                else:
                    kinds.append(f"as {kind}: {_listed(fields)}")
            if kinds:
                notes.append(f"Read from {side} {'; '.join(sorted(kinds))}.")
        if self.absent:
            warnings.append(f"No row has {', '.join(self.absent)}. Check the names under `features`.")
        return notes, warnings


@dataclass(frozen=True)
class HashingEncoders:
    """The encoder of observations, and that of the actions' features."""

    context: HashingEncoder
    action: HashingEncoder

    @classmethod
    def fit(cls, schemas: InferredSchemas) -> Self:
        """Return encoders for the fields of `schemas`."""
        return cls(HashingEncoder.fit(schemas.context), HashingEncoder.fit(schemas.action))

    def extended(self, fresh: "HashingEncoders") -> "HashingEncoders":
        """Return encoders that also have the fields of `fresh`."""
        return HashingEncoders(self.context.extended(fresh.context), self.action.extended(fresh.action))

    @property
    def dense_width(self) -> int:
        return len(self.context.centre) + len(self.action.centre)

    @property
    def embedding_pairs(self) -> list[tuple[EncodedField, EncodedField]]:
        """The embeddings of the context and of the action that have one length, and so a dot product."""
        left, right = self.context.embeddings, self.action.embeddings
        return [(first, second) for first in left for second in right if first.width == second.width]

    def save(self, folder: Path) -> None:
        """Write both encoders into `folder`."""
        self.context.save(folder / "fields")
        self.action.save(folder / "action_fields")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        return cls(HashingEncoder.load(folder / "fields"), HashingEncoder.load(folder / "action_fields"))


class DistinctActions(NamedTuple):
    """Actions without repeats, so that each is encoded once. A name recurs if its features have changed."""

    names: list[str]
    features: list[Features | None]
    positions: Indices  # in these lists, of every action that was listed

    @property
    def rows(self) -> list[Features]:
        """The features, with an empty row for an action that has none."""
        return [features or () for features in self.features]


def distinct_taken(examples: Examples) -> DistinctActions:
    """Return the actions that were taken, with a position for every example."""
    if any(examples.contexts.action_features):
        return _distinct(examples.taken_with_features)
    names, positions = examples.taken
    return DistinctActions(names, [None] * len(names), positions)


def distinct_eligible(contexts: Contexts) -> DistinctActions:
    """Return the eligible actions, with a position for every action of every menu in turn."""
    menus = zip(contexts.actions, contexts.action_features, strict=True)
    pairs = (zip(menu, features or repeat(None), strict=False) for menu, features in menus)
    return _distinct(chain.from_iterable(pairs))


def _distinct(actions: Iterable[tuple[str, Features | None]]) -> DistinctActions:
    latest: dict[str, int] = {}
    names: list[str] = []
    versions: list[Features | None] = []
    positions = []
    for name, features in actions:
        position = latest.get(name)
        if position is None or not (versions[position] is features or versions[position] == features):
            position = latest[name] = len(names)
            names.append(name)
            versions.append(features)
        positions.append(position)
    return DistinctActions(names, versions, np.array(positions, np.intp))


def _listed(fields: dict[str, FieldType]) -> str:
    common = [path for path, field in fields.items() if may_be_named(path, field.share)]
    return truncated_list([_name(path, fields[path]) for path in common], unnamed=len(fields) - len(common))


def _name(path: str, field: FieldType) -> str:
    name = WHOLE_NAME if path == WHOLE else f"[{path}]" if path.isdigit() else path[:60]
    return f"{name} ({field.columns:,} numbers)" if field.kind == "embeddings" else name
