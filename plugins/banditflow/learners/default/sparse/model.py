"""The default learner's model of text, ids and embeddings: what is stored, and how it scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.caching import cached_property
from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Matrix
from banditflow.features.hashed import NAME, HashingEncoder
from banditflow.features.sparse import Hashes, SparseFeatures
from banditflow.learners.base import Contexts
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.default.exploration import Exploration
from banditflow.learners.default.sparse.crosses import Cells, Columns, Crosses, places_in
from banditflow.learners.items import Items, Offered, distinct

ABOUT = "crosses.json"
USUAL_ERROR = 0.15  # of any score, in deviations of the reward
SHARED_ERROR = 0.05  # the same, where actions have features
OPTIMISM = 0.5  # standard errors of an action's own worth that count in its favour
NEGLECT = 1  # the most that being seldom taken adds to a score
CELLS_AT_ONCE = 2_000_000


class SparseMetadata(BaseModel):
    format: Literal[1] = 1
    mean: float
    deviation: float
    reward_range: tuple[float, float]
    shares: tuple[float, float]  # of the crosses and of the smooth model
    trust: float  # how much of the crosses' score held on rows that were left out
    noise: float
    name_penalty: float
    remembered: tuple[str, ...] = ()  # actions whose features never changed, for requests that describe none
    exploration: Exploration = Exploration()


@dataclass(frozen=True)
class SparseModel:
    about: SparseMetadata
    reader: HashingEncoder
    action_reader: HashingEncoder
    columns: Columns
    weights: Floats
    names: Hashes  # of the actions that were taken, sorted
    uses: Floats
    remembered: SparseFeatures
    flags: Hashes  # the tokens that the smooth model has a column for
    smooth: DenseModel | None
    _catalogues: "WeakKeyDictionary[Items, SparseFeatures]" = field(default_factory=WeakKeyDictionary)

    @property
    def exploration(self) -> Exploration:
        return self.about.exploration

    def score(self, contexts: Contexts) -> tuple[Floats, Floats]:
        """Each action's standardised reward, raised if it is little known; and its standard error."""
        crossed, uses, plain = self._parts(contexts)
        doubt = np.sqrt(self.about.noise / (uses + self.about.name_penalty))
        # Where the context decides nearly all, an action that had bad luck early has not been shown its
        # contexts, and the others' success keeps it from them.
        neglect, usual = (
            max(1 - self.about.noise, 0) ** 2 * (1 - uses / self._usual_uses).clip(0),
            USUAL_ERROR,
        )
        if self.action_reader.fields:  # each is also learned from its likes
            neglect, usual = 0 * neglect, SHARED_ERROR
        ours, theirs = self.about.shares
        scores, errors = (
            ours * (crossed + OPTIMISM * doubt + NEGLECT * neglect),
            ours * np.hypot(doubt, usual),
        )
        if self.smooth:
            ratio = theirs * self.smooth.schema.deviation / self.about.deviation
            more, unsure = self.smooth.score(plain)
            scores, errors = scores + ratio * more, errors + ratio * unsure
        return scores, errors

    def rewards(self, contexts: Contexts) -> Floats:
        about, (crossed, _, plain) = self.about, self._parts(contexts)
        rewards = about.mean + about.shares[0] * about.trust * about.deviation * crossed
        if self.smooth:
            rewards += about.shares[1] * (self.smooth.rewards(plain) - about.mean)
        return np.asarray(rewards.clip(*about.reward_range))

    def save(self, folder: Path) -> None:
        (folder / ABOUT).write_text(self.about.model_dump_json(), encoding="utf-8")
        self.reader.save(folder / "fields")
        self.action_reader.save(folder / "action_fields")
        arrays: dict[str, Any] = {"names": self.names, "uses": self.uses, "flags": self.flags}
        arrays |= {
            f"remembered_{name}": getattr(self.remembered, name)
            for name in SparseFeatures.__dataclass_fields__
        }
        np.savez(
            folder / "crosses.npz", weights=self.weights.astype(np.float32), **vars(self.columns), **arrays
        )
        if self.smooth:
            self.smooth.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        about = SparseMetadata.model_validate_json((folder / ABOUT).read_bytes())
        with np.load(folder / "crosses.npz", allow_pickle=False) as arrays:
            return cls(
                about,
                HashingEncoder.load(folder / "fields"),
                HashingEncoder.load(folder / "action_fields"),
                Columns(*(arrays[name] for name in Columns.__dataclass_fields__)),
                arrays["weights"].astype(float),
                arrays["names"],
                arrays["uses"],
                SparseFeatures(
                    *(arrays[f"remembered_{name}"] for name in SparseFeatures.__dataclass_fields__)
                ),
                arrays["flags"],
                DenseModel.load(folder) if about.shares[1] else None,
            )

    @cached_property
    def _usual_uses(self) -> float:
        return float(self.uses.mean())

    def _parts(self, contexts: Contexts) -> tuple[Floats, Floats, Contexts]:
        """The crosses' scores, how often each action was taken, and what the smooth model sees.

        In 64 bits, so that an answer does not depend on the batch.
        """
        eligible, plain = contexts.eligible, []
        scores, uses = np.zeros((2, *eligible.shape))
        wide = len(self.reader.centre) + len(self.action_reader.centre) + 10
        step = CELLS_AT_ONCE // (wide * eligible.shape[1]) + 1
        for start in range(0, len(contexts), step):
            some = slice(start, start + step)
            seen, (rows, places) = self.reader.read(contexts.observations[some]), np.nonzero(eligible[some])
            actions, items = self._actions(contexts[some])
            crosses = Crosses(
                Cells(seen, actions, rows, items), self.columns, self.reader, self.action_reader
            )
            scores[start + rows, places] = crosses.once(self.weights)
            known = places_in(self.names, actions.hashes[actions.groups == NAME])
            uses[start + rows, places] = np.where(known >= 0, self.uses[known], 0)[items]
            if self.smooth:
                plain.append(plain_view(self.reader, seen, self.flags))
        return scores, uses, plain_contexts(np.vstack(plain), contexts.actions) if plain else contexts

    def _actions(self, contexts: Contexts) -> tuple[SparseFeatures, Indices]:
        """The different actions, and which of them each eligible one is."""
        described = contexts.action_features
        offers = [each for each in described if isinstance(each, Offered)]
        if len(offers) == len(described) and all(each.items is offers[0].items for each in offers):
            if (whole := self._catalogues.get(items := offers[0].items)) is None:
                whole = self._catalogues[items] = self.action_reader.read(items, items.ids)
            used, places = np.unique(np.concatenate([each.rows for each in offers]), return_inverse=True)
            return whole.take(used.astype(np.intp)), places
        names, features, places = distinct(
            pair
            for menu, own in zip(contexts.actions, described, strict=True)
            for pair in zip(menu, own or repeat(None), strict=False)
        )
        read = self.action_reader.read([own or () for own in features], names)
        if not self.about.remembered or None not in features:
            return read, places
        kept = {name: len(read) + place for place, name in enumerate(self.about.remembered)}
        instead = [kept.get(name, n) if features[n] is None else n for n, name in enumerate(names)]
        return SparseFeatures.joined([read, self.remembered]).take(np.array(instead)), places


def plain_view(reader: HashingEncoder, seen: SparseFeatures, flags: Hashes) -> Matrix:
    """What the smooth model sees: small categories, numbers, and the main directions of embeddings."""
    ones, places = np.zeros((len(seen), len(flags)), np.float32), places_in(flags, seen.keys)
    ones[seen.owners[places >= 0], places[places >= 0]] = 1
    return np.hstack([ones, seen.numbers, reader.narrow(seen.dense)[:, reader.numbers :]])


def plain_contexts(view: NDArray[Any], menus: Sequence[tuple[str, ...]]) -> Contexts:
    return Contexts(view, menus, [None] * len(view))  # type: ignore[arg-type]
