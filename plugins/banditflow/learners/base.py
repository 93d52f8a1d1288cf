"""The public interface of a learner: what it is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from banditflow.features.arrays import Features, Floats, Indices, Mask
from banditflow.features.selection import select_rows
from banditflow.runtime import cached_property

MAX_SLICES, MIN_SLICE_ROWS = 10, 100
SHORT_MENU = 64  # for one row of so few actions, plain Python is quicker than NumPy
DECIMALS = 8  # of scores: their last bits vary with the batch, and a retry must log the same line
# From a mask of the actions that are still available to their probabilities; both are (contexts, actions).
ProbabilitiesOver = Callable[[Mask], Floats]
ItemScores = tuple[NDArray[np.floating[Any]], NDArray[np.floating[Any]]]  # both are (items,)


@dataclass(frozen=True)
class Contexts:
    """The inputs of decisions: what was observed, which actions were eligible, and those actions' features.

    A context's eligible actions are its menu. Matrices about contexts have a row per context. Column j is
    the j-th action of that context's menu, and shorter rows are padded.

    :param observations: The features of each context.
    :param actions: The names of each context's eligible actions.
    :param action_features: For each context, the features of each of its actions, or None.
    :param baseline_actions: What the application's rule chose. Only the baseline policy gets these.
    """

    observations: Sequence[Features]
    actions: Sequence[tuple[str, ...]]
    action_features: Sequence[Sequence[Features] | None]
    baseline_actions: Sequence[str | tuple[str, ...] | None] = ()

    def __len__(self) -> int:
        return len(self.observations)

    def __getitem__(self, rows: slice | Indices) -> "Contexts":
        return Contexts(
            select_rows(self.observations, rows),
            select_rows(self.actions, rows),
            select_rows(self.action_features, rows),
            self.baseline_actions and select_rows(self.baseline_actions, rows),
        )

    @cached_property
    def numbered(self) -> tuple[list[str], Indices]:
        """The names of all actions in the menus, and a matrix of positions in that list; padding is -1."""
        menus = {menu: number for number, menu in enumerate(dict.fromkeys(self.actions))}
        names: dict[str, int] = {}
        table = np.full((len(menus), max(map(len, menus), default=0)), -1)
        for menu, number in menus.items():
            table[number, : len(menu)] = [names.setdefault(action, len(names)) for action in menu]
        return list(names), table[[menus[menu] for menu in self.actions]]

    @property
    def eligible(self) -> Mask:
        """A matrix that is true for an action and false for padding."""
        return np.arange(self._lengths.max(initial=0)) < self._lengths[:, None]

    @cached_property
    def _lengths(self) -> Indices:
        return np.array(list(map(len, self.actions)), np.intp)


@dataclass(frozen=True)
class Examples:
    """Decisions with their outcome, oldest first. Every array has one value per decision.

    :param contexts: Their inputs.
    :param chosen: The column of the action that was taken.
    :param probability: The probability with which it was taken.
    :param reward: What it earned.
    :param sample_weight: Each row's weight, if some rows are noisier than others or stand for several.
    :param memory_bytes: How much memory the learner may take.
    :param periods: A number for each row's window, which rises with time.
    """

    contexts: Contexts
    chosen: Indices
    probability: Floats
    reward: Floats
    sample_weight: Floats | None = None
    memory_bytes: int = 2**31
    periods: Indices | None = None

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice | Indices) -> "Examples":
        return Examples(
            self.contexts[rows],
            self.chosen[rows],
            self.probability[rows],
            self.reward[rows],
            None if self.sample_weight is None else self.sample_weight[rows],
            self.memory_bytes,
            None if self.periods is None else self.periods[rows],
        )

    @cached_property
    def taken(self) -> tuple[list[str], Indices]:
        """The names of all actions that were taken, and each row's position in that list."""
        names: dict[str, int] = {}
        pairs = zip(self.contexts.actions, self.chosen.tolist(), strict=True)
        numbers = [names.setdefault(menu[column], len(names)) for menu, column in pairs]
        return list(names), np.array(numbers, np.intp)

    @property
    def taken_with_features(self) -> Iterator[tuple[str, Features | None]]:
        """The name and features of each row's action."""
        rows = zip(self.contexts.actions, self.contexts.action_features, self.chosen.tolist(), strict=True)
        decoded: dict[int, Features] = {}  # many rows share a catalogue's menu of one item
        for menu, features, column in rows:
            if features is None or isinstance(features, list) or len(menu) > 1:
                yield menu[column], features[column] if features else None
            else:
                yield menu[0], decoded.get(id(features)) or decoded.setdefault(id(features), features[0])


class Learner(ABC):
    """Turns examples into a way of choosing actions. Only the four abstract methods are required.

    The same examples and seed must give the same model, and the same context the same answer.

    :param options: `learner.options` of the experiment's file.
    :param seed: `train.seed` of the experiment's file.
    """

    continues: ClassVar[bool] = False
    """True if `learn` adds to a loaded parent and so gets only what that has not learned.
    Otherwise it starts afresh and gets all the training data."""

    lower_is_better: ClassVar[frozenset[str]] = frozenset({"loss"})
    """The metrics of `iterate` that should fall."""

    needs_full_menus: ClassVar[bool] = True
    """False if `learn` needs only the action that was taken. A catalogue's long menus are then left out."""

    reads_digests: ClassVar[bool] = False
    """True if it reads a digest of a key or category as it reads the text, as `Encoder` does, and accepts any
    keys. The probes that check a stored model then hold no key in clear."""

    feature_notes: Sequence[str] = ()
    """Sentences on how `learn` read the features, which training shows."""

    training_warnings: Sequence[str] = ()
    """Sentences on what `learn` could not use, which training shows."""

    share_used: float = 1.0
    """The share of the examples that `learn` used."""

    def __init__(self, options: Mapping[str, Any], seed: int) -> None:
        self.options = options
        self.seed = seed

    @abstractmethod
    def learn(self, examples: Examples) -> None:
        """Fit to `examples`."""

    def iterate(self, examples: Examples, done: int) -> Iterator[Mapping[str, float]]:
        """Learn in iterations, as a trial does, and yield metrics after each.

        At each yield the learner must be able to answer and to be saved. After `load`, it is called with
        the same `examples`, and with `done`, the number of iterations that the saved learner had made.
        """
        slices = min(MAX_SLICES, len(examples) // MIN_SLICE_ROWS) if self.continues else 1
        edges = np.linspace(0, len(examples), max(slices, 1) + 1).astype(int).tolist()
        for start, end in pairwise(edges[done:]):
            self.learn(examples[start:end])
            yield {"rows": end}

    @abstractmethod
    def probabilities(self, contexts: Contexts) -> Floats:
        """Return a weight for each eligible action of `contexts`. Rows are then normalised and floored."""

    def rewards(self, contexts: Contexts) -> Floats | None:
        """Return the expected reward of each eligible action of `contexts`, if this learner estimates it."""
        return None

    def score_actions(self, contexts: Contexts) -> tuple[Floats, ProbabilitiesOver] | None:
        """Return a score for each action of `contexts`, and a function from a mask to probabilities.

        Slates and `max_share` need the probabilities among some of the actions. Without this method, they
        call `probabilities` again with shorter menus.
        """
        return None

    def read_catalogue(self, contexts: Contexts) -> None:  # noqa: B027 - optional
        """Prepare to serve a new catalogue. `contexts` is a made-up request that offers one of its items."""

    def score_catalogue(self, observation: Features, items: Sequence[Features]) -> ItemScores | None:
        """Return a score for every item of a large catalogue, and how uncertain that score is.

        Without this method, a shortlist comes from a sample of the catalogue and the items that earned most.

        :param observation: The features of one request.
        :param items: The features of all items. It is one object until they change; `items.ids` has the ids.
        """
        return None

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all that `load` needs into `folder`, without pickle."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Read what `save` wrote into `folder`, which is gone afterwards."""
