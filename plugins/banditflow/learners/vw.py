"""Vowpal Wabbit, which continues from its parent.

Users' text never reaches VW's parser: features go by column number or hash, and actions by a hash.
"""

import hashlib
import math
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import vowpalwabbit
from pydantic import BaseModel

from banditflow.features.arrays import Features, Floats
from banditflow.features.dense import ROWS_AT_ONCE, Encoder
from banditflow.learners.base import Contexts, Examples, Learner
from banditflow.learners.feature_types import InferredSchemas
from banditflow.learners.vw_features import RichFeatures

MIN_PROBABILITY = 1e-3  # a smaller one gives one row such weight that VW stops adapting
# More weights; and steps that are not normalised, or each number of an embedding would count as a field.
RICH_OPTIONS = ("-b", "22", "--adaptive", "--invariant")


class _Scaling(BaseModel):
    encoder: Encoder = Encoder()
    action_encoder: Encoder = Encoder()
    reward_scale: float | None = None  # fixed by the first rewards that are not all zero
    rows: int = 0
    earned: float = 0  # the sum of those rows' rewards, scaled and without their signs
    pace: float = 1  # the share of the learning rate in use
    began_rich: bool = False  # VW cannot change the size or kind of its weights later


class VowpalWabbitLearner(Learner):
    continues = True
    _scaling = _Scaling()
    _rich: RichFeatures | None = None  # from the first rows that an Encoder could not read in full
    _workspace: vowpalwabbit.Workspace | None = None

    def __init__(self, options: Mapping[str, Any], seed: int) -> None:
        super().__init__(options, seed)
        self._lock = threading.Lock()  # a workspace is not safe to share between threads

    def learn(self, examples: Examples) -> None:
        contexts, known = examples.contexts, self._scaling
        encoder, action_encoder = known.encoder, known.action_encoder
        surveys = InferredSchemas.of(examples, self.options["features"])
        self.feature_report = _, complaints = surveys.said()
        if self._rich or not surveys.is_plain:  # the encoders keep their columns, since weights rest on them
            if self._workspace and not self._rich:
                complaints.append(
                    "This model began without text, ids or embeddings, and has little room for them. "
                    "Train from scratch to give it more."
                )
            self._rich = RichFeatures.fit(surveys, self._rich)
        else:
            encoder = encoder.extended(contexts.observations)
            action_encoder = action_encoder.extended([own or () for _, own in examples.taken_with_features])
        scale = known.reward_scale or np.abs(examples.reward).max() or None
        costs = -examples.reward / (scale or 1)
        rows, earned = known.rows + len(costs), known.earned + np.abs(costs).sum()
        self._scaling = _Scaling(
            encoder=encoder,
            action_encoder=action_encoder,
            began_rich=known.began_rich if self._workspace else bool(self._rich),
            reward_scale=scale,
            rows=rows,
            earned=earned,
            pace=_pace((earned + 1) / rows, statistics.median(map(len, contexts.actions))),
        )
        if self._workspace and self._scaling.pace != known.pace:  # VW takes a rate only as it opens
            with TemporaryDirectory(prefix="banditflow-") as folder:
                self.save(Path(folder))
                self.load(Path(folder))
        workspace = self._workspace = self._workspace or self._open("--random_seed", str(self.seed))
        outcomes = zip(examples.chosen, costs, examples.probability.clip(MIN_PROBABILITY, 1), strict=True)
        for lines, (column, cost, probability) in zip(self._lines(contexts), outcomes, strict=True):
            lines[1 + column] = f"0:{cost:.7g}:{probability:.7g} {lines[1 + column]}"
            workspace.learn(lines)

    def probabilities(self, contexts: Contexts) -> Floats:
        assert self._workspace, "learn or load first"
        matrix = np.zeros(contexts.eligible.shape)
        with self._lock:
            for row, lines in zip(matrix, self._lines(contexts), strict=True):
                row[: len(lines) - 1] = self._workspace.predict(lines)
        return matrix

    def save(self, folder: Path) -> None:
        assert self._workspace, "learn or load first"
        self._workspace.save(str(folder / "vw.model"))
        (folder / "scaling.json").write_text(self._scaling.model_dump_json(), encoding="utf-8")
        if self._rich:
            self._rich.save(folder)

    def load(self, folder: Path) -> None:
        self._scaling = _Scaling.model_validate_json((folder / "scaling.json").read_bytes())
        self._rich = RichFeatures.load(folder)
        self._workspace = self._open("-i", str(folder / "vw.model"))

    def _open(self, *more: str) -> vowpalwabbit.Workspace:
        options = self.options
        exploration = {
            "squarecb": f"--squarecb --gamma_scale {options['gamma_scale']}",
            "epsilon_greedy": f"--epsilon {options['epsilon']}",
            "bag": f"--bag {options['policies']} --epsilon {options['epsilon']}",
            "cover": f"--cover {options['policies']} --epsilon {options['epsilon']}",
        }[options["exploration"]]
        # Without the interactions of the context (s) with action (a) and its features (f), VW ignores it.
        common = f"--cb_explore_adf -q sa -q sf -l {options['learning_rate'] * self._scaling.pace} --quiet"
        more += ("-q", "ea", *(RICH_OPTIONS if self._scaling.began_rich else ()))
        return vowpalwabbit.Workspace(arg_list=[*common.split(), *exploration.split(), *more])

    def _lines(self, contexts: Contexts) -> Iterator[list[str]]:
        if not self._rich:
            return self._plain_lines(contexts)
        both = zip(self._plain_lines(contexts), self._rich.texts(contexts), strict=True)
        return (list(map(" ".join, zip(*pair, strict=True))) for pair in both)

    def _plain_lines(self, contexts: Contexts) -> Iterator[list[str]]:
        shared = _tokens(self._scaling.encoder, contexts.observations)
        for observed, actions, described in zip(
            shared, contexts.actions, contexts.action_features, strict=True
        ):
            own = _tokens(self._scaling.action_encoder, list(described)) if described else [""] * len(actions)
            pairs = zip(actions, own, strict=True)
            yield [f"shared |s {observed}", *(f"|a {_token(action)} |f {tokens}" for action, tokens in pairs)]


def _pace(click_rate: float, actions: float) -> float:
    """A step must be small beside the rewards that it is to tell apart, or the last few clicks decide.

    The best action pays at most what all pay together. If that is near 1, rewards are dense for all we know.
    Otherwise the step soon falls to the order of the rate itself. Powers of 2 change seldom.
    """
    pace = max((click_rate * actions) ** 3 * 2, click_rate / 2)
    return 2.0 ** min(round(math.log2(pace)), 0)


def _tokens(encoder: Encoder, observations: Sequence[Features]) -> Iterator[str]:
    if not encoder.columns:
        yield from [""] * len(observations)
        return
    for start in range(0, len(observations), ROWS_AT_ONCE):
        for row in encoder.standardise(encoder.encode(observations[start : start + ROWS_AT_ONCE])):
            yield " ".join(f"x{column}:{value:.6g}" for column, value in enumerate(row.tolist()) if value)


@lru_cache(maxsize=100_000)
def _token(action: str) -> str:
    return "a" + hashlib.sha256(action.encode()).hexdigest()[:16]
