"""A learner made fit to serve: true distributions, a floor, and a check of what was loaded."""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import AnyLearner, CustomLearner, DefaultLearnerConfig, VowpalWabbit
from banditflow.errors import ConfigError, DataError
from banditflow.features.arrays import Floats
from banditflow.learners import share_limits
from banditflow.learners.base import Contexts, Examples, Learner
from banditflow.learners.items import Items, contexts_without, narrowed
from banditflow.learners.probes import PROBES, Probe, make_probes
from banditflow.learners.share_limits import Limits

log = logging.getLogger(__name__)
LEARNERS = {
    "default": "banditflow.learners.default.learner:DefaultLearner",
    "vw": "banditflow.learners.vw:VowpalWabbitLearner",
    "legacy": "banditflow.learners.sagemaker_vw:LegacyLearner",
}
ROWS_AT_ONCE = 20_000
CELLS_AT_ONCE = 200_000
TOLERANCE = 1e-5


Left = NDArray[np.bool_]  # of the eligible actions, those that have no place in the slate yet
Among = Callable[[Left], Floats]


class Policy(Protocol):
    def probabilities(self, contexts: Contexts) -> Floats: ...

    def probabilities_over(self, contexts: Contexts) -> Among: ...


class UniformPolicy:
    """What is served while no model is live."""

    def __init__(self, max_share: Limits | None = None) -> None:
        self._limits = max_share or {}

    def probabilities(self, contexts: Contexts) -> Floats:
        return share_limits.evenly(contexts, self._limits)

    def probabilities_over(self, contexts: Contexts) -> Among:
        return _evenly


def _evenly(left: Left) -> Floats:
    return np.asarray(left / left.sum(axis=1, keepdims=True))


def joint_probabilities(
    choosers: Sequence[tuple[Policy, float]], contexts: Contexts, explore: float, max_share: Limits
) -> Floats:
    """By row, chooser and action, for choosers with their shares of the traffic."""
    parts = [
        share * explored(chooser.probabilities(contexts), contexts, explore, max_share)
        for chooser, share in choosers
    ]
    return np.stack(parts, axis=1)


def explored(
    probabilities: Floats, contexts: Contexts, share: float, max_share: Limits | None = None
) -> Floats:
    """With this share spread evenly over the eligible actions."""
    return (
        (1 - share) * probabilities + share * UniformPolicy(max_share).probabilities(contexts)
        if share
        else probabilities
    )


class BaselinePolicy:
    """The application's own rule, with a share of its decisions spread evenly over all actions."""

    def __init__(self, explore: float, max_share: Limits | None = None) -> None:
        self._explore, self._limits = explore, max_share or {}

    def probabilities(self, contexts: Contexts) -> Floats:
        """Limits hold for its exploration. What the rule itself does is the application's affair."""
        matrix, even = self.probabilities_over(contexts)(contexts.eligible), _evenly(contexts.eligible)
        return (
            matrix + self._explore * (share_limits.evenly(contexts, self._limits) - even)
            if self._limits
            else matrix
        )

    def probabilities_over(self, contexts: Contexts) -> Among:
        ranked = [
            [menu.index(each) for each in (own if isinstance(own, tuple) else [own]) if each in menu]
            for menu, own in zip(contexts.actions, contexts.baseline_actions, strict=True)
        ]

        def probabilities(left: Left) -> Floats:
            matrix = _evenly(left)
            for row, columns in zip(matrix, ranked, strict=True):
                if (best := next((column for column in columns if row[column]), None)) is not None:
                    row *= self._explore
                    row[best] += 1 - self._explore
            return matrix

        return probabilities


class _Description(BaseModel):
    format: Literal[1] = 1
    learner: AnyLearner
    seed: int
    features: FeatureConfig | None = None
    probes: list[Probe] = []
    expected: list[list[float]] = []
    real_probes: bool = True  # as the first release stored them
    off_when_saved: float = 0  # how differently a loaded copy answered real rows


def learner_class(settings: AnyLearner) -> type[Learner]:
    module, name = LEARNERS.get(settings.type, settings.type).split(":")
    try:
        found = getattr(import_module(module), name, None)
    except ImportError as error:
        raise ConfigError(
            f"The learner {settings.type} cannot be imported: {error}. Install it, or put its folder on "
            "PYTHONPATH, wherever the experiment trains, deploys or serves."
        ) from None
    except Exception as error:  # the user's module runs as it is imported, and may raise anything
        place = "" if isinstance(error, SyntaxError) else _last_place(error)
        raise ConfigError(
            f"The learner {settings.type} fails as it is imported: {type(error).__name__}: {error}{place}. "
            "Mend its module."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise ConfigError(
            f"The learner is {settings.type}, but {module} has no subclass of Learner called {name}."
        )
    if inspect.isabstract(found):
        lacking = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"The learner {settings.type} lacks these methods: {lacking}.")
    return found


def _last_place(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f" ({frame.filename}, line {frame.lineno})"


def learns_in_slices(learner: type[Learner]) -> bool:
    """Whether each of its iterations sees other rows, so that a model needs them all."""
    return learner.continues and learner.iterate is Learner.iterate


class ModelPolicy:
    def __init__(self, settings: AnyLearner, seed: int, features: FeatureConfig | None = None) -> None:
        self._description = _Description(learner=settings, seed=seed, features=features)
        reading = features or FeatureConfig()
        given = (
            settings.options
            if isinstance(settings, CustomLearner)
            else {**settings.model_dump(), "features": reading}
        )
        self._dropped = reading.drop  # which older logs may still hold
        self._learner = learner_class(settings)(given, seed)
        self._real: Contexts | None = None  # the last rows learned, which are never stored
        self._limits: Limits = {}
        self.prices = share_limits.Prices(limits={})

    @property
    def said(self) -> tuple[Sequence[str], Sequence[str]]:
        """How the features were read in training, and which could not be used."""
        return self._learner.feature_report

    @property
    def share_used(self) -> float:
        return self._learner.share_used

    def learn(self, examples: Examples) -> None:
        examples = replace(examples, contexts=self._kept(examples.contexts))
        self._learner.learn(examples)
        self._set_probes(examples.contexts)

    def iterate(self, examples: Examples, done: int) -> Iterator[Mapping[str, float]]:
        examples = replace(examples, contexts=self._kept(examples.contexts))
        self._set_probes(examples.contexts)
        return self._learner.iterate(examples, done)

    def probabilities(self, contexts: Contexts) -> Floats:
        """Each row sums to 1, and no eligible action gets less than its part of the floor."""
        contexts = self._kept(contexts)
        is_alone = len(contexts.actions) == 1 and not self._limits
        if is_alone and (own := self._learner.probabilities_of_one(contexts)):
            floor = self._description.learner.floor
            kept, even = 1 - floor, floor / len(own)
            return np.array([kept * each + even for each in own], ndmin=2)
        return np.asarray(_in_chunks(self._limited if self._limits else self._served, contexts))

    def limited_to(self, max_share: Limits | None, prices: share_limits.Prices | None = None) -> Self:
        """A copy that keeps to these limits: by the prices given, or else by those from its training."""
        limited = copy(self)
        limited._limits, limited.prices = max_share or {}, prices or self.prices
        return limited

    def prices_on(self, max_share: Limits, contexts: Contexts) -> share_limits.Prices:
        """Prices that hold these contexts to the limits. Near a price, it explores no less than it did."""
        least_width = self.prices.width if self.prices.prices else 0
        return share_limits.fit(self._scored(self._kept(contexts)), max_share, least_width)

    def save_prices(self, max_share: Limits, contexts: Contexts, folder: Path) -> None:
        prices = self.prices_on(max_share, contexts)
        (folder / share_limits.FILE).write_text(prices.model_dump_json(), encoding="utf-8")

    def probabilities_over(self, contexts: Contexts) -> Among:
        """As `probabilities`, for menus from which actions have been taken."""
        own = self._among(self._kept(contexts))
        return lambda left: self._floored(own(left), left)

    def prepare(self, items: Items) -> None:
        """The default learner reads all items at its first decision. No request should wait for that."""
        if isinstance(self._description.learner, DefaultLearnerConfig):
            self.probabilities(Contexts([{}], [(items.ids[0],)], [items.offer(items.ids[:1])]))

    def rewards(self, contexts: Contexts) -> Floats | None:
        return _in_chunks(self._learner.rewards, self._kept(contexts))

    def save(self, folder: Path) -> None:
        self._learner.save(folder)
        # Made-up text may mean nothing to a user's learner, so real rows check it too, while we have them.
        if self._real and isinstance(self._description.learner, CustomLearner):
            loaded = ModelPolicy(self._description.learner, self._description.seed)
            loaded._learner.load(folder)
            differences = loaded.probabilities(self._real) - self.probabilities(self._real)
            self._description.off_when_saved = float(np.abs(differences).max())
        self._describe(folder)

    @classmethod
    def adopt(cls, settings: AnyLearner, folder: Path, probes: Contexts) -> None:
        """Make a folder with a learner's files, trained elsewhere, one that `load` accepts."""
        policy = cls(settings, seed=0)
        policy._learner.load(folder)
        policy._set_probes(probes)
        policy._describe(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Fails unless the model answers its probes as it did when it was trained."""
        description = _Description.model_validate_json((folder / "policy.json").read_bytes())
        policy = cls(description.learner, description.seed, description.features)
        policy._description = description
        policy._learner.load(folder)
        if (prices := folder / share_limits.FILE).exists():
            policy.prices = share_limits.Prices.model_validate_json(prices.read_bytes())
        if description.off_when_saved > TOLERANCE:
            raise DataError(
                f"it does not reproduce its probe predictions (off by {description.off_when_saved:.2g}). "
                "The learner's `load` must restore all that it knew at `save`."
            )
        if description.probes and (error := np.abs(policy._probe() - description.expected).max()) > TOLERANCE:
            raise DataError(
                f"it does not reproduce its probe predictions (off by {error:.2g}). "
                "Use the library versions that trained it, or train from scratch."
            )
        return policy

    @classmethod
    def withhold_rows(cls, folder: Path) -> None:
        """Check a copy of a model. If it is from when models held real rows and text, take those out."""
        policy = cls.load(folder)
        if policy._description.real_probes:
            if policy._uses_encoder:
                policy._learner.save(folder)
            policy._set_probes(Contexts(*zip(*policy._description.probes, strict=True)))
            policy._describe(folder)
            cls.load(folder)

    @property
    def _uses_encoder(self) -> bool:
        return isinstance(self._description.learner, DefaultLearnerConfig | VowpalWabbit)

    def _kept(self, contexts: Contexts) -> Contexts:
        return contexts_without(contexts, self._dropped)

    def _among(self, contexts: Contexts) -> Among:
        if isinstance(self._description.learner, DefaultLearnerConfig):
            return self._scored(contexts).among

        def asked_again(left: Left) -> Floats:
            matrix, fewer = np.zeros(left.shape), narrowed(contexts, left)
            matrix[left] = np.asarray(_in_chunks(self._answered, fewer))[fewer.eligible]
            return matrix

        return asked_again

    def _scored(self, contexts: Contexts) -> share_limits.Scored:
        """A learner that estimates no rewards shows what it prefers by its probabilities."""
        floor = self._description.learner.floor
        if isinstance(self._description.learner, DefaultLearnerConfig):
            scores, among = self._learner.scored(contexts)  # type: ignore[attr-defined]
            return share_limits.Scored(contexts, scores, among, floor)
        worth = _in_chunks(self._learner.rewards, contexts)
        worth = np.log(np.asarray(_in_chunks(self._served, contexts)) + 1e-12) if worth is None else worth
        return share_limits.Scored(contexts, np.nan_to_num(worth).round(8), self._among(contexts), floor)

    def _limited(self, contexts: Contexts) -> Floats:
        if self.prices.limits == self._limits:
            return share_limits.priced(self._scored(contexts), self.prices)
        return share_limits.capped(self._served(contexts), contexts, self._limits)

    def _served(self, contexts: Contexts) -> Floats:
        return self._floored(self._answered(contexts), contexts.eligible)

    def _answered(self, contexts: Contexts) -> Floats:
        answered, eligible = np.asarray(self._learner.probabilities(contexts), float), contexts.eligible
        if answered.shape != eligible.shape:
            raise DataError(
                f"The learner {self._description.learner.type} gave probabilities of shape {answered.shape}, "
                f"not {eligible.shape}: a row for each context, a column for each eligible action."
            )
        weights = np.where(eligible & np.isfinite(answered), answered, 0).clip(0)
        total, uniform = weights.sum(axis=1, keepdims=True), _evenly(eligible)
        return np.asarray(np.divide(weights, total, out=uniform, where=total > 0))

    def _floored(self, probabilities: Floats, eligible: Left) -> Floats:
        floor = self._description.learner.floor
        return (1 - floor) * probabilities + floor * _evenly(eligible)

    def _describe(self, folder: Path) -> None:
        description = self._description
        try:
            description.expected = self._probe().tolist() if description.probes else []
        except Exception as error:  # such as a learner that parses its text, or knows every category
            if not isinstance(description.learner, CustomLearner):
                raise
            log.warning(
                "The learner %s cannot answer made-up observations (%r), so its model is checked as it is "
                "saved, but not each time that it is loaded. Let it accept text that it has not seen.",
                description.learner.type,
                error,
            )
            description.probes, description.expected = [], []
        (folder / "policy.json").write_text(description.model_dump_json(), encoding="utf-8")

    def _set_probes(self, contexts: Contexts) -> None:
        self._real, self._description.real_probes = contexts[-PROBES:], False
        self._description.probes = make_probes(contexts, keep_shape=not self._uses_encoder)

    def _probe(self) -> Floats:
        return self.probabilities(Contexts(*zip(*self._description.probes, strict=True)))


def _in_chunks(answer: Callable[[Contexts], Floats | None], contexts: Contexts) -> Floats | None:
    """Only the result is padded to the longest menu of all."""
    width = max(map(len, contexts.actions), default=0)
    if _is_small(len(contexts), width):
        return answer(contexts)
    matrix = np.zeros((len(contexts), width))
    for rows in _chunks(contexts, 0, len(contexts)):
        if (chunk := answer(contexts[rows])) is None:
            return None
        matrix[rows, : chunk.shape[1]] = chunk
    return matrix


def _chunks(contexts: Contexts, start: int, end: int) -> Iterator[slice]:
    if _is_small(end - start, max(map(len, contexts.actions[start:end]))):
        yield slice(start, end)
    else:
        yield from _chunks(contexts, start, (start + end) // 2)
        yield from _chunks(contexts, (start + end) // 2, end)


def _is_small(rows: int, width: int) -> bool:
    return rows <= 1 or (rows <= ROWS_AT_ONCE and rows * width <= CELLS_AT_ONCE)
