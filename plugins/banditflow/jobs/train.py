"""Train one model."""

from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.jobs.spec import Spec
from banditflow.jobs.trial import Rules, TrialRun
from banditflow.learners.policy import Policy, learner_class
from banditflow.settings import AnyLearner, OwnLearner, Training
from banditflow.store.models import load_policy
from banditflow.store.outputs import digest
from banditflow.store.records import Learned
from banditflow.store.rows import Part, read_rows
from banditflow.store.store import Files
from banditflow.trial_settings import Resources


class NoRowsError(DataError):
    """There is nothing to learn from."""


class TrainResult(BaseModel):
    rows: int
    reward_range: tuple[float, float]


class TrainSpec(Spec):
    prefix: ClassVar[str] = "model"
    incidental: ClassVar[set[str]] = {"as_of", "rebuilt_because", "resources"}
    learner: AnyLearner
    training: Training
    parent: str | None
    parts: tuple[Part, ...]
    learned: tuple[Learned, ...]
    as_of: int
    cap: float | None = None
    rebuilt_because: str | None = None
    trial: Rules | None = None
    resources: Resources = Resources()

    def run(self, files: Files, folder: Path) -> TrainResult:
        policy = self._starting_point(files)
        rows = read_rows(files, self.parts, self.training.max_rows)
        if not rows:
            raise NoRowsError("No new row falls into the training split.")
        examples = rows.examples(self.cap)
        if self.trial:
            run = TrialRun(files, self.id, self.trial, learner_class(self.learner))
            run.train(policy, examples, folder, self.resources.cpus)
        else:
            policy.learn(examples)
            policy.save(folder)
        return TrainResult(rows=len(rows), reward_range=(examples.reward.min(), examples.reward.max()))

    def _starting_point(self, files: Files) -> Policy:
        try:
            parent = load_policy(files.outputs, self.parent) if self.parent else None
        except DataError as error:
            raise DataError(f"The parent {error} Or train from scratch.") from None
        return (
            parent
            if parent and learner_class(self.learner).continues
            else Policy(self.learner, self.training.seed)
        )


def settings_digest(
    learner: AnyLearner, training: Training, cap: float | None, trial: Rules | None = None
) -> str:
    """Defaults are left out, so that a setting added in a later release rebuilds nothing."""
    sections = [section.model_dump(exclude_defaults=True) for section in (learner, training)]
    # The built-in learners always run to their end.
    shaping = trial.shaping if trial and isinstance(learner, OwnLearner) else []
    return digest([learner.type, *sections, *([] if cap is None else [cap]), *shaping])
