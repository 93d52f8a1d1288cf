"""Infer the types of the observations' and the actions' fields, and build hashing encoders for both."""

from collections import defaultdict
from collections.abc import Iterator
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
        declared = config.kinds
        # Every action counts once, or the favourites would hide the others.
        action = infer_schema(
            distinct_taken(examples).rows, declared, array_is_embedding=True, rows_recur=True
        )
        has_embedding = any(field.kind == "embeddings" for field in action.types.values())
        context = infer_schema(examples.contexts.observations, declared, array_is_embedding=has_embedding)
        return cls(context, action, sorted(declared.keys() - context.types.keys() - action.types.keys()))

    @property
    def is_dense(self) -> bool:
        """Whether dense Encoders can read both sides in full."""
        return self.context.is_dense and self.action.is_dense

    def notes(self) -> Iterator[str]:
        """Yield a sentence for each side on how its fields are read."""
        for side, schema in (("observations", self.context), ("actions", self.action)):
            by_kind: dict[str, dict[str, FieldType]] = defaultdict(dict)
            for path, field in schema.types.items():
                by_kind[field.kind][path] = field
            if kinds := [
                f"as {kind}: {_listed(by_kind[kind])}" for kind in sorted(by_kind.keys() - {UNUSED})
            ]:
                yield f"Read from {side} {'; '.join(kinds)}."

    def warnings(self) -> Iterator[str]:
        """Yield sentences on the fields that are not used, and on declared ones that are absent."""
        for side, schema in (("observations", self.context), ("actions", self.action)):
            by_reason: dict[str, dict[str, FieldType]] = defaultdict(dict)
            for path, field in schema.types.items():
                if field.kind == UNUSED:
                    by_reason[field.why_unused][path] = field
            yield from (
                f"Not used from {side}: {_listed(fields)}, {why}." for why, fields in by_reason.items()
            )
        if self.absent:
            yield f"No row has {', '.join(self.absent)}. Check the names under `features`."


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
        """How many dense columns both sides have together."""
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
