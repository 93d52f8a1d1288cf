"""Infer the types of the observations' and the actions' fields, and build hashing encoders for both."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from banditflow.config.features import FeatureConfig
from banditflow.features.hashed import EncodedField, HashingEncoder
from banditflow.features.paths import WHOLE
from banditflow.features.types import UNUSED, FieldType, InferredSchema, infer_schema
from banditflow.learners.base import Examples
from banditflow.learners.items import distinct_taken

NAMED_SHARE, MAX_NAMED = 0.05, 12  # a rarer key may be somebody's id, so it is only counted


@dataclass(frozen=True)
class InferredSchemas:
    """The types of the fields on both sides of some examples."""

    context: InferredSchema
    action: InferredSchema
    absent: list[str]  # paths that the experiment's file declares, and that no row has

    @classmethod
    def of(cls, examples: Examples, config: FeatureConfig) -> Self:
        """Infer the types from `examples`, except where `config` declares them."""
        # Every action counts once, or the favourites would hide the others.
        declared, actions = config.kinds, distinct_taken(examples).rows
        action = infer_schema(actions, declared, array_is_embedding=True, rows_recur=True)
        has_embedding = any(field.kind == "embeddings" for field in action.types.values())
        context = infer_schema(examples.contexts.observations, declared, array_is_embedding=has_embedding)
        return cls(context, action, sorted(declared.keys() - context.types.keys() - action.types.keys()))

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


def _listed(fields: dict[str, FieldType]) -> str:
    """Name the first common fields, and count the others."""
    common = [path for path, field in fields.items() if field.share >= NAMED_SHARE and "@" not in path]
    names = ", ".join(_name(path, fields[path]) for path in common[:MAX_NAMED])
    if more := len(fields) - len(common[:MAX_NAMED]):
        return f"{names} and {more:,} more" if names else f"{more:,} more"
    return names


def _name(path: str, field: FieldType) -> str:
    name = "the whole array" if path == WHOLE else f"[{path}]" if path.isdigit() else path[:60]
    return f"{name} ({field.columns:,} numbers)" if field.kind == "embeddings" else name
