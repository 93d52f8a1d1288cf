"""The policies that can be served: uniform choice, the application's rule, and a trained model."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np
from pydantic import BaseModel

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import AnyLearner
from banditflow.errors import DataError
from banditflow.features.arrays import Features, Floats, Indices, Mask
from banditflow.features.paths import drop_paths
from banditflow.learners import share_limits
from banditflow.learners.base import DECIMALS, SHORT_MENU, Contexts, Examples, ItemScores, ProbabilitiesOver
from banditflow.learners.items import CatalogueItems, MenuFeatures, contexts_without, with_shorter_menus
from banditflow.learners.loading import learner_class
from banditflow.learners.probes import PROBES, Probe, make_probes, probe_contexts
from banditflow.learners.share_limits import Limits, Prices, uniform, with_floor
from banditflow.schema import MAX_ACTIONS

log = logging.getLogger(__name__)
CHUNK_ROWS, CHUNK_CELLS = 20_000, 200_000  # the most that a learner is asked about at once
TOLERANCE = 1e-5  # of a loaded model's probabilities
FAVOURITES = 100  # how many of the items that earned most a model remembers


class Policy(Protocol):
    """A way of choosing actions."""

    def probabilities(self, contexts: Contexts) -> Floats:
        """Return the probability of every action, as (contexts, actions). Rows sum to 1."""

    def probabilities_over(self, contexts: Contexts) -> ProbabilitiesOver:
        """Return a function that gives the probabilities among the actions that a slate does not hold yet."""


class UniformPolicy(Policy):
    """Chooses at random. It is served while no model is live."""

    def __init__(self, max_share: Limits | None = None) -> None:
        self._limits = max_share or {}

    def probabilities(self, contexts: Contexts) -> Floats:
        return share_limits.evenly(contexts, self._limits)

    def probabilities_over(self, contexts: Contexts) -> ProbabilitiesOver:
        return uniform


class BaselinePolicy(Policy):
    """The application's rule, with a share of its decisions spread evenly over all actions."""

    def __init__(self, explore: float, max_share: Limits | None = None) -> None:
        self._explore, self._limits = explore, max_share or {}

    def probabilities(self, contexts: Contexts) -> Floats:
        matrix = self.probabilities_over(contexts)(contexts.eligible)
        if self._limits:  # they hold for the exploration; what the baseline does is up to the application
            limited = share_limits.evenly(contexts, self._limits)
            matrix += self._explore * (limited - uniform(contexts.eligible))
        return matrix

    def probabilities_over(self, contexts: Contexts) -> ProbabilitiesOver:
        rankings = [
            [menu.index(name) for name in (choice if isinstance(choice, tuple) else [choice]) if name in menu]
            for menu, choice in zip(contexts.actions, contexts.baseline_actions, strict=True)
        ]

        def probabilities(available: Mask) -> Floats:
            matrix = uniform(available)
            for row, columns in zip(matrix, rankings, strict=True):
                if (best := next((column for column in columns if row[column]), None)) is not None:
                    row *= self._explore
                    row[best] += 1 - self._explore
            return matrix

        return probabilities


def joint_probabilities(
    policies: Sequence[tuple[Policy, float]], contexts: Contexts, explore: float, max_share: Limits
) -> Floats:
    """Return the probability that a policy decides and takes an action, as (contexts, policies, actions).

    Every policy comes with its share of the traffic, and spreads the share `explore` of that evenly.
    """
    parts = []
    for policy, share in policies:
        probabilities = policy.probabilities(contexts)
        if explore:
            probabilities = with_floor(probabilities, explore, share_limits.evenly(contexts, max_share))
        parts.append(share * probabilities)
    return np.stack(parts, axis=1)


class _PolicyFile(BaseModel):
    """The content of policy.json."""

    format: Literal[1] = 1
    learner: AnyLearner
    seed: int
    features: FeatureConfig | None = None
    probes: list[Probe] = []
    expected: list[list[float]] = []  # the probabilities for the probes
    real_probes: bool = True  # the oldest models hold real rows as probes
    off_when_saved: float = 0  # how differently a loaded copy answered real rows
    favourites: list[str] = []  # the catalogue's items that earned most


class ModelPolicy(Policy):
    """Wraps a learner for serving: it normalises, floors and limits its answers, and checks it on loading."""

    def __init__(self, settings: AnyLearner, seed: int, features: FeatureConfig | None = None) -> None:
        self._file = _PolicyFile(learner=settings, seed=seed, features=features)
        features = features or FeatureConfig()
        self.learner = learner_class(settings)(settings.learner_options(features), seed)
        self.prices = Prices(limits={})
        self._floor = settings.floor
        self._dropped = features.drop  # older logs may still hold these fields
        self._last_rows: Contexts | None = None  # of those learned; they are never stored
        self._limits: Limits = {}

    def learn(self, examples: Examples) -> None:
        """Train the learner on `examples`."""
        self.learner.learn(self._for_training(examples))

    def iterate(self, examples: Examples, done: int) -> Iterator[Mapping[str, float]]:
        """Train the learner in iterations, as `Learner.iterate` describes."""
        return self.learner.iterate(self._for_training(examples), done)

    def probabilities(self, contexts: Contexts) -> Floats:
        contexts = contexts_without(contexts, self._dropped)
        answer = self._limited if self._limits else self._unlimited
        return answer(contexts) if len(contexts.actions) == 1 else np.asarray(in_chunks(answer, contexts))

    def probabilities_over(self, contexts: Contexts) -> ProbabilitiesOver:
        contexts = contexts_without(contexts, self._dropped)
        _, unfloored = self.learner.score_actions(contexts) or (None, self._over_shorter_menus(contexts))
        return lambda available: with_floor(unfloored(available), self._floor, uniform(available))

    def rewards(self, contexts: Contexts) -> Floats | None:
        """Return the expected reward of every action, if the learner estimates it."""
        return in_chunks(self.learner.rewards, contexts_without(contexts, self._dropped))

    def read_catalogue(self, items: CatalogueItems) -> None:
        """Let the learner read a catalogue, so that no request has to wait for that."""
        contexts = Contexts([{}], [(items.ids[0],)], [items.features_of(items.ids[:1])])
        self.learner.read_catalogue(contexts_without(contexts, self._dropped))
        if len(items) > MAX_ACTIONS:
            self.score_catalogue({}, items)

    def score_catalogue(self, observation: Features, items: CatalogueItems) -> ItemScores | None:
        """Return every item's score and its uncertainty, if the learner can score a whole catalogue."""
        dropped = self._dropped
        scored = self.learner.score_catalogue(drop_paths(observation, dropped), items.without(dropped))
        if scored is not None and (shapes := [np.shape(part) for part in scored]) != [(len(items),)] * 2:
            raise DataError(
                f"The learner {self._file.learner.type} scored the catalogue with arrays of shapes {shapes}: "
                f"return scores and uncertainties, both with a number for all {len(items):,} items."
            )
        return scored

    def score_items(self, observation: Features, items: CatalogueItems, rows: Indices) -> Floats:
        """Return a score for these items of a catalogue. This works for any learner."""
        menu = tuple(items.ids[row] for row in rows.tolist())
        contexts = Contexts([observation], [menu], [MenuFeatures(items, rows)])
        return np.asarray(self._scored(contexts_without(contexts, self._dropped)).scores[0])

    @property
    def features(self) -> FeatureConfig | None:
        """The `features` section that this model was trained with."""
        return self._file.features

    @property
    def favourites(self) -> list[str]:
        """The ids of the catalogue's items that earned most in the rows that this model learned last."""
        return self._file.favourites

    def limited_to(self, max_share: Limits | None, prices: Prices | None = None) -> Self:
        """Return a copy that keeps to these limits, by `prices` or else by the prices from its training."""
        limited = copy(self)
        limited._limits, limited.prices = max_share or {}, prices or self.prices
        return limited

    def fit_prices(self, max_share: Limits, contexts: Contexts) -> Prices:
        """Return prices that hold these contexts to the limits, at no lower temperature than at present."""
        min_width = self.prices.width if self.prices.prices else 0
        scored = self._scored(contexts_without(contexts, self._dropped))
        return share_limits.fit(scored, max_share, min_width)

    def save_prices(self, max_share: Limits, contexts: Contexts, folder: Path) -> None:
        """Add the prices for these limits and contexts to a saved model."""
        prices = self.fit_prices(max_share, contexts)
        (folder / share_limits.FILE).write_text(prices.model_dump_json(), encoding="utf-8")

    def save(self, folder: Path) -> None:
        """Write the learner's files and policy.json into `folder`."""
        self.learner.save(folder)
        # The probes' text is digests, which may mean nothing to this learner. So check it on real rows too.
        if self._last_rows and not self.learner.reads_digests:
            loaded = ModelPolicy(self._file.learner, self._file.seed)
            loaded.learner.load(folder)
            differences = loaded.probabilities(self._last_rows) - self.probabilities(self._last_rows)
            self._file.off_when_saved = float(np.abs(differences).max())
        self._write_policy_file(folder, probes_may_fail=not self.learner.reads_digests)

    @classmethod
    def adopt(cls, settings: AnyLearner, folder: Path, probes: Contexts) -> None:
        """Add policy.json to the files of a learner that was trained elsewhere, so `load` accepts them."""
        policy = cls(settings, seed=0)
        policy.learner.load(folder)
        policy._set_probes(probes)
        policy._write_policy_file(folder, probes_may_fail=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a saved model. Raise DataError unless it answers its probes as it did when it was trained."""
        file = _PolicyFile.model_validate_json((folder / "policy.json").read_bytes())
        policy = cls(file.learner, file.seed, file.features)
        policy._file = file
        policy.learner.load(folder)
        if (prices := folder / share_limits.FILE).exists():
            policy.prices = Prices.model_validate_json(prices.read_bytes())
        _require_close(file.off_when_saved, "The learner's `load` must restore all that it knew at `save`.")
        if file.probes:
            error = np.abs(policy.probabilities(probe_contexts(file.probes)) - file.expected).max()
            _require_close(error, "Use the library versions that trained it, or train from scratch.")
        return policy

    @classmethod
    def withhold_rows(cls, folder: Path) -> None:
        """Check a copy of a model. If its probes are real rows, replace them and its clear text."""
        policy = cls.load(folder)
        if policy._file.real_probes:
            if policy.learner.reads_digests:
                policy.learner.save(folder)
            policy._set_probes(probe_contexts(policy._file.probes))
            policy._write_policy_file(folder, probes_may_fail=not policy.learner.reads_digests)
            cls.load(folder)

    def _for_training(self, examples: Examples) -> Examples:
        examples = replace(examples, contexts=contexts_without(examples.contexts, self._dropped))
        self._set_probes(examples.contexts)
        if any(isinstance(features, MenuFeatures) for features in examples.contexts.action_features):
            self._file.favourites = _earned_most(examples)
        return examples

    def _unlimited(self, contexts: Contexts) -> Floats:
        """Return the learner's answer, normalised and floored."""
        weights, menus = np.asarray(self.learner.probabilities(contexts), float), contexts.actions
        if len(menus) == 1 and weights.shape == (1, count := len(menus[0])) and count <= SHORT_MENU:
            # The same arithmetic as below, so that a request gets the same answer alone and in a batch.
            [row], total = weights.tolist(), float(np.add.reduce(weights, None))
            if 0 < total < inf and min(row) >= 0:
                above_floor, floor = 1 - self._floor, self._floor * (1 / count)
                return np.array([above_floor * (weight / total) + floor for weight in row], ndmin=2)
        eligible = contexts.eligible
        return with_floor(self._normalised(weights, eligible), self._floor, uniform(eligible))

    def _limited(self, contexts: Contexts) -> Floats:
        if self.prices.limits == self._limits:
            return share_limits.priced(self._scored(contexts), self.prices)
        return share_limits.capped(self._unlimited(contexts), contexts, self._limits)

    def _scored(self, contexts: Contexts) -> share_limits.ScoredContexts:
        """Score the actions by the learner's scores; failing that by its rewards, or by its probabilities."""
        if scored := self.learner.score_actions(contexts):
            return share_limits.ScoredContexts(contexts, *scored, self._floor)
        if (scores := in_chunks(self.learner.rewards, contexts)) is None:
            scores = np.log(np.asarray(in_chunks(self._unlimited, contexts)) + 1e-12)
        scores = np.nan_to_num(scores).round(DECIMALS)
        return share_limits.ScoredContexts(contexts, scores, self._over_shorter_menus(contexts), self._floor)

    def _over_shorter_menus(self, contexts: Contexts) -> ProbabilitiesOver:
        """Return a function that asks the learner about menus of the available actions alone."""

        def answer(chunk: Contexts) -> Floats:
            return self._normalised(np.asarray(self.learner.probabilities(chunk), float), chunk.eligible)

        def probabilities(available: Mask) -> Floats:
            shorter = with_shorter_menus(contexts, [np.flatnonzero(row).tolist() for row in available])
            matrix = np.zeros(available.shape)
            matrix[available] = np.asarray(in_chunks(answer, shorter))[shorter.eligible]
            return matrix

        return probabilities

    def _normalised(self, weights: Floats, eligible: Mask) -> Floats:
        """Make rows sum to 1. A weight that is negative or not finite is 0, and a row of zeros is uniform."""
        if weights.shape != eligible.shape:
            raise DataError(
                f"The learner {self._file.learner.type} gave probabilities of shape {weights.shape}, "
                f"not {eligible.shape}: a row for each context, a column for each eligible action."
            )
        weights = np.where(eligible & np.isfinite(weights), weights, 0).clip(0)
        total = weights.sum(axis=1, keepdims=True)
        return np.asarray(np.divide(weights, total, out=uniform(eligible), where=total > 0))

    def _set_probes(self, contexts: Contexts) -> None:
        self._last_rows, self._file.real_probes = contexts[-PROBES:], False
        self._file.probes = make_probes(contexts, keep_shape=not self.learner.reads_digests)

    def _write_policy_file(self, folder: Path, *, probes_may_fail: bool) -> None:
        file = self._file
        try:
            file.expected = self.probabilities(probe_contexts(file.probes)).tolist() if file.probes else []
        except Exception as error:  # such as a learner that parses its text, or knows every category
            if not probes_may_fail:
                raise
            log.warning(
                "The learner %s cannot answer made-up observations (%r), so its model is checked as it is "
                "saved, but not each time that it is loaded. Let it accept text that it has not seen.",
                file.learner.type,
                error,
            )
            file.probes, file.expected = [], []
        (folder / "policy.json").write_text(file.model_dump_json(), encoding="utf-8")


def _earned_most(examples: Examples) -> list[str]:
    """Return the actions whose rewards lie most clearly above the mean."""
    names, taken = examples.taken
    margins = np.bincount(taken, examples.reward - examples.reward.mean()) / np.sqrt(np.bincount(taken))
    return [
        names[number] for number in np.argsort(-margins, kind="stable")[:FAVOURITES] if margins[number] > 0
    ]


def _require_close(error: float, advice: str) -> None:
    if error > TOLERANCE:
        raise DataError(f"it does not reproduce its probe predictions (off by {error:.2g}). {advice}")


def in_chunks(answer: Callable[[Contexts], Floats | None], contexts: Contexts) -> Floats | None:
    """Call `answer` on a bounded number of cells at a time, so that one long menu pads only the result."""
    if len(chunks := _chunks(contexts.actions, 0, len(contexts))) == 1:
        return answer(contexts)
    matrix = np.zeros((len(contexts), max(map(len, contexts.actions))))
    for rows in chunks:
        if (chunk := answer(contexts[rows])) is None:
            return None
        matrix[rows, : chunk.shape[1]] = chunk
    return matrix


def _chunks(menus: Sequence[tuple[str, ...]], start: int, end: int) -> list[slice]:
    rows, middle = end - start, (start + end) // 2
    if rows <= 1 or (rows <= CHUNK_ROWS and rows * max(map(len, menus[start:end])) <= CHUNK_CELLS):
        return [slice(start, end)]
    return _chunks(menus, start, middle) + _chunks(menus, middle, end)
