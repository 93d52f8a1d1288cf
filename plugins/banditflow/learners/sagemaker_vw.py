"""The learner of the SageMaker RL orchestrator: Vowpal Wabbit's --cb_explore, on actions 1 to K.

Features are the numbers of an array, named by position, unscaled. The cost is 1 - reward.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import vowpalwabbit

from banditflow.config.learner import LegacyConfig
from banditflow.errors import ConfigError, DataError
from banditflow.features.arrays import Features, Floats
from banditflow.features.scaling import LARGEST
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.vw import PROBABILITY_CLIP, WorkspaceLearner
from banditflow.schema import MAX_ACTIONS

MODEL_FILE, METADATA_FILE = "vw.model", "vw.metadata"
_METADATA = re.compile(r"--cb_explore (\d{1,4}) --(?:epsilon ([\d.eE+-]+)|(bag|cover) (\d{1,4}))")


def read_metadata(text: str) -> tuple[int, LegacyConfig]:
    """Return the count of actions and the settings in vw.metadata. Its text never reaches VW as arguments."""
    if text.lstrip().startswith("{"):
        raise DataError(
            "it comes from the MovieLens variant (--cb_explore_adf), whose models are not supported."
        )
    try:
        if not (match := _METADATA.fullmatch(" ".join(text.split()))):
            raise ValueError(text)
        arms, epsilon, kind, policies = match.groups()
        config = LegacyConfig(exploration=kind, policies=policies) if kind else LegacyConfig(epsilon=epsilon)
        return int(arms), config
    except ValueError:
        raise DataError(
            f"its {METADATA_FILE} is {text[:80]!r}, not --cb_explore K with --epsilon, --bag or --cover."
        ) from None


class LegacyLearner(WorkspaceLearner):
    """Serves and continues a model of the orchestrator, in its format."""

    _arms = 0

    def learn(self, examples: Examples) -> None:
        names = list(dict.fromkeys(chain.from_iterable(dict.fromkeys(examples.contexts.actions))))
        arms, last_arm = np.array(list(map(_arm, names))), self._arms or MAX_ACTIONS
        if (unknown := (arms < 1) | (arms > last_arm)).any():
            raise ConfigError(
                f"learner.type is legacy, which knows the actions 1 to {last_arm}, but the data has "
                f"{names[unknown.argmax()]!r}. Use the default learner, or train from scratch."
            )
        self._arms = self._arms or max(int(arms.max()), 2)
        workspace = self._workspace = self._workspace or self._open()
        used, numbers = examples.taken
        taken = np.array(list(map(_arm, used)))[numbers]
        labels = zip(taken, 1 - examples.reward, examples.probability.clip(PROBABILITY_CLIP, 1), strict=True)
        for observation, (arm, cost, probability) in zip(examples.contexts.observations, labels, strict=True):
            workspace.learn(f"{arm}:{cost:.9g}:{probability:.9g} | {' '.join(_tokens(observation))}")

    def probabilities(self, contexts: Contexts) -> Floats:
        assert self._workspace, "learn or load first"
        by_arm = np.zeros((len(contexts), self._arms + 1))  # column 0 is for actions that it does not know
        with self._lock:
            for row, observation in zip(by_arm, contexts.observations, strict=True):
                row[1:] = self._workspace.predict(f"| {' '.join(_tokens(observation))}")
        names, numbers = contexts.numbered
        arms = np.array([arm if arm <= self._arms else 0 for arm in map(_arm, names)])
        return np.take_along_axis(by_arm, arms[numbers], axis=1)

    def save(self, folder: Path) -> None:
        assert self._workspace, "learn or load first"
        self._workspace.save(str(folder / MODEL_FILE))
        (folder / METADATA_FILE).write_text(self._metadata(), encoding="utf-8")

    def load(self, folder: Path) -> None:
        self._arms, _ = read_metadata((folder / METADATA_FILE).read_text(encoding="utf-8"))
        try:
            self._workspace = self._open("-i", str(folder / MODEL_FILE))
        except RuntimeError as error:
            raise DataError(f"Vowpal Wabbit cannot read its {MODEL_FILE}: {str(error)[:300]}") from None

    def _metadata(self) -> str:
        if (kind := self.options["exploration"]) == "epsilon_greedy":
            return f"--cb_explore {self._arms} --epsilon {self.options['epsilon']}"
        return f"--cb_explore {self._arms} --{kind} {self.options['policies']}"

    def _open(self, *arguments: str) -> vowpalwabbit.Workspace:
        # Without this, VW 9 answers uniformly with a cover model of VW 8.
        fix = ["--epsilon", "0"] if self.options["exploration"] == "cover" else []
        return vowpalwabbit.Workspace(arg_list=[*self._metadata().split(), *fix, "--quiet", *arguments])


def _arm(action: str) -> int:
    """Return the number that an action's name spells, or 0."""
    return int(action) if re.fullmatch(r"[1-9][0-9]{0,3}", action) else 0


def _tokens(observation: Features) -> Iterator[str]:
    """Yield the numbers of an array, also those in quotes, as the orchestrator did. Leave out the rest."""
    values: Any = observation if isinstance(observation, list | tuple) else ()
    for position, value in enumerate(values, 1):
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            continue
        if abs(number) <= LARGEST:
            yield f"{position}:{number!r}"
