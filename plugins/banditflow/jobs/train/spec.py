"""The job that trains one model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from operator import not_
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, Field

from banditflow.config.features import FeatureConfig
from banditflow.config.learner import AnyLearner, CustomLearnerConfig, DefaultLearnerConfig, TrainConfig
from banditflow.config.trials import Resources
from banditflow.errors import DataError, NoRowsError
from banditflow.evaluation.gate import Override
from banditflow.evaluation.outliers import Range, Winsorized, winsorize
from banditflow.evaluation.rulings import left_out
from banditflow.features.arrays import Floats, Indices
from banditflow.jobs.spec import Spec
from banditflow.jobs.train import slates
from banditflow.jobs.train.trial import TrialRules, TrialRun
from banditflow.learners.base import Contexts, Examples
from banditflow.learners.explain import Explanation, explain
from banditflow.learners.loading import learner_class
from banditflow.learners.policy import ModelPolicy
from banditflow.learners.source import require_source
from banditflow.storage.digests import digest
from banditflow.store.ledger.records import LOGS, Learned
from banditflow.store.models import load_model
from banditflow.store.reading import first_rows, read_rows, sample_newest
from banditflow.store.rows import Places, RowRange, Rows
from banditflow.store.store import StoreFiles
from banditflow.times import DAY_MS, to_ms

log = logging.getLogger(__name__)
# The sizes of the samples for prices and for the explanation. A cell is one action of one row.
PRICED_ROWS, PRICED_CELLS = 50_000, 2_000_000
EXPLAINED_ROWS, EXPLAINED_CELLS = 1000, 20_000
WEEK_MS = 7 * DAY_MS


class TrainResult(BaseModel):
    """The summary of a training, which is stored in the model's manifest."""

    rows: int
    reward_range: tuple[float, float]  # of the rows that it read, outliers included
    taught_range: Range | None = None  # after outliers were clipped; it includes an inherited range
    notes: tuple[str, ...] = ()  # what was clipped or left out
    readings: tuple[str, ...] = ()  # how the features were read, and the effect of position
    explanation: Explanation | None = None


class Inheritance(BaseModel):
    """What a continuing learner's parent has learned."""

    taught_range: tuple[float, float]
    twins: tuple[RowRange, ...] = ()  # rows of other data sets, which may be copies of the new ones


class TrainSpec(Spec):
    """Everything that one model depends on."""

    prefix: ClassVar[str] = "model"
    incidental: ClassVar[set[str]] = {"as_of", "rebuilt_because", "resources", "overrides"}
    version: int = 3
    learner: AnyLearner
    training: TrainConfig
    parent: str | None
    parts: tuple[RowRange, ...]  # the rows to read
    learned: tuple[Learned, ...]  # all that the model will have learned, with what it inherits
    as_of: int  # the ledger's length when the rows were chosen
    cap: float | None = None  # on a reward
    rebuilt_because: str | None = None
    overrides: tuple[Override, ...] = ()
    trial: TrialRules | None = None
    resources: Resources = Resources()
    inherited: Inheritance | None = None
    keep_outliers: bool = False
    usual: Range | None = None  # the range to which rewards are clipped, if some are outliers
    features: FeatureConfig | None = None
    max_share: dict[str, float] = Field(default_factory=dict)
    erasures: int = 0  # rises with each erasure, after which the same parts hold fewer rows
    code: dict[str, str] = Field(default_factory=dict)  # a digest for each module of a user's learner
    weights: dict[str, float] = Field(default_factory=dict, exclude_if=not_)  # of all parts, known or not

    def run(self, files: StoreFiles, folder: Path) -> TrainResult:
        """Read the rows, train on them, and write the model into `folder`."""
        require_source(self.learner, self.code)
        policy = self._initial_policy(files)
        inherited, max_rows, memory_mb = self.inherited, self.training.max_rows, self.training.memory_mb
        duplicates = inherited.twins if inherited else ()
        skip_menus = not policy.learner.needs_full_menus
        # Only the default learner is known to use weights, without which rare rewards would seem common.
        keep_rare = isinstance(self.learner, DefaultLearnerConfig)
        rows = read_rows(
            files,
            self.parts,
            max_rows,
            duplicates,
            skip_menus=skip_menus,
            keep_rare=keep_rare,
            memory_mb=memory_mb,
        )
        if not rows:
            raise NoRowsError("No new row falls into the training split.")
        inherited_range = inherited.taught_range if inherited else ()
        clip = winsorize(rows.numbers("reward"), self.usual, cap=self.cap, known=inherited_range)
        examples, position_notes = self._examples(rows, clip)
        if self.trial:
            run = TrialRun(files, self.id, self.trial, learner_class(self.learner))
            run.train(policy, examples, folder, self.resources.cpus)
        else:
            policy.learn(examples)
            policy.save(folder)
        if self.max_share:
            self._save_prices(files, folder)
        capped = winsorize(rows.numbers("reward"), cap=self.cap)
        extremes = capped.low, capped.high
        learned_range = [*clip(np.array(extremes)), *inherited_range]
        left_out_notes = left_out(
            repeated=rows.repeated, fit_in_memory=len(rows) if rows.exceeded_memory else 0
        )
        return TrainResult(
            rows=round(len(rows) * policy.learner.share_used),
            reward_range=extremes,
            taught_range=(min(learned_range), max(learned_range)),
            notes=tuple(
                filter(None, (clip.note, *map(str, left_out_notes), *policy.learner.training_warnings))
            ),
            readings=(*policy.learner.feature_notes, *position_notes),
            explanation=self._explanation(files, folder),
        )

    def _examples(self, rows: Rows, clip: Winsorized) -> tuple[Examples, list[str]]:
        """Return an example for each place of each row, and a note on the effect of position, if any."""
        totals = rows.numbers("reward")
        examples = replace(rows.examples(), reward=clip(totals))
        if rows.is_sample and not isinstance(self.learner, DefaultLearnerConfig):
            examples = replace(examples, sample_weight=rows.counts / rows.counts.mean())
        row_of, effect, notes = np.arange(len(rows)), np.ones(len(rows)), []
        if rows.are_slates.any():
            places = Places.of(rows.table)
            is_unrewarded = (rows.numbers("rewards") == 0)[places.rows]  # `rewards` is their count
            default_reward = places.reward[is_unrewarded][-1:].sum()  # the last such place's, or else 0
            weights = np.ones(len(rows)) if examples.sample_weight is None else examples.sample_weight
            examples, effects = slates.to_examples(examples.contexts, places, clip, default_reward, weights)
            row_of, effect, notes = places.rows, effects[places.places], [slates.describe_effects(effects)]
        examples = replace(
            examples,
            memory_bytes=self.training.memory_mb * 2**20 // 2,  # half of the budget
            periods=self._window_numbers(rows.numbers("time_ms"))[row_of],
        )
        if parts := rows.parts_by_place():  # clipped and corrected for position, as the rewards are
            from banditflow.jobs.train.unknown_parts import with_expected_parts  # it loads LightGBM

            clipping = clip.factors(totals)
            parts = [values * clipping[row_of] / effect for values in parts]
            examples = with_expected_parts(examples, parts, self.training.seed, self.features)
        return examples, notes

    def _save_prices(self, files: StoreFiles, folder: Path) -> None:
        """Add to the model the prices that keep each action within its `max_share`."""
        menu_size = first_rows(files, self.parts[-1], 100).examples().contexts.eligible.shape[1]
        contexts = self._sample_contexts(files, min(PRICED_ROWS, PRICED_CELLS // (menu_size or 1)))
        ModelPolicy.load(folder).save_prices(self.max_share, contexts, folder)

    def _sample_contexts(self, files: StoreFiles, rows: int) -> Contexts:
        return sample_newest(files, self.parts, rows, self.training.memory_mb).examples().contexts

    def _window_numbers(self, times_ms: Floats) -> Indices:
        """Number each row by its window. Imported history, which has none, goes by weeks."""
        starts = sorted(to_ms(part.start) for part in self.parts if part.dataset == LOGS)
        windows = np.searchsorted(starts, times_ms, "right")
        # Rows before the first window count back from it, so their numbers are negative.
        weeks = (times_ms - min(starts, default=times_ms.max() + 1)) // WEEK_MS
        return np.where(windows > 0, windows, weeks).astype(np.intp)

    def _explanation(self, files: StoreFiles, folder: Path) -> Explanation | None:
        try:
            contexts = self._sample_contexts(files, EXPLAINED_ROWS)
            policy = ModelPolicy.load(folder).limited_to(self.max_share)
            return explain(policy, contexts, EXPLAINED_CELLS) if len(contexts) else None
        except Exception as error:  # noqa: BLE001 - a user's learner may raise anything on shuffled rows
            log.warning("The model cannot be explained: %r", error)
            return None

    def _initial_policy(self, files: StoreFiles) -> ModelPolicy:
        try:
            parent = load_model(files.outputs, self.parent) if self.parent else None
        except DataError as error:
            raise DataError(f"The parent {error} Or train from scratch.") from None
        if parent and continues(self.learner, self.weights):
            return parent
        return ModelPolicy(self.learner, self.training.seed, self.features)


def continues(learner: AnyLearner, weights: Mapping[str, float]) -> bool:
    """Return whether a learner continues from its parent. None does with reward parts, which arrive late."""
    return learner_class(learner).continues and not weights


def settings_digest(
    learner: AnyLearner,
    training: TrainConfig,
    cap: float | None,
    trial: TrialRules | None = None,
    keep_outliers: bool = False,
    features: FeatureConfig | None = None,
    weights: Mapping[str, float] | None = None,
) -> str:
    """Return a digest of the settings. Defaults are left out, so a new setting rebuilds no model."""
    sections = [section.model_dump(exclude_defaults=True) for section in (learner, training)]
    # Only a user's learner depends on a trial's rules: the built-in ones always run to their end.
    rules = trial.affecting_model if trial and isinstance(learner, CustomLearnerConfig) else []
    rewards: list[object] = [] if cap is None else [cap]
    if keep_outliers:
        rewards.append("keep outliers")
    if weights:
        rewards.append(weights)
    feature_settings = [features.model_dump(exclude_defaults=True)] if features else []
    return digest([learner.type, *sections, *rewards, *rules, *feature_settings])
