"""Judge a model against its rival, the policy that it would replace, on rows that neither learned from.

Slates are judged whole, and only on traffic that the two models shared at random. See docs/catalogue.md.
So are choices from a shortlist, which count as slates in this module.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.config.monitor import Guardrails
from banditflow.evaluation.estimators import Interval, Logged, estimate_within
from banditflow.evaluation.gate import Comparison, Verdict, compare_blocks
from banditflow.evaluation.guardrails import GuardrailResult, MetricLevel, check_guardrail
from banditflow.evaluation.outliers import Winsorized
from banditflow.evaluation.rulings import describe, left_out
from banditflow.evaluation.scores import Block
from banditflow.features.arrays import Floats
from banditflow.learners.base import Examples
from banditflow.learners.policy import ModelPolicy, Policy
from banditflow.messages.message import Message
from banditflow.store.rows import Rows
from banditflow.times import Instant, Span, to_ms

MAX_DROPPED_SLATES = 0.05  # the share of rows that may be slates, if no slate can be compared
NO_CAP = 1e9  # on slates' weights: a small canary's are large, but both models were really served


class Judgement(BaseModel):
    """How a model did against its rival, in reward and in each guardrail."""

    model_id: str
    rival: str | None
    comparison: Comparison
    estimates: dict[str, Interval]
    rival_estimates: dict[str, Interval]
    notes: tuple[Message, ...] = ()  # on rewards that were clipped, and rows that were left out
    guardrails: dict[str, GuardrailResult] = {}

    @property
    def breaks_guardrail(self) -> bool:
        return any(result.broken for result in self.guardrails.values())

    @property
    def may_break_guardrail(self) -> bool:
        return any(result.suspect for result in self.guardrails.values())

    @property
    def verdict(self) -> Verdict:
        """The comparison's verdict, unless a guardrail overrules it."""
        if self.breaks_guardrail:
            return "reject"
        if self.may_break_guardrail and self.comparison.verdict == "promote":
            return "not_enough_evidence"
        return self.comparison.verdict

    def messages(self, conclusion: Message | None = None) -> list[Message]:
        """Return the figures with their conclusion, the guardrails' results and the notes."""
        if self.verdict != self.comparison.verdict:
            conclusion = Message.of("breaks_guardrail" if self.breaks_guardrail else "may_break_guardrail")
        on_guardrails = [message for result in self.guardrails.values() for message in result.messages]
        return [describe(self.comparison, self.rival, conclusion), *on_guardrails, *self.notes]


@dataclass(frozen=True)
class Evidence:
    """The rows on which a model is judged."""

    rows: Rows
    earlier: Rows | None  # of the windows before, which tell only how much the gain varies
    windows: Sequence[Span]  # oldest first
    learned_until: Sequence[Instant] = ()  # for each model that has learned some of `earlier`


@dataclass(frozen=True)
class JudgementRules:
    """The settings of one judgement."""

    clip: Winsorized
    allowance: float
    errors: float  # the standard errors between the estimate and each bound
    guardrails: Guardrails
    memory_mb: int
    levels: dict[str, MetricLevel] = field(default_factory=dict)  # of the guardrails' metrics


def judge(
    evidence: Evidence,
    model: tuple[str, Policy],
    rival: tuple[str | None, Policy | None],
    rules: JudgementRules,
) -> Judgement:
    """Compare a model with its rival, each given as an id and a policy. No policy means the logging policy.

    The comparison uses clipped rewards, and the estimates use raw ones.
    """
    (model_id, policy), (rival_id, rival_policy) = model, rival
    clip, reward_range = rules.clip, (rules.clip.low, rules.clip.high)

    def blocks_of(rows: Rows) -> Iterator[tuple[Rows, Block]]:
        if (need_canary := rows.need_canary).any():
            slates, rows = rows.where(need_canary), rows.where(~need_canary)
            mean_reward = float(np.average(clip(slates.numbers("reward")), weights=slates.counts))
            yield slates, _slate_block(slates, model_id, rival_id, mean_reward)
        if rows:
            yield from logged_blocks(rows, policy, rival_policy, clip, rules.memory_mb)

    def scored(rows: Rows, learned_until: Sequence[Instant] = ()) -> Iterator[tuple[Rows, Block]]:
        numbered = 0
        for group, block in blocks_of(rows):
            units, windows = unit_numbers(group, rows), _window_numbers(group, evidence.windows)
            if rows.is_sample:  # the rows that one stands for are not independent, so they count as one unit
                units = np.where(np.isnan(units), -1 - numbered - np.arange(len(group)), units)
                numbered += len(group)
            times_learned = (group.numbers("time_ms")[:, None] < list(map(to_ms, learned_until))).sum(axis=1)
            block = replace(block, units=units, windows=windows, times_learned=times_learned)
            yield group, replace(block, groups=group.groups)

    def clipped(block: Block) -> Block:
        return replace(block, logged=replace(block.logged, reward=clip(block.logged.reward)))

    rows = evidence.rows
    groups, raw = zip(*scored(rows), strict=True)
    earlier = scored(evidence.earlier, evidence.learned_until) if evidence.earlier else ()
    counts, units = np.hstack([np.array([block.counts, block.units]) for block in raw])
    row_groups = np.concatenate([group.groups for group in groups])
    unused = left_out(
        repeated=rows.repeated,
        of_learned_units=rows.of_learned_units,
        fit_in_memory=len(rows) if rows.exceeded_memory else 0,
    )
    return Judgement(
        model_id=model_id,
        rival=rival_id,
        comparison=compare_blocks(
            list(map(clipped, raw)),
            reward_range=reward_range,
            allowance=rules.allowance,
            earlier=[clipped(block) for _, block in earlier],
            errors=rules.errors,
        ),
        estimates=estimate_within(
            [(block.logged, block.candidate) for block in raw], reward_range, counts, row_groups, units
        ),
        rival_estimates=estimate_within(
            [(block.logged, block.live) for block in raw], reward_range, counts, row_groups, units
        ),
        notes=[*clip.messages, *unused],
        guardrails={
            name: check_guardrail(
                name, limits, raw, [group.metric(name) for group in groups], rules.levels.get(name)
            )
            for name, limits in rules.guardrails.items()
        },
    )


def unit_numbers(rows: Rows, among: Rows | None = None) -> Floats:
    """Return a number for each row's unit; NaN where the row names none."""
    units = (among or rows).table["unit_id"].unique().drop_null()
    return np.asarray(pc.index_in(rows.table["unit_id"], units).to_numpy(), float)


def _window_numbers(rows: Rows, windows: Sequence[Span]) -> Floats:
    """Return the number of each row's window; NaN for imported history outside them all."""
    times = rows.numbers("time_ms")
    number = np.searchsorted([to_ms(window.start) for window in windows], times, "right") - 1
    ends = np.array([*(to_ms(window.end) for window in windows), -1])  # the -1 is for rows before them all
    return np.where(times < ends[number], number, np.nan)


def logged_blocks(
    rows: Rows, model: Policy, rival: Policy | None, clip: Winsorized, memory_mb: int
) -> Iterator[tuple[Rows, Block]]:
    """Yield groups of rows, each with what the model and its rival would have done in them."""
    for fold, predictor in _with_predictors(rows, model, clip, memory_mb):
        for group in fold.by_width():
            examples = group.examples()
            probabilities = model.probabilities(examples.contexts)
            served = group.served(probabilities.shape[1])
            rival_probabilities = (
                rival.probabilities(examples.contexts) if rival else _logging_probabilities(examples, served)
            )
            predicted = predictor.rewards(examples.contexts) if predictor else None
            predicted = np.zeros_like(probabilities) if predicted is None else predicted
            logged = Logged(examples.chosen, examples.probability, examples.reward, predicted, served)
            yield group, Block(logged, probabilities, rival_probabilities, group.counts)


def _with_predictors(
    rows: Rows, model: Policy, clip: Winsorized, memory_mb: int
) -> Iterator[tuple[Rows, ModelPolicy | None]]:
    """Yield rows with a reward model: the model itself, or for each half one fitted to the other half."""
    row_numbers = np.arange(len(rows))
    if (
        isinstance(model, ModelPolicy)
        and model.rewards(rows.where(row_numbers == 0).examples().contexts) is not None
    ):
        yield rows, model
        return
    # Cross-fit on two folds. A unit's rows share a fold, or their rewards would predict each other.
    units = unit_numbers(rows)
    halves = np.where(np.isnan(units), row_numbers, units) % 2
    if halves.min() == halves.max():
        yield rows, None
        return
    features = model.features if isinstance(model, ModelPolicy) else None
    memory_bytes = memory_mb * 2**20 // 4  # the rest is for the rows
    for half in (0, 1):
        predictor = ModelPolicy(DefaultLearnerConfig(), seed=0, features=features)
        examples = rows.where(halves != half).examples()
        predictor.learn(replace(examples, reward=clip(examples.reward), memory_bytes=memory_bytes))
        yield rows.where(halves == half), predictor


def _logging_probabilities(examples: Examples, served: Floats) -> Floats:
    """Return the logging policy's distributions. Between two actions, one probability tells the other."""
    eligible = examples.contexts.eligible
    inferred = eligible * (1 - examples.probability)[:, None]
    inferred[np.arange(len(examples)), examples.chosen] = examples.probability
    return np.where(np.isnan(served) & (eligible.sum(axis=1, keepdims=True) <= 2), inferred, served)


def comparable(rows: Rows, model_id: str, rival: str | None) -> Rows | None:
    """Drop the slates of traffic that the two models did not share.

    Return None if no slate is left, unless slates are only a small share of the rows.
    """
    if not (slates := rows.need_canary).any():
        return rows
    useful = ~slates
    useful[slates] = ~np.isnan(_traffic_shares(rows.where(slates), model_id, rival)[1])
    return rows.where(useful) if (useful & slates).any() or slates.mean() <= MAX_DROPPED_SLATES else None


def _slate_block(slates: Rows, model_id: str, rival: str | None, mean_reward: float) -> Block:
    """Return the slates as a choice between two actions: the rival's slate, and the model's."""
    by_model, share = _traffic_shares(slates, model_id, rival)
    chosen, served = by_model.astype(np.intp), np.column_stack([1 - share, share])
    probability = served[np.arange(len(slates)), chosen]
    logged = Logged(chosen, probability, slates.numbers("reward"), np.full_like(served, mean_reward), served)
    model, other = (np.tile(policy, (len(slates), 1)) for policy in ([0.0, 1.0], [1.0, 0.0]))
    return Block(logged, model, other, slates.counts, cap=NO_CAP)


def _traffic_shares(slates: Rows, model_id: str, rival: str | None) -> tuple[Floats, Floats]:
    """Return 1 where the model filled the slate, and its share of that revision (NaN unless both served)."""
    by_model, either = (
        pc.is_in(slates.table["model_id"], pa.array(ids, pa.string())).to_numpy()
        for ids in ([model_id], [model_id, rival])
    )
    revisions = slates.numbers("revision")
    groups = np.unique(revisions, return_inverse=True)[1]
    served, shared = (np.bincount(groups, slates.counts * rows) for rows in (by_model, either))
    share = (served / np.maximum(shared, 1))[groups]
    is_shared = either & ~np.isnan(revisions) & (share > 0) & (share < 1)
    return by_model.astype(float), np.where(is_shared, share, np.nan)
