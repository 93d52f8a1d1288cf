"""Train a model as a trial: in iterations, with an estimated reward, checkpoints and reasons to stop."""

import logging
import math
import operator
import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict
from threadpoolctl import threadpool_limits

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import DefaultLearnerConfig
from banditflow.config.trials import Checkpoints, Stop
from banditflow.errors import DataError, PausedError
from banditflow.evaluation.estimators import Logged, doubly_robust
from banditflow.evaluation.outliers import Range, winsorize
from banditflow.evaluation.rulings import left_out
from banditflow.evaluation.scores import CAP
from banditflow.learners.base import Contexts, Examples, Learner
from banditflow.learners.loading import learns_in_slices
from banditflow.learners.policy import ModelPolicy
from banditflow.messages.message import Message
from banditflow.storage.location import Location
from banditflow.store.checkpoints import Metrics, TrialFolder, TrialProgress
from banditflow.store.duplicates import LearnedUnits
from banditflow.store.ledger.records import Learned
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange, Rows
from banditflow.store.store import StoreFiles

log = logging.getLogger(__name__)
MAX_METRICS = 50
MAX_VALIDATION_ROWS = 20_000  # also limits the rows that their reward model learns
BUILT_IN_METRICS = ("seconds", "reward")


class Validation(BaseModel):
    """The test rows on which checkpoints and candidates are compared. The gate never sees them."""

    model_config = ConfigDict(frozen=True)
    parts: tuple[RowRange, ...] = ()
    taught: tuple[RowRange, ...] = ()  # training rows, for the reward model that judges every candidate alike
    cap: float | None = None
    usual: Range | None = None  # the range to which rewards are clipped, if some are outliers
    twins: tuple[RowRange, ...] = ()  # learned rows of other data sets, which may be copies of `parts`
    units: LearnedUnits | None = None

    @property
    def spans(self) -> tuple[Learned, ...]:
        """The rows, in the form in which the ledger records them."""
        return tuple(part.as_learned() for part in self.parts)

    def rows(self, files: StoreFiles) -> int:
        """Count the rows that can be used."""
        return sum(map(len, _read_validation(self, files).blocks))

    def notes(self, files: StoreFiles) -> list[Message]:
        """Return a message for what was clipped or left out."""
        return _read_validation(self, files).notes

    def reward(self, files: StoreFiles, policy: ModelPolicy) -> float | None:
        """Estimate a policy's mean reward; None if there are no rows."""
        blocks = _with_predictions(self, files, policy.features)
        scores = [doubly_robust(logged, policy.probabilities(contexts), CAP) for contexts, logged in blocks]
        return float(np.concatenate(scores).mean()) if scores else None


class TrialRules(BaseModel):
    """When a trial stops, which checkpoints it keeps, and the rows that give its reward."""

    stop: Stop
    checkpoints: Checkpoints
    validation: Validation = Validation()

    @property
    def affecting_model(self) -> list[object]:
        """Those of the rules that can change the resulting model."""
        selection = self.checkpoints.by and (self.checkpoints.by, self.checkpoints.every)
        return list(filter(None, (self.stop.model_dump(mode="json", exclude_defaults=True), selection)))


class TrialRun:
    """One attempt at a trial. It can be paused or killed, and the next attempt goes on from there."""

    def __init__(self, files: StoreFiles, trial_id: str, rules: TrialRules, learner: type[Learner]) -> None:
        if rules.affecting_model and learns_in_slices(learner):
            log.info("This learner's iterations are slices of its rows, so all run and the last is kept.")
            checkpoints = rules.checkpoints.model_copy(update={"by": None})
            rules = TrialRules(stop=Stop(), checkpoints=checkpoints, validation=rules.validation)
        self._files, self._id, self._rules = files, trial_id, rules
        self._folder = TrialFolder(files.root, trial_id)
        self._progress = TrialProgress(lower_is_better=sorted({*learner.lower_is_better, "seconds"}))
        self._saved_iteration = 0  # the latest iteration with a checkpoint

    def train(self, policy: ModelPolicy, examples: Examples, output: Path, cpus: float | None) -> None:
        """Go on from the latest intact checkpoint, if there is one, and leave the model in `output`."""
        with self._folder.heartbeat(), threadpool_limits(cpus and math.ceil(cpus)):
            if resumed := self._load_first_intact(self._folder.checkpoints()):
                policy, self._progress = resumed
                self._saved_iteration = len(self._progress.history)
                log.info("Resuming from the checkpoint of iteration %s.", self._saved_iteration)
            self._progress.stopped_because = self._iterate(policy, examples)
            if not self._progress.history:
                raise DataError("The learner's `iterate` yielded nothing. Yield once after each iteration.")
            self._checkpoint(policy)
            if not (best := self._load_first_intact(self._best_first(), copy_to=output)):
                raise DataError(
                    "No checkpoint loads. The learner's `load` must restore all that `save` wrote."
                )
            _, best_progress = best
            self._progress.kept = len(best_progress.history)
            self._folder.report(self._progress)
        progress = self._progress
        log.info("Stopped: %s. The model is that of iteration %s.", progress.stopped_because, progress.kept)

    def _iterate(self, policy: ModelPolicy, examples: Examples) -> str:
        """Run iterations until there is a reason to stop, and return that reason."""
        history = self._progress.history
        iterations = policy.iterate(examples, len(history))
        while not (reason := self._reason_to_stop()):
            if self._files.is_paused(self._id):
                self._checkpoint(policy)
                raise PausedError(f"Paused after iteration {len(history)}.")
            started = time.perf_counter()
            try:
                reported = next(iterations)
            except StopIteration:
                return "the learner was done"
            seconds = time.perf_counter() - started
            if history:  # the metric is a running total
                seconds += history[-1]["seconds"] or 0
            reward = self._rules.validation.reward(self._files, policy)
            history.append({"reward": reward, **_validated_metrics(reported), "seconds": seconds})
            log.info("Iteration %s: %s", len(history), _describe(history[-1]))
            if len(history) % self._rules.checkpoints.every == 0:
                self._checkpoint(policy)
            self._folder.report(self._progress)
            if len(history) == 1:
                self._warn_of_unreported()
        return reason

    def _reason_to_stop(self) -> str | None:
        stop, history = self._rules.stop, self._progress.history
        last = {name: value for name, value in history[-1].items() if value is not None} if history else {}
        for has_reached, limits in ((operator.ge, stop.at_least), (operator.le, stop.at_most)):
            for name, limit in limits.items():
                if name in last and has_reached(last[name], limit):
                    return f"{name} reached {limit:g}"
        if history and stop.time is not None and last["seconds"] >= stop.time.total_seconds():
            return f"it had trained for {stop.time}"
        return f"it reached iteration {stop.iterations}" if len(history) >= stop.iterations else None

    def _checkpoint(self, policy: ModelPolicy) -> None:
        """Save a checkpoint, and prune the others. The latest always stays, since a retry needs it."""
        if len(self._progress.history) > self._saved_iteration:
            self._folder.save(self._progress, policy.save)
            self._saved_iteration = len(self._progress.history)
            ranked = list(dict.fromkeys(iteration for iteration, _ in self._best_first()))
            self._folder.prune(before=self._saved_iteration, keep=ranked[: self._rules.checkpoints.keep])

    def _best_first(self) -> list[tuple[int, Location]]:
        """Rank the checkpoints by the metric. Of equals, or without a metric, the later comes first."""
        history, name = self._progress.history, self._rules.checkpoints.by or ""
        sign = 1 if name in self._progress.lower_is_better else -1

        def rank(checkpoint: tuple[int, Location]) -> float:
            iteration, _ = checkpoint
            value = history[iteration - 1].get(name)
            return math.inf if value is None else sign * value

        # A later checkpoint belongs to another run of this trial, and has no metrics here.
        reached = [
            (iteration, file) for iteration, file in self._folder.checkpoints() if iteration <= len(history)
        ]
        return sorted(reached, key=rank)

    def _load_first_intact(
        self, checkpoints: Iterable[tuple[int, Location]], copy_to: Path | None = None
    ) -> tuple[ModelPolicy, TrialProgress] | None:
        for iteration, checkpoint in checkpoints:
            try:
                with self._folder.unpacked(checkpoint) as (model, progress):
                    policy = ModelPolicy.load(model)
                    if copy_to:
                        shutil.copytree(model, copy_to, dirs_exist_ok=True)
                    return policy, progress
            except DataError as error:
                log.warning("The checkpoint of iteration %s is damaged, and is skipped: %s", iteration, error)
                checkpoint.remove()
        return None

    def _warn_of_unreported(self) -> None:
        rules, reported = self._rules, self._progress.history[-1]
        used_by_rules = {*rules.stop.at_least, *rules.stop.at_most, rules.checkpoints.by} - {None}
        for name in used_by_rules - set(reported):
            message = "The rule on %r under trials has no effect on %s, whose learner reports only %s."
            log.warning(message, name, self._id, ", ".join(reported))


def _describe(metrics: Metrics) -> str:
    return ", ".join(
        f"{name} {'none' if value is None else f'{value:.5g}'}" for name, value in metrics.items()
    )


def _validated_metrics(reported: Mapping[str, float] | None) -> Metrics:
    reported = {} if reported is None else reported
    if (
        not isinstance(reported, Mapping)
        or len(reported) > MAX_METRICS
        or not all(isinstance(name, str) and isinstance(value, Real) for name, value in reported.items())
        or reported.keys() & BUILT_IN_METRICS
    ):
        raise DataError(
            f"The learner's `iterate` yielded {repr(reported)[:200]}. Yield a dict of up to "
            f"{MAX_METRICS} numbers, by names other than {' and '.join(BUILT_IN_METRICS)}."
        )
    return {name: float(value) if math.isfinite(value) else None for name, value in reported.items()}


class _ValidationRows(NamedTuple):
    blocks: list[Examples]  # each with menus of like length
    training: Examples | None  # for the reward model
    notes: list[Message]  # on what was clipped or left out


@lru_cache(maxsize=1)
def _read_validation(validation: Validation, files: StoreFiles) -> _ValidationRows:
    """Read the rows, once for all iterations and candidates."""
    if not validation.parts:
        return _ValidationRows([], None, [])
    rows = read_rows(
        files, validation.parts, MAX_VALIDATION_ROWS, validation.twins, without_units=validation.units
    )
    if not (rows := rows.having("action_prob")):
        return _ValidationRows([], None, left_out(of_learned_units=rows.of_learned_units))
    training_rows = read_rows(files, validation.taught, MAX_VALIDATION_ROWS)
    clip = winsorize(
        rows.numbers("reward"), validation.usual, cap=validation.cap, known=training_rows.numbers("reward")
    )

    def clipped(part: Rows) -> Examples:
        return replace(examples := part.examples(), reward=clip(examples.reward))

    notes = [*clip.messages, *left_out(repeated=rows.repeated, of_learned_units=rows.of_learned_units)]
    training = clipped(training_rows) if training_rows else None
    return _ValidationRows(list(map(clipped, rows.by_width())), training, notes)


@lru_cache(maxsize=1)
def _with_predictions(
    validation: Validation, files: StoreFiles, features: FeatureConfig | None
) -> list[tuple[Contexts, Logged]]:
    """Return the blocks of validation rows, with the predictions of one reward model for all candidates."""
    blocks, training, _ = _read_validation(validation, files)
    reward_model, result = ModelPolicy(DefaultLearnerConfig(), seed=0, features=features), []
    if training:
        reward_model.learn(training)
    for block in blocks:
        predicted = reward_model.rewards(block.contexts) if training else None
        if predicted is None:
            predicted = np.zeros(block.contexts.eligible.shape)
        result.append((block.contexts, Logged(block.chosen, block.probability, block.reward, predicted)))
    return result
