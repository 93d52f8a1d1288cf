"""One model against one rival, on rows that neither learned from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow.compute as pc
from pydantic import BaseModel

from banditflow.config.learner import DefaultLearnerConfig
from banditflow.config.monitor import Guardrails
from banditflow.evaluation.estimators import Interval, Logged, estimate_within
from banditflow.evaluation.gate import Comparison, Verdict, compare_blocks
from banditflow.evaluation.guardrails import Guarded, Level, guard
from banditflow.evaluation.messages import crowded, describe, of_learned_units, repeats
from banditflow.evaluation.outliers import Winsorized
from banditflow.evaluation.scores import Block
from banditflow.features.arrays import Floats
from banditflow.jobs.evaluate.slates import as_block
from banditflow.learners.base import Examples
from banditflow.learners.policy import ModelPolicy, Policy
from banditflow.store.ledger.records import spoken
from banditflow.store.rows import Rows
from banditflow.times import Instant, Span, to_ms


class Judgement(BaseModel):
    model_id: str
    rival: str | None
    comparison: Comparison
    estimates: dict[str, Interval]
    rival_estimates: dict[str, Interval]
    note: str = ""  # what was tamed or left out
    guardrails: dict[str, Guarded] = {}

    @property
    def is_broken(self) -> bool:
        return any(each.broken for each in self.guardrails.values())

    @property
    def is_suspect(self) -> bool:
        return any(each.suspect for each in self.guardrails.values())

    @property
    def verdict(self) -> Verdict:
        held = self.is_suspect and self.comparison.verdict == "promote"
        return "reject" if self.is_broken else "not_enough_evidence" if held else self.comparison.verdict

    def sentence(self, subject: str, conclusion: str | None = None) -> str:
        if self.verdict != self.comparison.verdict:
            conclusion = f"it {'breaks' if self.is_broken else 'may break'} a guardrail"
        first = describe(subject, spoken(self.rival), self.comparison, conclusion)
        return " ".join([first, *(each.sentence for each in self.guardrails.values()), self.note]).strip()


@dataclass(frozen=True)
class Evidence:
    rows: Rows
    earlier: Rows | None  # of the windows before, which tell only how much the gain varies
    windows: Sequence[Span]  # oldest first
    learned_until: Sequence[Instant] = ()  # for each model that has learned some of `earlier`


@dataclass(frozen=True)
class JudgementRules:
    tamed: Winsorized
    allowance: float
    errors: float
    guardrails: Guardrails
    room: int  # bytes for a reward model
    levels: dict[str, Level] = field(default_factory=dict)  # of the guardrails' metrics


def judge(
    evidence: Evidence,
    model: tuple[str, Policy],
    rival: tuple[str | None, Policy | None],
    rules: JudgementRules,
) -> Judgement:
    """A rival without a chooser is whatever made the log. The estimates are of raw rewards."""
    tamed, usual = rules.tamed, (rules.tamed.low, rules.tamed.high)

    def scored(rows: Rows) -> Iterator[tuple[Rows, Block]]:
        every, slates, blocks = rows, rows.are_slates, list[tuple[Rows, Block]]()
        if slates.any():
            whole = rows.where(slates)
            blocks.append((whole, as_block(whole, model[0], rival[0], tamed(whole.numbers("reward")).mean())))
            rows = rows.where(~slates)
        for group, block in chain(
            blocks, _blocks(rows, model[1], rival[1], tamed, rules.room) if rows else ()
        ):
            units, windows = unit_numbers(group, every), _windows(group, evidence.windows)
            ends = list(map(to_ms, evidence.learned_until)) if every is evidence.earlier else []
            learners = (group.numbers("time_ms")[:, None] < ends).sum(axis=1)
            yield group, replace(block, units=units, windows=windows, learners=learners)

    def tame(block: Block) -> Block:
        return replace(block, logged=replace(block.logged, reward=tamed(block.logged.reward)))

    groups, raw = zip(*scored(evidence.rows), strict=True)
    earlier = [tame(block) for _, block in scored(evidence.earlier)] if evidence.earlier else []
    left_out = (
        repeats(evidence.rows.repeated),
        of_learned_units(evidence.rows.of_learned_units),
        crowded(len(evidence.rows)) if evidence.rows.crowded_out else "",
    )
    return Judgement(
        model_id=model[0],
        rival=rival[0],
        comparison=compare_blocks(
            list(map(tame, raw)),
            reward_range=usual,
            allowance=rules.allowance,
            earlier=earlier,
            errors=rules.errors,
        ),
        estimates=estimate_within([(each.logged, each.candidate) for each in raw], usual),
        rival_estimates=estimate_within([(each.logged, each.live) for each in raw], usual),
        note=" ".join(filter(None, (tamed.note, *left_out))),
        guardrails={
            name: guard(name, limits, raw, [group.metric(name) for group in groups], rules.levels.get(name))
            for name, limits in rules.guardrails.items()
        },
    )


def unit_numbers(rows: Rows, among: Rows | None = None) -> Floats:
    """A number for each row's unit; NaN where it names none."""
    units = (among or rows).table["unit_id"].unique().drop_null()
    return np.asarray(pc.index_in(rows.table["unit_id"], units).to_numpy(), float)


def _windows(rows: Rows, windows: Sequence[Span]) -> Floats:
    """The number of each row's window; NaN for imported history outside them all."""
    times = rows.numbers("time_ms")
    number = np.searchsorted([to_ms(window.start) for window in windows], times, "right") - 1
    ends = np.array([*(to_ms(window.end) for window in windows), -1])
    return np.where(times < ends[number], number, np.nan)


def _blocks(
    rows: Rows, model: Policy, rival: Policy | None, tamed: Winsorized, room: int
) -> Iterator[tuple[Rows, Block]]:
    for some, predictor in _with_predictors(rows, model, tamed, room):
        for group in some.by_width():
            examples = group.examples()
            ours = model.probabilities(examples.contexts)
            served = group.served(ours.shape[1])
            theirs = rival.probabilities(examples.contexts) if rival else _as_logged(examples, served)
            predicted = predictor.rewards(examples.contexts) if predictor else None
            predicted = np.zeros_like(ours) if predicted is None else predicted
            logged = Logged(examples.chosen, examples.probability, examples.reward, predicted, served)
            yield group, Block(logged, ours, theirs, np.ones(len(group)))


def _with_predictors(
    rows: Rows, model: Policy, tamed: Winsorized, room: int
) -> Iterator[tuple[Rows, ModelPolicy | None]]:
    """The model predicts rewards if it can; else each half of the rows gets one fitted to the other half."""
    places = np.arange(len(rows))
    if (
        isinstance(model, ModelPolicy)
        and model.rewards(rows.where(places == 0).examples().contexts) is not None
    ):
        yield rows, model
        return
    # A unit's rows stay together, or their rewards would be predicted from each other.
    units = unit_numbers(rows)
    halves = np.where(np.isnan(units), places, units) % 2
    if halves.min() == halves.max():
        yield rows, None
        return
    for half in (0, 1):
        helper, taught = ModelPolicy(DefaultLearnerConfig(), seed=0), rows.where(halves != half).examples()
        helper.learn(replace(taught, reward=tamed(taught.reward), memory_bytes=room))
        yield rows.where(halves == half), helper


def _as_logged(examples: Examples, served: Floats) -> Floats:
    """Between two actions, one probability tells the other."""
    eligible = examples.contexts.eligible
    both = eligible * (1 - examples.probability)[:, None]
    both[np.arange(len(examples)), examples.chosen] = examples.probability
    return np.where(np.isnan(served) & (eligible.sum(axis=1, keepdims=True) <= 2), both, served)
