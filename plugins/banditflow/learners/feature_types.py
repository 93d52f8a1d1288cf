"""Both sides of some examples, surveyed."""

from dataclasses import dataclass

from banditflow.config.features import FeatureConfig
from banditflow.features.types import MIN_EMBEDDING, InferredSchema, infer_schema
from banditflow.learners.base import Examples
from banditflow.learners.items import distinct_taken


@dataclass(frozen=True)
class InferredSchemas:
    seen: InferredSchema
    described: InferredSchema
    absent: tuple[str, ...]  # paths that the experiment's file names in vain

    @classmethod
    def of(cls, examples: Examples, told: FeatureConfig) -> "InferredSchemas":
        observations, kinds = examples.contexts.observations, told.kinds
        # Each action counts once, or the favourites would hide the others.
        own = [each or () for each in distinct_taken(examples)[1]]
        described = infer_schema(own, kinds, array_from=MIN_EMBEDDING, rows_recur=True)
        meets = described.has("embeddings")
        seen = (
            infer_schema(observations, kinds, array_from=MIN_EMBEDDING)
            if meets
            else infer_schema(observations, kinds)
        )
        return cls(seen, described, tuple(kinds.keys() - seen.guesses.keys() - described.guesses.keys()))

    @property
    def is_plain(self) -> bool:
        return self.seen.is_plain and self.described.is_plain

    def said(self) -> tuple[list[str], list[str]]:
        sides = (self.seen, "observations"), (self.described, "actions")
        complaints = [line for side, whose in sides for line in side.complaints(whose)]
        if self.absent:
            complaints.append(
                f"No row has {', '.join(sorted(self.absent))}. Check the names under `features`."
            )
        return [line for side, whose in sides for line in side.readings(whose)], complaints
